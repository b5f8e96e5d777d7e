"""Follows the cluster through KubeEdge's MetaServer: Nodes by `nodes.py`, and the rest by `rounds.py`."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from msgspec import structs

from edgeproxy.cluster.records import EndpointSlice, Key, Namespace, Node, Record, Service
from edgeproxy.runtime.context import State
from edgeproxy.runtime.tasks import run_together
from edgeproxy.sources.api.nodes import NodeWatches
from edgeproxy.sources.api.query import Query, query_by_key
from edgeproxy.sources.api.reflector import Link, Reflector, Sink, retrying
from edgeproxy.sources.api.slice_sinks import Selection
from edgeproxy.sources.api.slices import ALL_ORIGINALS, ORDINARY, SliceWatches
from edgeproxy.sources.api.store_sink import Gate, StoreSink, open_gate
from edgeproxy.sources.decode import NAMESPACES, NODES, SERVICES, SLICES
from edgeproxy.sources.platforms.kubeedge import filters
from edgeproxy.sources.platforms.kubeedge.cloud import Cloud
from edgeproxy.sources.platforms.kubeedge.mirror import Mirror
from edgeproxy.sources.platforms.kubeedge.nodes import NodePoller, OwnNodeReflector
from edgeproxy.sources.platforms.kubeedge.rounds import Rounds
from edgeproxy.sources.platforms.kubeedge.slices import SliceMirror


class MetaServerSource:
    def __init__(self, context: State, link: Link) -> None:
        self._store, self._cloud = context.store, Cloud(link)
        self._slices = SliceWatches(context, link, self._follow_slices)
        self._nodes = NodeWatches(
            context, link.status, self.node_reflector, False, self._slices.after(self._node_gate)
        )
        self._originals: list[SliceMirror] = []  # Those whose slices cloudcore may filter.

    async def run(self) -> None:
        self._originals = [SliceMirror(self._cloud, self._store, ORDINARY, self._slices.ordinary)]
        mirrors = self._mirrors(self._slices.after(self._nodes.gate), self._slices.after(self._service_gate))
        await run_together(
            {
                "watch Node": self._nodes.run(),
                "watch the rows": Rounds(self._cloud, self._store, [*mirrors, *self._originals]).run(),
                "watch group slices": self._slices.run(),
                "watch the cloud link": self._cloud.run(),
            }
        )

    async def read_once(self) -> None:
        sink = StoreSink(self._store, EndpointSlice, open_gate)
        slices = SliceMirror(self._cloud, self._store, ALL_ORIGINALS, sink)
        await slices.choose_resource()
        for mirror in (*self._mirrors(open_gate, open_gate), slices):
            await mirror.relist()
        await OwnNodeReflector(self._cloud, Query(NODES), StoreSink(self._store, Node, open_gate)).relist()

    def _mirrors(self, namespace_gate: Gate, service_gate: Gate) -> list[Mirror]:
        return [
            Mirror(self._cloud, Query(NAMESPACES), StoreSink(self._store, Namespace, namespace_gate)),
            Mirror(self._cloud, Query(SERVICES), StoreSink(self._store, Service, service_gate)),
        ]

    async def _follow_slices(self, query: Query, sink: Selection) -> None:
        if query.resource is not SLICES:
            return await Rounds(self._cloud, self._store, [Mirror(self._cloud, query, sink)]).run()
        mirror = SliceMirror(self._cloud, self._store, structs.replace(query, namespace=""), sink)
        self._originals.append(mirror)
        try:
            return await Rounds(self._cloud, self._store, [mirror]).run(
                self._cloud.link.timings.watch_originals
            )
        finally:
            self._originals.remove(mirror)

    def node_reflector(self, query: Query, sink: Sink) -> Reflector:
        if query == query_by_key(NODES, ("", self._store.node_name)):
            return OwnNodeReflector(self._cloud, query, sink)
        return NodePoller(self._cloud, query, sink, self._store)

    async def _refetch(self, services: list[Key]) -> None:
        for mirror in list(self._originals):
            await mirror.refetch(services)

    @asynccontextmanager
    async def _node_gate(self, records: Iterable[Record]) -> AsyncIterator[None]:
        """The endpoints of a new group, or of a new member, must be held before they are wanted."""
        nodes = [each for each in records if isinstance(each, Node)]
        if self._store.synced and filters.joins_our_group(self._store, nodes):
            filtered = filters.filtered_services(self._store)
            await retrying(self._cloud.link, lambda: self._refetch(filtered))
        yield

    @asynccontextmanager
    async def _service_gate(self, records: Iterable[Record]) -> AsyncIterator[None]:
        """Holds back a Service that cloudcore no longer filters, until its other endpoints are fetched."""
        services, held = list(records), self._store.services
        freed = [
            s.key for s in services if filters.is_filtered(held.get(s.key)) and not filters.is_filtered(s)
        ]
        if freed:
            await self._refetch(freed)
        async with self._nodes.gate(services):
            yield
