"""How much a source may send. Each limit is far above what a real cluster needs."""

MIB = 1 << 20

OBJECT_BYTES = 16 * MIB  # One watch event, or one item of a list. etcd stores 1.5 MiB at most by default.
PAGE_BYTES = 1024 * MIB  # One list reply, unzipped. It is read as a stream, and never held.
LIST_ITEMS = 1_000_000  # One list, over all its pages.
LIST_PAGES = 10_000
ERROR_BYTES = 64 << 10  # What is read of a reply that is not a success.

MANIFEST_BYTES = 64 * MIB
MANIFEST_FILES = 10_000
YAML_DEPTH = 100
YAML_ALIASED_NODES = 1_000_000  # What the aliases of one file may expand to.

CNI_RESULT_BYTES = 1 * MIB
CNI_RESULT_FILES = 10_000


def size_text(size: int) -> str:
    return f"{size / MIB:g} MiB"
