"""What the tunnel consists of. No I/O.

A marked packet finds its node's table, whose one route leads to that node's tunnel address. A neighbour
entry gives the MAC, and a forwarding entry the node that gets the frame: that node itself on DIRECT_VNI,
or a relay on RELAY_VNI. A relay sends whatever comes in on RELAY_VNI straight out again, and only ever
to the frame's own node on DIRECT_VNI. So it keeps no state, and no frame takes more than two steps.
"""

from collections.abc import Iterator

from msgspec import Struct

from edgeproxy.cluster.records import Family
from edgeproxy.dataplane.model import HOP_FLAG, HOP_MASK
from edgeproxy.site.kernel import entries
from edgeproxy.site.kernel.entries import Entry
from edgeproxy.site.members import Member

RELAY_LINK = "edgeproxy-relay"
DIRECT_VNI, RELAY_VNI = 1, 2

_FIRST_TABLE = 47_930_000
# The priorities of the rules. The kernel tries rules one by one, so unmarked packets skip them all,
# and the group's come before those of other nodes.
_SKIP, _GROUP, _OTHERS, _NO_HOP, _END = range(40, 45)


class Layout(Struct, frozen=True):
    own: Member
    source: str  # Of the outer packets: the node's address, or "" while the host lacks it.
    mtu: int
    peers: dict[str, Member]
    others: dict[str, Member]
    hops: dict[str, int]
    relays: dict[str, str]  # For each peer that is not reached directly, the peer in between.

    @property
    def can_relay(self) -> bool:
        return len(self.peers) >= 2


def wanted(layout: Layout, hop_link: int, relay_link: int, families: list[Family]) -> Iterator[Entry]:
    """In an order in which they can be added. `relay_link` is 0 if there is none."""
    members = layout.peers | layout.others
    for name, member in members.items():
        if relay := layout.peers.get(layout.relays.get(name, "")):
            yield entries.forwarding(hop_link, member.mac, relay.address, RELAY_VNI)
        else:
            yield entries.forwarding(hop_link, member.mac, member.address)
        if relay_link and name in layout.peers:
            yield entries.forwarding(relay_link, member.mac, member.address, DIRECT_VNI)
    for family in families:
        yield entries.address(hop_link, layout.own.tunnel_address(family))
        yield entries.rule(family, _END, entries.NOTHING)
        yield entries.rule(family, _SKIP, entries.GO_TO, _END, HOP_FLAG, HOP_FLAG, unless=True)
        for name, member in members.items():
            address = member.tunnel_address(family)
            yield entries.neighbour(hop_link, address, member.mac)
            yield entries.host_route(hop_link, address)
            if hop := layout.hops.get(name):
                table, priority = _FIRST_TABLE + hop, _GROUP if name in layout.peers else _OTHERS
                yield entries.default_route(table, hop_link, address)
                yield entries.rule(family, priority, entries.TO_TABLE, table, HOP_FLAG | hop, HOP_MASK)
        # The main table would hand the packet to a local pod that happens to have the address.
        yield entries.rule(family, _NO_HOP, entries.UNREACHABLE, 0, HOP_FLAG, HOP_FLAG)
