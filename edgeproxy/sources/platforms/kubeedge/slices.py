"""Endpoints through MetaServer: from slices if cloudcore may read them, and else from legacy Endpoints."""

import asyncio
import logging
from collections.abc import Collection, Container, Iterable

from msgspec import structs

from edgeproxy.cluster.records import EndpointSlice, Key
from edgeproxy.cluster.store import Store
from edgeproxy.scope.policy import API_SERVER
from edgeproxy.sources.api.query import Query, query_by_key
from edgeproxy.sources.api.slice_sinks import Selection
from edgeproxy.sources.api.slices import ORDINARY
from edgeproxy.sources.api.store_sink import StoreSink, object_key
from edgeproxy.sources.decode import ENDPOINTS, SLICES, Item, Resource, number_of
from edgeproxy.sources.group_slices import is_per_group
from edgeproxy.sources.platforms.kubeedge import filters
from edgeproxy.sources.platforms.kubeedge.cloud import Cloud, DeniedError, NotRelayedError
from edgeproxy.sources.platforms.kubeedge.ledger import Ledger
from edgeproxy.sources.platforms.kubeedge.mirror import MAX_REQUESTS, Mirror

_GETS_AT_ONCE = 4  # Enough for edgecore's 30 messages a second, and few enough to cross a thin link in time.
# Once cut off, edgecore stays offline for 30 s. This many GETs take less, so a check after them sees it.
_GETS_BETWEEN_CHECKS = 60

log = logging.getLogger("edgeproxy")


