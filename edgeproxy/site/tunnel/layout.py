"""What the tunnel consists of. No I/O.

The routing is the same for every node: a marked packet finds that node's table, whose one route leads to the
node's tunnel address, and a neighbour entry gives its MAC. Only the last step depends on the node's `Way`.
A forwarding entry sends the frame to the node itself on DIRECT_VNI, or to a relay on RELAY_VNI.

A relay sends whatever comes in on RELAY_VNI straight out again, and only ever to the frame's own node on
DIRECT_VNI. So it keeps no state, and no frame takes more than two steps.

No link has the tunnel addresses, only a local route: Calico takes the newest link's address for the node's.

The hops that WireGuard carries have a layout of their own, on a second link. There a member's address is its
end address inside WireGuard, and its way is always direct.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import TypeAlias

from msgspec import Struct

from edgeproxy.cluster.records import Family, family_of, socket_family
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.model import (
    FAR_LINK,
    FAR_PORT,
    FAR_RANGES,
    HOP_LINK,
    HOP_PORT,
    TUNNEL_RANGES,
    WIREGUARD_RANGES,
)
from edgeproxy.site.members import Member
from edgeproxy.site.tunnel import entries
from edgeproxy.site.tunnel.entries import FIRST_TABLE, GO_TO, INVERT, MAIN_TABLE, Entry, Rule
from edgeproxy.site.tunnel.priorities import COUNT

RELAY_LINK = "edgeproxy-relay"
DIRECT_VNI, RELAY_VNI = 1, 2
_UDP = 17

# On a link with no IPv4 address, a loose rp_filter acts as a strict one. Nobody takes this for the node's.
_PLACEHOLDER = "127.47.93.1"


class Direct(Struct, frozen=True, gc=False):
    """Straight to the node's address."""


class Relayed(Struct, frozen=True, gc=False):
    relay: Member


# How a node is reached. Another kind of path is one more class here, and one more case in `_delivery`.
Way: TypeAlias = Direct | Relayed


class Remote(Struct, frozen=True, gc=False):
    member: Member
    way: Way
    hop: int  # The id that marks the flows to it. 0 if the mark has no room for one.
    in_group: bool


class Layout(Struct, frozen=True):
    own: Member
    node_addresses: tuple[str, ...]  # Those of its Node that the host has.
    mtu: int
    remotes: dict[str, Remote]  # By name.
    marks: Marks
    far: bool = False

    @property
    def link(self) -> str:
        return FAR_LINK if self.far else HOP_LINK

    @property
    def port(self) -> int:
        return FAR_PORT if self.far else HOP_PORT

    @property
    def source(self) -> str:
        """Of the outer packets: the node's address, or "" while the host lacks it.

        A far link keeps its end address, so that it can send nothing while WireGuard's link is gone.
        """
        return self.own.address if self.far or self.own.address in self.node_addresses else ""

    @property
    def can_relay(self) -> bool:
        return not self.far and sum(remote.in_group for remote in self.remotes.values()) >= 2


def wanted(
    layout: Layout, hop_link: int, relay_link: int, priorities: Mapping[Family, int], by_port: bool
) -> Iterator[Entry]:
    """In an order in which they can be added.

    `relay_link` is 0 if there is none. `priorities` has the first rule's, for each family that the link has.
    `by_port` says whether the kernel's rules can match a port.
    """
    for remote in layout.remotes.values():
        yield from _delivery(remote, hop_link)
        if relay_link and remote.in_group:
            yield entries.forwarding(
                relay_link, remote.member.identity.mac, remote.member.address, DIRECT_VNI
            )
    yield entries.address(hop_link, _PLACEHOLDER)
    for family, first in priorities.items():
        yield from _routing(layout, hop_link, family, first, by_port)


def _delivery(remote: Remote, link: int) -> Iterator[Entry]:
    mac = remote.member.identity.mac
    match remote.way:
        case Direct():
            yield entries.forwarding(link, mac, remote.member.address)
        case Relayed(relay):
            yield entries.forwarding(link, mac, relay.address, RELAY_VNI)


def _routing(layout: Layout, link: int, family: Family, first: int, by_port: bool) -> Iterator[Entry]:
    # The kernel tries rules one by one. So unmarked packets jump to the last of ours, and the rules for the
    # group's nodes come before those for other nodes.
    jumps, group, others, last = range(first, first + COUNT)
    marks, domain = layout.marks, socket_family(family)
    jump = partial(Rule, domain, jumps, GO_TO, goto=last)
    network, _, length = (FAR_RANGES if layout.far else TUNNEL_RANGES)[family].partition("/")
    yield entries.local_route(link, layout.own.identity.tunnel_address(family))
    yield Rule(domain, last, table=FIRST_TABLE, dst=network, dst_len=int(length))
    yield jump(flags=INVERT, fwmark=marks.hop_flag, fwmask=marks.hop_flag)
    # Neither a reply nor the tunnel's own packet may enter the tunnel, though either may bear a hop's mark.
    # This also spares a client's packet the hop's table when its reverse path is looked up.
    yield jump(iifname=layout.link)
    if by_port:
        yield jump(ip_proto=_UDP, dport_range=f"{layout.port}:{layout.port}")
    # A UDP server on the host network replies from the route's source, and was asked at the Node's address.
    source = next((each for each in layout.node_addresses if family_of(each) == family), None)
    for inside in WIREGUARD_RANGES if layout.far and family == 4 else ():  # A VPN's table would take these.
        start, _, bits = inside.partition("/")
        yield Rule(domain, last, table=MAIN_TABLE, dst=start, dst_len=int(bits))
    if layout.far:  # The kernel holds the reply to a new caller until its neighbour entry is there.
        yield entries.link_route(FIRST_TABLE, link, network, source, int(length))
    for remote in layout.remotes.values():
        address = remote.member.identity.tunnel_address(family)
        yield entries.neighbour(link, address, remote.member.identity.mac)
        if not layout.far:
            yield entries.link_route(FIRST_TABLE, link, address, source)
        if hop := remote.hop:
            table, priority = FIRST_TABLE + hop, group if remote.in_group else others
            yield entries.default_route(table, link, address)
            yield Rule(domain, priority, table=table, fwmark=marks.of_hop(hop), fwmask=marks.hop_mask)
