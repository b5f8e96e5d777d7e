"""The interface of this folder: from the view, whom to call, and what the tunnel needs for that.

    view ─▶ callees ─▶ directory (keys) ─▶ mesh (paths between end addresses)
                           └─▶ far() ─▶ the far link, its hops and its rules

Theory of operation. A node is *wanted* while some Service may send new flows to it. After that it *lingers*,
with its key, path and hop, until the kernel tracks no flow that takes the hop: no connection is cut because
its endpoint has left the view, and no hop's id is given out while a flow still carries it.

No peer can send before the rules that limit it are in the kernel, because the mesh waits for them.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress

from edgeproxy.cluster.records import EndpointSlice, Key, Node, Record, Service
from edgeproxy.dataplane import conntrack
from edgeproxy.dataplane.frontends import setup_of, why_left_alone
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.model import WIREGUARD_LINK
from edgeproxy.dataplane.progress import Progress
from edgeproxy.host.links import index_of
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.tasks import Wakeup, in_thread, run_together
from edgeproxy.scope.choice import ScopedService
from edgeproxy.scope.findings import FarRules, Findings, Opening
from edgeproxy.site import members
from edgeproxy.site.ip import MEMBER_PORT
from edgeproxy.site.routes import Way
from edgeproxy.site.tunnel.paths import Far
from edgeproxy.site.wireguard import device, reach
from edgeproxy.site.wireguard.directory import Directory
from edgeproxy.site.wireguard.identity import Identity, numbers_for
from edgeproxy.site.wireguard.mesh import Mesh
from edgeproxy.site.wireguard.paths import messages
from edgeproxy.site.wireguard.paths.actions import NODE_PORT
from edgeproxy.site.wireguard.paths.sizes import FULL_SIZE
from edgeproxy.sources.feed import Feed

_OVERHEAD = 50  # The outer IP, UDP and VXLAN headers, and the inner Ethernet header.
_MTU = FULL_SIZE - _OVERHEAD
_WITHOUT_IPV6 = 1279  # The kernel takes IPv6 off a link with such an MTU.
_LINGER_SECONDS = 60  # Between looks at the tracked flows, and only while some node lingers.


class WireGuard:
    def __init__(
        self,
        context: Context,
        feed: Feed,
        progress: Progress,
        hop_ids: Callable[[], Mapping[str, int]],
        changed: Callable[[], None],
    ) -> None:
        """`changed` asks for a call of `far`."""
        config = context.config
        self._context, self._progress, self._hop_ids, self._changed = context, progress, hop_ids, changed
        self._rendezvous = [each.node for each in config.wireguard.rendezvous]
        self.directory = Directory(context, feed, self._rendezvous)
        self.mesh = Mesh(context, self.directory)
        self.encrypts_all = config.wireguard.mode == "all"
        self.in_clear: frozenset[str] = frozenset()
        self._callees = reach.Callees(config.node_name)
        self._dirty: set[Key] = set(context.view.services)
        self._called: frozenset[str] = frozenset()
        self._lingering: frozenset[str] = frozenset()
        self._released: set[str] = set()  # They lingered, and no flow to them is left.
        # While either is None, it must be worked out anew.
        self._peers: dict[str, members.Member] | None = None
        self._openings: tuple[Opening, ...] | None = None
        self._to_follow, self._began_to_linger, self._placed = Wakeup(), Wakeup(), asyncio.Event()
        context.view.observers.append(self._service_changed)
        context.store.observers.append(self._object_changed)
        context.findings.observers.append(self._findings_changed)
        self.directory.observers.append(self._keys_changed)
        for observers in (self.mesh.observers, progress.observers):
            observers.append(changed)

    async def run(self) -> None:
        self._placed.clear()
        await run_together(
            {
                "wireguard-callees": self._keep_following(),
                "wireguard-mesh": self._run_mesh(),
                "wireguard-lingering": self._release_unused(),
            },
            {"wireguard-directory": self.directory.run()},
        )

    def follow_nodes(self) -> frozenset[str]:
        """Return the nodes that need no encryption."""
        store, config = self._context.store, self._context.config
        near = reach.in_clear(
            store.own_node, store.nodes.values(), config.wireguard.mode, config.policy.group_labels
        )
        for node in near ^ self.in_clear:
            self._dirty |= store.services_on_node(node)
        if near != self.in_clear:
            self.in_clear = near
            self._callees.set_near(near)
        return near

    def far(self, roster: members.Roster) -> Far:
        self._follow_services()
        lan = {name: each.address for name, each in roster.peers.items()} if self.encrypts_all else {}
        wanted = self._called.union(lan)
        self._lingering = lingering = frozenset(self._hop_ids()) - wanted - self._released
        self._released = set()
        if lingering:
            self._began_to_linger()
        self.directory.want(wanted | lingering)
        self.mesh.want(wanted | lingering, lan)
        self._placed.set()
        if self._peers is None:
            self._peers = {name: reach.as_member(each) for name, each in self.directory.peers.items()}
        own, mtus = self._own(), {name: self.mesh.mtu(name) - _OVERHEAD for name in wanted}
        return Far(
            own,
            self._peers,
            wanted - self.in_clear,
            lingering,
            # Where IPv6's rules cannot be written, nothing would limit what a peer reaches over it.
            mtu=_WITHOUT_IPV6 if 6 in self._progress.failing else _MTU,
            narrow={name: mtu for name, mtu in mtus.items() if mtu < _MTU},
            rules=self._rules(own.identity, [self._peers[name] for name in sorted(lan.keys() & self._peers)]),
        )

    def ways_to(self, name: str) -> list[Way]:
        """For messages between the agents of a group."""
        own, peer = self.directory.own, self.directory.get(name)
        return [Way(peer.end, own.end)] if own and peer else []

    def _own(self) -> members.Member:
        name = self._context.config.node_name
        keyless = Identity(name, numbers_for(name)[0], "")  # The rules wait for no key.
        return reach.as_member(self.directory.own or keyless)

    def _rules(self, own: members.Identity, group: list[members.Member]) -> FarRules:
        return FarRules(
            own.tunnel_addresses,
            self._current_openings(own),
            agent_ports=(messages.PORT, *[MEMBER_PORT] * self.encrypts_all),
            device_ports=tuple(sorted({NODE_PORT, device.port_of(self._context.config)})),
            is_rendezvous=own.name in self._rendezvous,
            members=tuple(address for each in group for address in each.identity.tunnel_addresses),
        )

    async def _keep_following(self) -> None:
        while True:
            await self._to_follow.wait()
            if self._follow_services():
                self._changed()

    def _follow_services(self) -> bool:
        """Return whether the nodes to call have changed."""
        view, keys, self._dirty = self._context.view, self._dirty, set()
        setup, before, changed = setup_of(self._context.config, view), self._called, False
        for key in keys:
            scoped = view.services.get(key)
            changed |= self._callees.follow(key, None if scoped and why_left_alone(scoped, setup) else scoped)
        if changed:
            self._called = self._callees.names()
        return self._called != before

    def _current_openings(self, own: members.Identity) -> tuple[Opening, ...]:
        if self._openings is None:
            every = reach.openings(self._context.store, self._context.findings.latest, own)
            self._openings = tuple(every[: reach.MAX_OPENINGS])
            message = f"its endpoints have more than {reach.MAX_OPENINGS:,} ports, and peers reach no others"
            too_many = len(every) > reach.MAX_OPENINGS
            self._context.problems.set("TooManyPorts", "WireGuard", message if too_many else None)
        return self._openings

    async def _run_mesh(self) -> None:
        await self._placed.wait()  # Until then it would remove the peers that an earlier agent left.
        if not index_of(WIREGUARD_LINK):  # Otherwise that agent's rules are in place.
            await self._progress.programmed.wait()
        await self.mesh.run()

    async def _release_unused(self) -> None:
        marks = Marks(self._context.config.proxy.mark_mask)
        while True:
            await self._began_to_linger.wait()
            before = self._lingering
            await asyncio.sleep(_LINGER_SECONDS)
            with suppress(OSError):  # They linger on.
                in_use, ids = await in_thread(conntrack.far_hops_in_use, marks), self._hop_ids()
                self._released = {name for name in before if ids.get(name) not in in_use}
            self._changed()

    def _service_changed(self, old: ScopedService | None, new: ScopedService | None) -> None:
        if scoped := new or old:
            self._dirty.add(scoped.service.key)
            self._to_follow()

    def _object_changed(self, old: Record | None, new: Record | None) -> None:
        if any(map(self._is_about_this_node, (old, new))):
            self._reopen()

    def _is_about_this_node(self, record: Record | None) -> bool:
        store = self._context.store
        match record:
            case EndpointSlice():
                return any(each.node == store.node_name for each in record.endpoints)
            case Service():
                return any(
                    each.key in store.slices_on_node(store.node_name) for each in store.slices_of(record.key)
                )
        return isinstance(record, Node) and record.name == store.node_name

    def _keys_changed(self) -> None:
        self._peers = None
        self._reopen()  # This node's number may have changed.

    def _findings_changed(self, old: Findings, new: Findings) -> None:
        if old.pod_addresses is not new.pod_addresses or old.corrections is not new.corrections:
            self._reopen()

    def _reopen(self) -> None:
        self._openings = None
        self._changed()
