"""The cluster's objects as last heard, and which Services each of them touches."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping
from operator import attrgetter
from typing import Any, TypeAlias, TypeVar

from edgeproxy.cluster.records import KINDS, EndpointSlice, Key, Kind, Namespace, Node, Record, Service

Observer: TypeAlias = Callable[[Record | None, Record | None], None]  # (old, new)

_Index = TypeVar("_Index")
_NAME = attrgetter("name")


class StoreReader:
    """What every part but the sources gets. Observers only mark work."""

    def __init__(self, node_name: str) -> None:
        self.node_name = node_name
        self._tables: dict[Kind, dict[Key, Any]] = {kind: {} for kind in KINDS}
        self.services: Mapping[Key, Service] = self._tables[Service]
        self.slices: Mapping[Key, EndpointSlice] = self._tables[EndpointSlice]
        self.nodes: Mapping[Key, Node] = self._tables[Node]
        self.namespaces: Mapping[Key, Namespace] = self._tables[Namespace]
        self.observers: list[Observer] = []
        self.on_synced: list[Callable[[], None]] = []
        self._unlisted = set(KINDS)
        self._slices_by_service: dict[Key, tuple[EndpointSlice, ...]] = {}
        self._slices_by_node: dict[str, set[Key]] = {}
        self._services_by_namespace: dict[str, set[Key]] = {}

    @property
    def synced(self) -> bool:
        """Whether every kind has been listed. Nothing may be applied before that."""
        return not self._unlisted

    @property
    def unlisted(self) -> list[str]:
        return sorted(kind.__name__ for kind in self._unlisted)

    @property
    def own_node(self) -> Node | None:
        return self.node(self.node_name)

    def node(self, name: str) -> Node | None:
        return self.nodes.get(("", name))

    def namespace(self, name: str) -> Namespace | None:
        return self.namespaces.get(("", name))

    def table(self, kind: Kind) -> Mapping[Key, Record]:
        return self._tables[kind]

    def slices_of(self, service: Key) -> tuple[EndpointSlice, ...]:
        """Ordered by name, so that no decision depends on the order of arrival."""
        return self._slices_by_service.get(service, ())

    def slices_on_node(self, name: str) -> Collection[Key]:
        return self._slices_by_node.get(name, ())

    def services_on_node(self, name: str) -> set[Key]:
        return {self.slices[key].service_key for key in self.slices_on_node(name)}

    def services_in_namespace(self, name: str) -> set[Key]:
        return set(self._services_by_namespace.get(name, ()))


class Store(StoreReader):
    def put(self, record: Record) -> None:
        table, key = self._tables[type(record)], record.key
        old = table.get(key)
        if old != record:
            table[key] = record
            self._changed(key, old, record)

    def delete(self, kind: Kind, key: Key, uid: str = "") -> None:
        """A `uid` other than the stored one means an older object of that name, and is ignored."""
        table = self._tables[kind]
        old = table.get(key)
        if old is None or (uid and old.uid and uid != old.uid):
            return
        if kind is Node and old.name == self.node_name:
            return  # Without its labels this node would leave its group, and its traffic with it.
        del table[key]
        self._changed(key, old, None)

    def mark_listed(self, kind: Kind) -> None:
        if kind in self._unlisted:
            self._unlisted.remove(kind)
            if self.synced:
                for callback in self.on_synced:
                    callback()

    def _changed(self, key: Key, old: Record | None, new: Record | None) -> None:
        if isinstance(old, EndpointSlice):
            self._unindex_slice(key, old)
        elif isinstance(old, Service):
            _discard(self._services_by_namespace, old.namespace, key)
        if isinstance(new, EndpointSlice):
            self._index_slice(key, new)
        elif isinstance(new, Service):
            self._services_by_namespace.setdefault(new.namespace, set()).add(key)
        for observer in self.observers:
            observer(old, new)

    def _index_slice(self, key: Key, added: EndpointSlice) -> None:
        siblings = self.slices_of(added.service_key)
        at = bisect_left(siblings, added.name, key=_NAME)
        self._slices_by_service[added.service_key] = (*siblings[:at], added, *siblings[at:])
        for node in {endpoint.node for endpoint in added.endpoints}:
            self._slices_by_node.setdefault(node, set()).add(key)

    def _unindex_slice(self, key: Key, removed: EndpointSlice) -> None:
        siblings = self._slices_by_service.pop(removed.service_key)
        at = bisect_left(siblings, removed.name, key=_NAME)
        if rest := siblings[:at] + siblings[at + 1 :]:
            self._slices_by_service[removed.service_key] = rest
        for node in {endpoint.node for endpoint in removed.endpoints}:
            _discard(self._slices_by_node, node, key)


def _discard(index: dict[_Index, set[Key]], under: _Index, key: Key) -> None:
    index[under].discard(key)
    if not index[under]:
        del index[under]
