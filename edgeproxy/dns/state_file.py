"""A file in the state folder that DNS is better with, but can do without. The calls block."""

import logging
import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from msgspec import DecodeError, msgpack

_KEEP_FREE = 4 << 20  # On a nearly full disk, what is left goes to the cluster's cache, which matters more.
_MAX_SIZE = 32 << 20

_T = TypeVar("_T")

log = logging.getLogger(__name__)


class StateFile(Generic[_T]):
    """It holds a CRC-32, and then the value in MessagePack."""

    def __init__(self, path: Path, kind: type[_T]) -> None:
        self.path, self._kind = path, kind

    def read(self) -> _T | None:
        """None if it is missing or damaged."""
        try:
            with self.path.open("rb") as file:
                checksum, content = file.read(4), file.read(min(self.path.stat().st_size, _MAX_SIZE))
            if zlib.crc32(content).to_bytes(4) != checksum:
                raise DecodeError("its checksum is wrong")
            return msgpack.decode(content, type=self._kind)
        except FileNotFoundError:
            return None
        except (OSError, DecodeError) as error:
            log.warning("%s is ignored: %s", self.path, error)
            return None

    def write(self, value: _T, flush: bool = True) -> str | None:
        """Return why it failed, if it did. The old content then stays."""
        content, draft = msgpack.encode(value), self.path.with_suffix(".new")
        try:
            disk = os.statvfs(self.path.parent)
            if disk.f_blocks and disk.f_bavail * disk.f_frsize < len(content) + _KEEP_FREE:
                return "the disk is nearly full"
            with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(zlib.crc32(content).to_bytes(4) + content)
                if flush:
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(self.path)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            return error.strerror
        return None
