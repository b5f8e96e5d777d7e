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
    capacity = min(max(32768 * (os.cpu_count() or 1), 131072), 1048576)
    at_least = {"netfilter/nf_conntrack_max": capacity, "netfilter/nf_conntrack_buckets": capacity // 4}
    if mount:
        at_least["ipv4/ip_forward"] = 1
    exactly = {
        "netfilter/nf_conntrack_tcp_timeout_established": 86400,
        "netfilter/nf_conntrack_tcp_timeout_close_wait": 3600,
        # Otherwise a reply outside the window is not translated back, and the client resets the connection.
        "netfilter/nf_conntrack_tcp_be_liberal": 1,
    }
    unset = []
    for name, wanted in (at_least | exactly).items():
        path = (mount or _NET) / name
        try:
            current = int(path.read_text())
            if current < wanted or (current > wanted and name in exactly):
                path.write_text(str(wanted))
        except OSError:
            unset.append(f"net.{name.replace('/', '.')}={wanted}")
    if unset:
        log.warning(
            "cannot write sysctls here, so going on without them; on the host, set %s", " ".join(unset)
        )
