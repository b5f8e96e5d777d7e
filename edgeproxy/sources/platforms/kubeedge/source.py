"""Follows the cluster through KubeEdge's MetaServer.

Theory of operation. cloudcore pushes objects to edgecore, which stores them as rows. A watch on MetaServer
ignores the version that it is given: it replays every row, and then reports later pushes, but not all of
them. So watches are not resumed. They are replaced, in rounds.

    start        Reach the cloud. List each kind for which there is no cache, or whose list is due. Check
                 that each kind may be watched.
    a round      Open a new watch on Namespaces, Services and slices, and then close the old ones, so that
                 no event falls between them. The replay shows the pushes that the old watches left out.
    catching up  The round found a changed row that is older than the start: cloudcore is still pushing its
                 backlog. The next round comes soon.
    quiet        The round found none. Compare each kind's count with the cloud's, since MetaServer never
                 reports a deletion that happened in an outage, and list if they differ. Now the state is
                 current, and rounds grow minutes apart.

Any failure closes the watches, and leads to the start after a backoff. Each kind's Mirror keeps what it
knows, so starting again fetches only what has changed. Nodes are followed apart, in `nodes.py`.
"""

import asyncio
import random
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import ExitStack, asynccontextmanager

from edgeproxy.cluster.records import EndpointSlice, Namespace, Node, Record, Service
from edgeproxy.runtime.context import State
from edgeproxy.runtime.tasks import run_together
from edgeproxy.sources.api.errors import SourceError
from edgeproxy.sources.api.nodes import NodeWatches
from edgeproxy.sources.api.query import Query, query_by_key
from edgeproxy.sources.api.reflector import Link, Reflector, Sink, retrying
from edgeproxy.sources.api.store_sink import Gate, StoreSink, open_gate
from edgeproxy.sources.decode import ENDPOINTS, NAMESPACES, NODES, SERVICES
from edgeproxy.sources.platforms.kubeedge import filters
from edgeproxy.sources.platforms.kubeedge.cloud import Cloud
from edgeproxy.sources.platforms.kubeedge.mirror import Mirror
from edgeproxy.sources.platforms.kubeedge.nodes import NodePoller, OwnNodeReflector
from edgeproxy.sources.platforms.kubeedge.slices import SliceMirror

_BUSY_GROWTH, _QUIET_GROWTH = 2, 8  # The factor by which the pause between two rounds grows.


