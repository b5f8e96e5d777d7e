"""Nodes through MetaServer. This one is watched, and the others are only listed.

A watch makes cloudcore keep a sync record of each Node that it matches. When such a Node is deleted,
cloudcore takes that for the deletion of the watching node, and drops its connection again and again.
"""

import asyncio
import time

from edgeproxy.cluster.records import EndpointSlice, Record
from edgeproxy.cluster.store import Store
from edgeproxy.sources.api.listing import Listing, Query
from edgeproxy.sources.api.reflector import Sink
from edgeproxy.sources.decode import NODES, Item, number_of
from edgeproxy.sources.platforms.edge import EdgeReflector
from edgeproxy.sources.platforms.kubeedge.cloud import Cloud

POLL_SECONDS = 45.0  # Then it waits for the next check of the cloud link, which makes about a minute.
POLL_SECONDS_PER_NODE = 15.0  # A listed Node is about 7 KB, so this bounds the cost of a large group.
MAX_POLL_SECONDS = 570.0
LEAST_POLL_SECONDS = 5.0

_MAX_STRANGERS = 10_000


class _NodeReflector(EdgeReflector):
    def __init__(self, cloud: Cloud, query: Query, sink: Sink) -> None:
        super().__init__(cloud.link, query, sink)
        self._cloud = cloud
        self._newest = 0

    async def check_history(self) -> None:
        """No watch is ever resumed, so no version needs checking."""

    async def read_list(self, query: Query) -> Listing:
        listing = await self._cloud.read_list(query, self.sink.slim)
        self._newest = number_of(listing.version)
        return listing


class OwnNodeReflector(_NodeReflector):
    """Each watch follows a list, and an event counts only if it is newer than all before it."""

    async def watch(self) -> None:
        try:
            await self._cloud.require("watch", NODES.path)
            await super().watch()
        finally:
            self.version = ""

    async def apply(self, deleted: bool, item: Item) -> None:
        if deleted or number_of(item.version) > self._newest:
            self._newest = max(self._newest, number_of(item.version))
            await super().apply(deleted, item)


class NodePoller(_NodeReflector):
    """It lists about once a minute, and sooner when endpoints first appear on a Node that is unknown."""

    def __init__(self, cloud: Cloud, query: Query, sink: Sink, store: Store) -> None:
        super().__init__(cloud, query, sink)
        self._store = store
        self._due, self._due_at = asyncio.Event(), 0.0
        self._strangers: set[str] = set()  # Unknown Nodes that have already caused a list.

    async def run(self) -> None:
        self._store.observers.append(self._object_changed)
        self._cloud.on_checked.append(self._link_checked)
        try:
            await super().run()
        finally:
            self._cloud.on_checked.remove(self._link_checked)
            self._store.observers.remove(self._object_changed)

    async def read_list(self, query: Query) -> Listing:
        self._due.clear()
        self._due_at = float("inf")
        listing = await super().read_list(query)
        pause = max(POLL_SECONDS, POLL_SECONDS_PER_NODE * len(listing.items))
        self._due_at = time.monotonic() + min(pause, MAX_POLL_SECONDS)
        return listing

    async def watch(self) -> None:
        self.link.health.watching(self)
        self.version, self._failures = "", 0
        await asyncio.sleep(LEAST_POLL_SECONDS)
        await self._due.wait()

    def _link_checked(self, online: bool) -> None:
        if not online or time.monotonic() >= self._due_at:
            self._due.set()

    def _object_changed(self, old: Record | None, new: Record | None) -> None:
        if not (isinstance(new, EndpointSlice) and self._store.synced):
            return
        before = {each.node for each in old.endpoints} if isinstance(old, EndpointSlice) else set()
        for node in {each.node for each in new.endpoints} - before - self._strangers:
            if node and not self._store.node(node) and len(self._strangers) < _MAX_STRANGERS:
                self._strangers.add(node)
                self._due.set()