class SliceMirror(Mirror):
    def __init__(self, cloud: Cloud, store: Store, query: Query, sink: StoreSink | Selection) -> None:
        self._store, self._slices = store, query
        was_legacy = not query.may_be_empty and any(object_key(key) != key for key in store.slices)
        super().__init__(cloud, Query(ENDPOINTS) if was_legacy else query, sink)
        # An empty default/kubernetes marks a cache of the first release, in which slices may still be
        # filtered for a group that this node has left.
        self._must_refetch = any(not each.endpoints for each in store.slices_of(API_SERVER))

    async def require_watchable(self) -> None:
        if await self.choose_resource():  # It chooses slices only if they are watchable.
            await self.relist()
        if self.resource is ENDPOINTS or self._slices.may_be_empty:
            await super().require_watchable()

    async def choose_resource(self) -> bool:
        if self._slices.may_be_empty:
            return False  # Endpoints stand in only for the ordinary slices, and then for the others too.
        chosen, why = SLICES, "cloudcore may read them"
        try:
            await self._cloud.require_watchable(SLICES)
        except (DeniedError, NotRelayedError) as error:
            if isinstance(error, NotRelayedError) and self.resource is SLICES and self._store.slices:
                raise  # One slow reply must not swap slices that work.
            chosen, why = ENDPOINTS, str(error)
        if chosen is self.resource:
            return False
        log.warning("endpoints now come from %s objects: %s", chosen.name, why)
        async with self._lock:
            self._query = self._slices if chosen is SLICES else Query(ENDPOINTS)
            self._ledger, self._list_at, self._others = Ledger(0), 0, 0
        return True

    async def next_round(self) -> None:
        if self.resource is ENDPOINTS and await self.choose_resource():
            await self.relist()

    async def check(self) -> None:
        await super().check()
        if self._must_refetch:
            await self.refetch(filters.filtered_services(self._store))
            self._must_refetch = False
        async with self._lock:  # cloudcore has caught up, and still has not pushed these.
            await self._fetch(list(self._ledger.provisional))

    async def refetch(self, services: Iterable[Key]) -> None:
        """Fetch these Services' endpoints again, since cloudcore now filters them otherwise."""
        async with self._lock:
            keys = set(services)
            if self.resource is SLICES:
                keys = self._slices_of(keys)
            await self._fetch(keys)

    def _slices_of(self, services: Container[Key]) -> set[Key]:
        held = (each for key in self._sink.object_keys() for each in self._sink.records_of(key))
        return {each.key for each in held if isinstance(each, EndpointSlice) and each.service_key in services}

    def _doubts(self) -> list[Key]:
        """No replay shows that a slice has left the selector, as those of a per-group Service will have."""
        labelled = {key for key, each in self._store.services.items() if is_per_group(each)}
        leaving = self._slices_of(labelled) if labelled and self._query == ORDINARY else ()
        return list({*super()._doubts(), *leaving})

    async def _fetch(self, keys: Collection[Key]) -> None:
        for key, fetched in (await self._get_all(self.resource, keys)).items():
            if item := self._ledger.judge(fetched, ()) if key in self._ledger.items else fetched:
                await self._put(await self._completed(item))

    async def _get_all(self, resource: Resource, keys: Collection[Key]) -> dict[Key, Item]:
        found: dict[Key, Item] = {}
        ordered, slots = list(keys), asyncio.Semaphore(_GETS_AT_ONCE)

        async def get(key: Key) -> None:
            async with slots:
                if item := await self._cloud.get(resource, key):
                    found[key] = self._sink.slim(item)

        for start in range(0, len(ordered), _GETS_BETWEEN_CHECKS):
            try:
                async with asyncio.TaskGroup() as tasks:
                    for key in ordered[start : start + _GETS_BETWEEN_CHECKS]:
                        tasks.create_task(get(key), name=f"get {'/'.join(key)}")
            except ExceptionGroup as group:
                raise group.exceptions[0] from None
            await self._cloud.version()
        if len(found) < len(ordered):
            await self._cloud.require("get", resource.path)
        return found

    async def _completed(self, item: Item) -> Item:
        """No pod can reach the 127.0.0.1 of default/kubernetes. Its Endpoints have the true addresses."""
        if self.resource is not SLICES or item.key != API_SERVER or not filters.may_be_damaged(item):
            return item
        legacy = await self._cloud.read_list(query_by_key(ENDPOINTS, API_SERVER), self._sink.slim)
        whole = filters.with_endpoints_of(item, legacy.items.get(API_SERVER))
        return whole or structs.replace(item, records=None, fault="")

    async def _row_stored(self, row: Item) -> None:
        known = self._ledger.items.get(row.key)
        is_completed = known and known.records and row.key == API_SERVER and known.version == row.version
        await super()._row_stored(known if known and is_completed else row)

    async def _mend(self, listed: dict[Key, Item]) -> set[Key]:
        if self.resource is not SLICES:
            return set()
        damaged = set()
        for key, item in listed.items():
            if key == API_SERVER:
                listed[key] = await self._completed(item)
            elif filters.may_be_damaged(item):
                if copy := self._undamaged_copy(item):
                    listed[key] = copy
                else:
                    damaged.add(key)
        provisional = {}
        if len(damaged) > MAX_REQUESTS:
            legacy = await self._cloud.read_list(Query(ENDPOINTS), self._sink.slim)
            provisional = filters.from_legacy(damaged, listed, legacy.items)
        fetched = await self._get_all(SLICES, damaged - provisional.keys())
        for key in damaged - provisional.keys():
            if key in fetched and number_of(fetched[key].version) >= number_of(listed[key].version):
                listed[key] = fetched[key]
            else:  # It has just been deleted, or the watch will bring it.
                provisional[key] = structs.replace(listed[key], records=None, fault="")
        listed |= provisional
        return set(provisional)

    def _undamaged_copy(self, listed: Item) -> Item | None:
        """None for a filtered Service: its version does not say which group a copy was filtered for."""
        record, ledger = filters.slice_of(listed), self._ledger
        if record is None or listed.key in ledger.provisional:
            return None
        if filters.is_filtered(self._store.services.get(record.service_key)):
            return None
        copies = (ledger.items.get(listed.key), ledger.doubts.get(listed.key))
        return next((each for each in copies if each and each.version == listed.version), None)
