"""Named tasks whose death is noticed."""

import asyncio
import itertools
import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

_T = TypeVar("_T")
# The step of uvloop's clock. A shorter wait may end with the clock unchanged, and its caller would spin.
_TICK_SECONDS = 0.001
_worker = threading.local()  # In a worker thread, `cancelled` and `may_write` are those of its current call.

# The handover sets it for the tasks that write. An agent that wakes from a hang may reach a write sooner than
# its cancellation does, so worker threads ask before each step.
may_write: ContextVar[Callable[[], bool]] = ContextVar("may_write", default=lambda: True)


class SupersededError(Exception):
    """Another agent writes to the kernel now."""


class TaskEndedError(RuntimeError):
    """A task that should run for ever has returned."""


async def run_together(*stages: Mapping[str, Coroutine[Any, Any, None]]) -> None:
    """Run endless jobs under their names. When one fails or returns, cancel the rest and raise.

    All start at once. The jobs of a later stage run on until those of the earlier ones have stopped.
    """
    staged = [[asyncio.create_task(job, name=name) for name, job in jobs.items()] for jobs in stages]
    async with AsyncExitStack() as stops:
        for tasks in reversed(staged):
            stops.push_async_callback(_stop, tasks)
        done, _ = await asyncio.wait(set(itertools.chain(*staged)), return_when=asyncio.FIRST_COMPLETED)
        ended = done.pop()
        ended.result()
        raise TaskEndedError(f"task {ended.get_name()!r} ended")


async def _stop(tasks: Sequence[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await _outlast(tasks)


class Wakeup:
    """Tells one loop that there is work. Calls made while it is busy merge into one."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def __call__(self, *_: object) -> None:
        self._event.set()

    async def wait(self, seconds: float | None = None) -> bool:
        """Return whether it was woken, rather than out of time."""
        if seconds and seconds > 0:
            seconds = max(seconds, _TICK_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._event.wait()
        woken = self._event.is_set()
        self._event.clear()
        return woken


async def in_thread(work: Callable[..., _T], *arguments: object) -> _T:
    """Like asyncio.to_thread, but a cancellation waits for the work: no write outlives its owner.

    Long work keeps that wait short by calling `check_cancelled` between its steps.
    """
    cancelled, allowed = threading.Event(), may_write.get()

    def call() -> _T:
        _worker.cancelled, _worker.may_write = cancelled, allowed
        try:
            if not allowed():
                raise SupersededError
            return work(*arguments)
        finally:
            del _worker.cancelled

    future = asyncio.get_running_loop().run_in_executor(None, call)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        cancelled.set()
        await _outlast([future])
        raise


def check_cancelled() -> None:
    """End the work of `in_thread` here if its caller has been cancelled. Elsewhere it does nothing."""
    if hasattr(_worker, "cancelled"):
        if _worker.cancelled.is_set():
            raise asyncio.CancelledError
        if not _worker.may_write():
            raise SupersededError


async def _outlast(futures: Sequence[asyncio.Future[Any]]) -> None:
    """Wait until all have ended. A cancellation meanwhile is raised only then, and does not reach them."""
    ended, cancelled = asyncio.gather(*futures, return_exceptions=True), None
    while not ended.done():
        try:
            await asyncio.shield(ended)
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled
