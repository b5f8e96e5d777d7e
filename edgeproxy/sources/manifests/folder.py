"""The last good content of each manifest file. It blocks, so the agent calls it in a thread."""

import os
from pathlib import Path

from msgspec import Struct, structs

from edgeproxy.cluster.records import KINDS, Key, Kind, Record
from edgeproxy.runtime.problems import ObjectRef
from edgeproxy.sources import limits
from edgeproxy.sources.file_watch import Stamp, stamp_of
from edgeproxy.sources.manifests.documents import Entry, read_entries
from edgeproxy.sources.manifests.errors import ManifestError
from edgeproxy.sources.manifests.implied import Tables, add_implied

_SUFFIXES = (".yaml", ".yml", ".json")


class Listing(Struct, frozen=True):
    folders: list[Path]
    files: dict[Path, Stamp | None]  # None: it is there, but cannot be examined.


class Content(Struct, frozen=True):
    changes: list[tuple[Kind, Key, Record | None]]  # None: deleted.
    faults: dict[tuple[str, str], str]  # (reason, subject): message


class _File(Struct):
    stamp: Stamp | None = None
    entries: list[Entry] | None = None  # None until it has been read well once.
    fault: str = ""
    memory: int = 0  # What the entries take.
    lacked: int = 0  # If it was refused for want of memory: the least that it needs.


def list_files(root: Path) -> Listing:
    """Raises OSError or ManifestError: a folder that cannot be listed is not an empty one."""
    if not root.is_dir():
        return Listing([root.parent], {root: stamp_of(root)})
    listing = Listing([], {})
    for folder, subfolders, file_names in os.walk(root, onerror=_reraise):
        # Hidden names are editors' drafts, or the inner copies of a mounted ConfigMap.
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        listing.folders.append(Path(folder))
        for name in sorted(file_names):
            if name.lower().endswith(_SUFFIXES) and not name.startswith("."):
                path = Path(folder, name)
                listing.files[path] = stamp_of(path) if path.is_file() else None
        if len(listing.files) + len(listing.folders) > limits.MANIFEST_FILES:
            raise ManifestError(f"it holds more than {limits.MANIFEST_FILES:,} manifests and folders")
    return listing


def _reraise(error: OSError) -> None:
    raise error


class Folder:
    def __init__(self, node_name: str, memory_limit: int) -> None:
        self._node_name, self._most = node_name, limits.scaled(limits.MANIFEST_STATE_BYTES, memory_limit)
        self._files: dict[Path, _File] = {}
        self._opened = False

    def read(self, listing: Listing, before: Tables) -> Content:
        """`before` is what is in force now: at first, what the cache held."""
        self._files = {path: self._files.get(path) or _File(entries=self._unread()) for path in listing.files}
        self._opened = True
        free = self._most - sum(file.memory for file in self._files.values())
        # Files that lacked room come last, as the others may have made some.
        for path, file in sorted(self._files.items(), key=lambda each: each[1].lacked > 0):
            stamp, room = listing.files[path], free + file.memory
            if stamp is None or stamp != file.stamp or 0 < file.lacked <= room:
                _reread(path, stamp, file, room, self._most)
                free = room - file.memory
        content = Content([], {})
        tables: Tables = {kind: {} for kind in KINDS}
        if any(file.entries is None and file.fault for file in self._files.values()):
            # A file has been broken since before this start. Any cached object may have come from it.
            for kind in KINDS:
                tables[kind].update(before[kind])
        unusable = self._merge(tables, content, before)
        add_implied(tables, unusable, self._node_name, before)
        for kind in KINDS:
            for key, record in tables[kind].items():
                if before[kind].get(key) != record:
                    content.changes.append((kind, key, record))
        for kind in reversed(KINDS):
            content.changes.extend((kind, key, None) for key in before[kind].keys() - tables[kind].keys())
        return content

    def _unread(self) -> list[Entry] | None:
        """The cache may hold objects from a file that was there at the start, but not from a later one."""
        return [] if self._opened else None

    def _merge(self, tables: Tables, content: Content, before: Tables) -> set[tuple[Kind, Key]]:
        unusable: set[tuple[Kind, Key]] = set()
        origins: dict[tuple[str, Key], tuple[str, Entry]] = {}
        for path, file in self._files.items():
            if file.fault:
                content.faults["BadManifest", str(path)] = f"{file.fault}; any earlier content stays in force"
            for entry in file.entries or ():
                name, item = entry.resource.name, entry.item
                place = f"{path}, line {entry.line}" if entry.line else str(path)
                subject = str(ObjectRef(name, item.key[0], item.key[1] or "without a name"))
                if item.fault:
                    content.faults["BadObject", subject] = f"in {place}: {item.fault}"
                if (twin := origins.get((name, item.key))) and twin[1].item.records != item.records:
                    content.faults["DuplicateObject", subject] = (
                        f"the one in {place} replaces that in {twin[0]}"
                    )
                origins[name, item.key] = place, entry
        for _, entry in origins.values():
            kind, key, records = entry.resource.kind, entry.item.key, entry.item.records
            if records is None:
                unusable.add((kind, key))
                records = (before[kind][key],) if key in before[kind] else ()
            tables[kind].update((record.key, record) for record in records)
        return unusable


def _reread(path: Path, stamp: Stamp | None, file: _File, room: int, most: int) -> None:
    """`room` is the memory that the file's objects may take, of the `most` for all files."""
    file.stamp, file.fault, file.lacked = stamp, "", 0
    earlier = {(each.resource, each.item.key): each.item.records for each in file.entries or ()}
    entries, memory = [], 0
    try:
        if stamp is None:
            raise ManifestError("it is not a regular file, or it is a link to nothing")
        with path.open("rb") as opened:  # It may be another file than the one that was stamped.
            if (size := os.fstat(opened.fileno()).st_size) > limits.MANIFEST_BYTES:
                raise ManifestError(f"it is larger than {limits.size_text(limits.MANIFEST_BYTES)}")
            if not size and file.entries:
                # `kubectl get ... > file` leaves it so while it waits, and for good if it fails.
                raise ManifestError("it is empty, as if half written; delete it to remove its objects")
            for entry in read_entries(opened, only_json=path.suffix.lower() == ".json"):
                entries.append(_or_earlier(entry, earlier.get((entry.resource, entry.item.key))))
                if (memory := memory + entries[-1].item.memory) > room:
                    file.lacked, limit = memory, f"{limits.size_text(most)}; raise --memory-limit"
                    raise ManifestError(f"with it, the manifests' objects would take more than {limit}")
    except (OSError, ManifestError) as error:
        file.fault = getattr(error, "strerror", None) or str(error)
        return
    file.entries, file.memory = entries, memory


def _or_earlier(entry: Entry, records: tuple[Record, ...] | None) -> Entry:
    """Earlier records stand in for unusable ones, and for equal ones, as the store holds them already."""
    if records is None or entry.item.records not in (None, records):
        return entry
    return structs.replace(entry, item=structs.replace(entry.item, records=records))
