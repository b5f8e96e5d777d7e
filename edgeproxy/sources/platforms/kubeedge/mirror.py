"""Keeps one kind in the store, from MetaServer's rows wherever they can be believed."""

import asyncio
import random

from msgspec import structs

from edgeproxy.cluster.records import Key
from edgeproxy.sources.api.budget import Share
from edgeproxy.sources.api.errors import BadReplyError, LinkError
from edgeproxy.sources.api.framing import EventSplitter
from edgeproxy.sources.api.listing import Listing
from edgeproxy.sources.api.query import Query, query_by_key
from edgeproxy.sources.api.reflector import raise_if_error
from edgeproxy.sources.api.slice_sinks import Selection
from edgeproxy.sources.api.store_sink import StoreSink
from edgeproxy.sources.decode import Item, Resource, number_of
from edgeproxy.sources.pacing import Pacer, now
from edgeproxy.sources.platforms.kubeedge.cloud import Cloud
from edgeproxy.sources.platforms.kubeedge.ledger import Ledger

MAX_REQUESTS = 30  # Past this many, one list is quicker: edgecore sends the cloud 30 messages a second.
_MAX_DELETED = 10_000  # Past this many, a list is due, which lets the ledger forget them.
_COUNTS = 3  # This many counts in a row must differ from ours before a list is made.
# No watch lasts this long. The number only makes each differ: identical ones share a listener in cloudcore.
_WATCH_TIMEOUTS = (3600, 10**6)


class Mirror:
    def __init__(self, cloud: Cloud, query: Query, sink: StoreSink | Selection) -> None:
        self._query, self._timings = query, cloud.link.timings
        self._others = 0  # How many objects of the kind the selector left out, at the last list.
        self._cloud, self._sink, self._status = cloud, sink, cloud.link.status
        self._share = Share(cloud.link.budget)
        self._unmended: Listing | None = None
        self._ledger = Ledger(0, sink.object_keys())
        self._rows: dict[Key, int] = {}  # The version of each row, as a watch last showed it.
        self._arrived = 0  # The lowest version among the rows that changed since `take_oldest_arrival`.
        cached = bool(self._ledger.doubts)
        self._list_at = now() + random.uniform(*self._timings.relist) if cached else 0.0
        self._lock = asyncio.Lock()  # Watches overlap, and lists and GETs run beside them.

    @property
    def resource(self) -> Resource:
        return self._query.resource

    @property
    def is_new(self) -> bool:
        """Whether it has neither a cache nor a list."""
        return not (self._list_at or self._ledger.listed)

    def close(self) -> None:
        self._share.replace(0)
        self._status.forget(self)

    async def list_if_due(self, cloud_version: int) -> None:
        if cloud_version < max(self._ledger.floor, *self._rows.values(), 0):  # etcd was restored.
            self._list_at, self._unmended = 0, None
        self._ledger.floor = self._ledger.floor or cloud_version
        if self._is_list_due():
            await self.choose_resource()
            await self.relist()

    async def choose_resource(self) -> bool:
        """Return whether `resource` has changed, which makes a list due. Only endpoints have a choice."""
        return False

    async def next_round(self) -> None:
        """Called before its watch is replaced."""

    async def require_watchable(self) -> None:
        await self._cloud.require_watchable(self.resource)

    async def watch(self, opened: asyncio.Event) -> None:
        seconds, splitter, pacer = random.randint(*_WATCH_TIMEOUTS), EventSplitter(), Pacer()
        resource = self.resource
        parameters = self._query.selectors() | {"watch": "1", "timeoutSeconds": str(seconds)}
        async with self._cloud.link.client.request(resource.path, parameters) as reply:
            opened.set()
            async for piece in reply.body(seconds + self._timings.watch_grace):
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
        doubts = self._doubts()
        if self._is_list_due() or len(doubts) > MAX_REQUESTS:
            return await self.relist()
        for key in doubts:
            await self._settle(key)
        for _ in range(_COUNTS):
            if await self._cloud.count(self.resource) == len(self._ledger.items) + self._others:
                return None
            await asyncio.sleep(self._timings.recount)
        return await self.relist()

    async def relist(self) -> None:
        async with self._lock:
            self._list_at = 0  # If this fails, it is taken up again before any watch brings newer objects.
            listing = self._unmended
            if listing is None or listing.query.resource is not self.resource:
                listing = await self._cloud.read_list(self._query, self._sink.slim, self._share)
            # Every cluster has the Namespace `default`, and `kubernetes` in it.
            if not (listing.items or self._query.may_be_empty):
                raise BadReplyError(f"the {self.resource.name} list is empty, so it is not believed")
            self._status.heard()
            self._unmended = listing  # Mending takes more requests, whose failure must not cost the list.
            if self._query.labels:  # The server does not count what a selector matches.
                self._others = max(0, (await self._cloud.count(self.resource) or 0) - len(listing.items))
            provisional = await self._mend(listing.items)
            self._unmended = None
            self._share.replace(listing.size)
            await self._sink.replace(listing.items.values())
            self._ledger.replace(listing.items.values(), number_of(listing.version))
            self._ledger.provisional = provisional
            self._rows = {key: version for key, version in self._rows.items() if key in listing.items}
            self._status.note_faults(self, self.resource, listing.items.values())
            self._list_at = now() + random.uniform(*self._timings.relist)

    async def _mend(self, listed: dict[Key, Item]) -> set[Key]:
        """Correct listed objects in place. Return those whose content is only provisional."""
        return set()

    async def _completed(self, item: Item) -> Item:
        """A row or a fetched object, as it should be stored."""
        return item

    def _doubts(self) -> list[Key]:
        return list(self._ledger.doubts)

    def _is_list_due(self) -> bool:
        return now() >= self._list_at or len(self._ledger.deleted) > _MAX_DELETED

    async def _settle(self, key: Key) -> None:
        """Ask the cloud about one object: by a list, as a GET of a deleted one returns its stale row."""
        async with self._lock:
            query = structs.replace(query_by_key(self.resource, key), labels=self._query.labels)
            listing = await self._cloud.read_list(query, self._sink.slim)
            provisional = await self._mend(listing.items)
            if item := listing.items.get(key):
                await self._put(item)
                self._ledger.provisional |= provisional
            else:
                self._delete(Item(key, "", listing.version, None))

    async def _row_stored(self, row: Item) -> None:
        version = number_of(row.version)
        if (item := self._ledger.judge(row, self._sink.records_of(row.key))) is not None:
            await self._put(await self._completed(item))
        # A deleted object's stale row is replayed for ever, so it does not count as an arrival.
        may_exist = row.key in self._ledger.items or row.key in self._ledger.doubts
        if may_exist and self._rows.get(row.key) != version:
            self._rows[row.key], self._arrived = version, min(version, self._arrived or version)

    def _row_deleted(self, row: Item) -> None:
        known = self._ledger.items.get(row.key)
        if known is not None and known.uid == row.uid:  # Else it is an earlier object of that name.
            self._delete(row)

    async def _put(self, item: Item) -> None:
        self._share.change(self._sink.records_of(item.key), item)
        await self._sink.put(item)
        self._ledger.put(item)
        self._status.note_fault(self, self.resource, item)

    def _delete(self, item: Item) -> None:
        self._share.change(self._sink.records_of(item.key), None)
        self._sink.delete(item)
        self._ledger.delete(item.key, number_of(item.version))
        self._rows.pop(item.key, None)
        self._status.note_fault(self, self.resource, item, gone=True)
