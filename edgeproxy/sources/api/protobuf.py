"""Watch events in protobuf, turned into the JSON that the decoder reads. No I/O.

The server zips lists but not watches, and an event in protobuf is half the size. Few fields are needed, so
tables of their numbers, from generated.proto in k8s.io/api, take the place of a protobuf runtime.
"""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec
from msgspec import Raw

from edgeproxy.sources import limits
from edgeproxy.sources.api.errors import BadReplyError
from edgeproxy.sources.api.framing import Event
from edgeproxy.sources.decode import NAMESPACES, NODES, SERVICES, SLICES, Resource
from edgeproxy.sources.group_slices import GROUP_SLICES

PROTOBUF = "application/vnd.kubernetes.protobuf"

_MAGIC = b"k8s\0"
_VARINT, _DELIMITED = 0, 2  # The only wire types that Kubernetes uses.

_Message: TypeAlias = dict[int, "_Field"]


class _Field(NamedTuple):
    name: str
    shape: Literal["text", "bytes", "int", "bool", "time", "map"] | _Message = "text"
    repeated: bool = False


def _many(name: str, shape: _Message | None = None) -> _Field:
    return _Field(name, shape or "text", repeated=True)


_TIME = {1: _Field("seconds", "int")}
_MAP_ENTRY = {1: _Field("key"), 2: _Field("value")}
_EVENT = {1: _Field("type"), 2: _Field("object", {1: _Field("raw", "bytes")})}
_ENVELOPE = {2: _Field("raw", "bytes")}  # runtime.Unknown
_STATUS = {3: _Field("message"), 6: _Field("code", "int")}
_METADATA = {
    1: _Field("name"),
    3: _Field("namespace"),
    5: _Field("uid"),
    6: _Field("resourceVersion"),
    8: _Field("creationTimestamp", "time"),
    9: _Field("deletionTimestamp", "time"),
    11: _Field("labels", "map"),
    12: _Field("annotations", "map"),
}
_OBJECT = {1: _Field("metadata", _METADATA)}
_NAMED = {1: _Field("name")}
_PORT = _NAMED | {2: _Field("protocol"), 3: _Field("port", "int")}
_SERVICE_SPEC = {
    1: _many("ports", _PORT | {5: _Field("nodePort", "int")}),
    3: _Field("clusterIP"),
    4: _Field("type"),
    5: _many("externalIPs"),
    7: _Field("sessionAffinity"),
    9: _many("loadBalancerSourceRanges"),
    10: _Field("externalName"),
    11: _Field("externalTrafficPolicy"),
    12: _Field("healthCheckNodePort", "int"),
    13: _Field("publishNotReadyAddresses", "bool"),
    14: _Field("sessionAffinityConfig", {1: _Field("clientIP", {1: _Field("timeoutSeconds", "int")})}),
    18: _many("clusterIPs"),
    21: _Field("loadBalancerClass"),
    22: _Field("internalTrafficPolicy"),
    23: _Field("trafficDistribution"),
}
_SERVICE_STATUS = {1: _Field("loadBalancer", {1: _many("ingress", {1: _Field("ip"), 3: _Field("ipMode")})})}
_CONDITIONS = {1: _Field("ready", "bool"), 2: _Field("serving", "bool"), 3: _Field("terminating", "bool")}
_ENDPOINT = {
    1: _many("addresses"),
    2: _Field("conditions", _CONDITIONS),
    3: _Field("hostname"),
    4: _Field("targetRef", {1: _Field("kind"), 3: _Field("name")}),
    6: _Field("nodeName"),
    8: _Field("hints", {1: _many("forZones", _NAMED), 2: _many("forNodes", _NAMED)}),
}
_NODE_SPEC = {1: _Field("podCIDR"), 5: _many("taints", {1: _Field("key")}), 7: _many("podCIDRs")}
_NODE_STATUS = {5: _many("addresses", {1: _Field("type"), 2: _Field("address")})}

MESSAGES: dict[Resource, _Message] = {
    NAMESPACES: _OBJECT,
    GROUP_SLICES: _OBJECT,
    NODES: _OBJECT | {2: _Field("spec", _NODE_SPEC), 3: _Field("status", _NODE_STATUS)},
    SERVICES: _OBJECT | {2: _Field("spec", _SERVICE_SPEC), 3: _Field("status", _SERVICE_STATUS)},
    SLICES: _OBJECT | {2: _many("endpoints", _ENDPOINT), 3: _many("ports", _PORT), 4: _Field("addressType")},
}


class FrameSplitter:
    """Each event follows its length, in four bytes."""

    def __init__(self, resource: Resource) -> None:
        self._message = MESSAGES.get(resource, _OBJECT)
        self._buffer = bytearray()

    def feed(self, piece: bytes) -> Iterator[Event]:
        self._buffer += piece
        while len(self._buffer) >= 4:
            end = 4 + int.from_bytes(self._buffer[:4])
            if end > limits.OBJECT_BYTES:
                raise BadReplyError(f"a watch event is larger than {limits.size_text(limits.OBJECT_BYTES)}")
            if end > len(self._buffer):
                return
            frame = bytes(self._buffer[4:end])
            del self._buffer[:end]
            yield self._event(frame)

    def _event(self, frame: bytes) -> Event:
        left = iter(range(limits.OBJECT_VALUES, 0, -1))  # Each field takes one.
        try:
            event = _decode(frame, _EVENT, left)
            body = _decode(event["object"]["raw"].removeprefix(_MAGIC), _ENVELOPE, left)["raw"]
            content = _decode(body, _STATUS if event["type"] == "ERROR" else self._message, left)
        except (LookupError, ValueError, OverflowError, OSError):
            raise BadReplyError("a watch event is not readable protobuf") from None
        return Event(event["type"], Raw(msgspec.json.encode(content)))


def _decode(data: bytes, message: _Message, left: Iterator[int]) -> dict[str, Any]:
    decoded: dict[str, Any] = {}
    at = 0
    while at < len(data):
        if not next(left, 0):
            raise BadReplyError(f"a watch event is made of more than {limits.OBJECT_VALUES:,} values")
        tag, at = _varint(data, at)
        number, at = _varint(data, at)  # The value itself, or its length.
        start = at
        if tag & 7 == _DELIMITED:
            at += number
        if tag & 7 not in (_VARINT, _DELIMITED) or at > len(data):
            raise ValueError("not protobuf")
        if (field := message.get(tag >> 3)) is None:
            continue
        value = _value(field, number, data[start:at], left)
        if field.shape == "map":
            decoded.setdefault(field.name, {})[value.get("key", "")] = value.get("value", "")
        elif field.repeated:
            decoded.setdefault(field.name, []).append(value)
        else:
            decoded[field.name] = value
    return decoded


def _value(field: _Field, number: int, data: bytes, left: Iterator[int]) -> Any:
    match field.shape:
        case "text":
            return data.decode(errors="replace")
        case "bool":
            return bool(number)
        case "int":
            return number
        case "bytes":
            return data
        case "map":
            return _decode(data, _MAP_ENTRY, left)
        case "time":
            return datetime.fromtimestamp(_decode(data, _TIME, left).get("seconds", 0), UTC) if data else None
        case message:
            return _decode(data, message, left)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    if (value := data[at]) < 0x80:
        return value, at + 1
    value = 0
    for count in range(10):
        value |= (data[at + count] & 0x7F) << 7 * count
        if data[at + count] < 0x80:
            return value, at + count + 1
    raise ValueError("not a varint")
