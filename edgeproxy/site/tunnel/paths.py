"""The interface of this folder: turns the roster and the chosen relays into a tunnel, and into hops."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec import Struct, structs

from edgeproxy.cluster.records import FAMILIES, family_of
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.model import FAR_LINK, HOP_LINK
from edgeproxy.dataplane.progress import Progress
from edgeproxy.host.links import index_of
from edgeproxy.host.monitor import HostMonitor
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.tasks import Wakeup, in_thread, run_together
from edgeproxy.scope.findings import FarRules, HopRules, Hops
from edgeproxy.site.members import Member, Roster
from edgeproxy.site.routes import Route
from edgeproxy.site.tunnel import masqueraded, usage
from edgeproxy.site.tunnel.hop_ids import assign_hops
from edgeproxy.site.tunnel.layout import Direct, Layout, Relayed, Remote
from edgeproxy.site.tunnel.tunnel import Layouts, Tunnel

_OVERHEAD = {4: 50, 6: 70}  # The outer IP, UDP and VXLAN headers, and the inner Ethernet header.
_ETHERNET_MTU = 1500
_RETRY_SECONDS = 1
# In `Paths.ids`, this comes before the name of a node whose hop is encrypted. A node that leaves the group
# thus gets a new id, and no running flow passes from one link to the other.
_FAR = "far/"


class Far(Struct, frozen=True):
    """What WireGuard asks of the tunnel. A member's address is its end address."""

    own: Member
    peers: dict[str, Member]  # All that may call, or be called.
    wanted: frozenset[str]  # New flows may go to these.
    lingering: frozenset[str]  # Only running flows go to these.
    mtu: int
    narrow: dict[str, int]  # The peers whose paths have a lower MTU.
    rules: FarRules


