"""Keeps one kind in the store, from MetaServer's rows wherever they can be believed."""

import asyncio
import random
import time

from edgeproxy.cluster.records import Key
from edgeproxy.sources.api.errors import BadReplyError, LinkError
from edgeproxy.sources.api.framing import EventSplitter
from edgeproxy.sources.api.listing import Query, query_by_key
from edgeproxy.sources.api.reflector import GRACE_SECONDS, raise_if_error
from edgeproxy.sources.api.store_sink import StoreSink
from edgeproxy.sources.decode import Item, Resource, number_of
from edgeproxy.sources.pacing import Pacer
from edgeproxy.sources.platforms.kubeedge.cloud import Cloud
from edgeproxy.sources.platforms.kubeedge.ledger import Ledger

# A list is the only cure for a change that edgecore acknowledged and did not store.
RELIST_SECONDS = (3600, 3 * 3600)
RECOUNT_SECONDS = 1.0  # Time for an event that is on its way.

MAX_REQUESTS = 30  # Past this many, one list is quicker: edgecore sends the cloud 30 messages a second.
_MAX_DELETED = 10_000  # Past this many, a list is due, which lets the ledger forget them.
_COUNTS = 3
_WATCH_TIMEOUTS = (3600, 10**6)  # Never reached. Watches with the same one would share one registration.


class Mirror:
    def __init__(self, cloud: Cloud, resource: Resource, sink: StoreSink) -> None:
        self.resource = resource
        self._cloud, self._sink, self._health = cloud, sink, cloud.link.health
        self._ledger = Ledger(0, sink.object_keys())
        self._rows: dict[Key, int] = {}
        self._arrived = 0  # The lowest version among the rows that changed since `take_oldest_arrival`.
        self._list_at = time.monotonic() + random.uniform(*RELIST_SECONDS) if self._ledger.doubts else 0.0
        self._lock = asyncio.Lock()  # Watches overlap, and lists and GETs run beside them.

    async def prepare(self, cloud_version: int) -> None:
        """Make ready to watch. cloudcore hangs or exits on a watch of a kind that it cannot list."""
        if cloud_version < max(self._ledger.floor, *self._rows.values(), 0):  # etcd was restored.
            self._list_at = 0
        self._ledger.floor = self._ledger.floor or cloud_version
        if self._is_list_due():
            await self.relist()
        else:
            await self._cloud.count(self.resource)

    async def watch(self, opened: asyncio.Event) -> None:
        seconds, splitter, pacer = random.randint(*_WATCH_TIMEOUTS), EventSplitter(), Pacer()
        resource, parameters = self.resource, {"watch": "1", "timeoutSeconds": str(seconds)}
        async with self._cloud.link.client.request(resource.path, parameters) as reply:
            opened.set()
            async for piece in reply.body(seconds + GRACE_SECONDS):
                for event in splitter.feed(piece):
                    raise_if_error(event)
                    async with self._lock:
                        if resource is not self.resource:
                            continue  # Slices and Endpoints have swapped, and this watch is about to close.
                        if event.type == "DELETED":
                            self._row_deleted(resource.decode(event.object))
                        elif event.type in ("ADDED", "MODIFIED"):
                            await self._row_stored(self._sink.slim(resource.decode(event.object)))
                    await pacer.step()
        raise LinkError("cannot reach the API server: MetaServer has ended a watch")

    def take_oldest_arrival(self) -> int:
        """The lowest version among the rows that have changed since the last call, or 0."""
        oldest, self._arrived = self._arrived, 0
        return oldest

    async def check(self) -> None:
        """Once cloudcore has caught up: settle the doubts, and list if the cluster has other objects."""
        if self._is_list_due() or len(self._ledger.doubts) > MAX_REQUESTS:
            return await self.relist()
        for key in list(self._ledger.doubts):
            await self._settle(key)
        for _ in range(_COUNTS):
            if await self._cloud.count(self.resource) == len(self._ledger.items):
                return None
            await asyncio.sleep(RECOUNT_SECONDS)
        return await self.relist()

    async def relist(self) -> None:
        async with self._lock:
            listing = await self._cloud.read_list(Query(self.resource), self._sink.slim)
            if not listing.items:  # Every cluster has the Namespace `default`, and `kubernetes` in it.
                raise BadReplyError(f"the {self.resource.name} list is empty, so it is not believed")
            self._health.heard()
            provisional = await self._mend(listing.items)
            await self._sink.replace(listing.items.values())
            self._ledger.replace(listing.items.values(), number_of(listing.version))
            self._ledger.provisional = provisional
            self._rows = {key: version for key, version in self._rows.items() if key in listing.items}
            self._health.note_faults(self, self.resource, listing.items.values())
            self._list_at = time.monotonic() + random.uniform(*RELIST_SECONDS)

    async def _mend(self, listed: dict[Key, Item]) -> set[Key]:
        """Correct listed objects in place. Return those whose content is only provisional."""
        return set()

    async def _completed(self, item: Item) -> Item:
        """A row or a fetched object, as it should be stored."""
        return item

    def _is_list_due(self) -> bool:
        return time.monotonic() >= self._list_at or len(self._ledger.deleted) > _MAX_DELETED

    async def _settle(self, key: Key) -> None:
        """By a list, since a GET of a deleted object returns its ghost."""
        async with self._lock:
            listing = await self._cloud.read_list(query_by_key(self.resource, key), self._sink.slim)
            provisional = await self._mend(listing.items)
            if item := listing.items.get(key):
                await self._put(item)
                self._ledger.provisional |= provisional
            else:
                self._delete(Item(key, "", listing.version, None))

    async def _row_stored(self, row: Item) -> None:
        version = number_of(row.version)
        # A ghost is replayed for ever, so only an object that may exist counts as an arrival.
        if (item := self._ledger.judge(row, self._sink.records_of(row.key))) is not None:
            await self._put(await self._completed(item))
        may_exist = row.key in self._ledger.items or row.key in self._ledger.doubts
        if may_exist and self._rows.get(row.key) != version:
            self._rows[row.key], self._arrived = version, min(version, self._arrived or version)

    def _row_deleted(self, row: Item) -> None:
        known = self._ledger.items.get(row.key)
        if known is not None and known.uid == row.uid:  # Else it is an earlier object of that name.
            self._delete(row)

    async def _put(self, item: Item) -> None:
        await self._sink.put(item)
        self._ledger.put(item)
        self._health.note_fault(self, self.resource, item)

    def _delete(self, item: Item) -> None:
        self._sink.delete(item)
        self._ledger.delete(item.key, number_of(item.version))
        self._rows.pop(item.key, None)
        self._health.note_fault(self, self.resource, item, gone=True)
