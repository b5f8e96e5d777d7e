"""The note that says which static pod this node should have as its standby.

An agent may not write to the kubelet's folder. So the one that leads, once it has proved itself by being
ready, writes this note. The containers of `daemonset/standby-pod.sh`, which may, act on it.
"""

import asyncio
from pathlib import Path

from edgeproxy.runtime.context import Context
from edgeproxy.runtime.tasks import in_thread

FILE_NAME = "standby-pod"
NONE = "none"

_RETRY_SECONDS = 10


def ask_for(folder: Path, name: str) -> bool:
    """Return whether the note has changed. A node that has no standby needs no note. Raises OSError."""
    path, text = folder / FILE_NAME, f"{name}\n".encode()
    try:
        if path.read_bytes() == text:
            return False
    except (FileNotFoundError, NotADirectoryError):
        if name == NONE:
            return False
    path.write_bytes(text)  # One that is cut short names no pod, so nothing is done.
    return True


async def keep(context: Context, ready: asyncio.Event) -> None:
    config, problems = context.config, context.problems
    subject = str(config.state_dir / FILE_NAME)
    await (asyncio.Future() if config.standby else ready.wait())  # A standby has no say in this.
    while True:
        try:
            await in_thread(ask_for, config.state_dir, config.standby_pod or NONE)
        except OSError as error:
            if config.standby_pod:
                problems.report(
                    "StandbyPodStale", subject, f"{error.strerror}, so the standby is not updated"
                )
            await asyncio.sleep(_RETRY_SECONDS)
        else:
            problems.clear("StandbyPodStale", subject)
            await asyncio.Future()
