"""Files for a pod's own probes. A port would not do: in a rolling upgrade, two pods share the node's."""

import asyncio
import errno
from collections.abc import Callable
from pathlib import Path

from edgeproxy.runtime.errors import FatalError
from edgeproxy.runtime.problems import Problems

_LIVE_SECONDS = 5
_WRONG_FOLDER = (errno.ENOENT, errno.ENOTDIR, errno.EACCES)  # A mistake in the flag, and no fault of a disk.


async def keep(folder: Path, ready: Callable[[], bool], live: Callable[[], bool], problems: Problems) -> None:
    """`ready` is made once. The liveness probe deletes `live`, and passes only if it is made again.

    Both are empty, so a disk with no free block still takes them.
    """
    has_worked = was_ready = False
    while True:
        failure, was_ready = None, was_ready or ready()
        try:
            if not was_ready:
                (folder / "ready").unlink(missing_ok=True)  # The folder outlives a restart of the container.
            elif not (folder / "ready").exists():
                (folder / "ready").touch()
            if live():
                (folder / "live").touch()
            has_worked = True
        except OSError as error:
            failure = f"{error.strerror}; give a folder that can be written"
            if error.errno in _WRONG_FOLDER and not has_worked:
                raise FatalError(f"--probe-dir {folder}: {failure}") from error
        problems.set("ProbeFilesFailed", f"--probe-dir {folder}", failure)
        await asyncio.sleep(_LIVE_SECONDS if was_ready and not failure else 0.1)
