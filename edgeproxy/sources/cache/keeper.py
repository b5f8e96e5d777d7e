"""Loads the cache, and keeps it close behind the store."""

import asyncio
import hashlib
import logging
import re
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from edgeproxy.cluster.records import KINDS, Key, Kind, Namespace, Record
from edgeproxy.runtime.context import State
from edgeproxy.runtime.tasks import Wakeup
from edgeproxy.sources.cache.file import CacheFile, Changes, DiskError, Header, UnusableError
from edgeproxy.sources.freshness import Freshness
from edgeproxy.sources.timings import Timings

FILE_NAME = "cache.db"

log = logging.getLogger("edgeproxy")


class CacheKeeper:
    def __init__(self, context: State, freshness: Freshness, ca_file: Path | None, timings: Timings) -> None:
        self._timings = timings
        self._store, self._problems, self._freshness = context.store, context.problems, freshness
        self._file, self._ca_file = CacheFile(context.config.state_dir / FILE_NAME), ca_file
        self._subject = str(self._file.path)
        self._wakeup = Wakeup()
        self._dirty: dict[Kind, dict[Key, Record | None]] | None = None  # None: compare every record.
        self._restamp = False
        self._unusable = False  # The file is moved only by the leader, and only once it has a better one.
        self._store.observers.append(self._object_changed)
        self._store.on_synced.append(self._wakeup)
        freshness.on_lost = self._note_time

    def load(self) -> bool:
        try:
            found = self._file.read(self._header())
        except UnusableError as error:
            self._reject(str(error))
            return False
        except DiskError as error:
            self._problems.report("CacheUnavailable", self._subject, f"the cache cannot be read: {error}")
            return False
        if found is None:
            return False
        header, records = found
        self._freshness.loaded(max(0.0, time.time() - header.current_at))  # The clock may be wrong.
        for record in records:
            self._store.put(record)
        for kind in KINDS:
            self._store.mark_listed(kind)
        log.info("loaded %d Services from the cache", len(self._store.services))
        return True

    async def run(self) -> None:
        writer = ThreadPoolExecutor(1, "cache")  # One thread, so that the last write follows any in progress.
        self._wakeup()
        try:
            while True:
                await self._wakeup.wait()
                await asyncio.sleep(self._timings.cache_gather)
                if self._store.synced:
                    works = await self._write(writer)
                    await asyncio.sleep(self._timings.cache_rest if works else self._timings.cache_retry)
        finally:
            self._restamp |= self._freshness.current
            with suppress(TimeoutError):
                async with asyncio.timeout(self._timings.cache_flush):
                    if self._store.synced:
                        await self._write(writer)
            self._dirty = None  # Another agent may write the file before this one leads again.
            writer.shutdown(wait=False)

    async def _write(self, writer: ThreadPoolExecutor) -> bool:
        """Say whether the disk is working."""
        written = False
        try:
            written = await asyncio.wrap_future(self._submit(writer))
        except UnusableError as error:
            self._reject(str(error))
        except DiskError as error:
            message = (
                f"the cache cannot be written: {error}; after a restart offline it would be stale or missing"
            )
            self._problems.report("CacheUnavailable", self._subject, message)
            return False
        finally:
            if not written:
                self._dirty = None
                self._wakeup()
        if written:
            self._problems.clear("CacheUnavailable", self._subject)
            if not self._unusable:
                self._problems.clear("CacheSetAside", self._subject)
        return True

    def _submit(self, writer: ThreadPoolExecutor) -> Future[bool]:
        """Records are immutable, so what is taken here, in one step, is a state that the store really had."""
        unusable, restamp = self._unusable, self._restamp
        whole = self._dirty is None or unusable
        changes: Changes = (
            {kind: dict(self._store.table(kind)) for kind in KINDS} if whole else self._dirty or {}
        )
        header = self._header()
        self._dirty, self._restamp = {}, False

        def write() -> bool:
            if unusable and self._unusable:
                self._file.set_aside()
                self._unusable = False
            return self._file.write(header, changes, whole, restamp)

        return writer.submit(write)

    def _header(self) -> Header:
        current_at = time.time() - (self._freshness.age_seconds or 0)
        return Header(self._store.node_name, _authorities(self._ca_file), current_at)

    def _object_changed(self, old: Record | None, new: Record | None) -> None:
        if (
            isinstance(old, Namespace)
            and new
            and old.name == "kube-system"
            and "" != old.uid != new.uid != ""
        ):
            self._reject("is from another cluster, with another kube-system Namespace")
        if self._dirty is not None and (record := new or old):
            self._dirty.setdefault(type(record), {})[record.key] = new
        self._wakeup()

    def _note_time(self) -> None:
        self._restamp = True
        self._wakeup()

    def _reject(self, cause: str) -> None:
        self._unusable = True
        message = f"the cache {cause}; it is set aside, as {self._file.aside.name} once there is a new one"
        self._problems.report("CacheSetAside", self._subject, message)


def _authorities(ca_file: Path | None) -> frozenset[str]:
    """A digest of each certificate. While a CA is rotated, the file holds both the old and the new."""
    try:
        bodies = re.findall(rb"BEGIN CERTIFICATE-+([^-]+)", ca_file.read_bytes()) if ca_file else []
    except OSError:
        return frozenset()
    return frozenset(hashlib.sha256(b"".join(body.split())).hexdigest()[:32] for body in bodies)
