"""The connection tracker's settings, as kube-proxy leaves them, and on request IPv4 forwarding."""

import logging
import os
from pathlib import Path

_NET = Path("/proc/sys/net")

log = logging.getLogger(__name__)


def tune(mount: Path | None) -> None:
    """`mount` is /proc/sys/net, made writable elsewhere by an operator who wants the node set up.

    Forwarding changes what a host is, so it is switched on only then. IPv6's is never touched: that would
    stop the node from taking its routes from router advertisements.
    """
    unset = []
    for key, wanted in unmet(mount).items():
        try:
            _path(mount or _NET, key).write_text(str(wanted))
        except OSError:
            unset.append(f"{key}={wanted}")
    if unset:
        log.warning(
            "cannot write sysctls here, so going on without them; on the host, set %s", " ".join(unset)
        )


def unmet(mount: Path | None = None) -> dict[str, int]:
    """The settings that are not as wanted, or cannot be read, with their wanted values."""
    capacity = min(max(32768 * (os.cpu_count() or 1), 131072), 1048576)
    at_least = {
        "net.netfilter.nf_conntrack_max": capacity,
        "net.netfilter.nf_conntrack_buckets": capacity // 4,
    }
    if mount:
        at_least["net.ipv4.ip_forward"] = 1
    exactly = {
        "net.netfilter.nf_conntrack_tcp_timeout_established": 86400,
        "net.netfilter.nf_conntrack_tcp_timeout_close_wait": 3600,
        # Otherwise a reply outside the window is not translated back, and the client resets the connection.
        "net.netfilter.nf_conntrack_tcp_be_liberal": 1,
    }

    def is_met(key: str, wanted: int) -> bool:
        try:
            current = int(_path(mount or _NET, key).read_text())
        except OSError:
            return False
        return current == wanted or (current > wanted and key in at_least)

    return {key: wanted for key, wanted in (at_least | exactly).items() if not is_met(key, wanted)}


def _path(folder: Path, key: str) -> Path:
    return folder.joinpath(*key.split(".")[1:])