class MetaServerSource:
    def __init__(self, context: State, link: Link) -> None:
        self._store, self._status = context.store, link.status
        self._timings = link.timings
        self._cloud = Cloud(link)
        self._nodes = NodeWatches(context, link.status, self.node_reflector, False, self._before_nodes_change)
        self._slices = SliceMirror(self._cloud, self._store, StoreSink(self._store, EndpointSlice, open_gate))
        self._failures = 0

    async def run(self) -> None:
        mirrors = self._mirrors(self._nodes.gate, self._service_gate)
        await run_together(
            {
                "watch Node": self._nodes.run(),
                "watch the rows": self._follow(mirrors),
                "watch the cloud link": self._cloud.run(),
            }
        )

    async def read_once(self) -> None:
        await self._slices.choose_resource()
        for mirror in self._mirrors(open_gate, open_gate):
            await mirror.relist()
        await OwnNodeReflector(self._cloud, Query(NODES), StoreSink(self._store, Node, open_gate)).relist()

    def _mirrors(self, namespace_gate: Gate, service_gate: Gate) -> list[Mirror]:
        return [
            Mirror(self._cloud, NAMESPACES, StoreSink(self._store, Namespace, namespace_gate)),
            Mirror(self._cloud, SERVICES, StoreSink(self._store, Service, service_gate)),
            self._slices,
        ]

    async def _follow(self, mirrors: list[Mirror]) -> None:
        synced = asyncio.Event()
        self._store.on_synced.append(synced.set)
        with ExitStack() as stack:
            stack.enter_context(self._status.tracking(self))
            for mirror in mirrors:
                stack.callback(self._status.note_faults, mirror, mirror.resource, ())
            while True:
                try:
                    listed = not self._store.synced
                    version = await self._cloud.version()
                    self._status.heard()
                    for mirror in mirrors:
                        await mirror.list_if_due(version)
                    if not self._store.synced:  # The first watches flood cloudcore, so all lists go first.
                        await synced.wait()
                    for mirror in mirrors:
                        await mirror.require_watchable()
                    async with asyncio.TaskGroup() as watches:
                        await self._rounds(mirrors, watches, version, listed and not self._failures)
                except* SourceError as errors:
                    error = errors.exceptions[0]
                    assert isinstance(error, SourceError)
                    self._status.failed(self, error)
                    self._failures += 1
                    await asyncio.sleep(error.retry_after + self._timings.backoff(self._failures - 1))

    async def _rounds(
        self, mirrors: list[Mirror], watches: asyncio.TaskGroup, version: int, listed: bool
    ) -> None:
        """`version` is the cluster's, from before the first round. `listed`: lists have just been read."""
        open_watches = await self._open(mirrors, watches, [])
        if listed:
            self._status.watching(self)
        _is_catching_up(mirrors, version)  # In the first replay, every row is new to the mirrors.
        pause = self._timings.first_round
        while True:
            await asyncio.sleep(pause)
            if self._slices.resource is ENDPOINTS and await self._slices.choose_resource():
                await self._slices.relist()
            open_watches = await self._open(mirrors, watches, open_watches)
            catching_up = _is_catching_up(mirrors, version)
            if not catching_up:
                for mirror in mirrors:
                    await mirror.check()
                self._failures = 0
                self._status.watching(self)
            growth = _BUSY_GROWTH if catching_up else _QUIET_GROWTH
            pause = min(pause * growth, random.uniform(*self._timings.longest_round))

    async def _open(
        self, mirrors: list[Mirror], watches: asyncio.TaskGroup, old: list[asyncio.Task[None]]
    ) -> list[asyncio.Task[None]]:
        new = []
        for mirror in mirrors:
            opened = asyncio.Event()
            new.append(watches.create_task(mirror.watch(opened), name=f"watch {mirror.resource.name}"))
            await opened.wait()
        # A watch misses what is pushed during its replay, so the old one stays until that is over.
        await asyncio.sleep(self._timings.replay)
        for task in old:
            task.cancel()
        return new

    def node_reflector(self, query: Query, sink: Sink) -> Reflector:
        if query == query_by_key(NODES, ("", self._store.node_name)):
            return OwnNodeReflector(self._cloud, query, sink)
        return NodePoller(self._cloud, query, sink, self._store)

    async def _before_nodes_change(self, nodes: Collection[Node]) -> None:
        """The endpoints of a new group, or of a new member, must be held before they are wanted."""
        if self._store.synced and filters.joins_our_group(self._store, nodes):
            filtered = filters.filtered_services(self._store)
            await retrying(self._cloud.link, lambda: self._slices.refetch(filtered))

    @asynccontextmanager
    async def _service_gate(self, records: Iterable[Record]) -> AsyncIterator[None]:
        """Holds back a Service that cloudcore no longer filters, until its other endpoints are fetched."""
        services, held = list(records), self._store.services
        freed = [
            s.key for s in services if filters.is_filtered(held.get(s.key)) and not filters.is_filtered(s)
        ]
        if freed:
            await self._slices.refetch(freed)
        async with self._nodes.gate(services):
            yield


def _is_catching_up(mirrors: list[Mirror], version: int) -> bool:
    """Whether a row no newer than `version` has arrived since the last call."""
    arrivals = [mirror.take_oldest_arrival() for mirror in mirrors]
    return any(0 < oldest <= version for oldest in arrivals)
