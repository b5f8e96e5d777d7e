"""Gives a process a small share of a processor, at no cost to the rest of the machine."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from edgeproxy.lab.netns import Process


@contextmanager
def starved(process: Process, share: float = 0.05, period: float = 0.1) -> Iterator[None]:
    """It and its children run for `share` of each `period`, and are stopped for the rest.

    That is what a cgroup's CPU quota does to a busy process, and 0.1 s is the quota's usual period.
    """
    done = threading.Event()

    def throttle() -> None:
        with suppress(ProcessLookupError):
            while not done.wait(period * share):
                os.killpg(process.pid, signal.SIGSTOP)
                done.wait(period * (1 - share))
                os.killpg(process.pid, signal.SIGCONT)

    thread = threading.Thread(target=throttle, name="starving")
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
