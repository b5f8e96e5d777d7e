"""The site's one loop: probe, judge, choose paths, and tell the view and the dataplane."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from edgeproxy.cluster.records import EndpointSlice, Node, Record
from edgeproxy.dataplane.progress import Progress
from edgeproxy.host.monitor import HostMonitor
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.tasks import Wakeup, in_thread, run_together
from edgeproxy.scope.choice import ScopedService
from edgeproxy.scope.findings import MemberState, Origin, Publisher
from edgeproxy.site import memory
from edgeproxy.site.gateway.service import Gateways
from edgeproxy.site.members import Roster, roster_of
from edgeproxy.site.memory import Memory
from edgeproxy.site.peers.liveness import Peer
from edgeproxy.site.peers.messages import Kind, Message
from edgeproxy.site.peers.search import Search
from edgeproxy.site.probes import TICK_SECONDS
from edgeproxy.site.probing.endpoints import GRACE_SECONDS, MAX_PORTS
from edgeproxy.site.probing.prober import Prober
from edgeproxy.site.status import PeerStatus, SiteStatus
from edgeproxy.site.tunnel.paths import Paths

_FOLLOW_BATCH = 25  # Services between turns of the loop.
_SAVE_PAUSE_SECONDS = 2  # These disks are SD cards.


class Site:
    def __init__(
        self,
        context: Context,
        publisher: Publisher,
        host: HostMonitor,
        progress: Progress,
        reconnected_at: Callable[[], float | None],
    ) -> None:
        self._context, self._host, self._reconnected_at = context, host, reconnected_at
        self._publisher, self._progress = publisher, progress
        self._roster = Roster()
        self._nodes_changed = True
        self._leading = False
        self._grace_from: float | None = None
        self._routes: dict[str, str] = {}
        self._troubles: dict[str, tuple[str, str]] = {}
        self._wakeup, self._unsaved = Wakeup(), Wakeup()
        self._paths = Paths(context, publisher, host, progress)
        self._health = Prober(context, publisher, self._paths)
        self._search = Search(context, self._heard)
        self._gateways = Gateways(context, publisher, host, progress, self._unsaved)
        context.store.observers.append(self._object_changed)
        context.view.observers.append(self._service_changed)
        context.view.on_settled.append(self._settled)
        host.observers.append(self._host_changed)

    async def run(self) -> None:
        if self._context.view.complete:
            self._follow_nodes()  # At once, so that the dataplane's first write knows the predecessor's hops.
        while not (self._context.view.complete and self._host.known):
            await self._wakeup.wait()
        self._leading = True
        try:
            self._follow_nodes()
            await run_together(
                {
                    "site-probes": self._keep_probing(),
                    "site-tunnel": self._paths.run(),
                    "site-gateways": self._gateways.run(),
                    "site-memory": self._keep_memory(),
                }
            )
        finally:
            self._leading = False
            self._publisher.set_hops(None, Origin.EARLIER_AGENT)  # The next leader may change them.
            self._search.close()
            self._health.close()

    async def close(self) -> None:
        """At exit. It may wait for a successor's keepalived to find its voice."""
        await self._gateways.close()

    def status(self) -> SiteStatus:
        endpoints = self._health.endpoints
        return SiteStatus(
            peers=tuple(self._describe(peer) for _, peer in sorted(self._health.peers.by_name.items())),
            gateways=self._gateways.status(),
            probed_ports=len(endpoints.probes),
            dead_ports=sum(probe.dead for probe in endpoints.probes.values()),
            unprobed_services=len(endpoints.left_out),
            reprieved_endpoints=endpoints.count_in_grace(),
            probes_sent=self._health.sent,
        )

    def _describe(self, peer: Peer) -> PeerStatus:
        return PeerStatus(
            peer.member.name,
            peer.member.address,
            _state(peer).liveness,
            "relay" if peer.relay else "tunnel" if peer.member.name in self._paths.hops else "direct",
            peer.relay,
        )

    def _object_changed(self, old: Record | None, new: Record | None) -> None:
        if isinstance(new or old, Node):
            self._nodes_changed = True
        elif (
            isinstance(slice_ := new or old, EndpointSlice) and self._roster.group and self._in_grace_period()
        ):
            self._health.endpoints.grant_grace(slice_)

    def _service_changed(self, old: ScopedService | None, new: ScopedService | None) -> None:
        if self._roster.group and (scoped := new or old):
            self._health.endpoints.dirty.add(scoped.service.key)
            self._wakeup()

    def _settled(self) -> None:
        if self._nodes_changed:
            self._follow_nodes()

    def _host_changed(self) -> None:
        if self._context.view.complete:
            self._paths.update(self._roster, self._routes)
        self._wakeup()

    def _follow_nodes(self) -> None:
        config, store = self._context.config, self._context.store
        self._nodes_changed = False
        nodes, whole = store.nodes.values(), self._paths.unrouted
        earlier, self._roster = (
            self._roster,
            roster_of(store.own_node, nodes, config.policy.group_labels, whole),
        )
        if self._roster.group != earlier.group:
            self._health.endpoints.dirty.update(self._context.view.services)
        if self._leading:
            self._health.peers.follow(self._roster, {})
            self._search.follow(self._roster if self._paths.enabled else Roster())
        else:
            known = memory.load(config.state_dir, config.node_name)
            self._paths.adopt(known.hops)
            self._health.adopt(self._roster, known)
            self._gateways.adopt(known.gateways)
        self._publish(force=True)
        self._wakeup()

    def _in_grace_period(self) -> bool:
        since, endpoints = self._reconnected_at(), self._health.endpoints
        if since is not None and time.monotonic() - since >= GRACE_SECONDS:
            since = None
        if since != self._grace_from:
            self._grace_from = since
            endpoints.end_grace() if since is None else endpoints.begin_grace()
        return since is not None

    async def _keep_probing(self) -> None:
        health, endpoints = self._health, self._health.endpoints
        while True:
            self._in_grace_period()
            # The first rules must not wait for this.
            while endpoints.dirty and self._progress.programmed.is_set():
                endpoints.follow(_FOLLOW_BATCH)
                await asyncio.sleep(0)
                self._report_left_out()
            if health.judge():
                self._unsaved()
            self._publish()
            if health.idle and self._grace_from is None:
                health.close()
                await self._wakeup.wait()
                continue
            health.send()
            if self._roster.own:
                self._search.listen()
                for message in health.peers.messages(self._roster.own, health.now):
                    self._search.send(message, message.relay)
            await asyncio.sleep(TICK_SECONDS)

    def _heard(self, message: Message) -> None:
        if message.relay != self._roster.own:
            self._health.peers.hear(message, self._health.now)
        if message.kind is Kind.USE:
            first, self._paths.needed = not self._paths.needed, True
            self._publish(force=first)

    def _publish(self, force: bool = False) -> None:
        peers, now = self._health.peers.by_name, self._health.now
        routes = {name: relay for name, peer in peers.items() if (relay := peer.next_node(now))}
        troubles = {name: trouble for name, peer in peers.items() if (trouble := _trouble(peer))}
        states = {name: _state(peer) for name, peer in peers.items()}
        self._publisher.set_members(states, Origin.PROBES if self._leading else Origin.EARLIER_AGENT)
        if not force and (routes, troubles) == (self._routes, self._troubles):
            return
        changed = {name for name, _ in (routes.items() ^ self._routes.items())}
        for name in {name for name, _ in troubles.items() ^ self._troubles.items()}:
            reason, message = troubles.get(name, ("", ""))
            for each in ("PeerUnreachable", "PeerAddressSilent"):
                self._context.problems.set(each, f"Node {name}", message if each == reason else None)
            changed.add(name)
        self._routes, self._troubles = routes, troubles
        dead = frozenset(name for name, peer in peers.items() if peer.dead)
        self._paths.update(self._roster, routes)
        self._health.endpoints.nodes_changed(changed)
        # VRRP runs between the Nodes' addresses, whatever pods say.
        silent = dead | {name for name, peer in peers.items() if peer.known_by_pods}
        self._gateways.follow(self._roster, silent, frozenset(troubles.keys() - silent))
        self._unsaved()

    def _report_left_out(self) -> None:
        message = f"the group has more than {MAX_PORTS} TCP ports in scope, and the rest are not probed"
        self._context.problems.set(
            "TooManyPorts", "probes", message if self._health.endpoints.left_out else None
        )

    async def _keep_memory(self) -> None:
        config = self._context.config
        saved = memory.load(config.state_dir, config.node_name)

        async def save() -> None:
            nonlocal saved
            known, dead = self._health.peers.known(), self._health.endpoints.dead_ports()
            current = Memory(config.node_name, self._paths.ids, known, dead, self._gateways.accepted)
            if current != saved:
                with suppress(OSError):  # The cache reports a bad disk. This costs only a few seconds.
                    await in_thread(memory.save, config.state_dir, current)
                    saved = current

        try:
            while True:
                await self._unsaved.wait()
                await save()
                await asyncio.sleep(_SAVE_PAUSE_SECONDS)
        finally:
            await save()


def _state(peer: Peer) -> MemberState:
    return MemberState(
        "dead" if peer.dead else "alive" if peer.heard or peer.relay else "unknown", peer.relay
    )


def _trouble(peer: Peer) -> tuple[str, str] | None:
    """A problem's reason and message."""
    if peer.dead:
        return "PeerUnreachable", "it does not answer, so its endpoints are out of use"
    if peer.relay:
        return "PeerUnreachable", f"it does not answer directly, so Service traffic goes through {peer.relay}"
    if peer.known_by_pods:
        address = peer.member.address
        return "PeerAddressSilent", f"it does not answer at {address}, but its pods do, and stay in use"
    return None
