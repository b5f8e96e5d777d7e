"""The lock on the state folder. Whoever holds it writes the rules and the cache."""

import fcntl
import os
from pathlib import Path


class StateLock:
    """It locks the folder itself, which needs no write and so works on a full or read-only disk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.descriptor: int | None = None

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
