"""The cache's format: one SQLite file with a row for each record. Every call blocks.

SQLite's rollback journal makes each write atomic through a power loss. It suits better than a write-ahead
log, which cannot be read from a read-only disk. A row is a record's JSON under zlib, whose checksum finds
the damage that SQLite itself would not. A release may add a field with a default, and keep the version.
"""

import os
import sqlite3
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from sys import intern
from typing import TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import force_setattr

from edgeproxy.cluster.records import KINDS, EndpointSlice, Key, Kind, Node, Record, Service
from edgeproxy.sources import limits
from edgeproxy.sources.convert import NOTHING, shared
from edgeproxy.sources.decode import UNREADABLE

FORMAT_VERSION = 1

Changes: TypeAlias = Mapping[Kind, Mapping[Key, Record | None]]  # None: deleted.

_SCHEMA = (
    "CREATE TABLE header (body BLOB NOT NULL, records INTEGER NOT NULL)",
    "CREATE TABLE records (kind TEXT, namespace TEXT, name TEXT, body BLOB NOT NULL,"
    " PRIMARY KEY (kind, namespace, name)) WITHOUT ROWID",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_ROW = "kind = ? AND namespace = ? AND name = ?"
_LOCK_SECONDS = 5  # In an upgrade, one agent reads while the other writes.
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_DECODERS = {kind.__name__: msgspec.json.Decoder(kind) for kind in KINDS}


class Header(Struct, frozen=True):
    node_name: str
    authorities: frozenset[str]  # Digests of the cluster's CA certificates. Empty if they are not known.
    current_at: float  # Unix time at which the records were last known to be current.


class UnusableError(Exception):
    """The file is of no use to this agent. The message completes "the cache ..."."""


class DiskError(Exception):
    """The file may be sound, but the disk will not do what is asked."""


class CacheFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.aside = path.with_name(path.name + ".set-aside")

    def read(self, expected: Header) -> tuple[Header, list[Record]] | None:
        """None if there is no cache."""
        with self._opened(create=False) as database:
            if database is None or not (header := _header(database, expected)):
                return None
            (count,) = database.execute("SELECT records FROM header").fetchone()
            rows = database.execute("SELECT kind, body FROM records")
            records = [_interned(_DECODERS[kind].decode(_unpacked(body))) for kind, body in rows]
            if len(records) != count or database.execute("PRAGMA quick_check").fetchone() != ("ok",):
                raise UnusableError("is damaged")
            return header, records

    def write(
        self,
        header: Header,
        changes: Changes,
        whole: bool,
        restamp: bool,
        too_late: Callable[[], bool] = bool,
    ) -> bool:
        """Write only what differs; `restamp` writes the header even if nothing does.

        `whole` says that `changes` has every record. If it has not and the file is gone, return False.
        Likewise if it is `too_late` once the file's lock is held.
        """
        with self._opened(create=True) as database:
            assert database is not None
            if too_late():
                return False
            if not _header(database, header):
                if not whole:
                    return False
                restamp = True
                for statement in _SCHEMA:
                    database.execute(statement)
            for kind, records in changes.items():
                _write_kind(database, kind.__name__, records, whole)
            if restamp or database.total_changes:
                database.execute("DELETE FROM header")
                database.execute("INSERT INTO header SELECT ?, count(*) FROM records", (_packed(header),))
            database.execute("COMMIT")
            return True

    def set_aside(self) -> None:
        """One copy is kept, for whoever wants to see what was wrong."""
        try:
            self.path.with_name(self.path.name + "-journal").unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                self.path.replace(self.aside)
        except OSError as error:
            raise DiskError(error.strerror) from None

    @contextmanager
    def _opened(self, create: bool) -> Iterator[sqlite3.Connection | None]:
        try:
            if create:
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                if not self.path.exists():
                    os.close(os.open(self.path, os.O_CREAT, 0o600))
                elif self.path.stat().st_mode & 0o077:
                    self.path.chmod(0o600)  # The journal takes the file's mode.
            elif not self.path.exists():
                yield None
                return
            with closing(sqlite3.connect(self.path, _LOCK_SECONDS, isolation_level=None)) as database:
                for pragma in ("journal_mode = TRUNCATE", "synchronous = FULL", "cache_size = -512"):
                    database.execute(f"PRAGMA {pragma}")
                database.execute("BEGIN IMMEDIATE" if create else "BEGIN")
                yield database
        except OSError as error:
            raise DiskError(error.strerror) from None
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF in _DAMAGE:
                raise UnusableError("is damaged") from None
            raise DiskError(str(error)) from None
        except (*UNREADABLE, zlib.error, KeyError, TypeError):
            raise UnusableError("is damaged") from None


def _header(database: sqlite3.Connection, expected: Header) -> Header | None:
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version == 0 and not database.execute("SELECT 1 FROM sqlite_master").fetchone():
        return None  # The first write never finished.
    if version > FORMAT_VERSION:
        raise UnusableError(f"is from a newer release (format {version}; this one reads {FORMAT_VERSION})")
    (body,) = database.execute("SELECT body FROM header").fetchone()
    header = msgspec.json.decode(_unpacked(body), type=Header)
    if header.node_name != expected.node_name:
        raise UnusableError(f"is from another node, {header.node_name}")
    if header.authorities and expected.authorities and header.authorities.isdisjoint(expected.authorities):
        raise UnusableError("is from another cluster, with another CA")
    return header


def _write_kind(
    database: sqlite3.Connection, kind: str, records: Mapping[Key, Record | None], whole: bool
) -> None:
    if whole:
        stored = database.execute("SELECT namespace, name FROM records WHERE kind = ?", (kind,))
        gone = [(kind, *key) for key in stored if key not in records]
        database.executemany(f"DELETE FROM records WHERE {_ROW}", gone)
    for key, record in records.items():
        if record is None:
            database.execute(f"DELETE FROM records WHERE {_ROW}", (kind, *key))
            continue
        row = database.execute(f"SELECT body FROM records WHERE {_ROW}", (kind, *key)).fetchone()
        if row is None or _unpacked(row[0]) != msgspec.json.encode(record):
            database.execute("REPLACE INTO records VALUES (?, ?, ?, ?)", (kind, *key, _packed(record)))


def _packed(value: Struct) -> bytes:
    return zlib.compress(msgspec.json.encode(value), 1)


def _unpacked(body: bytes) -> bytes:
    inflater = zlib.decompressobj()
    json = inflater.decompress(body, limits.CACHE_ROW_BYTES)
    if not inflater.eof:  # It is cut short, or too large. Only its end has the checksum.
        raise UnusableError("is damaged")
    return json


def _interned(record: Record) -> Record:
    """Share what repeats, as `convert` does. Nobody else holds the record yet, so it may still change."""
    if isinstance(record, Service | EndpointSlice):
        force_setattr(record, "namespace", intern(record.namespace))
        force_setattr(record, "ports", shared(tuple(record.ports)))
    if isinstance(record, Service):
        for name in ("type", "created", "traffic_distribution"):
            force_setattr(record, name, intern(getattr(record, name)))
        force_setattr(record, "labels", record.labels or NOTHING)
        force_setattr(record, "annotations", record.annotations or NOTHING)
    elif isinstance(record, EndpointSlice):
        force_setattr(record, "group", intern(record.group))
        for endpoint in record.endpoints:
            force_setattr(endpoint, "node", intern(endpoint.node))
            if endpoint.zone_hints or endpoint.node_hints:
                force_setattr(endpoint, "zone_hints", shared(endpoint.zone_hints))
                force_setattr(endpoint, "node_hints", shared(endpoint.node_hints))
    elif isinstance(record, Node):
        force_setattr(record, "labels", {intern(key): intern(value) for key, value in record.labels.items()})
    return record
