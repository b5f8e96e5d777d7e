"""The memory and processor time of a program, with all of its processes."""

import ctypes
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

_libc = ctypes.CDLL(None)


def _family(pid):
    yield pid
    with suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            for child in (task / "children").read_text().split():
                # Between fork and exec a child shows its parent's memory, which is not more memory.
                if Path(f"/proc/{child}/cmdline").read_bytes() != Path(f"/proc/{pid}/cmdline").read_bytes():
                    yield from _family(int(child))


def _mib(pid, field):
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().partition(field)[2].split()[0]) / 1024
    return 0


def resident_mib(process, field="VmRSS:"):
    return sum(_mib(pid, field) for pid in _family(process.pid))


def cpu_seconds(process):
    """Its threads to the nanosecond, and its ended children to the tick."""
    clock = ctypes.c_int()
    _libc.clock_getcpuclockid(process.pid, ctypes.byref(clock))
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return time.clock_gettime(clock.value) + (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def machine_ticks():
    """How all processors have spent their time since boot."""
    kinds = ("user", "nice", "system", "idle", "iowait", "irq", "softirq", "steal")
    return dict(zip(kinds, map(int, Path("/proc/stat").read_text().split()[1:9]), strict=True))


def stolen_seconds():
    """What the hypervisor has withheld from this machine's processors, since boot."""
    return machine_ticks()["steal"] / os.sysconf("SC_CLK_TCK")


class PeakMemory:
    """The kernel keeps the peak of each process that is still there. Others come and go, and are sampled."""

    def __init__(self, process):
        self._process, self._stop, self._sampled = process, threading.Event(), 0
        self._thread = threading.Thread(target=self._sample, daemon=True)
        self._thread.start()

    @property
    def own_mib(self):
        """Without the children that have ended."""
        return sum(_mib(pid, "VmHWM:") for pid in _family(self._process.pid))

    @property
    def mib(self):
        return max(self._sampled, self.own_mib)

    def _sample(self):
        while not self._stop.wait(0.05):
            self._sampled = max(self._sampled, resident_mib(self._process))

    def stop(self):
        self._stop.set()
        self._thread.join()
        self._sampled = self.mib
