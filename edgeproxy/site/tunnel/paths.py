"""The interface of this folder: turns the roster and the chosen relays into a tunnel, and into hops."""

import asyncio
from collections.abc import Callable, Iterable, Mapping

from edgeproxy.cluster.records import FAMILIES, family_of
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.model import HOP_LINK
from edgeproxy.dataplane.progress import Progress
from edgeproxy.host.links import index_of
from edgeproxy.host.monitor import HostMonitor
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.tasks import Wakeup, in_thread, run_together
from edgeproxy.scope.findings import HopRules
from edgeproxy.site.members import Member, Roster
from edgeproxy.site.routes import Route
from edgeproxy.site.tunnel import masqueraded, usage
from edgeproxy.site.tunnel.hop_ids import assign_hops
from edgeproxy.site.tunnel.layout import Direct, Layout, Relayed, Remote
from edgeproxy.site.tunnel.tunnel import Tunnel

_OVERHEAD = {4: 50, 6: 70}  # The outer IP, UDP and VXLAN headers, and the inner Ethernet header.
_ETHERNET_MTU = 1500
_RETRY_SECONDS = 1


class Paths:
    """Where pods are routed, the tunnel is built when a relay is needed, and removed once it is unused."""

    def __init__(
        self, context: Context, host: HostMonitor, progress: Progress, changed: Callable[[], None]
    ) -> None:
        """`changed` asks for a call of `update`."""
        self.tunnel = Tunnel(context.problems)
        self.ids: dict[str, int] = {}
        self.hops: dict[str, int] = {}  # Those that new flows take.
        self.rules: HopRules | None = None
        self.marks_in_use: frozenset[int] = frozenset()
        self.needed = False  # Whether a relay needs the tunnel.
        self.enabled = context.config.proxy.enabled
        self.unrouted = context.config.proxy.pod_network == "unrouted"
        self.marks = Marks(context.config.proxy.mark_mask)
        self._context, self._host, self._progress = context, host, progress
        self._usage = usage.Usage(usage.frames_received, self._has_flows, usage.Timings())
        self._changed, self._built = changed, Wakeup()

    async def run(self) -> None:
        await run_together(
            {
                "tunnel": self.tunnel.run(),
                "tunnel-addresses": self._retire_addresses(),
                "tunnel-usage": self._remove_when_unused(),
            }
        )

    def adopt(self, ids: Mapping[str, int]) -> None:
        """Keep an earlier agent's hop ids, which running flows carry. Without its tunnel there are none."""
        self.needed = bool(index_of(HOP_LINK))
        self.ids = dict(ids) if self.needed else {}

    def update(self, roster: Roster, relays: dict[str, str]) -> None:
        everyone = roster.everyone
        self.needed = (self.needed or bool(relays)) and len(roster.peers) >= 2
        own = roster.own if self.enabled and everyone and (self.unrouted or self.needed) else None
        if own and not self.unrouted:
            self._built()
        self.ids = assign_hops(everyone, self.ids, self.marks.max_hop) if own else {}
        self.marks_in_use = frozenset(map(self.marks.of_hop, self.ids.values()))
        left_out = len(everyone) - len(self.ids) if own else 0
        message = f"--mark-mask has room for {self.marks.max_hop} nodes, so {left_out} more get no hop"
        self._context.problems.set("TooManyNodes", "hops", message if left_out else None)
        self.hops = {name: hop for name, hop in self.ids.items() if self.unrouted or name in relays}
        self.tunnel.want(self._layout(own, roster, relays) if own else None)
        self.rules = self._rules(own, everyone.values()) if own else None

    def demand(self) -> None:
        """Another member needs this node's tunnel."""
        self._usage.asked_for = True
        if not self.needed:
            self.needed = True
            self._changed()

    def to_member(self, node: str) -> Route | None:
        built = self.tunnel.applied
        if not built or not (remote := built.remotes.get(node)):
            return None
        return Route(remote.member.identity.tunnel_address(4), built.own.identity.tunnel_address(4))

    def to_pod(self, node: str, address: str) -> Route | None:
        hop, built = self.hops.get(node), self.tunnel.applied
        if hop and built and node in built.remotes and built.remotes[node].hop:
            return Route(
                address, built.own.identity.tunnel_address(family_of(address)), self.marks.of_hop(hop)
            )
        # Where pods are unrouted, a packet without its hop would reach a local pod of the same address.
        remote = node not in ("", self._context.config.node_name)
        return None if hop or (remote and self.unrouted) else Route(address)

    async def _remove_when_unused(self) -> None:
        while True:
            await self._built.wait()
            await self._usage.until_unused()
            if not self.hops:
                self.needed = False
            self._changed()

    async def _has_flows(self) -> bool:
        built = self.tunnel.applied
        members = (built.own, *(each.member for each in built.remotes.values())) if built else ()
        addresses = [each.identity.tunnel_address(family) for each in members for family in FAMILIES]
        return await in_thread(usage.tracks_flows, addresses)

    async def _retire_addresses(self) -> None:
        """Take release 0.1's addresses off the link, once our rules have replaced that agent's."""
        subject = f"the addresses of {HOP_LINK}"
        while link := index_of(HOP_LINK):
            await self._progress.tried.wait()
            if self._progress.programmed.is_set() and (layout := self.tunnel.applied):
                try:
                    for family in FAMILIES:
                        await masqueraded.retire(link, layout.own.identity.tunnel_address(family))
                    break
                except OSError as error:
                    self._context.problems.report(
                        "TunnelFailed", subject, f"cannot remove them: {error.strerror}"
                    )
            await asyncio.sleep(_RETRY_SECONDS)
        self._context.problems.clear("TunnelFailed", subject)
        await asyncio.Future()

    def _rules(self, own: Member, others: Iterable[Member]) -> HopRules:
        return HopRules(
            own=(own.identity.tunnel_address(4), own.identity.tunnel_address(6)),
            peers=tuple(sorted({member.address for member in others})),
            ids=tuple(sorted(self.ids.values())),
        )

    def _layout(self, own: Member, roster: Roster, relays: dict[str, str]) -> Layout:
        links = self._host.facts.links
        holding = [link.mtu for link in links if own.address in link.addresses]
        # Jumbo frames are not assumed of the other nodes, or of what lies between.
        mtu = min([_ETHERNET_MTU, *(holding or [link.mtu for link in links if link.default_routers])])
        node, on_host = self._context.store.own_node, self._host.facts.addresses
        held = tuple(each for each in (node.addresses if node else ()) if each in on_host)
        room = mtu - _OVERHEAD[family_of(own.address)]
        remotes = {}
        for name, member in roster.everyone.items():
            relay = roster.peers.get(relays.get(name, ""))
            way = Relayed(relay) if relay else Direct()
            remotes[name] = Remote(member, way, self.ids.get(name, 0), name in roster.peers)
        return Layout(own, held, room, remotes, self.marks)
