"""One file's bytes to the objects in it."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator

import msgspec
from msgspec import Raw, Struct, structs

from edgeproxy.sources.decode import UNREADABLE, Item, Resource, resource_of
from edgeproxy.sources.manifests.errors import ManifestError

_MAX_LIST_DEPTH = 8
_KINDS = {
    kind.lower(): kind for kind in ("List", "Service", "EndpointSlice", "Endpoints", "Node", "Namespace")
}
_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")  # RFC 1123, as the API server asks.
_BETWEEN_JSON = re.compile(r"[\s\ufeff]*")


class Entry(Struct, frozen=True):
    resource: Resource
    item: Item
    line: int  # Where its document starts. 0: the file is one JSON value.


class _Head(Struct, rename="camel"):
    api_version: str | None = None
    kind: str | None = None
    metadata: Raw = Raw()
    items: Raw = Raw(b"null")


def read_entries(data: bytes, only_json: bool) -> list[Entry]:
    """Raises ManifestError."""
    # Every value that the agent reads is ASCII, so a legacy code page spoils only comments and notes.
    data = data.decode(json.detect_encoding(data), errors="replace").encode()
    return [entry for line, value in _documents(data, only_json) for entry in _entries(value, line)]


def _documents(data: bytes, only_json: bool) -> Iterable[tuple[int, bytes | Raw]]:
    if only_json or re.match(rb"\s*[{\[]", data):
        try:
            return [(0, msgspec.json.decode(data, type=Raw))]
        except UNREADABLE:
            pass
        try:
            return list(_json_stream(data.decode()))
        except ManifestError:
            if only_json:
                raise
    from edgeproxy.sources.manifests.yaml_reader import yaml_documents  # JSON alone never loads PyYAML.

    return yaml_documents(data)


def _json_stream(text: str) -> Iterator[tuple[int, bytes]]:
    """One value after another, as jq writes them. This slower reader also knows the line of a mistake."""
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while (gap := _BETWEEN_JSON.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            end = decoder.raw_decode(text, start)[1]
        except json.JSONDecodeError as error:
            raise ManifestError(f"it is not JSON: {error.msg}", error.lineno) from None
        except (RecursionError, ValueError):
            raise ManifestError("it is nested too deeply, or holds an endless number", line) from None
        yield line, text[start:end].encode()


def _entries(value: bytes | Raw, line: int, listed_as: str = "", depth: int = 0) -> Iterator[Entry]:
    """`listed_as` is the kind that an enclosing list, such as a ServiceList, gives its items."""
    if depth > _MAX_LIST_DEPTH:
        raise ManifestError(f"lists are nested more than {_MAX_LIST_DEPTH} deep", line)
    try:
        head = msgspec.json.decode(value, type=_Head | list[Raw] | None)
    except UNREADABLE as error:
        raise ManifestError(f"this is not a Kubernetes object: {error}", line) from None
    if isinstance(head, list):
        for each in head:
            yield from _entries(each, line, listed_as, depth + 1)
    elif head is not None:
        kind = head.kind or listed_as
        meant = _KINDS.get(re.sub(r"\W", "", unicodedata.normalize("NFKC", kind).lower()), kind)
        if meant != kind:  # Skipped as some other kind, a typo would delete the object.
            raise ManifestError(f"kind {kind[:80]!r} is not known; write {meant}", line)
        if kind.endswith("List"):
            inner = kind.removesuffix("List")
            if not inner or resource_of(head.api_version or "", inner):
                yield from _entries(head.items, line, inner, depth + 1)
        elif resource := resource_of(head.api_version or "", kind):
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
