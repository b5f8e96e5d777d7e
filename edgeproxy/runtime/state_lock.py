"""Locks on the state folder, which say who leads and who writes. `handover` has the theory.

They lock the folder itself, which needs no write and so works on a full or read-only disk.
"""

import fcntl
import os
import struct
import time
from contextlib import suppress
from pathlib import Path

_FLOCK = struct.Struct("hhqqi4x")  # struct flock64: the type, whence, start, length and pid.
_STAND_IN = 0  # The byte that a stand-in locks besides its term's.


class StateLock:
    """The leader's."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.descriptor: int | None = None

    @property
    def held(self) -> bool:
        return self.descriptor is not None

    def try_acquire(self) -> bool:
        """Raises OSError if the folder cannot be opened."""
        if self.descriptor is None:
            descriptor = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                os.close(descriptor)
                if isinstance(error, BlockingIOError):
                    return False
                raise
            self.descriptor = descriptor
        return True

    def release(self) -> None:
        """The lock stays held if the descriptor has been sent to another process."""
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None


class Term:
    """One agent's spell of writing. It is a shared lock on one byte, at the offset of its starting time.

    So one system call tells whether any agent has a later term, and a term ends with its process. Where the
    folder cannot be locked so, every term is taken for the only one.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._descriptor, self._number = folder, -1, 0
        self._superseded_number = -1

    @property
    def superseded(self) -> bool:
        """Once it has been seen to be, it stays so."""
        if self._others_lock((number := self._number) + 1, 0):  # A length of 0 means all that follows.
            self._superseded_number = number
        return self._superseded_number == self._number

    @property
    def overlaps(self) -> bool:
        """Whether an earlier term has yet to end."""
        return self._others_lock(0, self._number)

    def begin(self, standing_in: bool = False) -> bool:
        """Only one agent at a time can stand in. Return False, and begin nothing, if another does."""
        self.end()
        with suppress(OSError):
            self._descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
            if standing_in:
                self._lock(_STAND_IN)
                if self._others_lock(_STAND_IN, 1):
                    self.end()
                    return False
            self._number = time.monotonic_ns()
            self._lock(self._number)
        return True

    def end(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def _lock(self, byte: int) -> None:
        fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, byte, 1, 0))

    def _others_lock(self, start: int, length: int) -> bool:
        question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
        with suppress(OSError, ValueError):  # ValueError: there is no term.
            found, *_ = _FLOCK.unpack(fcntl.fcntl(self._descriptor, fcntl.F_OFD_GETLK, question))
            return bool(found != fcntl.F_UNLCK)
        return False
