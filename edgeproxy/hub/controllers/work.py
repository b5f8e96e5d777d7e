"""The loop that every controller runs: keys to reconcile, one worker for each at a time, and retries."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from edgeproxy.admin.exposition import Metric
from edgeproxy.cluster.records import Key
from edgeproxy.hub.kube.client import ApiError
from edgeproxy.hub.kube.mirror import Mirror
from edgeproxy.runtime.tasks import run_together

EVERYTHING: Key = ("", "")  # The only key of a controller that plans for the whole cluster at once.
PARALLEL_WRITES = 8  # For one key.
RECHECK_SECONDS = 10.0  # For an obstacle whose end no watch would show.
_BACKOFF_SECONDS = (0.1, 30.0)

log = logging.getLogger("edgeproxy.hub")

_T = TypeVar("_T")


class Progress(NamedTuple):
    passes: int
    failures: int
    pending: int  # Keys that were marked, and have had no good pass since.
    pending_seconds: float  # The age of the oldest.


class Controller:
    """A key waits at most once, so the queue is bounded by the number of objects."""

    name: str
    workers = 1

    def __init__(self, mirrors: Sequence[Mirror]) -> None:
        self.mirrors = mirrors
        self._queue: asyncio.Queue[Key] = asyncio.Queue()
        self._waiting: set[Key] = set()
        self._active: set[Key] = set()
        self._backoff: dict[Key, float] = {}
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._pending_since: dict[Key, float] = {}
        self._passes = self._failures = 0

    async def reconcile(self, key: Key) -> None:
        """If this raises, the key is tried again later."""
        raise NotImplementedError

    def metrics(self) -> Iterable[Metric]:
        """Beyond its progress. Their names begin with `hub_`."""
        return ()

    def progress(self) -> Progress:
        now = asyncio.get_running_loop().time()
        oldest = min(self._pending_since.values(), default=now)
        return Progress(self._passes, self._failures, len(self._pending_since), now - oldest)

    def mark(self, key: Key) -> None:
        if key not in self._waiting:
            self._waiting.add(key)
            self._pending_since.setdefault(key, asyncio.get_running_loop().time())
            if key not in self._active:
                self._queue.put_nowait(key)

    def mark_later(self, key: Key, seconds: float = RECHECK_SECONDS) -> None:
        self._cancel_timer(key)
        self._timers[key] = asyncio.get_running_loop().call_later(seconds, self.mark, key)

    async def run(self) -> None:
        for mirror in self.mirrors:
            if mirror.needed.is_set():
                await mirror.listed.wait()  # What has not been listed would look deleted.
        log.info("the %s controller has started", self.name)
        try:
            await run_together({f"{self.name} {number}": self._work() for number in range(self.workers)})
        finally:
            for key in list(self._timers):
                self._cancel_timer(key)

    async def _work(self) -> None:
        while True:
            key = await self._queue.get()
            self._waiting.remove(key)
            self._active.add(key)
            self._cancel_timer(key)
            delay = self._backoff.pop(key, _BACKOFF_SECONDS[0])
            began = asyncio.get_running_loop().time()
            self._passes += 1
            try:
                await self.reconcile(key)
            except Exception as error:  # Even a bug that one object brings out must hold up no other.
                stale = isinstance(error, ApiError) and error.status in (404, 409) and delay < 1
                subject = f"{self.name} {'/'.join(key).strip('/')}".strip()
                level, unexpected = (
                    logging.DEBUG if stale else logging.WARNING,
                    not isinstance(error, ApiError),
                )
                log.log(level, "%s: %s; trying again", subject, error, exc_info=unexpected)
                self._backoff[key] = min(delay * 2, _BACKOFF_SECONDS[1])
                self.mark_later(key, delay)
                self._failures += not stale
            else:
                if key in self._waiting:
                    self._pending_since[key] = began
                else:
                    del self._pending_since[key]
            self._active.remove(key)
            if key in self._waiting:
                self._queue.put_nowait(key)
            await asyncio.sleep(0)  # A long queue of keys with nothing to write must not starve the Lease.

    def _cancel_timer(self, key: Key) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()


class Batch:
    """Tries every write, whatever becomes of the others. Leaving the block raises the first failure."""

    def __init__(self) -> None:
        self._failures: list[ApiError] = []

    @property
    def outdated(self) -> bool:
        """Whether some object had changed since the plan was made."""
        return any(error.status == 409 for error in self._failures)

    async def each(self, items: Iterable[_T], write: Callable[[_T], Awaitable[None]]) -> None:
        remaining = list(items)[::-1]

        async def drain() -> None:
            while remaining:
                try:
                    await write(remaining.pop())
                except ApiError as error:
                    self._failures.append(error)

        async with asyncio.TaskGroup() as group:
            for _ in range(min(len(remaining), PARALLEL_WRITES)):
                group.create_task(drain(), name="write")

    def __enter__(self) -> "Batch":
        return self

    def __exit__(self, raised: object, *_: object) -> None:
        if self._failures and not raised:
            raise self._failures[0]
