"""Who may hold an address, and keepalived's configuration. No I/O."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from msgspec import Struct

from edgeproxy.cluster.records import family_of
from edgeproxy.scope.choice import ScopedService
from edgeproxy.site.ip import packed, unpacked
from edgeproxy.site.members import Member

# A holder is given up after three of these and a skew of less than one more: in under 2 s.
ADVERT_SECONDS = 0.5
_OWNER = 255  # RFC 9568, 5.2.4.
_NO_LINK = "edgeproxy-none"

SAFE_WORD = re.compile(r"[A-Za-z0-9_./-]+")  # What keepalived's parser takes as it stands.


class Router(Struct, frozen=True):
    """The VRRP router for one address."""

    address: str
    id: int
    priority: int


class Election(Struct, frozen=True):
    link: str
    source: str
    peers: tuple[str, ...]
    routers: tuple[Router, ...]


def priority(member: Member, services: Sequence[ScopedService], address: str) -> int:
    """0 for a member that may not hold the address: it cannot serve the oldest of the Services on it.

    Serving them all counts for more than the label. Equals do not take the address from one another.
    """
    serves = [_serves(member, scoped, address) for scoped in services]
    return 100 + 100 * all(serves) + 50 * member.preferred_gateway if serves[0] else 0


def last_resort(rank: int) -> int:
    """The priority of a member that may be unable to serve. Not 0, because the others may be no better."""
    return rank // 10


def _serves(member: Member, scoped: ScopedService, address: str) -> bool:
    if not scoped.service.external_local:
        return True
    pools = [pool for pool in scoped.pools if pool.family == family_of(address)]
    ready = [(pool, each) for pool in pools for each in pool.endpoints if each.ready]
    alive = [each for pool, each in ready if not pool.dead and not pool.dead_ports]
    return any(each.node == member.name for each in alive or [each for _, each in ready])


def configuration(election: Election, inherited: Collection[str], fifo: Path) -> str:
    """keepalived is given each address on a link that does not exist, so that it only votes.

    A keepalived that starts removes the addresses that it finds, which would drop them in every handover.
    It also listens for three adverts before it speaks, by when another member has taken over. Only an
    address's owner speaks at once, so it starts as the owner of the `inherited` ones.
    """
    lines = [
        "global_defs {",
        "  vrrp_version 3",
        "  dynamic_interfaces",
        "  max_auto_priority -1",
        "  vrrp_check_unicast_src",
        f"  vrrp_notify_fifo {fifo}",
        "}",
    ]
    for router in election.routers:
        lines += [
            f"vrrp_instance {name_of(router.address)} {{",
            f"  interface {election.link}",
            f"  state {'MASTER' if router.address in inherited else 'BACKUP'}",
            f"  virtual_router_id {router.id}",
            f"  priority {_OWNER if router.address in inherited else router.priority}",
            f"  advert_int {ADVERT_SECONDS}",
            f"  unicast_src_ip {election.source}",
            "  unicast_peer {",
            *(f"    {peer}" for peer in election.peers),
            "  }",
            "  virtual_ipaddress {",
            f"    {_advertised(router.address, election.peers[0])} dev {_NO_LINK} no_track",
            "  }",
            "}",
        ]
    return "\n".join(lines) + "\n"


def name_of(address: str) -> str:
    return f"gateway-{address.replace(':', '-')}"


def _advertised(address: str, peer: str) -> str:
    """An advert lists addresses of its own family, and in IPv6 the first must be link-local (RFC 9568)."""
    tail = packed(address)[-4:]
    return unpacked(b"\xfe\x80" + bytes(10) + tail if family_of(peer) == 6 else tail)
