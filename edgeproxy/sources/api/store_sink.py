"""Where a reflector of Services, slices or Namespaces puts what it hears."""

from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import TypeAlias

from msgspec import structs

from edgeproxy.cluster.records import EndpointSlice, Key, Kind, Record
from edgeproxy.cluster.store import Store
from edgeproxy.sources.decode import Item
from edgeproxy.sources.pacing import Pacer

# Wraps the storing of records, and may delay it until what they depend on is in the store.
Gate: TypeAlias = Callable[[Iterable[Record]], AbstractAsyncContextManager[None]]


def open_gate(_: Iterable[Record]) -> AbstractAsyncContextManager[None]:
    return nullcontext()


def object_key(key: Key) -> Key:
    """Of the API object that a record came from. The records of a legacy Endpoints are named NAME/PART."""
    return key[0], key[1].partition("/")[0]


class StoreSink:
    def __init__(self, store: Store, kind: Kind, gate: Gate) -> None:
        self._store, self._kind, self._gate = store, kind, gate
        self._table = store.table(kind)

    def object_keys(self) -> set[Key]:
        return set(map(object_key, self._keys()))

    def records_of(self, key: Key) -> tuple[Record, ...]:
        return tuple(self._table[each] for each in sorted(self._held_for(key)) if each in self._table)

    def slim(self, item: Item) -> Item:
        held = self._table.get(item.key)
        return structs.replace(item, records=(held,)) if held and item.records == (held,) else item

    async def replace(self, items: Collection[Item]) -> None:
        pacer, gone = Pacer(), self._keys()
        async with self._gate(record for item in items for record in item.records or ()):
            for item in items:
                if item.records is None:
                    gone.difference_update(self._held_for(item.key))
                for record in item.records or ():
                    gone.discard(record.key)
                    self._store.put(record)
                await pacer.step()
            for key in gone:
                self._remove(key)
                await pacer.step()
            self._mark_listed()

    async def put(self, item: Item) -> None:
        if item.records is None:
            return
        async with self._gate(item.records):
            for record in item.records:
                self._store.put(record)
            for key in self._held_for(item.key) - {record.key for record in item.records}:
                self._remove(key)

    def delete(self, item: Item) -> None:
        for key in self._held_for(item.key):
            self._remove(key, item.uid)

    def _keys(self) -> set[Key]:
        return set(self._table)

    def _remove(self, key: Key, uid: str = "") -> None:
        self._store.delete(self._kind, key, uid)

    def _mark_listed(self) -> None:
        self._store.mark_listed(self._kind)

    def _held_for(self, key: Key) -> set[Key]:
        """The keys of the records that one object became: several, for a legacy Endpoints."""
        if self._kind is not EndpointSlice:
            return {key}
        return {key, *(each.key for each in self._store.slices_of(key) if "/" in each.name)}
