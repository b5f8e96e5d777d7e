"""How far the data plane has come, for the parts whose work must wait for the rules."""

import asyncio
from collections.abc import Callable

from edgeproxy.cluster.records import Family, Key


class Progress:
    """Both events are cleared when this agent stops leading."""

    def __init__(self) -> None:
        self.tried = asyncio.Event()  # The first write of the cluster's state has ended, well or badly.
        self.programmed = asyncio.Event()  # The kernel has had that state.
        self.failing: frozenset[Family] = frozenset()  # Those whose last write failed.
        self.skipped: frozenset[Key] = frozenset()  # Services that the kernel refuses.
        self.observers: list[Callable[[], None]] = []  # Told of a change to any of the last three.

    def notify(self) -> None:
        for observer in self.observers:
            observer()
