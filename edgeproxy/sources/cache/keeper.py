"""Loads the cache, and keeps it close behind the store.

Only threads touch the disk, so one that hangs holds up nothing else. There is one write at a time, and
changes gather meanwhile. After a write that fails or is slow, the next compares every record.
"""

import asyncio
import hashlib
import logging
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from edgeproxy.cluster.records import KINDS, Key, Kind, Namespace, Record
from edgeproxy.runtime.config import CACHE_FILE
from edgeproxy.runtime.context import State
from edgeproxy.runtime.tasks import Wakeup
from edgeproxy.sources.cache.file import CacheFile, Changes, DiskError, Header, UnusableError
from edgeproxy.sources.freshness import Freshness
from edgeproxy.sources.timings import Timings

log = logging.getLogger("edgeproxy")

_T = TypeVar("_T")


class CacheKeeper:
    def __init__(self, context: State, freshness: Freshness, ca_file: Path | None, timings: Timings) -> None:
        self._timings = timings
        self._store, self._problems, self._freshness = context.store, context.problems, freshness
        self._file, self._ca_file = CacheFile(context.config.state_dir / CACHE_FILE), ca_file
        self._subject = str(self._file.path)
        self._wakeup = Wakeup()
        self._dirty: dict[Kind, dict[Key, Record | None]] | None = None  # None: compare every record.
        self._restamp = False  # The header's time is due to be written, even if no record has changed.
        self._reading: Future[tuple[Header, list[Record]] | None] | None = None
        self._writing: Future[bool] | None = None
        self._unusable = False  # The file is moved only by the leader, and only once it has a better one.
        self._store.observers.append(self._object_changed)
        self._store.on_synced.append(self._wakeup)
        freshness.on_lost = self._note_time

    def load(self) -> bool:
        """Say whether the store was filled. If the disk is too slow, `is_late` is set for `load_late`."""
        reading = self._reading = _in_thread(lambda: self._file.read(self._header(time.time())))
        if wait([reading], self._timings.cache_slow).done:
            return self.load_late()
        self._report("is slow to read")
        return False

    @property
    def is_late(self) -> bool:
        return self._reading is not None

    async def wait_for_late_read(self) -> None:
        if self._reading:
            await _is_done(self._reading, None)

    def load_late(self) -> bool:
        """Fill the kinds that the source has not listed meanwhile. The source must not be running."""
        reading, self._reading = self._reading, None
        self._problems.clear("CacheUnavailable", self._subject)
        try:
            found = reading and not self._store.synced and reading.result()
        except UnusableError as error:
            self._reject(str(error))
            return False
        except DiskError as error:
            self._report(f"cannot be read: {error}")
            return False
        if not found:
            return False
        (header, records), unlisted = found, set(self._store.unlisted)
        self._freshness.loaded(max(0.0, time.time() - header.current_at))  # The clock may be wrong.
        for record in records:
            if type(record).__name__ in unlisted:
                self._store.put(record)
        for kind in KINDS:
            self._store.mark_listed(kind)
        log.info("loaded %d Services from the cache", len(self._store.services))
        return True

    async def run(self) -> None:
        stopped = threading.Event()
        self._wakeup()
        try:
            while True:
                await self._wakeup.wait()
                await asyncio.sleep(self._timings.cache_gather)
                if self._store.synced:
                    works = await self._write(stopped)
                    await asyncio.sleep(self._timings.cache_rest if works else self._timings.cache_retry)
        finally:
            self._restamp |= self._freshness.current
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._timings.cache_flush):
                        if self._store.synced:
                            await self._write(stopped)
            finally:
                stopped.set()  # A write that is still waiting for the disk must not undo the next leader's.
                self._dirty = None  # Another agent may write the file before this one leads again.

    async def _write(self, stopped: threading.Event) -> bool:
        """Say whether the disk is working."""
        written, restamp = False, self._restamp
        try:
            if self._writing:  # Its caller was cancelled.
                await self._wait_for(self._writing)
            writing = self._writing = self._submit(stopped)
            await self._wait_for(writing)
            written = writing.result()
        except UnusableError as error:
            self._reject(str(error))
        except DiskError as error:
            self._report(f"cannot be written: {error}; after a restart offline it would be stale or missing")
            return False
        finally:
            if not written:
                self._dirty, self._restamp = None, self._restamp or restamp
                self._wakeup()
        if written:
            self._problems.clear("CacheUnavailable", self._subject)
            if not self._unusable:
                self._problems.clear("CacheSetAside", self._subject)
        return True

    async def _wait_for(self, writing: Future[bool]) -> None:
        if not await _is_done(writing, self._timings.cache_slow):
            self._report("is waiting for a slow disk; after a restart offline it could be stale or missing")
            self._dirty = None  # Or the keys of deleted objects would pile up for as long as it hangs.
            await _is_done(writing, None)
        self._writing = None

    def _submit(self, stopped: threading.Event) -> Future[bool]:
        """Records are immutable, so what is taken here, in one step, is a state that the store really had."""
        unusable, restamp = self._unusable, self._restamp
        whole = self._dirty is None or unusable
        changes: Changes = (
            {kind: dict(self._store.table(kind)) for kind in KINDS} if whole else self._dirty or {}
        )
        current_at = time.time() - (self._freshness.age_seconds or 0)
        self._dirty, self._restamp = {}, False

        def write() -> bool:
            if unusable and self._unusable:
                self._file.set_aside()
                self._unusable = False
            return self._file.write(self._header(current_at), changes, whole, restamp, stopped.is_set)

        return _in_thread(write)

    def _header(self, current_at: float) -> Header:
        """It reads a file."""
        return Header(self._store.node_name, _authorities(self._ca_file), current_at)

    def _report(self, cause: str) -> None:
        self._problems.report("CacheUnavailable", self._subject, f"the cache {cause}")

    def _object_changed(self, old: Record | None, new: Record | None) -> None:
        is_kube_system = isinstance(old, Namespace) and old.name == "kube-system"
        if is_kube_system and old and new and old.uid and new.uid and old.uid != new.uid:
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


def _in_thread(work: Callable[[], _T]) -> Future[_T]:
    """A daemon thread, unlike an executor's, lets the process end while it waits for the disk."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="cache", daemon=True).start()
    return future


async def _is_done(future: Future[Any], seconds: float | None) -> bool:
    """Wait for that long at most. The result, or the error, stays in the future."""
    with suppress(TimeoutError, UnusableError, DiskError):
        async with asyncio.timeout(seconds):  # Python 3.11's `wait_for` can swallow a cancellation.
            await asyncio.wrap_future(future)
    return future.done()


def _authorities(ca_file: Path | None) -> frozenset[str]:
    """A digest of each certificate. While a CA is rotated, the file holds both the old and the new."""
    try:
        bodies = re.findall(rb"BEGIN CERTIFICATE-+([^-]+)", ca_file.read_bytes()) if ca_file else []
    except OSError:
        return frozenset()
    return frozenset(hashlib.sha256(b"".join(body.split())).hexdigest()[:32] for body in bodies)
