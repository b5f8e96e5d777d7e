"""YAML to JSON, as kubectl does it, within limits on nesting and aliases."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import msgspec
import yaml
from yaml.composer import Composer
from yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from edgeproxy.sources import limits
from edgeproxy.sources.manifests.errors import ManifestError

_Base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_Base):  # type: ignore[misc]
    """libyaml parses, but Python composes: the C composer has no limits, and holds the GIL throughout."""

    check_node, get_node = Composer.check_node, Composer.get_node
    compose_document, compose_scalar_node = Composer.compose_document, Composer.compose_scalar_node
    compose_sequence_node, compose_mapping_node = (
        Composer.compose_sequence_node,
        Composer.compose_mapping_node,
    )

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.anchors: dict[str, Node] = {}
        self._depth = self._aliased_nodes = self._aliased_bytes = 0

    def compose_node(self, parent: Node | None, index: Any) -> Node | None:
        event = self.peek_event()
        line = event.start_mark.line + 1
        self._depth += 1
        if self._depth > limits.YAML_DEPTH:
            raise ManifestError(f"it is nested more than {limits.YAML_DEPTH} deep", line)
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # YAML lets a later anchor take the name of an earlier one.
        elif event.anchor in self.anchors:
            self._count(self.anchors[event.anchor], self._depth, line)
        node = Composer.compose_node(self, parent, index)
        self._depth -= 1
        if isinstance(node, MappingNode):
            _refuse_repeated_kind(node)
        return node

    def _count(self, node: Node, depth: int, line: int) -> None:
        self._aliased_nodes += 1
        if depth > limits.YAML_DEPTH or node.end_mark is None:  # No end yet: the alias is inside its anchor.
            raise ManifestError(f"its aliases are nested more than {limits.YAML_DEPTH} deep", line)
        if self._aliased_nodes > limits.YAML_ALIASED_NODES or self._aliased_bytes > limits.MANIFEST_BYTES:
            most = f"{limits.YAML_ALIASED_NODES:,} values or {limits.size_text(limits.MANIFEST_BYTES)}"
            raise ManifestError(f"its aliases expand to more than {most}", line)
        if isinstance(node, ScalarNode):
            self._aliased_bytes += len(node.value)
            return
        for child in node.value if isinstance(node, SequenceNode) else chain.from_iterable(node.value):
            self._count(child, depth + 1, line)

    def construct_mapping(self, node: MappingNode, deep: bool = False) -> dict[str, Any]:
        self.flatten_mapping(node)
        return {str(key.value): self.construct_object(value, deep) for key, value in node.value}


def _refuse_repeated_kind(node: MappingNode) -> None:
    """Two objects run together would otherwise be read as the second alone."""
    kinds = [key for key, _ in node.value if key.value == "kind"]
    if len(kinds) > 1:
        raise ManifestError("`kind` is given twice; is a `---` missing?", kinds[1].start_mark.line + 1)


for _tag in ("timestamp", "value"):  # JSON has neither, so they stay text.
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_scalar)


def yaml_documents(data: bytes) -> Iterator[tuple[int, bytes]]:
    """The first line and the JSON of each document. Raises ManifestError."""
    line = 0
    try:
        loader = _Loader(data.replace(b"\n\xef\xbb\xbf", b"\n"))  # Files joined by `cat` keep their BOMs.
        while loader.check_node():
            node: Any = loader.get_node()
            line = node.start_mark.line + 1
            yield line, msgspec.json.encode(loader.construct_document(node))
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
