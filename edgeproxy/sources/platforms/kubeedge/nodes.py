"""Nodes through MetaServer. This one is watched, and the others are only listed.

A watch makes cloudcore keep a sync record of each Node that it matches. When such a Node is deleted,
cloudcore takes that for the deletion of the watching node, and drops its connection again and again.
"""

import asyncio

from edgeproxy.cluster.records import EndpointSlice, Node, Record
from edgeproxy.cluster.store import Store
from edgeproxy.sources.api.listing import Listing
from edgeproxy.sources.api.node_queries import queries_for_changes
from edgeproxy.sources.api.query import Query
from edgeproxy.sources.api.reflector import Sink
from edgeproxy.sources.decode import NODES, Item, number_of
from edgeproxy.sources.pacing import now
from edgeproxy.sources.platforms.edge import EdgeReflector
from edgeproxy.sources.platforms.kubeedge.cloud import Cloud

_MAX_UNKNOWN = 10_000


class _NodeReflector(EdgeReflector):
    def __init__(self, cloud: Cloud, query: Query, sink: Sink) -> None:
        super().__init__(cloud.link, query, sink)
        self._cloud = cloud
        self._newest = 0

    async def check_history(self) -> None:
        """No watch is ever resumed, so no version needs checking."""

    async def read_list(self, query: Query) -> Listing:
        listing = await self._cloud.read_list(query, self.sink.slim, self._share)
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
    """It asks each minute whether a Node has joined or left, and lists them all if so, or every few minutes.

    It asks at once when endpoints first appear on a Node that is unknown.
    """

    def __init__(self, cloud: Cloud, query: Query, sink: Sink, store: Store) -> None:
        super().__init__(cloud, query, sink)
        self._store = store
        self._members: list[Node] = []
        self._due, self._poll_at, self._list_at = asyncio.Event(), 0.0, 0.0
        self._unknown: set[str] = set()  # Unknown Nodes that have already caused a poll.

    async def run(self) -> None:
        self._store.observers.append(self._object_changed)
        self._cloud.on_checked.append(self._link_checked)
        try:
            await super().run()
        finally:
            self._cloud.on_checked.remove(self._link_checked)
            self._store.observers.remove(self._object_changed)

    async def read_list(self, query: Query) -> Listing:
        listing = await super().read_list(query)
        records = (record for item in listing.items.values() for record in item.records or ())
        self._members = [record for record in records if isinstance(record, Node)]
        least, most = self.timings.node_list
        self._list_at = now() + min(max(least, self.timings.node_list_per_node * len(self._members)), most)
        return listing

    async def watch(self) -> None:
        """Return when a list is due."""
        self.link.status.watching(self)
        self.version, self._failures = "", 0
        while True:
            self._poll_at = now() + self.timings.node_poll
            await asyncio.sleep(self.timings.least_node_poll)
            await self._due.wait()
            self._due.clear()
            self._poll_at = float("inf")
            if now() >= self._list_at:
                return
            for query in queries_for_changes(self.query, self._members):
                if (await self._cloud.read_list(query, self.sink.slim)).items:
                    return

    def _link_checked(self, online: bool) -> None:
        if not online or now() >= self._poll_at:
            self._due.set()

    def _object_changed(self, old: Record | None, new: Record | None) -> None:
        if not (isinstance(new, EndpointSlice) and self._store.synced):
            return
        before = {each.node for each in old.endpoints} if isinstance(old, EndpointSlice) else set()
        for node in {each.node for each in new.endpoints} - before - self._unknown:
            if node and not self._store.node(node) and len(self._unknown) < _MAX_UNKNOWN:
                self._unknown.add(node)
                self._due.set()
