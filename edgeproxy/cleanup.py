"""Undoes the agent."""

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
    GAVE_WAY_FILE,
    UNSWEPT_FILE,
)


def remove_all(state_dir: Path) -> Iterator[str]:
    """Say what is removed, as it goes."""
    capabilities.require("NET_ADMIN")
    lock = StateLock(state_dir)
    try:
        with suppress(FileNotFoundError):
            if not lock.try_acquire():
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
    except (BackendError, OSError) as error:
        raise FatalError(f"cleanup is incomplete: {error}") from error
    finally:
        lock.release()
