"""A group slice: the endpoints of one Service that one group can need, as the hub writes them. No I/O.

It is an EndpointSlice with no endpoints, and with its content in an annotation. CoreDNS answers reverse
lookups from every slice, and fails on an address in one that names no Service. KubeEdge rewrites the
endpoints of listed slices. And one object holds all families and ports, so that a change is atomic.
"""

from collections.abc import Iterable
from typing import Any, TypeAlias

import msgspec
from msgspec import Struct, structs

from edgeproxy.cluster import names
from edgeproxy.cluster.records import Endpoint, EndpointSlice, Family, Service, SlicePort
from edgeproxy.scope.coverage import Coverage
from edgeproxy.sources import convert, limits, wire
from edgeproxy.sources.decode import SLICES, Resource

Shape: TypeAlias = tuple[Family, tuple[SlicePort, ...], str]  # A slice's family, ports and group.

_MARK = ":"  # No object's name has it.
_ORIGINAL = ":original"


class GroupSlice(EndpointSlice, frozen=True, gc=False):
    """The store gets its parts, and never the slice itself."""

    coverage: Coverage = Coverage("", "")
    parts: tuple[EndpointSlice, ...] | None = None  # None: the group must read the originals.


class _Part(wire.EndpointSlice):
    metadata: wire.Metadata = msgspec.field(default_factory=wire.Metadata)


class _Content(Struct):
    covers: Coverage
    slices: list[_Part] | None = None


def is_per_group(service: Service) -> bool:
    return service.labels.get(names.SLICES) == names.PER_GROUP


def is_stand_in(name: str) -> bool:
    """Whether a record stands in for slices that the watch on ordinary ones does not bring."""
    return _MARK in name


def is_original(name: str) -> bool:
    return name.endswith(_ORIGINAL)


def stand_in_for(original: EndpointSlice) -> EndpointSlice:
    return structs.replace(original, name=original.name.replace("/", _MARK) + _ORIGINAL)


def encode(coverage: Coverage, entries: Iterable[tuple[Shape, Endpoint]], why_whole: str = "") -> str:
    """The annotation. Its slices have the API's own fields, less those at their defaults."""
    if why_whole:
        return msgspec.json.encode({"covers": coverage, "readOriginals": why_whole}).decode()
    by_shape: dict[Shape, set[Endpoint]] = {}
    for shape, endpoint in entries:
        by_shape.setdefault(shape, set()).add(endpoint)
    slices = [
        ({"metadata": {"labels": {names.SLICE_GROUP: group}}} if group else {})
        | {
            "addressType": f"IPv{family}",
            "ports": ports,
            "endpoints": sorted(map(_as_in_the_api, by_shape[family, ports, group]), key=msgspec.json.encode),
        }
        for family, ports, group in sorted(by_shape, key=msgspec.json.encode)
    ]
    return msgspec.json.encode({"covers": coverage, "slices": slices}).decode()


def _as_in_the_api(endpoint: Endpoint) -> dict[str, Any]:
    conditions = {name: False for name in ("ready", "serving") if not getattr(endpoint, name)}
    hints = {"forZones": endpoint.zone_hints, "forNodes": endpoint.node_hints}
    fields = {
        "addresses": [endpoint.address],
        "nodeName": endpoint.node,
        "hostname": endpoint.hostname,
        "targetRef": endpoint.pod and {"kind": "Pod", "name": endpoint.pod},
        "conditions": conditions | ({"terminating": True} if endpoint.terminating else {}),
        "hints": {key: [{"name": name} for name in hinted] for key, hinted in hints.items() if hinted},
    }
    return {key: value for key, value in fields.items() if value}


def _decode(source: wire.Object, skipped: list[str]) -> tuple[GroupSlice]:
    """One that cannot be read sends the group to the originals: its last good version would grow stale."""
    meta = source.metadata
    namespace, service = meta.namespace or "default", (meta.labels or {}).get(names.FOR_SERVICE) or ""
    unusable = GroupSlice(namespace, meta.name or "", meta.uid or "", service)
    text = ((meta.annotations or {}).get(names.GROUP_ENDPOINTS) or "").encode()
    parts: list[EndpointSlice] = []
    try:
        if excess := limits.excess_of(text):
            raise ValueError(f"it is {excess}")
        content = msgspec.json.decode(text, type=_Content)
        for index, part in enumerate(content.slices or ()):
            part.metadata.namespace, part.metadata.name = namespace, f"{meta.name}{_MARK}{index}"
            part.metadata.labels = (part.metadata.labels or {}) | {names.SERVICE_NAME: service}
            parts += convert.endpoint_slice(part, skipped)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        skipped.insert(0, f"annotation {names.GROUP_ENDPOINTS} cannot be read ({error})")
        return (unusable,)
    found = None if content.slices is None else tuple(parts)
    return (structs.replace(unusable, coverage=content.covers, parts=found),)


GROUP_SLICES = Resource(SLICES.name, SLICES.path, EndpointSlice, wire.Object, _decode)
