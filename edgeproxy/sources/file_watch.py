"""Waiting for files to change, at no cost while they do not."""

import asyncio
import ctypes
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from edgeproxy.runtime.tasks import Wakeup

Stamp: TypeAlias = tuple[int, int, int]

# From inotify(7): ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE, DELETE, DELETE_SELF and MOVE_SELF.
_EVENTS = 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200 | 0x400 | 0x800
_SETTLE_SECONDS = 0.03  # An editor saves in several steps, and the file is gone between two of them.

_libc = ctypes.CDLL(None)


def stamp_of(path: Path) -> Stamp:
    """It differs whenever the content may. Raises OSError."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


class FileWatch:
    def __enter__(self) -> "FileWatch":
        self._changed = Wakeup()
        self._inotify: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._inotify >= 0:  # Otherwise only polling finds a change.
            asyncio.get_running_loop().add_reader(self._inotify, self._drain)
        return self

    def __exit__(self, *_: object) -> None:
        if self._inotify >= 0:
            asyncio.get_running_loop().remove_reader(self._inotify)
            os.close(self._inotify)

    def add(self, folders: Iterable[Path]) -> None:
        """Call it before reading them. A folder that is missing, or already watched, does no harm."""
        for folder in folders:
            _libc.inotify_add_watch(self._inotify, os.fsencode(folder), _EVENTS)

    async def wait(self, poll_seconds: float) -> None:
        """Return when something may have changed."""
        if await self._changed.wait(poll_seconds):
            await asyncio.sleep(_SETTLE_SECONDS)

    def _drain(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._inotify, 1 << 16)
        self._changed()
