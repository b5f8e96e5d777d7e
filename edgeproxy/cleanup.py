"""Undoes the agent."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from edgeproxy.dataplane import backends, forward_policy, localhost
from edgeproxy.dataplane.backend import BackendError
from edgeproxy.dataplane.dns import arp
from edgeproxy.dataplane.model import DNS_LINK, LOCALHOST_LINK
from edgeproxy.dataplane.sweeper import UNSWEPT_FILE
from edgeproxy.dns.ports import GAVE_WAY_FILE
from edgeproxy.host import capabilities, links
from edgeproxy.kernel_dns import filters
from edgeproxy.runtime import handover_socket, standby_pod
from edgeproxy.runtime.errors import FatalError
from edgeproxy.runtime.state_lock import StateLock
from edgeproxy.site import cleanup as site
from edgeproxy.site import memory

# The folder may be shared with something else, so only the agent's own files go.
_OWN_FILES = (
    "cache*",
    "admin.sock*",
    "handover.sock",
    f"{memory.FILE_NAME}*",
    "dns-answers*",
    "dns-site-names*",
    "wireguard-peers*",  # The private key stays, since the Node still names it.
    GAVE_WAY_FILE,
    UNSWEPT_FILE,
)

_SILENT_SECONDS = 3  # A standby that has just taken the lock does not answer yet.
_LEAVING_SECONDS = 30


def remove_all(state_dir: Path) -> Iterator[str]:
    """Say what is removed, as it goes."""
    capabilities.require("NET_ADMIN")
    lock = StateLock(state_dir)
    try:
        with suppress(FileNotFoundError):
            if not _acquire(lock):
                raise FatalError(
                    f"an agent is running on {state_dir}, and would put it all back: stop it first"
                )
        yield from filters.remove_all()
        yield from site.remove_all(state_dir)
        yield from backends.remove_rules()
        yield from forward_policy.remove()
        if localhost.remove():
            yield f"link {LOCALHOST_LINK}, with its peer"
        if links.delete_link(DNS_LINK):
            yield f"link {DNS_LINK}"
        yield from arp.remove()
        for path in sorted(path for pattern in _OWN_FILES for path in state_dir.glob(pattern)):
            path.unlink()
            yield str(path)
        if standby_pod.ask_for(state_dir, standby_pod.NONE):
            yield "the standby's static pod, which goes within seconds"
    except (BackendError, OSError) as error:
        raise FatalError(f"cleanup is incomplete: {error}") from error
    finally:
        lock.release()


def _acquire(lock: StateLock) -> bool:
    """A standby that serves is sent to sleep. It then finds no cache, and so does not wake."""
    began, patience = time.monotonic(), _SILENT_SECONDS
    while not lock.try_acquire():
        leaves = handover_socket.ask_to_leave(lock.folder, 1)
        patience = _LEAVING_SECONDS if leaves else patience
        if leaves is False or time.monotonic() - began > patience:
            return False
        time.sleep(0.05)
    return True
