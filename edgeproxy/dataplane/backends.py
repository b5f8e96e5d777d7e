"""Chooses a back end, and removes what the others left."""

import logging

from edgeproxy.cluster.records import FAMILIES, Family
from edgeproxy.dataplane.backend import Backend, BackendError
from edgeproxy.dataplane.iptables.backend import IptablesBackend
from edgeproxy.dataplane.nftables import backend as nftables
from edgeproxy.runtime.errors import FatalError

_FLAVOURS = {"iptables": "nft", "iptables-legacy": "legacy"}
_PREFERRED = ("nftables", *_FLAVOURS)

log = logging.getLogger(__name__)


def choose(wanted: str) -> tuple[str, dict[Family, Backend]]:
    refusals = []
    for name in _PREFERRED if wanted == "auto" else (wanted,):
        try:
            backends = _open(name)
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
    removed = (
        []
        if keep == "nftables"
        else [table for family in FAMILIES for table in nftables.remove_tables(family)]
    )
    for name in _FLAVOURS.keys() - {keep}:
        try:
            backends = _open(name)
        except BackendError:
            continue  # Its tools are not installed.
        removed += [chains for backend in backends.values() for chains in backend.remove()]
    return removed


def _open(name: str) -> dict[Family, Backend]:
    if name == "nftables":
        return nftables.open_backends()
    return {family: IptablesBackend(family, _FLAVOURS[name]) for family in FAMILIES}
