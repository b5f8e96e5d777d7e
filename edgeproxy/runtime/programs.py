"""Runs another program from a worker thread."""

import os
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from edgeproxy.runtime.tasks import check_cancelled

_POLL_SECONDS = 0.05  # How soon a cancellation is noticed.


def find(name: str) -> str | None:
    """On PATH, or in the system's own folders. shutil would bring two compression libraries with it."""
    paths = (Path(folder, name) for folder in (*os.get_exec_path(), "/usr/sbin", "/sbin"))
    return next((str(path) for path in paths if os.access(path, os.X_OK) and path.is_file()), None)


def run(command: Sequence[str], seconds: float, stdin: str = "") -> str:
    """Return its output, or raise OSError with its complaint.

    The program has ended by the time that this does. One that runs out of time, or whose caller is cancelled,
    is killed: it may be waiting for a lock, and must not write once another agent leads.
    """
    check_cancelled()
    deadline = time.monotonic() + seconds
    # A file, because `communicate` does not go on writing to a pipe after a timeout.
    with os.fdopen(os.memfd_create("stdin"), "w+") as script:
        script.write(stdin)
        script.seek(0)
        with subprocess.Popen(
            command, stdin=script, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, errors="replace"
        ) as process:
            try:
                while time.monotonic() < deadline:
                    with suppress(subprocess.TimeoutExpired):
                        output, complaint = process.communicate(timeout=_POLL_SECONDS)
                        if process.returncode:
                            raise OSError(" ".join(complaint.split())[:400] or f"{command[0]} failed")
                        return output
                    check_cancelled()
                raise TimeoutError(f"{command[0]} did not end within {seconds:g} s")
            finally:
                process.kill()
