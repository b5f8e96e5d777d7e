"""Keeps the store equal to what an API server holds."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

import msgspec

from edgeproxy.runtime.context import State
from edgeproxy.runtime.errors import FatalError
from edgeproxy.runtime.tasks import run_together
from edgeproxy.sources import limits
from edgeproxy.sources.api.access import access_for
from edgeproxy.sources.api.budget import Budget
from edgeproxy.sources.api.client import Client
from edgeproxy.sources.api.errors import SourceError, StatusError
from edgeproxy.sources.api.history import History
from edgeproxy.sources.api.kubeconfig import KubeconfigAccess
from edgeproxy.sources.api.node_rows import NodeRowReflector
from edgeproxy.sources.api.nodes import NodeWatches
from edgeproxy.sources.api.own_node import OwnRowReflector
from edgeproxy.sources.api.query import Query
from edgeproxy.sources.api.reflector import Link, Reflector, Sink, retrying
from edgeproxy.sources.api.slices import ALL_ORIGINALS, ORDINARY, SliceWatches
from edgeproxy.sources.api.store_sink import Gate, StoreSink, open_gate
from edgeproxy.sources.api.sync_status import SyncStatus
from edgeproxy.sources.decode import NAMESPACES, NODES, SERVICES
from edgeproxy.sources.freshness import Freshness
from edgeproxy.sources.platforms.detection import KUBEEDGE, KUBERNETES, OPENYURT, detect_platform
from edgeproxy.sources.platforms.edge import CloudLink
from edgeproxy.sources.platforms.openyurt import YurtHubReflector
from edgeproxy.sources.timings import Timings

if TYPE_CHECKING:
    from edgeproxy.sources.lookup import NodeLookup
    from edgeproxy.sources.platforms.kubeedge.source import MetaServerSource

_CREATE_SECONDS = 10


class ApiSource:
    lookup: "NodeLookup | None" = None

    def __init__(
        self, context: State, freshness: Freshness, timings: Timings, taints_wanted: asyncio.Event
    ) -> None:
        self._context, self._freshness, self._taints_wanted = context, freshness, taints_wanted
        config, path = context.config.source, context.config.source.kubeconfig
        self._access = KubeconfigAccess(path, timings.kubeconfig_reload) if path else access_for(config)
        self.description = self._access.description
        self.ca_file = self._access.ca_file
        self.platform = config.platform
        status = SyncStatus(context, freshness, self.description)
        budget = Budget(context.config.source.memory_limit)
        self._link = Link(Client(self._access, timings), status, History(), budget, timings)

    async def run(self) -> None:
        try:
            await retrying(self._link, self._detect_platform)
            if self.platform == KUBEEDGE:
                source = self._meta_server()
                return await run_together(
                    {"MetaServer": source.run(), **self._lookups(source.node_reflector)}
                )
            slices = SliceWatches(self._context, self._link, lambda *what: self._watch(*what).run())
            rows = self.platform == KUBERNETES
            nodes = NodeWatches(
                self._context, self._link.status, self._watch, rows, slices.gate, self._taints_wanted
            )
            gate = slices.after(nodes.gate)
            jobs = {f"watch {r.name}": self._reflector(Query(r), gate).run() for r in (NAMESPACES, SERVICES)}
            jobs["watch EndpointSlice"] = self._watch(ORDINARY, slices.ordinary).run()
            jobs["watch group slices"] = slices.run()
            if self.platform == OPENYURT:
                jobs["watch the cloud link"] = CloudLink(self._link).run()
            await run_together({"watch Node": nodes.run(), **jobs, **self._lookups(self._watch)})
        finally:
            self._link.client.close()

    async def read_once(self) -> None:
        try:
            await self._detect_platform()
            if self.platform == KUBEEDGE:
                return await self._meta_server().read_once()
            for query in (*map(Query, (NAMESPACES, NODES, SERVICES)), ALL_ORIGINALS):
                await self._reflector(query, open_gate).relist()
        except SourceError as error:
            raise FatalError(f"{self.description}: {error}") from None
        finally:
            self._link.client.close()

    async def create(self, path: str, body: object) -> bool:
        if not self._freshness.current:
            return False  # Offline, YurtHub would say that it had worked.
        try:
            async with (
                asyncio.timeout(_CREATE_SECONDS),
                self._link.client.request(path, {}, post=msgspec.json.encode(body)) as reply,
            ):
                await self._link.client.read_some(reply, limits.ERROR_BYTES)
        except (SourceError, TimeoutError):
            return False
        return True

    async def patch(self, path: str, body: object) -> str:
        client, content = self._link.client, msgspec.json.encode(body)
        try:
            async with client.request(path, {}, post=content, method="PATCH") as reply:
                await client.read_some(reply, limits.OBJECT_BYTES)
        except StatusError as error:
            return f"the API server answers {error.code}: {error.message[:300]}"
        except SourceError as error:
            return str(error)
        return ""

    def _lookups(self, reflector: Callable[[Query, Sink], Reflector]) -> dict[str, Coroutine[Any, Any, None]]:
        if not self.lookup:
            return {}
        from edgeproxy.sources.api.lookups import serve_lookup

        name = self._context.config.node_name
        return {"look up Nodes": serve_lookup(self.lookup, name, self._link.status, reflector)}

    async def _detect_platform(self) -> None:
        self.platform = await detect_platform(self._link.client, self.platform)

    def _meta_server(self) -> "MetaServerSource":
        """Imported only on KubeEdge: memory and start time are tight."""
        from edgeproxy.sources.platforms.kubeedge.source import MetaServerSource

        return MetaServerSource(self._context, self._link)

    def _watch(self, query: Query, sink: Sink) -> Reflector:
        if self.platform == OPENYURT:
            return YurtHubReflector(self._link, query, sink)
        if query.pinned_labels is not None:
            return OwnRowReflector(self._link, query, sink, self._context.config.node_name)
        return (NodeRowReflector if query.rows else Reflector)(self._link, query, sink)

    def _reflector(self, query: Query, gate: Gate) -> Reflector:
        return self._watch(query, StoreSink(self._context.store, query.resource.kind, gate))
