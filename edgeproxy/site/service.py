"""Wires the site's parts together, and publishes what they find.

    Nodes ─▶ roster ─▶ peers ─▶ who is alive, and by which relay ─▶ tunnel, gateway, findings
                        ▲ ▼
                       probing ─▶ dead ports ─▶ findings
    result files ─▶ pods ◀─▶ the members' agents ─▶ renumbered and gone pods ─▶ findings
    the view ─▶ wireguard ─▶ whom to call, with which keys ─▶ tunnel

The parts do not know each other. Observers mark work, and the tasks here do it.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from edgeproxy.cluster.records import Node, Record
from edgeproxy.dataplane.model import FAR_LINK, WIREGUARD_LINK
from edgeproxy.dataplane.progress import Progress
from edgeproxy.host.links import index_of
from edgeproxy.host.monitor import HostMonitor
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.tasks import Wakeup, in_thread, run_together
from edgeproxy.scope.findings import Origin, Publisher
from edgeproxy.site import memory
from edgeproxy.site.gateway.service import Gateways
from edgeproxy.site.members import Member, Roster, roster_of
from edgeproxy.site.memory import Memory
from edgeproxy.site.peers.service import Peers, Reachability
from edgeproxy.site.pods.service import MemberPods
from edgeproxy.site.port import MemberPort
from edgeproxy.site.probes import TICK_SECONDS
from edgeproxy.site.probing.prober import Prober
from edgeproxy.site.routes import Way
from edgeproxy.site.status import PeerStatus, SiteStatus
from edgeproxy.site.tunnel.paths import Paths
from edgeproxy.sources.feed import Feed

if TYPE_CHECKING:
    from edgeproxy.site.wireguard.service import WireGuard

GRACE_SECONDS = 120  # After an outage, for the kubelets to report again that their pods are ready.
_RECALL_SECONDS = 5  # How long a disk that hangs may hold up the view.
_SAVE_PAUSE_SECONDS = 2  # Between writes, to spare an SD card.


class Site:
    def __init__(
        self,
        context: Context,
        publisher: Publisher,
        host: HostMonitor,
        progress: Progress,
        feed: Feed,
        clock: Callable[[], float] = time.monotonic,
        connected: Callable[[], bool] = lambda: True,
    ) -> None:
        def grace_began() -> float | None:
            began = feed.status().reconnected_at
            return began if began and clock() - began < GRACE_SECONDS else None

        self._context, self._publisher, self._host, self._progress = context, publisher, host, progress
        self._roster, self._reachability, self._nodes_changed = Roster(), Reachability(), True
        self._changed, self._to_probe, self._unsaved = Wakeup(), Wakeup(), Wakeup()
        self._view_settled = asyncio.Event()
        self._paths = Paths(context, host, progress, self._changed)
        self.wireguard: WireGuard | None = None
        if context.config.wireguard.enabled:
            from edgeproxy.site.wireguard import service

            self.wireguard = service.WireGuard(
                context, feed, progress, lambda: self._paths.far_ids, self._changed
            )
        self._port = MemberPort(context.problems, context.sockets)
        self._peers = Peers(context.problems, self._port, self._paths.enabled, self._paths.demand)
        self._pods = MemberPods(
            context, publisher, self._port, self._ways_to, connected, self._unsaved, clock
        )
        self._prober = Prober(
            context, publisher, self._paths, self._peers.group.condition_of, grace_began, self._to_probe
        )
        self._gateways = Gateways(context, publisher, host, progress, self._unsaved)
        context.store.observers.append(self._object_changed)
        context.view.on_settled.append(self._view_settled.set)
        host.observers.append(self._changed)

    async def recall(self) -> None:
        """Call it before the view is first built, so that DNS gives no address that is known to be old."""
        config, store, synced = self._context.config, self._context.store, asyncio.Event()
        store.on_synced.append(synced.set)
        with suppress(TimeoutError):
            async with asyncio.timeout(_RECALL_SECONDS):
                known = await asyncio.to_thread(memory.load, config.state_dir, config.node_name)
            if not store.synced:
                await synced.wait()
            self._pods.recall(known.pods)

    async def run(self) -> None:
        await run_together(
            {"site-parts": self._run()} | ({"wireguard": self.wireguard.run()} if self.wireguard else {})
        )

    async def _run(self) -> None:
        try:
            known = await self._start()
            await run_together(
                {
                    "site-members": self._keep_following(),
                    "site-probes": self._keep_probing(),
                    "site-tunnel": self._paths.run(),
                    "site-pods": self._pods.run(),
                    "site-gateways": self._gateways.run(),
                    "site-memory": self._keep_memory(known),
                }
            )
        finally:
            self._publisher.set_hops(None, Origin.EARLIER_AGENT)  # The next leader may change them.
            self._port.close()
            self._prober.close(*self._peers.group.schedule.awaited)

    async def close(self) -> None:
        """At exit. It may wait until a successor's keepalived has joined the election."""
        await self._gateways.close()

    def status(self) -> SiteStatus:
        endpoints = self._prober.endpoints
        return SiteStatus(
            peers=tuple(self._describe(self._roster.peers[name]) for name in sorted(self._roster.peers)),
            gateways=self._gateways.status(),
            probed_ports=len(endpoints.probes),
            dead_ports=sum(probe.dead for probe in endpoints.probes.values()),
            unprobed_services=len(endpoints.left_out),
            reprieved_endpoints=endpoints.count_in_grace(),
            probes_sent=self._prober.wire.sent,
            wireguard=self.wireguard.mesh.status() if self.wireguard else None,
        )

    def _describe(self, member: Member) -> PeerStatus:
        state, _ = self._reachability.states[member.name]
        hops = self._paths.hops.keys() | self._paths.far_hops.keys()
        return PeerStatus(
            member.name,
            member.address,
            state.liveness,
            "relay" if state.relay else "tunnel" if member.name in hops else "direct",
            state.relay,
            self._pods.state_of(member.name),
            self._pods.has_asked_lately(member.name),
        )

    def _ways_to(self, name: str) -> list[Way]:
        """The best first."""
        own, peer = self._roster.own, self._peers.group.by_name.get(name)
        if not (own and peer):
            return []
        if self.wireguard and self.wireguard.encrypts_all:
            return self.wireguard.ways_to(name)
        ways = [Way(peer.member.address, own.address, peer.routers)]
        if tunnel := self._paths.to_member(name):
            ways.insert(0 if name in self._reachability.relays else 1, Way(tunnel.address, tunnel.source))
        return ways

    def _object_changed(self, old: Record | None, new: Record | None) -> None:
        if isinstance(new or old, Node):
            self._nodes_changed = True
            self._changed()

    async def _start(self) -> Memory:
        """Go on from an earlier agent's verdicts, so that a restart brings back nothing that is dead."""
        if not self._context.view.complete:
            await self._until_view_settled()
        config = self._context.config
        known = await asyncio.to_thread(memory.load, config.state_dir, config.node_name)
        await self._start_wireguard()
        self._paths.adopt(known.hops)
        self._pods.recall(known.pods)
        self._follow_nodes(known)
        self._prober.endpoints.presume_dead(known.dead_ports)
        # Publishing the hops lets the data plane write its first rules, so the view must first have
        # taken those verdicts in.
        await self._until_view_settled()
        while not self._host.known:
            await self._changed.wait()
        self._follow_nodes()
        self._gateways.adopt(known.gateways)
        self._update_paths()
        await self._paths.replace_released_routing()
        self._publish_hops()
        return known

    async def _start_wireguard(self) -> None:
        if self.wireguard:
            await self.wireguard.directory.loaded()  # Or the first rules would leave out every far endpoint.
        elif index_of(WIREGUARD_LINK) or index_of(FAR_LINK):
            from edgeproxy.site.wireguard import removal

            try:  # Before the rules go that limit what its peers reach.
                await in_thread(removal.remove, self._context.config.state_dir)
            except OSError as error:
                message = f"cannot remove it, though WireGuard is off: {error.strerror}"
                self._context.problems.report("TunnelFailed", WIREGUARD_LINK, message)

    async def _until_view_settled(self) -> None:
        if not self._context.view.settled:
            self._view_settled.clear()
            await self._view_settled.wait()

    async def _keep_following(self) -> None:
        while True:
            await self._changed.wait()
            if self._nodes_changed:
                self._follow_nodes()
            self._publish_members()
            self._publish_paths()

    def _follow_nodes(self, known: Memory | None = None) -> None:
        store, labels = self._context.store, self._context.config.policy.group_labels
        nodes, whole = list(store.nodes.values()), self._paths.unrouted
        if self.wireguard:
            self._paths.in_clear = in_clear = self.wireguard.follow_nodes()
            if in_clear:
                nodes = [each for each in nodes if each.name in in_clear]
            whole = whole and bool(in_clear)
        roster = roster_of(store.own_node, nodes, labels, whole)
        if roster.group != self._roster.group:
            self._prober.endpoints.dirty.update(self._context.view.services)
        self._roster, self._nodes_changed = roster, False
        self._port.follow(roster)
        self._pods.follow(roster)
        self._peers.follow(roster, known.peers if known else None)
        self._publish_members()
        self._to_probe()

    async def _keep_probing(self) -> None:
        group, prober = self._peers.group, self._prober
        while True:
            self._port.listen()
            if self._progress.programmed.is_set():  # The first rules must not wait for this.
                await prober.follow_services()
            outcomes, pods = prober.collect(group.by_name)
            group.judge(outcomes, pods)
            if prober.judge(outcomes, group.now):
                self._unsaved()
            if self._publish_members():
                self._publish_paths()
            if prober.idle and not group.schedule:
                prober.close()
                await self._to_probe.wait()
                continue
            prober.send(group.schedule.take(group.now), group.pod_questions(), group.now)
            self._peers.search()
            await asyncio.sleep(TICK_SECONDS)

    def _publish_members(self) -> bool:
        """Return whether anything has changed."""
        old, new = self._reachability, self._peers.reachability()
        if new == old:
            return False
        self._reachability = new
        self._publisher.set_members(new.states)
        self._peers.report_problems()
        changes = (old.states.items() ^ new.states.items()) | (old.relays.items() ^ new.relays.items())
        self._prober.endpoints.nodes_changed({name for name, _ in changes})
        return True

    def _update_paths(self) -> None:
        far = self.wireguard.far(self._roster) if self.wireguard else None
        self._paths.update(self._roster, self._reachability.relays, far)

    def _publish_paths(self) -> None:
        self._update_paths()
        self._publish_hops()

    def _publish_hops(self) -> None:
        paths, reach = self._paths, self._reachability
        inherited = any(reach.states[name][1] is Origin.EARLIER_AGENT for name in reach.relays)
        configured = paths.unrouted or (self.wireguard and not reach.relays)
        origin = Origin.CONFIG if configured else Origin.EARLIER_AGENT if inherited else Origin.PROBES
        self._publisher.set_hops(paths.published(), origin)
        self._unsaved()

    async def _keep_memory(self, saved: Memory) -> None:
        config = self._context.config

        async def save() -> None:
            nonlocal saved
            known, dead = self._peers.group.known(), self._prober.endpoints.dead_ports()
            gateways, pods = self._gateways.accepted, self._pods.memory()
            current = Memory(config.node_name, self._paths.ids, known, dead, gateways, pods)
            if current != saved:
                with suppress(OSError):  # The cache reports a bad disk, and all this can be found out again.
                    await in_thread(memory.save, config.state_dir, current)
                    saved = current

        try:
            while True:
                await self._unsaved.wait()
                await save()
                await asyncio.sleep(_SAVE_PAUSE_SECONDS)
        finally:
            await save()
