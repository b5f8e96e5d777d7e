"""The connection tracker's settings, as kube-proxy leaves them."""

import logging
import os
from pathlib import Path

_FOLDER = Path("/proc/sys/net/netfilter")

log = logging.getLogger(__name__)


def tune_conntrack() -> None:
    capacity = min(max(32768 * (os.cpu_count() or 1), 131072), 1048576)
    at_least = {"nf_conntrack_max": capacity, "nf_conntrack_buckets": capacity // 4}
    exactly = {
        "nf_conntrack_tcp_timeout_established": 86400,
        "nf_conntrack_tcp_timeout_close_wait": 3600,
        # Otherwise a reply outside the window is not translated back, and the client resets the connection.
        "nf_conntrack_tcp_be_liberal": 1,
    }
    unset = []
    for name, wanted in (at_least | exactly).items():
        try:
            current = int((_FOLDER / name).read_text())
            if current < wanted or (current > wanted and name in exactly):
                (_FOLDER / name).write_text(str(wanted))
        except OSError:
            unset.append(f"net.netfilter.{name}={wanted}")
    if unset:
        log.warning(
            "cannot write sysctls here, so going on without them; on the host, set %s", " ".join(unset)
        )
