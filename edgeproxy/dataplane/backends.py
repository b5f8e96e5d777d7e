"""Chooses a back end, and removes what the others left."""

import logging
from collections.abc import Iterator

from edgeproxy.cluster.records import FAMILIES, Family
from edgeproxy.dataplane.backend import Backend, BackendError
from edgeproxy.dataplane.iptables import flavour
from edgeproxy.dataplane.iptables.backend import IptablesBackend
from edgeproxy.dataplane.marks import DEFAULT_MARKS, Marks
from edgeproxy.dataplane.nftables import backend as nftables
from edgeproxy.runtime.errors import FatalError

_FLAVOURS = {"iptables": "nft", "iptables-legacy": "legacy"}

log = logging.getLogger(__name__)


def choose(wanted: str, marks: Marks) -> tuple[str, dict[Family, Backend]]:
    refusals = []
    for name in _in_order_of_preference() if wanted == "auto" else (wanted,):
        try:
            backends = _open(name, marks)
            backends[4].try_out(())
        except BackendError as error:
            refusals.append(f"{name}: {error}")
            continue
        why = "as --backend asks" if wanted != "auto" else "the best that this host supports"
        log.info("back end: %s, %s%s", name, why, f" ({'; '.join(refusals)})" if refusals else "")
        return name, backends
    raise FatalError(f"cannot program the kernel. {'; '.join(refusals)}")


def _in_order_of_preference() -> Iterator[str]:
    yield "nftables"
    used, evidence = flavour.of_host()  # Only now, since it reads all of the host's rules.
    log.info("taking this host's iptables to be %s: %s", used, evidence)
    yield from sorted(_FLAVOURS, key=lambda name: _FLAVOURS[name] != used)


def remove_rules(keep: str = "") -> list[str]:
    """Remove the rules of every back end but one, and say what was there."""
    removed = []
    if keep != "nftables":
        removed += [table for family in FAMILIES for table in nftables.remove_tables(family)]
    for name in _FLAVOURS.keys() - {keep}:
        try:
            backends = _open(name)
        except BackendError:
            continue  # Its tools are not installed.
        removed += [chains for backend in backends.values() for chains in backend.remove()]
    return removed


def _open(name: str, marks: Marks = DEFAULT_MARKS) -> dict[Family, Backend]:
    if name == "nftables":
        return nftables.open_backends(marks)
    return {family: IptablesBackend(family, _FLAVOURS[name], marks) for family in FAMILIES}
