"""Files for a pod's own probes. A port would not do: in a rolling upgrade, two pods share the node's."""

import asyncio
import errno
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from edgeproxy.runtime.errors import FatalError
from edgeproxy.runtime.problems import Problems

_LIVE_SECONDS = 5
# `ready` has the old pod deleted. An agent that dies sooner than this after an upgrade still finds it there.
_OVERLAP_SECONDS = 10
_WRONG_FOLDER = (errno.ENOENT, errno.ENOTDIR, errno.EACCES)  # A mistake in the flag, and no fault of a disk.


class Subject(NamedTuple):
    """The agent, as its probes see it."""

    ready: Callable[[], bool]
    live: Callable[[], bool]
    has_standby: Callable[[], bool]


async def keep(folder: Path, agent: Subject, problems: Problems) -> None:
    """`ready` is made once. The liveness probe deletes `live`, and passes only if it is made again.

    Both are empty, so a disk with no free block still takes them.
    """
    has_worked = was_ready = False
    clock, ready_since = asyncio.get_running_loop().time, math.inf
    while True:
        failure = None
        if not was_ready and agent.ready():
            ready_since = min(ready_since, clock())
            was_ready = not agent.has_standby() or clock() - ready_since >= _OVERLAP_SECONDS
        try:
            if not was_ready:
                (folder / "ready").unlink(missing_ok=True)  # The folder outlives a restart of the container.
            elif not (folder / "ready").exists():
                (folder / "ready").touch()
            if agent.live():
                (folder / "live").touch()
            has_worked = True
        except OSError as error:
            failure = f"{error.strerror}; give a folder that can be written"
            if error.errno in _WRONG_FOLDER and not has_worked:
                raise FatalError(f"--probe-dir {folder}: {failure}") from error
        problems.set("ProbeFilesFailed", f"--probe-dir {folder}", failure)
        await asyncio.sleep(_LIVE_SECONDS if was_ready and not failure else 0.1)
