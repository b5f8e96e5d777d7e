"""How much a source may send. All that is within these limits fits the chart's 256 MiB. No I/O."""

import msgspec

from edgeproxy.cluster.records import Node, Record

MIB = 1 << 20
CHART_MIB = 256

# All objects together, as `memory_for` estimates them. That is 50,000 Services of two endpoints each, or
# 10,000 Services and 250,000 endpoints.
STATE_BYTES = 168 * MIB

# One object: a watch event, an item of a list, or a manifest. etcd stores 1.5 MiB at most by default.
OBJECT_BYTES = 8 * MIB
OBJECT_VALUES = 400_000  # Bytes alone bound nothing: the three of `{},` take a hundred once decoded.

LIST_PAGES = 10_000
ERROR_BYTES = 64 << 10  # What is read of a reply that is not a success.

# Manifests get less than STATE_BYTES: a whole file is in memory too, beside its old objects and its new.
MANIFEST_STATE_BYTES = 64 * MIB
MANIFEST_FILES = 10_000
MANIFEST_OBJECTS = 100_000  # In one file, of any kind.
MANIFEST_BYTES = 64 * MIB
YAML_BYTES = 16 * MIB  # YAML takes a second of CPU for each MiB or two.
YAML_DEPTH = 100
YAML_ALIASED_BYTES = 16 * MIB  # What the aliases of one file may expand to, as JSON.

CACHE_ROW_BYTES = 32 * MIB  # Unzipped. No object within the limits above makes a larger record.

CNI_RESULT_BYTES = 1 * MIB
CNI_RESULT_FILES = 10_000

_BYTES_PER_FIELD, _BYTES_PER_LABEL = 40, 100  # Fitted to the agent's measured memory.


def scaled(size: int, memory_limit: int) -> int:
    """STATE_BYTES and MANIFEST_STATE_BYTES grow with a `--memory-limit`, in MiB, above the chart's."""
    return size // MIB * max(memory_limit, CHART_MIB) // CHART_MIB * MIB


def size_text(size: int) -> str:
    return f"{size / MIB:g} MiB"


def values_in(json: bytes | bytearray) -> int:
    """At most this many. Punctuation inside strings counts too."""
    return json.count(b",") + json.count(b"{") + json.count(b"[")


def excess_of(json: bytes | bytearray | msgspec.Raw) -> str:
    """How one object passes its limits, to follow "it is". Empty if it does not."""
    if len(json) > OBJECT_BYTES:
        return f"larger than {size_text(OBJECT_BYTES)}"
    if len(json) > OBJECT_VALUES and values_in(bytes(json)) > OBJECT_VALUES:
        return f"made of more than {OBJECT_VALUES:,} values"
    return ""


def memory_for(records: tuple[Record, ...] | None) -> int:
    """An estimate of the bytes that these records take, with what the agent derives from them."""
    json = msgspec.json.encode(records or ())
    labels = len(records[0].labels) if records and isinstance(records[0], Node) else 0
    return len(json) + _BYTES_PER_FIELD * json.count(b",") + _BYTES_PER_LABEL * labels
