"""Which version of each object of one kind is in force, and so which of MetaServer's rows to believe. No I/O.

A row of an object that is not in force may be news, or the ghost of one that was deleted. It is news if it
is newer than `floor`, a version of the cluster from before any ghost that could be met. An older one is a
ghost if a list has said so. After a restart there is no list, only the cache: then a row that equals the
cache is believed, and any other is a doubt, for the cloud to settle.
"""

from collections.abc import Iterable

from msgspec import structs

from edgeproxy.cluster.records import EndpointSlice, Key, Record
from edgeproxy.sources.decode import Item, number_of


class Ledger:
    def __init__(self, floor: int, cached: Iterable[Key] = ()) -> None:
        self.floor = floor
        self.listed = False
        self.items: dict[Key, Item] = {}  # The objects that exist.
        self.doubts: dict[Key, Item | None] = dict.fromkeys(cached)  # Each with its row, if it has one.
        self.provisional: set[Key] = set()  # In `items` at the right version, but not with its own content.
        self.deleted: dict[Key, int] = {}  # The last version of each object that has gone since the list.

    def judge(self, row: Item, cached: tuple[Record, ...]) -> Item | None:
        """What to put in force, if anything. `cached` is what the store holds of that object."""
        version, known = number_of(row.version), self.items.get(row.key)
        if known is not None:
            if version != number_of(known.version):
                return row if version > number_of(known.version) else None
            if row.key in self.provisional:
                return row
            return wider if (wider := merged(known, row)) != known else None
        if version <= self.deleted.get(row.key, 0):
            return None
        if version > self.floor or (not self.listed and row.records == cached):
            return row
        if not self.listed:
            self.doubts[row.key] = row
        return None

    def put(self, item: Item) -> None:
        self.items[item.key] = item
        self.doubts.pop(item.key, None)
        self.provisional.discard(item.key)

    def delete(self, key: Key, version: int) -> None:
        known = self.items.pop(key, None)
        self.deleted[key] = max(version, number_of(known.version) if known else 0)
        self.doubts.pop(key, None)
        self.provisional.discard(key)

    def replace(self, items: Iterable[Item], version: int) -> None:
        """Take a complete list."""
        self.items, self.floor, self.listed = {item.key: item for item in items}, version, True
        self.doubts, self.deleted, self.provisional = {}, {}, set()


def merged(known: Item, view: Item) -> Item:
    """Two views of one version. cloudcore may have taken other endpoints out of each, and never adds one."""
    if not (known.records and view.records):
        return known if known.records or view.records is None else view
    records = {record.key: record for record in known.records}
    for record in view.records:
        old = records.setdefault(record.key, record)
        if isinstance(old, EndpointSlice) and isinstance(record, EndpointSlice) and old != record:
            endpoints = tuple(dict.fromkeys(old.endpoints + record.endpoints))
            records[record.key] = structs.replace(old, endpoints=endpoints)
    return structs.replace(known, records=tuple(records.values()))
