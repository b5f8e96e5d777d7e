"""The agent under the image's entry point."""

import os
import signal
import sys
import time
from pathlib import Path

from edgeproxy.lab.waiting import wait_for

SCRIPT = Path(__file__).parents[3] / "daemonset/supervise.sh"
# As `Node.start_agent` takes it.
PROGRAM = ("env", f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}", "sh", SCRIPT)


def worker_of(supervisor):
    (pid,) = Path(f"/proc/{supervisor.pid}/task/{supervisor.pid}/children").read_text().split()
    return int(pid)


def kill_worker(supervisor):
    """Return when it has gone, with the time of the kill."""
    pid, killed_at = worker_of(supervisor), time.monotonic()
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not Path(f"/proc/{pid}").exists(), "its end", every=0.005)
    return killed_at
