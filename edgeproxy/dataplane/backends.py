"""Chooses a back end, and removes what the others left."""

import logging
from collections.abc import Callable

from edgeproxy.cluster.records import FAMILIES, Family
from edgeproxy.dataplane.backend import Backend, BackendError
from edgeproxy.dataplane.iptables.backend import IptablesBackend
from edgeproxy.dataplane.nftables.backend import NftablesBackend, remove_tables
from edgeproxy.runtime.errors import FatalError

# In the order that `auto` prefers them.
BACKENDS: dict[str, Callable[[Family], Backend]] = {
    "nftables": NftablesBackend,
    "iptables": lambda family: IptablesBackend(family, "nft"),
    "iptables-legacy": lambda family: IptablesBackend(family, "legacy"),
}

log = logging.getLogger(__name__)


def choose(wanted: str) -> tuple[str, dict[Family, Backend]]:
    refusals = []
    for name in BACKENDS if wanted == "auto" else (wanted,):
        try:
            backends = {family: BACKENDS[name](family) for family in FAMILIES}
            backends[4].try_out(())
        except BackendError as error:
            refusals.append(f"{name}: {error}")
            continue
        why = "as --backend asks" if wanted != "auto" else "the best that this host supports"
        log.info("back end: %s, %s%s", name, why, f" ({'; '.join(refusals)})" if refusals else "")
        return name, backends
    raise FatalError(f"cannot program the kernel. {'; '.join(refusals)}")


def remove_rules(keep: str = "") -> list[str]:
    """Remove the rules of every back end but one, and say what was there."""
    removed = []
    for name, make in BACKENDS.items():
        for family in FAMILIES if name != keep else ():
            if name == "nftables":
                removed += remove_tables(family)
                continue
            try:
                backend = make(family)
            except BackendError:
                continue  # Its tools are not installed.
            removed += backend.remove()
    return removed
