"""What the tunnel consists of. No I/O.

A marked packet finds its node's table, whose one route leads to that node's tunnel address. A neighbour
entry gives the MAC, and a forwarding entry the node that gets the frame: that node itself on DIRECT_VNI,
or a relay on RELAY_VNI. A relay sends whatever comes in on RELAY_VNI straight out again, and only ever
to the frame's own node on DIRECT_VNI. So it keeps no state, and no frame takes more than two steps.

No link has the tunnel addresses, only a local route: Calico takes the newest link's address for the node's.
"""

from collections.abc import Iterator, Mapping
from functools import partial

from msgspec import Struct

from edgeproxy.cluster.records import Family, family_of
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.model import HOP_LINK, HOP_PORT, TUNNEL_RANGES
from edgeproxy.site.ip import socket_family
from edgeproxy.site.members import Member
from edgeproxy.site.tunnel import entries
from edgeproxy.site.tunnel.entries import FIRST_TABLE, GO_TO, INVERT, Entry, Rule
from edgeproxy.site.tunnel.priorities import COUNT

RELAY_LINK = "edgeproxy-relay"
DIRECT_VNI, RELAY_VNI = 1, 2
_UDP = 17

# On a link with no IPv4 address, a loose rp_filter acts as a strict one. Nobody takes this for the node's.
_PLACEHOLDER = "127.47.93.1"


class Layout(Struct, frozen=True):
    own: Member
    node_addresses: tuple[str, ...]  # Those of its Node that the host has.
    mtu: int
    peers: dict[str, Member]
    others: dict[str, Member]
    hops: dict[str, int]
    relays: dict[str, str]  # For each peer that is not reached directly, the peer in between.
    marks: Marks

    @property
    def source(self) -> str:
        """Of the outer packets: the node's address, or "" while the host lacks it."""
        return self.own.address if self.own.address in self.node_addresses else ""

    @property
    def members(self) -> dict[str, Member]:
        return self.peers | self.others

    @property
    def can_relay(self) -> bool:
        return len(self.peers) >= 2


def wanted(
    layout: Layout, hop_link: int, relay_link: int, priorities: Mapping[Family, int], by_port: bool
) -> Iterator[Entry]:
    """In an order in which they can be added.

    `relay_link` is 0 if there is none. `priorities` has the first rule's, for each family that the link has.
    `by_port` says whether the kernel's rules can match a port.
    """
    for name, member in layout.members.items():
        if relay := layout.peers.get(layout.relays.get(name, "")):
            yield entries.forwarding(hop_link, member.identity.mac, relay.address, RELAY_VNI)
        else:
            yield entries.forwarding(hop_link, member.identity.mac, member.address)
        if relay_link and name in layout.peers:
            yield entries.forwarding(relay_link, member.identity.mac, member.address, DIRECT_VNI)
    yield entries.address(hop_link, _PLACEHOLDER)
    for family, first in priorities.items():
        yield from _routing(layout, hop_link, family, first, by_port)


def _routing(layout: Layout, link: int, family: Family, first: int, by_port: bool) -> Iterator[Entry]:
    # The kernel tries rules one by one, so most packets jump to the last, and the group's come before others.
    jumps, group, others, last = range(first, first + COUNT)
    marks, domain = layout.marks, socket_family(family)
    jump = partial(Rule, domain, jumps, GO_TO, goto=last)
    network, _, length = TUNNEL_RANGES[family].partition("/")
    yield entries.local_route(link, layout.own.identity.tunnel_address(family))
    yield Rule(domain, last, table=FIRST_TABLE, dst=network, dst_len=int(length))
    yield jump(flags=INVERT, fwmark=marks.hop_flag, fwmask=marks.hop_flag)
    # Neither a reply nor the tunnel's own packet may enter the tunnel, though either may bear a hop's mark.
    # This also spares a client's packet the hop's table when its reverse path is looked up.
    yield jump(iifname=HOP_LINK)
    if by_port:
        yield jump(ip_proto=_UDP, dport_range=f"{HOP_PORT}:{HOP_PORT}")
    # A UDP server on the host network replies from the route's source, and was asked at the Node's address.
    source = next((each for each in layout.node_addresses if family_of(each) == family), None)
    for name, member in layout.members.items():
        address = member.identity.tunnel_address(family)
        yield entries.neighbour(link, address, member.identity.mac)
        yield entries.host_route(FIRST_TABLE, link, address, source)
        if hop := layout.hops.get(name):
            table, priority = FIRST_TABLE + hop, group if name in layout.peers else others
            yield entries.default_route(table, link, address)
            yield Rule(domain, priority, table=table, fwmark=marks.of_hop(hop), fwmask=marks.hop_mask)
