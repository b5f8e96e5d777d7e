"""YAML to JSON, as kubectl does it, in bounded memory.

libyaml parses, and PyYAML reads each scalar. The values are put together here: PyYAML's own tree takes sixty
times the size of the file, and has no limit on nesting or aliases. Each item of a List becomes JSON as soon
as it ends, so only one object at a time is held as Python values.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
import yaml

from edgeproxy.sources import limits
from edgeproxy.sources.manifests.errors import ManifestError

_Loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
_TEXT = {_TAG + name for name in ("str", "timestamp", "value", "merge")}  # JSON has no such types.
_LONGEST_NUMBER = 100  # Characters. Anything longer is text: reading a number takes quadratic time.


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.line = 0  # Where the present document starts.
        self._loader = _Loader(data)
        self._anchors: dict[str, tuple[Any, int]] = {}  # Each value, with its size as JSON.
        self._values = self._anchored_values = 0  # How many are in memory.
        self._aliased_bytes = 0

    def documents(self) -> Iterator[tuple[int, bytes]]:
        while event := self._loader.get_event():
            if isinstance(event, yaml.DocumentStartEvent):
                first = self._loader.get_event()
                self.line, self._values, self._anchored_values = _line(first), 0, 0
                json = msgspec.json.encode(self._value(first, 1, is_list=True))
                self._anchors.clear()
                yield self.line, json

    def _value(self, event: Any, depth: int, is_list: bool = False) -> Any:
        """The value that begins with this event. `is_list`: if it is a sequence, it is one of objects."""
        if depth > limits.YAML_DEPTH:
            raise ManifestError(f"it is nested more than {limits.YAML_DEPTH} deep", _line(event))
        values_before = self._values
        self._count(1, event)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event)
        elif isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(depth)
        else:
            read = self._item if is_list else self._value
            value = [read(each, depth + 1) for each in self._until(yaml.SequenceEndEvent)]
        if event.anchor:  # A later anchor may take the name of an earlier one.
            self._anchors[event.anchor] = value, len(msgspec.json.encode(value))
            self._anchored_values += self._values - values_before + 1
            self._values = values_before
        return value

    def _item(self, event: Any, depth: int) -> msgspec.Raw:
        values_before = self._values
        item = msgspec.Raw(msgspec.json.encode(self._value(event, depth)))
        self._values = values_before + 1
        return item

    def _mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._until(yaml.MappingEndEvent):
            is_scalar, key = isinstance(event, yaml.ScalarEvent), self._value(event, depth + 1)
            key = event.value if is_scalar else str(key)  # As written: `on` is not "True".
            if key == "kind" and key in own:  # Two objects run together would be read as the second alone.
                raise ManifestError("`kind` is given twice; is a `---` missing?", _line(event))
            value = self._value(self._loader.get_event(), depth + 1, is_list=key == "items")
            if key == "<<" and is_scalar and event.implicit[0]:
                for each in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(each, dict):
                        raise ManifestError("it is not YAML: `<<` merges only mappings", _line(event))
                    self._count(len(each), event)
                    merged |= each
            else:
                own[key] = value
        return merged | own if merged else own

    def _scalar(self, event: Any) -> Any:
        if len(event.value) > _LONGEST_NUMBER:
            return event.value
        tag = event.tag
        if tag in (None, "!"):
            tag = self._loader.resolve(yaml.ScalarNode, event.value, event.implicit)
        if tag in _TEXT:
            return event.value
        return self._loader.construct_document(yaml.ScalarNode(tag, event.value, event.start_mark))

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise ManifestError(
                f"it is not YAML: no anchor {event.anchor[:80]!r} ends before here", _line(event)
            )
        value, size = self._anchors[event.anchor]
        self._aliased_bytes += size
        if self._aliased_bytes > limits.YAML_ALIASED_BYTES:
            most = limits.size_text(limits.YAML_ALIASED_BYTES)
            raise ManifestError(f"its aliases expand to more than {most}", _line(event))
        return value

    def _count(self, values: int, event: Any) -> None:
        self._values += values
        if self._values + self._anchored_values > limits.OBJECT_VALUES:
            raise ManifestError(
                f"an object is made of more than {limits.OBJECT_VALUES:,} values", _line(event)
            )

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := self._loader.get_event(), end):
            yield event


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def yaml_documents(data: bytes) -> Iterator[tuple[int, bytes]]:
    """The first line and the JSON of each document. Raises ManifestError."""
    if len(data) > limits.YAML_BYTES:
        raise ManifestError(f"it is larger than {limits.size_text(limits.YAML_BYTES)}; split it, or use JSON")
    line = 0
    try:
        reader = _Reader(data)
        try:
            yield from reader.documents()
        finally:
            line = reader.line
    except ManifestError:
        raise
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        cause = " ".join(filter(None, (error.problem, error.context)))
        raise ManifestError(f"it is not YAML: {cause}", mark.line + 1 if mark else line) from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise ManifestError(f"it is not YAML: {error.reason}", line) from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise ManifestError(f"a value in this document cannot be read: {error}", line) from None
