"""A cgroup for a node. It is the one thing of a lab's that outlives the sandbox, so it has to be removed."""

import fcntl
import os
import secrets
from contextlib import suppress
from pathlib import Path

from edgeproxy.lab.waiting import wait_for

_ROOT = Path("/sys/fs/cgroup")
_PREFIX = "edgeproxy-lab-"


def v1_hierarchies():
    """This process's cgroup in each, by the hierarchy's controllers. It is empty under cgroup v2."""
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    found = {names: _ROOT / names.removeprefix("name=") / path[1:] for _, names, path in rows if names}
    return {names: folder for names, folder in found.items() if folder.is_dir()}


class Cgroup:
    """Each folder is locked while it is in use. So the next run can tell what a killed one has left."""

    def __init__(self):
        # Under v2, only the root can both hold processes and give its children controllers.
        parents = list(v1_hierarchies().values()) or [_ROOT]
        name = _PREFIX + secrets.token_hex(4)
        self.folders, self._locks = [parent / name for parent in parents], []
        for folder in self.folders:
            turn = _lock(folder.parent, wait=True)  # Another lab must not see the folder before it is locked.
            _remove_abandoned(folder.parent)
            folder.mkdir()
            self._locks.append(_lock(folder))
            os.close(turn)
            for setting in ("cpuset.cpus", "cpuset.mems"):  # Under v1 they start empty, which admits nobody.
                if (folder.parent / setting).exists():
                    (folder / setting).write_text((folder.parent / setting).read_text())

    def around(self, *command):
        """A command that joins this cgroup, and then becomes the given one."""
        joining = "".join(f"echo $$ >'{folder}/cgroup.procs'; " for folder in self.folders)
        return "sh", "-ec", f'{joining} exec "$@"', "sh", *command

    def close(self):
        """Waits until its processes, which must have been killed, are gone."""
        wait_for(lambda: set(map(_remove, self.folders)) == {True}, "a node's cgroups to empty", 60)
        for descriptor in self._locks:
            os.close(descriptor)


def _lock(folder, wait=False):
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        os.close(descriptor)
        raise
    return descriptor


def _remove_abandoned(parent):
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(BlockingIOError, FileNotFoundError):
            os.close(_lock(folder))
            _remove(folder)


def _remove(top):
    """Returns whether it is gone."""
    for folder, _, files in os.walk(top, topdown=False):
        with suppress(OSError):
            if "freezer.state" in files:  # runc may have frozen a container, which then cannot die.
                Path(folder, "freezer.state").write_text("THAWED")
            Path(folder).rmdir()
    return not top.exists()
