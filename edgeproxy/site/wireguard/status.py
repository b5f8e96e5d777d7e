"""Each path, and why it is that one, as `status`, `explain`, `doctor` and the metrics show it. No I/O."""

from collections.abc import Mapping, Sequence

from msgspec import structs

from edgeproxy.runtime.config import Rendezvous
from edgeproxy.site.status import FarPeerStatus, RendezvousStatus
from edgeproxy.site.wireguard.faults import KeyFault
from edgeproxy.site.wireguard.paths.table import Table

_NO_DEVICE = "this node has no WireGuard device"


def of_rendezvous(
    node: str,
    rendezvous: Sequence[Rendezvous],
    table: Table | None,
    key_faults: Mapping[str, KeyFault],
    tls_faults: Sequence[str],
) -> tuple[RendezvousStatus, ...]:
    def one(index: int, name: str, host: str) -> RendezvousStatus:
        fault = key_faults.get(name)
        if not table:
            return RendezvousStatus(name, "", "none", _NO_DEVICE, "no-device")
        if name == node:
            return RendezvousStatus(name, "", "self", "it is this node")
        if not (link := table.links.get(index)):
            why = str(fault or "its key is not known yet")
            return RendezvousStatus(name, "", "none", why, "no-key", key_fault=fault.reason if fault else "")
        report = link.report(host)
        why = f"{report.why}; {tls_faults[index]}" if report.fault and tls_faults[index] else report.why
        return structs.replace(report, why=why, key_fault=fault.reason if fault else "")

    return tuple(one(index, each.node, each.host) for index, each in enumerate(rendezvous))


def of_peers(
    names: set[str], table: Table | None, key_faults: Mapping[str, KeyFault], now: float
) -> tuple[FarPeerStatus, ...]:
    def one(name: str) -> FarPeerStatus:
        fault = key_faults.get(name)
        if table and (path := table.paths.get(name)):
            status = path.status(now)
        elif table or fault:
            status = FarPeerStatus(name, "none", str(fault or "its key is not known yet"), reason="no-key")
        else:
            status = FarPeerStatus(name, "none", _NO_DEVICE, reason="no-device")
        if not fault:
            return status
        # A peer that has changed its key cannot answer under the old one.
        return structs.replace(
            status, key_fault=fault.reason, why=str(fault) if status.path == "none" else status.why
        )

    return tuple(map(one, sorted(names)))
