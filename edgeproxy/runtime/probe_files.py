"""Files for a pod's own probes. A port would not do: in a rolling upgrade, two pods share the node's."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from edgeproxy.runtime.errors import FatalError

_LIVE_SECONDS = 5


async def keep(folder: Path, ready: Callable[[], bool], live: Callable[[], bool]) -> None:
    """`ready` appears once. `live` is made again and again, for a probe that removes it to find."""
    was_ready = False
    try:
        (folder / "ready").unlink(missing_ok=True)  # The folder outlives a restart of the container.
        while True:
            if live():
                (folder / "live").touch()
            if not was_ready and (was_ready := ready()):
                (folder / "ready").touch()
            await asyncio.sleep(_LIVE_SECONDS if was_ready else 0.1)
    except OSError as error:
        raise FatalError(
            f"--probe-dir {folder}: {error.strerror}; give a folder that can be written"
        ) from error
