"""Interpreter and allocator settings for a small, long-lived process that must answer promptly."""

import ctypes
import gc
import resource
import sys

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8  # malloc.h
_libc = ctypes.CDLL(None)


def tune_process() -> None:
    # A query needs the interpreter several times, and by default would wait 5 ms each time for a thread.
    sys.setswitchinterval(0.001)
    # Few of our objects form cycles, and the default collects after every 700 allocations.
    gc.set_threshold(20_000, 20, 100)
    # DNS at its limits holds more than the 1,024 descriptors that a process often starts with.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))
    if hasattr(_libc, "mallopt"):  # glibc only.
        _libc.mallopt(_M_ARENA_MAX, 1)  # With an arena for each thread, freed memory is not shared.
        # libnftables and TLS take large buffers and use little of them. Mapped apart, the rest costs nothing.
        # This is glibc's default. Setting it stops glibc from raising it when such a buffer is freed.
        _libc.mallopt(_M_MMAP_THRESHOLD, 128 << 10)


def settle_memory() -> None:
    """After start-up: keep the garbage collector off long-lived objects, and give free memory back."""
    gc.freeze()
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
