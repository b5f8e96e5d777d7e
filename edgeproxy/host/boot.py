"""Tells one boot of this node from another, without a clock."""

import socket
from contextlib import suppress
from pathlib import Path

_SO_NETNS_COOKIE = 71  # From Linux 5.14.


def boot_id() -> str:
    """A node that is itself a container keeps the kernel's ID, but gets a new network namespace."""
    kernel = namespace = ""
    with suppress(OSError):
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    with suppress(OSError), socket.socket(socket.AF_UNIX) as sock:
        namespace = str(Path("/proc/thread-self/ns/net").readlink())
        namespace = sock.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8).hex()
    return f"{kernel}/{namespace}"
