"""Turns the roster and the chosen relays into a tunnel, and into hops for the dataplane."""

from collections.abc import Mapping

from edgeproxy.cluster.records import family_of
from edgeproxy.dataplane.model import HOP_LINK
from edgeproxy.dataplane.service import Dataplane
from edgeproxy.host.monitor import HostMonitor
from edgeproxy.runtime.context import Context
from edgeproxy.site.kernel import vxlan
from edgeproxy.site.kernel.layout import Layout
from edgeproxy.site.kernel.tunnel import Tunnel
from edgeproxy.site.members import Member, Roster, assign_hops

_OVERHEAD = {4: 50, 6: 70}  # The outer IP, UDP and VXLAN headers, and the inner Ethernet header.
_ETHERNET_MTU = 1500


class Paths:
    """Where pods are routed, there is no tunnel until a relay is first needed.

    It then stays for as long as the group could need one, because flows that began on it keep to it.
    """

    def __init__(self, context: Context, host: HostMonitor, dataplane: Dataplane) -> None:
        self.tunnel = Tunnel(context.problems)
        self.ids: dict[str, int] = {}
        self.hops: dict[str, int] = {}  # Those that new flows take.
        self.needed = False
        self.enabled = context.config.proxy.enabled
        self.unrouted = context.config.proxy.pod_network == "unrouted"
        self._host, self._dataplane = host, dataplane
        self._told: tuple[dict[str, int], tuple[str, ...] | None] | None = None

    def adopt(self, ids: Mapping[str, int]) -> None:
        """Go on from where another agent is."""
        self.ids, self.needed = dict(ids), bool(vxlan.index_of(HOP_LINK))
        self._told = None

    def update(self, roster: Roster, relays: dict[str, str]) -> None:
        everyone = roster.everyone
        self.needed = (self.needed or bool(relays)) and len(roster.peers) >= 2
        own = roster.own if self.enabled and everyone and (self.unrouted or self.needed) else None
        self.ids = assign_hops(everyone, self.ids) if own else {}
        self.hops = {name: hop for name, hop in self.ids.items() if self.unrouted or name in relays}
        self.tunnel.want(self._layout(own, roster, relays) if own else None)
        senders = tuple(sorted({member.address for member in everyone.values()})) if own else None
        if self._told != (self.hops, senders):
            self._told = self.hops, senders
            self._dataplane.set_hops(self.hops, senders)

    def _layout(self, own: Member, roster: Roster, relays: dict[str, str]) -> Layout:
        links = self._host.facts.links
        holding = [link.mtu for link in links if own.address in link.addresses]
        # Jumbo frames are not assumed of the other nodes, or of what lies between.
        mtu = min([_ETHERNET_MTU, *(holding or [link.mtu for link in links if link.has_default_route])])
        source = own.address if holding else ""
        room = mtu - _OVERHEAD[family_of(own.address)]
        return Layout(own, source, room, roster.peers, roster.others, self.ids, relays)
