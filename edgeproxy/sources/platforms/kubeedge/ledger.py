"""Which of MetaServer's rows to believe, for one kind of object. No I/O.

The row of a known object counts if its version is newer. The row of an unknown object is either a new object,
or left over from a deleted one: MetaServer keeps those for ever. `floor` tells them apart. It is the
cluster's version at the last list or, before any list, at the agent's start.

    newer than the floor            A new object.
    older, and a list lacked it     Left over.
    older, with no list so far      Believed if it equals the cache. Otherwise it is a doubt: the Mirror
                                    asks the cloud about it, as about any cached object that has no row.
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
