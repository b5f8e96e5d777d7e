"""`edgeproxy explain`"""

from typing import Any

import click

from edgeproxy.admin.local_socket import Question, ask
from edgeproxy.admin.reporter import Reporter
from edgeproxy.admin.reports import Explanation, Route
from edgeproxy.cli import node_view, tables, wireguard_output
from edgeproxy.cli.status import print_gateways

_SHOWN_TARGETS = 4
_KERNEL = {True: "agrees", False: "DIFFERS from these rules", None: "not checked"}
_STATES = {
    "first-tier": "tier {tier} wins",
    "fallback": "falls back to tier {tier}",
    "out-of-scope": "it has endpoints, but none that the scope admits",
    "no-endpoints": "it has no usable endpoint anywhere",
    "external-name": "it is only a DNS name",
    "taken-over": "the agent answers DNS on its address",
}


@click.command()
@click.argument("service", metavar="NAMESPACE/NAME")
@node_view.any_node
def explain(service: str, **given: Any) -> None:
    """Show why a Service's traffic goes where it does.

    It asks this node's agent. With --node-name or a source, it reads the cluster and works out what that
    node would see. A NAME alone is in the Namespace default.
    """
    namespace, name = service.split("/", 1) if "/" in service else ("default", service)
    if not namespace or not name or "/" in name:
        raise click.UsageError(f"{service!r} is not NAMESPACE/NAME")
    if context := node_view.work_out(given):
        report = Reporter(context).explain((namespace, name))
    else:
        report = ask(given["state_dir"], Question("explain", namespace, name), Explanation)
    if given["output"] == "json":
        tables.print_json(report)
    else:
        _print(report)


def _print(report: Explanation) -> None:
    service = report.service
    tables.print_fields(
        [
            ("Service", f"{service.namespace}/{service.name}"),
            ("Seen from", f"{report.node}, in {f'group {report.group}' if report.group else 'no group'}"),
            ("Scope", service.scope),
            ("Set by", report.scope_origin),
            ("Outcome", _STATES[service.state].format(tier=service.tier)),
            *([("Left alone", service.left_alone)] if service.left_alone else []),
            *(("Warning", warning) for warning in report.warnings),
            ("Kernel", _KERNEL[report.kernel_agrees]),
        ]
    )
    if report.endpoints:
        tables.print_heading(f"Endpoints ({service.kept} of {service.total} kept)")
        tables.print_table(
            ("address", "pod", "node", "group", "tier", "path", "kept", "why"),
            [(e.address, e.pod, e.node, e.group, e.tier, e.path, e.kept, e.reason) for e in report.endpoints],
            "  ",
        )
    wireguard_output.print_paths(report.rendezvous, report.far_peers)
    if report.findings:
        tables.print_heading("Found out by this node")
        tables.print_table(
            ("subject", "finding", "according to", "age"),
            [(f.subject, f.finding, f.origin, tables.duration(f.age_seconds)) for f in report.findings],
            "  ",
        )
    if report.routes:
        tables.print_heading("Rules")
        rows = [(route.frontend, route.clients, _action(route)) for route in report.routes]
        tables.print_table(("frontend", "clients", "action"), rows, "  ")
    print_gateways(report.gateways)
    if report.dns is not None:
        tables.print_heading("DNS, from the kernel" if report.dns_in_kernel else "DNS")
        for line in report.dns:
            click.echo(f"  {tables.printable(line)}")


def _action(route: Route) -> str:
    text = f"to {', '.join(route.targets[:_SHOWN_TARGETS])}" if route.targets else route.action
    if len(route.targets) > _SHOWN_TARGETS:
        text += f" and {len(route.targets) - _SHOWN_TARGETS} more"
    if route.affinity_seconds:
        text += f"; a client sticks for {tables.duration(route.affinity_seconds)}"
    if route.allowed_sources is not None:
        text += f"; only from {', '.join(route.allowed_sources) or 'nowhere'}"
    return text
