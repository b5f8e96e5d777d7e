"""The box that every lab runs in: its own network, mounts and processes, with no route out."""

import os
import shutil
import subprocess
import sys
from typing import NoReturn

from edgeproxy.lab import pace
from edgeproxy.runtime.errors import FatalError

_MARKER = "EDGEPROXY_IN_SANDBOX"

# The shell stays as process 1 to reap orphans. When it ends, the kernel kills all that is left.
_INIT = 'mount -t tmpfs lab /run && mkdir /run/netns && ip link set lo up && "$@"; exit $?'


def inside() -> bool:
    return _MARKER in os.environ


def search_path() -> str:
    """An ordinary user's PATH lacks the network tools."""
    return f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"


def reenter(command: list[str]) -> NoReturn:
    """Replace this process by `command` in a new sandbox. It needs no root."""
    path = search_path()
    if not (unshare := shutil.which("unshare", path=path)):
        raise FatalError("the lab needs `unshare`: install the package util-linux")
    as_root = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    private = ["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    trial = subprocess.run([unshare, *as_root, *private, "true"], capture_output=True, text=True)
    if trial.returncode:
        raise FatalError(
            f"this system lets us make no namespaces ({trial.stderr.strip()}): try again with sudo"
        )
    slowdown = pace.slowdown() if os.environ.get(pace.VARIABLE) else pace.measure()
    sys.stdout.flush()
    os.execve(
        unshare,
        ["unshare", *as_root, *private, "sh", "-c", _INIT, "sh", *command],
        {**os.environ, _MARKER: "1", "PATH": path, pace.VARIABLE: f"{slowdown:g}"},
    )
