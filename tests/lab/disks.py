"""A real file system that fills up, turns read-only or hangs."""

import fcntl
import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress

from edgeproxy.lab.waiting import wait_for


class SmallDisk:
    """A tmpfs on `folder`, in the lab's own mount namespace, until it is closed."""

    def __init__(self, folder, size="1m"):
        self.folder, self._filler = folder, folder / "filler"
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size},mode=700", "disk", folder], check=True)

    def fill(self):
        with self._filler.open("ab", buffering=0) as filler, suppress(OSError):
            while True:
                filler.write(bytes(1 << 16))

    def spoil(self, fault):
        """Make it "read-only", or "full" of both blocks and inodes."""
        if fault == "read-only":
            self.remount("ro")
        else:
            self.fill()
            usage = os.statvfs(self.folder)
            self.remount(f"nr_inodes={usage.f_files - usage.f_ffree}")

    def make_room(self):
        self._filler.unlink()

    def remount(self, options):
        """Such as `ro` or `rw`."""
        subprocess.run(["mount", "-o", f"remount,{options}", self.folder], check=True)

    @contextmanager
    def hanging(self):
        """Meanwhile, whoever opens one of the files that are there now blocks in the kernel.

        It holds a lease on each. The kernel breaks a lease after fs.lease-break-time, which is 45 s.
        """
        with ExitStack() as stack:
            for path in filter(os.path.isfile, list(self.folder.iterdir())):
                with suppress(FileNotFoundError):
                    file = stack.enter_context(path.open("rb"))
                    fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # Ignored, unlike SIGIO.
                    wait_for(lambda file=file: _lease(file), f"{path} to be closed")
            yield

    def close(self):
        subprocess.run(["umount", "--lazy", self.folder], check=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _lease(file):
    try:
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except BlockingIOError:
        return False
    return True
