"""One file's bytes to the objects in it."""

import codecs
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Annotated, BinaryIO

import msgspec
from msgspec import Meta, Raw, Struct, structs

from edgeproxy.sources import limits
from edgeproxy.sources.decode import UNREADABLE, Item, Resource, resource_of
from edgeproxy.sources.manifests.errors import ManifestError

_MAX_LIST_DEPTH = 8
_KINDS = {
    kind.lower(): kind for kind in ("List", "Service", "EndpointSlice", "Endpoints", "Node", "Namespace")
}
_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")  # RFC 1123, as the API server asks.
_NOT_SPACE = re.compile(rb"\S")
_MALFORMED = re.compile(r"JSON is malformed: (.*) \(byte (\d+)\)")


class Entry(Struct, frozen=True):
    resource: Resource
    item: Item
    line: int  # Where its document starts. 0: the file is one JSON value.


class _Head(Struct, rename="camel"):
    api_version: str | None = None
    kind: Annotated[str, Meta(max_length=1000)] | None = None
    metadata: Raw = Raw()
    items: Raw = Raw(b"null")


_head: msgspec.json.Decoder[_Head | list[Raw] | None] = msgspec.json.Decoder(_Head | list[Raw] | None)


def read_entries(file: BinaryIO, only_json: bool) -> Iterator[Entry]:
    """Raises ManifestError or OSError, perhaps after some entries."""
    left = iter(range(limits.MANIFEST_OBJECTS, 0, -1))
    for line, value in _documents(_as_utf8(file), only_json):
        yield from _entries(value, line, left)


def _as_utf8(file: BinaryIO) -> bytes:
    """Piece by piece, since the whole as a string could take four times its size."""
    pieces = iter(partial(file.read, limits.MIB), b"")
    first, utf8 = next(pieces, b""), io.BytesIO()
    # Every value that the agent reads is ASCII, so a legacy code page spoils only comments and notes.
    for text in codecs.iterdecode(chain([first], pieces), json.detect_encoding(first), errors="replace"):
        utf8.write(text.replace("\ufeff", "").encode())  # Files joined by `cat` keep their BOMs.
        if utf8.tell() > limits.MANIFEST_BYTES:
            raise ManifestError(f"it is larger than {limits.size_text(limits.MANIFEST_BYTES)}")
    return utf8.getvalue()


def _documents(data: bytes, only_json: bool) -> Iterable[tuple[int, bytes | Raw]]:
    if only_json or re.match(rb"\s*[{\[]", data):
        try:
            return list(islice(_json_documents(data), limits.MANIFEST_OBJECTS + 1))
        except ManifestError:
            if only_json or len(data) > limits.YAML_BYTES:
                raise
    from edgeproxy.sources.manifests.yaml_reader import yaml_documents  # JSON alone never loads PyYAML.

    return yaml_documents(data)


def _json_documents(data: bytes) -> Iterator[tuple[int, Raw]]:
    """One value, or several in a row as jq writes them. The decoder's error tells where each one ends."""
    view, start, end, line = memoryview(data), 0, 0, 1
    while found := _NOT_SPACE.search(data, end):
        line, start = line + data.count(b"\n", start, found.start()), found.start()
        try:
            yield line if end else 0, msgspec.json.decode(view[start:], type=Raw)
            return
        except RecursionError:
            raise ManifestError("it is nested too deeply", line) from None
        except UNREADABLE as error:
            cause, end = "it ends too soon", len(data)
            if malformed := _MALFORMED.fullmatch(str(error)):
                cause, end = malformed[1], start + int(malformed[2])
        if cause != "trailing characters":
            raise ManifestError(f"it is not JSON: {cause}", line + data.count(b"\n", start, end))
        end -= 1
        yield line, msgspec.json.decode(view[start:end], type=Raw)


def _parsed(value: bytes | Raw, line: int) -> _Head | list[Raw] | None:
    try:
        if len(value) > limits.MIB and re.match(rb"\[", memoryview(value)):
            _count_items(value, line)
        return _head.decode(value)
    except UNREADABLE as error:
        if isinstance(error.__cause__, ManifestError):
            raise error.__cause__ from None
        raise ManifestError(f"this is not a Kubernetes object: {error}", line) from None


def _count_items(array: bytes | Raw, line: int) -> None:
    """Before a list is split, as each of its items then takes memory, however short it is."""
    left = iter(range(limits.MANIFEST_OBJECTS, 0, -1))

    class Counted(Struct):
        def __post_init__(self) -> None:
            _take_one(left, line)

    msgspec.json.decode(array, type=list[Counted])


def _take_one(left: Iterator[int], line: int) -> None:
    if not next(left, 0):
        raise ManifestError(f"it holds more than {limits.MANIFEST_OBJECTS:,} objects", line)


def _entries(
    value: bytes | Raw, line: int, left: Iterator[int], listed_as: str = "", depth: int = 0
) -> Iterator[Entry]:
    """`listed_as` is the kind that an enclosing list, such as a ServiceList, gives its items."""
    if depth > _MAX_LIST_DEPTH:
        raise ManifestError(f"lists are nested more than {_MAX_LIST_DEPTH} deep", line)
    _take_one(left, line)
    head = _parsed(value, line)
    if isinstance(head, list):
        for each in head:
            yield from _entries(each, line, left, listed_as, depth + 1)
    elif head is not None:
        kind = head.kind or listed_as
        meant = _KINDS.get(re.sub(r"\W", "", unicodedata.normalize("NFKC", kind).lower()), kind)
        if meant != kind:  # Skipped as some other kind, a typo would delete the object.
            raise ManifestError(f"kind {kind[:80]!r} is not known; write {meant}", line)
        if kind.endswith("List"):
            inner = kind.removesuffix("List")
            if not inner or resource_of(head.api_version or "", inner):
                yield from _entries(head.items, line, left, inner, depth + 1)
        elif resource := resource_of(head.api_version or "", kind):
            if excess := limits.excess_of(value):
                raise ManifestError(f"a {kind} in it is {excess}", line)
            yield Entry(resource, _with_name_checked(resource.decode(value)), line)
        elif not kind and (head.metadata or head.api_version):  # Anything else is some other tool's file.
            raise ManifestError("this is not a Kubernetes object: it has no kind", line)


def _with_name_checked(item: Item) -> Item:
    odd = next((part for part in item.key if part and not _NAME.fullmatch(part)), None)
    if odd is None or item.fault:
        return item
    return structs.replace(
        item, fault=f"Kubernetes would refuse the name {odd[:80]!r}, and it may not resolve"
    )
