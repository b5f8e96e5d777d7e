"""One object's JSON to records. It never raises for bad input: one bad object spoils only itself."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec import Raw, Struct

from edgeproxy.cluster.records import EndpointSlice, Key, Kind, Namespace, Node, Record, Service
from edgeproxy.sources import convert, limits, wire

UNREADABLE = (ValueError, RecursionError, msgspec.MsgspecError)  # All that msgspec raises for bad JSON.

_LEAST_BYTES = 900  # An Item, its key, and the report of its fault.
_identified = msgspec.json.Decoder(wire.Identified)


class Item(Struct, frozen=True, gc=False):
    """One API object."""

    key: Key  # The name is "" if not even that could be read.
    uid: str
    version: str
    records: tuple[Record, ...] | None  # None: it is unusable, and its last good version stays.
    fault: str = ""

    @property
    def memory(self) -> int:
        """An estimate, in bytes. Even an object that gives no record takes some."""
        text = sum(map(len, (*self.key, self.uid, self.version, self.fault)))
        return max(limits.memory_for(self.records), _LEAST_BYTES + text)


class Resource:
    """A kind of API object, and the kind of record that it becomes."""

    def __init__(
        self,
        name: str,
        path: str,
        kind: Kind,
        shape: type[wire.Object],
        to_records: Callable[[Any, list[str]], tuple[Record, ...]],
    ) -> None:
        self.name, self.path, self.kind = name, path, kind
        self._namespaced = kind in (Service, EndpointSlice)
        self._decoder = msgspec.json.Decoder(shape, strict=False)  # Not strict: people write port: "80".
        self._to_records = to_records

    def decode(self, data: bytes | Raw) -> Item:
        skipped: list[str] = []
        try:
            source = self._decoder.decode(data)
            if not source.metadata.name:
                raise ValueError("it has no metadata.name")
            records = self._to_records(source, skipped)
        except UNREADABLE as error:
            return self._item(identity_of(data), None, f"{error}; any earlier version stays in force")
        more = f", with {len(skipped) - 1} more" if len(skipped) > 1 else ""
        return self._item(source.metadata, records, f"{skipped[0]}; it is left out{more}" if skipped else "")

    def _item(self, meta: wire.Identity, records: tuple[Record, ...] | None, fault: str) -> Item:
        key = ((meta.namespace or "default") if self._namespaced else "", meta.name or "")
        return Item(key, meta.uid or "", meta.resource_version or "", records, fault)


def number_of(version: str | None) -> int:
    """Versions are etcd revisions (KEP 5504). 0 stands for one that cannot be compared."""
    return int(version) if version and version.isascii() and version.isdecimal() and len(version) < 30 else 0


def identity_of(data: bytes | Raw) -> wire.Identity:
    try:
        return _identified.decode(data).metadata
    except UNREADABLE:
        return wire.Identity()


NAMESPACES = Resource("Namespace", "/api/v1/namespaces", Namespace, wire.Object, convert.namespace)
NODES = Resource("Node", "/api/v1/nodes", Node, wire.Node, convert.node)
SERVICES = Resource("Service", "/api/v1/services", Service, wire.Service, convert.service)
SLICES = Resource(
    "EndpointSlice",
    "/apis/discovery.k8s.io/v1/endpointslices",
    EndpointSlice,
    wire.EndpointSlice,
    convert.endpoint_slice,
)
ENDPOINTS = Resource(
    "Endpoints", "/api/v1/endpoints", EndpointSlice, wire.Endpoints, convert.legacy_endpoints
)

_BY_NAME = {each.name: each for each in (NAMESPACES, NODES, SERVICES, SLICES, ENDPOINTS)}


def resource_of(api_version: str, kind: str) -> Resource | None:
    """None for any other kind, and for a namesake from another API group, such as Knative's Service."""
    return _BY_NAME.get(kind) if api_version.rpartition("/")[0] in ("", "discovery.k8s.io") else None


def record_from_manifest(manifest: Mapping[str, Any]) -> Record | None:
    """None for an object that gives no record. Raises ValueError for an unusable one."""
    resource = resource_of(manifest.get("apiVersion", ""), manifest.get("kind", ""))
    if resource is None:
        return None
    item = resource.decode(msgspec.json.encode(manifest))
    if item.records is None:
        raise ValueError(f"{resource.name} {item.key[1]}: {item.fault}")
    return item.records[0] if item.records else None