class Paths:
    """Where pods are routed, the tunnel is built when a relay is needed, and removed once it is unused."""

    def __init__(
        self, context: Context, host: HostMonitor, progress: Progress, changed: Callable[[], None]
    ) -> None:
        """`changed` asks for a call of `update`."""
        self.tunnel = Tunnel(context.problems)
        self.ids: dict[str, int] = {}
        self.hops: dict[str, int] = {}  # Those that new flows take, unencrypted.
        self.far_hops: dict[str, int] = {}  # Those that new flows take inside WireGuard.
        self.in_clear: frozenset[str] | None = None  # As in `Hops`.
        self.rules: HopRules | None = None
        self.marks_in_use: frozenset[int] = frozenset()
        self.needed = False  # Whether a relay needs the tunnel.
        # Whether hops may go unencrypted.
        self.enabled = context.config.proxy.enabled and context.config.wireguard.mode != "all"
        self.unrouted = context.config.proxy.pod_network == "unrouted"
        self.marks = Marks(context.config.proxy.mark_mask)
        self._far_addresses: dict[str, tuple[str, str]] = {}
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
        has_far = bool(index_of(FAR_LINK))
        self.ids = {
            key: hop for key, hop in ids.items() if (has_far if key.startswith(_FAR) else self.needed)
        }

    async def replace_released_routing(self) -> None:
        """Call it after `update`, before the hops are first published.

        Our netfilter rules mark replies, and release 0.1's routing would send those back into the tunnel.
        """
        if (link := index_of(HOP_LINK)) and self.rules and self.rules.own:
            with suppress(OSError):
                if await in_thread(masqueraded.is_on, link, self.rules.own[0]):
                    await self.tunnel.sync()

    @property
    def far_ids(self) -> dict[str, int]:
        """By the node's name."""
        return {key.removeprefix(_FAR): hop for key, hop in self.ids.items() if key.startswith(_FAR)}

    def published(self) -> Hops:
        return Hops(self.hops | self.far_hops, self.rules, self._far_addresses, self.in_clear)

    def update(self, roster: Roster, relays: dict[str, str], far: Far | None = None) -> None:
        everyone = roster.everyone
        self.needed = (self.needed or bool(relays)) and len(roster.peers) >= 2
        own = roster.own if self.enabled and everyone and (self.unrouted or self.needed) else None
        if own and not self.unrouted:
            self._built()
        called = sorted((far.wanted | far.lingering) & far.peers.keys()) if far else []
        in_need = (everyone if own else {}) | {_FAR + name: far.peers[name] for name in called if far}
        self.ids = assign_hops(in_need, self.ids, self.marks.max_hop)
        self.marks_in_use = frozenset(map(self.marks.of_hop, self.ids.values()))
        left_out = len(in_need) - len(self.ids)
        message = f"--mark-mask has room for {self.marks.max_hop} nodes, so {left_out} more get no hop"
        self._context.problems.set("TooManyNodes", "hops", message if left_out else None)
        hopping = everyone if self.unrouted else relays
        self.hops = {name: hop for name, hop in self.ids.items() if name in hopping}
        self.far_hops = {name: hop for name, hop in self.far_ids.items() if far and name in far.wanted}
        self._far_addresses = {
            name: far.peers[name].identity.tunnel_addresses for name in self.far_hops if far
        }
        near = self._layout(own, roster, relays) if own else None
        self.tunnel.want(Layouts(near, self._far_layout(far) if far else None))
        self.rules = self._rules(own, everyone, far) if own or far else None

    def demand(self) -> None:
        """Another member needs this node's tunnel."""
        self._usage.asked_for = True
        if not self.needed:
            self.needed = True
            self._changed()

    def to_member(self, node: str) -> Route | None:
        built = self.tunnel.applied.near
        if not built or not (remote := built.remotes.get(node)):
            return None
        return Route(remote.member.identity.tunnel_address(4), built.own.identity.tunnel_address(4))

    def to_pod(self, node: str, address: str) -> Route | None:
        encrypted = self.in_clear is not None and node not in self.in_clear
        hop = (self.far_hops if encrypted else self.hops).get(node)
        built = self.tunnel.applied.far if encrypted else self.tunnel.applied.near
        if hop and built and node in built.remotes and built.remotes[node].hop:
            return Route(
                address, built.own.identity.tunnel_address(family_of(address)), self.marks.of_hop(hop)
            )
        # Where pods are unrouted, a packet without its hop would reach a local pod of the same address.
        remote = node not in ("", self._context.config.node_name)
        return None if hop or (remote and (self.unrouted or encrypted)) else Route(address)

    async def _remove_when_unused(self) -> None:
        while True:
            await self._built.wait()
            await self._usage.until_unused()
            if not self.hops:
                self.needed = False
            self._changed()

    async def _has_flows(self) -> bool:
        built = self.tunnel.applied.near
        members = (built.own, *(each.member for each in built.remotes.values())) if built else ()
        addresses = [each.identity.tunnel_address(family) for each in members for family in FAMILIES]
        return await in_thread(usage.tracks_flows, addresses)

    async def _retire_addresses(self) -> None:
        """Take release 0.1's addresses off the link, once our rules have replaced that agent's."""
        subject = f"the addresses of {HOP_LINK}"
        while link := index_of(HOP_LINK):
            await self._progress.tried.wait()
            if self._progress.programmed.is_set() and (layout := self.tunnel.applied.near):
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

    def _rules(self, own: Member | None, others: Mapping[str, Member], far: Far | None) -> HopRules:
        narrow = [
            (hop, far.narrow[name]) for name, hop in self.far_hops.items() if far and name in far.narrow
        ]
        return HopRules(
            own=own.identity.tunnel_addresses if own else None,
            peers=tuple(sorted({member.address for member in others.values() if own})),
            ids=tuple(sorted(self.ids.values())),
            far=structs.replace(far.rules, narrow=tuple(sorted(narrow))) if far else None,
        )

    def _held_addresses(self) -> tuple[str, ...]:
        node, on_host = self._context.store.own_node, self._host.facts.addresses
        return tuple(each for each in (node.addresses if node else ()) if each in on_host)

    def _far_layout(self, far: Far) -> Layout:
        ids = self.far_ids
        remotes = {name: Remote(each, Direct(), ids.get(name, 0), False) for name, each in far.peers.items()}
        return Layout(far.own, self._held_addresses(), far.mtu, remotes, self.marks, far=True)

    def _layout(self, own: Member, roster: Roster, relays: dict[str, str]) -> Layout:
        links = self._host.facts.links
        holding = [link.mtu for link in links if own.address in link.addresses]
        # Jumbo frames are not assumed of the other nodes, or of what lies between.
        mtu = min([_ETHERNET_MTU, *(holding or [link.mtu for link in links if link.default_routers])])
        room = mtu - _OVERHEAD[family_of(own.address)]
        remotes = {}
        for name, member in roster.everyone.items():
            relay = roster.peers.get(relays.get(name, ""))
            way = Relayed(relay) if relay else Direct()
            remotes[name] = Remote(member, way, self.ids.get(name, 0), name in roster.peers)
        return Layout(own, self._held_addresses(), room, remotes, self.marks)
