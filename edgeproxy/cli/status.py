"""`edgeproxy status`"""

from collections.abc import Sequence
from typing import Any

import click

from edgeproxy.admin.local_socket import NoAgentError, Question, ask
from edgeproxy.admin.reports import KernelDnsReport, SourceReport, Status
from edgeproxy.cli import all_nodes, flags, tables, wireguard_output
from edgeproxy.site.status import GatewayStatus, PeerStatus, SiteStatus


@click.command()
@flags.state_dir
@flags.output
@all_nodes.options
@flags.kubeconfig
def status(**given: Any) -> int:
    """Show this node's agent: its group, its source, and what is wrong now."""
    if all_nodes.is_asked(given):
        from edgeproxy.cli import fleet_output

        return fleet_output.status(given)
    try:
        report = ask(given["state_dir"], Question("status"), Status)
    except NoAgentError as error:
        raise NoAgentError(f"{error}. From a laptop, give --all-nodes") from None
    if given["output"] == "json":
        tables.print_json(report)
    else:
        _print(report)
    return 0


def _print(report: Status) -> None:
    wireguard = report.site.wireguard if report.site else None
    tables.print_fields(
        [
            ("Node", report.node),
            ("Group", report.group or "none"),
            ("Version", report.version),
            ("Ready", report.ready),
            ("Source", f"{report.source.description} ({report.source.platform})"),
            ("State", _freshness(report.source)),
            ("Back end", report.backend),
            ("DNS", ", ".join(report.dns_addresses)),
            *([("Kernel DNS", _kernel_dns(report.dns_kernel))] if report.dns_kernel else []),
            *(wireguard_output.fields(wireguard) if wireguard else []),
            ("Objects", ", ".join(f"{kind}s {count}" for kind, count in report.objects.items())),
            ("Services", ", ".join(f"{state} {count}" for state, count in report.services.items() if count)),
            *([("Probes", _probes(report.site))] if report.site and report.site.probed_ports else []),
            ("Problems", len(report.problems) or "none"),
        ]
    )
    if report.site and report.site.peers:
        tables.print_heading("Peers")
        rows = [(peer.name, peer.address, peer.health, _path(peer), peer.pods) for peer in report.site.peers]
        tables.print_table(("name", "address", "health", "path", "pods"), rows, "  ")
    if wireguard:
        wireguard_output.print_paths(wireguard.rendezvous, wireguard.peers)
    print_gateways(report.site.gateways if report.site else ())
    if report.problems:
        tables.print_heading("Problems")
    for problem in report.problems:
        tables.print_paragraph(f"{problem.reason}: {problem.subject}", "  ")
        tables.print_paragraph(problem.message, "    ")


def print_gateways(gateways: Sequence[GatewayStatus]) -> None:
    if gateways:
        tables.print_heading("Gateways")
        rows = [(each.address, each.state, each.holder, each.services, each.reason) for each in gateways]
        tables.print_table(("address", "state", "holder", "services", "reason"), rows, "  ")


def _path(peer: PeerStatus) -> str:
    return f"{peer.path} through {peer.relay}" if peer.relay else peer.path


def _freshness(source: SourceReport) -> str:
    if source.age_seconds is None:
        return "none yet"
    if source.connected:
        return "current"
    origin = "from the cache on disk" if source.from_cache else "as last heard"
    return f"{tables.duration(source.age_seconds)} old, {origin}"


def _kernel_dns(report: KernelDnsReport) -> str:
    return (
        f"off: {report.why_off}" if report.why_off else f"pod links {report.links}, answers {report.answers}"
    )


def _probes(site: SiteStatus) -> str:
    parts = [f"{site.dead_ports} of {site.probed_ports} endpoint ports dead"]
    if site.reprieved_endpoints:
        parts.append(f"{site.reprieved_endpoints} unready endpoints kept in use")
    if site.unprobed_services:
        parts.append(f"{site.unprobed_services} Services not probed")
    return ", ".join(parts)
