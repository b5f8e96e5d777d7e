"""How `status` and `explain` print WireGuard's paths."""

from collections.abc import Sequence

from edgeproxy.cli import tables
from edgeproxy.site.status import FarPeerStatus, RendezvousStatus, WireGuardStatus


def fields(status: WireGuardStatus) -> list[tuple[str, str]]:
    device = f"{status.device}, UDP port {status.port}, address {status.address}"
    lines = [
        ("WireGuard", device if status.device else f"no device: {status.device_fault or 'it is starting'}"),
        ("Public key", status.public_key),
    ]
    if server := status.tls_server:
        counts = f"nodes {server.nodes}, strangers {server.strangers}, turned away {server.turned_away}"
        lines.append(("TLS server", counts if server.listening else "not listening"))
    return lines


def print_paths(rendezvous: Sequence[RendezvousStatus], peers: Sequence[FarPeerStatus]) -> None:
    if rendezvous:
        tables.print_heading("Rendezvous")
        rows = [(each.name, each.address, each.path, each.mtu or None, each.why) for each in rendezvous]
        tables.print_table(("name", "address", "path", "mtu", "why"), rows, "  ")
    if peers:
        tables.print_heading("WireGuard peers")
        tables.print_table(
            ("name", "path", "by", "in use", "mtu", "why"),
            [(p.name, p.path, p.rendezvous or p.endpoint, p.in_use, p.mtu or None, p.why) for p in peers],
            "  ",
        )
