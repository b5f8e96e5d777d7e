"""Where the three watches on slices put what they hear. `slices.py` explains them."""

from collections.abc import Callable, Collection

from msgspec import structs

from edgeproxy.cluster.records import EndpointSlice, Key, Record
from edgeproxy.cluster.store import Store
from edgeproxy.sources.api.store_sink import StoreSink, open_gate
from edgeproxy.sources.decode import Item
from edgeproxy.sources.group_slices import is_per_group, is_stand_in, stand_in_for


class OrdinarySlices(StoreSink):
    """They go straight to the store. A slice that gets the label looks deleted, so a stand-in outlives it."""

    def __init__(self, store: Store, on_listed: Callable[[], None]) -> None:
        super().__init__(store, EndpointSlice, open_gate)
        self.listed = store.synced
        self.legacy = any("/" in name for _, name in store.slices)  # Endpoints objects, which are all read.
        self._on_listed = on_listed

    async def replace(self, items: Collection[Item]) -> None:
        legacy = any("/" in record.name for item in items for record in item.records or ())
        self.legacy &= legacy
        await super().replace(items)
        self.listed, self.legacy = True, legacy
        self._on_listed()

    def _keys(self) -> set[Key]:
        return {key for key in self._table if not is_stand_in(key[1])}

    def _remove(self, key: Key, uid: str = "") -> None:
        old = self._store.slices.get(key)
        super()._remove(key, uid)
        if old is None or key in self._table or self.legacy:
            return
        # The controller deletes a slice only after its pods have stopped being ready, or with its Service.
        suspect = "/" not in old.name and any(each.ready for each in old.endpoints)
        if (service := self._store.services.get(old.service_key)) and (suspect or is_per_group(service)):
            self._store.put(stand_in_for(old))

    def _mark_listed(self) -> None:
        """That waits for the other two watches."""


class Selection:
    """The slices that one query matches, kept apart from the store."""

    def __init__(self, changed: Callable[[Key | None], None]) -> None:
        """`changed` is told the Service whose slices have changed, or None after a list."""
        self.listed = False
        self._changed = changed
        self._slices: dict[Key, EndpointSlice] = {}
        self._by_service: dict[Key, dict[Key, EndpointSlice]] = {}

    def of(self, service: Key) -> Collection[EndpointSlice]:
        return self._by_service.get(service, {}).values()

    def object_keys(self) -> set[Key]:
        return set(self._slices)

    def records_of(self, key: Key) -> tuple[Record, ...]:
        return (self._slices[key],) if key in self._slices else ()

    def slim(self, item: Item) -> Item:
        held = self.records_of(item.key)
        return structs.replace(item, records=held) if item.records == held else item

    async def replace(self, items: Collection[Item]) -> None:
        for key in self._slices.keys() - {item.key for item in items}:
            self._set(key, None)
        for item in items:
            await self.put(item)
        self.listed = True
        self._changed(None)

    async def put(self, item: Item) -> None:
        if item.records is not None:
            self._set(
                item.key, next((each for each in item.records if isinstance(each, EndpointSlice)), None)
            )

    def delete(self, item: Item) -> None:
        if (held := self._slices.get(item.key)) and item.uid in ("", held.uid):
            self._set(item.key, None)

    def _set(self, key: Key, new: EndpointSlice | None) -> None:
        if old := self._slices.pop(key, None):
            del self._by_service[old.service_key][key]
            if not self._by_service[old.service_key]:
                del self._by_service[old.service_key]
            self._changed(old.service_key)
        if new:
            self._slices[key] = self._by_service.setdefault(new.service_key, {})[key] = new
            self._changed(new.service_key)
