"""Faults to give a real agent."""

import os
import signal
from contextlib import contextmanager

_HOOKS = """
import asyncio, os, signal, sys, time

if "run" in sys.orig_argv:
    from edgeproxy.sources.feed import Feed

    async def keep_cache(self, keep=Feed.keep_cache):
        try:
            await keep(self)
        finally:
            await asyncio.sleep({stop_seconds})

    def block(*_):
        os.read(os.open("{folder}/wake-%d" % os.getpid(), os.O_RDONLY), 1)

    Feed.keep_cache = keep_cache
    signal.signal(signal.SIGUSR1, block)
"""


def hooked(lab, stop_seconds=0):
    """The environment of an agent whose loop `blocked` can block, and one of whose parts is slow to stop."""
    folder = lab.folder / f"hooks-{stop_seconds}"
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(_HOOKS.format(stop_seconds=stop_seconds, folder=lab.folder))
    return {"PYTHONPATH": str(folder)}


@contextmanager
def blocked(agent):
    """The event loop waits in a system call, and the other threads run on."""
    fifo = agent.log.parent / f"wake-{agent.pid}"
    os.mkfifo(fifo)
    agent.popen.send_signal(signal.SIGUSR1)
    try:
        yield
    finally:
        os.close(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK))
        fifo.unlink()


@contextmanager
def frozen(*processes):
    """Each is a lab's process, or a pid. Its children run on."""
    pids = [getattr(each, "pid", each) for each in processes]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            if os.access(f"/proc/{pid}", os.F_OK):
                os.kill(pid, signal.SIGCONT)
