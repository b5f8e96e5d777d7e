"""The reports of `edgeproxy group`, for people."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from edgeproxy.cli import tables
from edgeproxy.hub.plan.objects import some
from edgeproxy.hub.plan.survey import Detail, Finding, Route, Summary

if TYPE_CHECKING:
    from edgeproxy.hub.group_admin import Outcome


def print_summaries(groups: list[Summary]) -> None:
    if not groups:
        click.echo("There are no groups. Make one with `edgeproxy group create`.")
        return
    rows = (
        (
            each.name,
            _ready(each),
            _made_by(each),
            _selector(each),
            each.gateway_pool,
            some(each.nodes, 3).replace(", ", ","),
        )
        for each in groups
    )
    tables.print_table(("name", "ready", "made-by", "match-labels", "gateway-pool", "nodes"), rows)


def print_detail(detail: Detail) -> None:
    group = detail.group
    pool = f" (pool {group.gateway_pool})" if group.gateway_pool else ""
    branches: dict[str, Sequence[Sequence[object]]] = {
        f"nodes ({_ready(group)} ready)": [(each.name, each.status, each.roles) for each in detail.nodes],
        f"gateway{pool}": [(each.address, each.ports, each.service) for each in detail.gateways],
        "services": [(each.service, f"scope {each.scope}", _verdict(each)) for each in detail.services],
    }
    if detail.findings:
        branches["problems"] = [(each.reason, each.message) for each in detail.findings]
    click.echo(tables.printable(f"{group.name} (made by {_made_by(group)})"))
    for index, (title, rows) in enumerate(branches.items(), 1):
        fork, stem = ("└── ", "    ") if index == len(branches) else ("├── ", "│   ")
        click.echo(fork + tables.printable(title))
        lines = tables.aligned([[tables.cell(each) for each in row] for row in rows] or [["none"]])
        for number, line in enumerate(lines, 1):
            click.echo(stem + ("└── " if number == len(lines) else "├── ") + line)


def print_findings(findings: list[Finding]) -> None:
    if findings:
        rows = ((each.subject, each.reason, each.message) for each in findings)
        tables.print_table(("object", "reason", "message"), rows)
    else:
        click.echo("No problems found.")


def print_outcome(outcome: "Outcome") -> None:
    click.echo(f"NodeGroup {outcome.name} {outcome.action}{' (dry run)' if outcome.dry_run else ''}")
    lines = [("joining", outcome.joining), ("leaving", outcome.leaving)]
    tables.print_fields(
        [each for each in lines if each[1]] + [("warning", each) for each in outcome.warnings], "  "
    )


def _ready(group: Summary) -> str:
    return f"{group.ready}/{len(group.nodes)}"


def _made_by(group: Summary) -> str:
    return "NodeGroup" if group.node_group else "labels"


def _selector(group: Summary) -> list[str]:
    if group.match_labels is None:
        return []
    return [f"{key}={value}" for key, value in group.match_labels.items()] or ["(all nodes)"]


def _verdict(route: Route) -> str:
    if not route.endpoints:
        return "no endpoint"
    text = f"{route.endpoints} endpoint{'s' if route.endpoints > 1 else ''} in {' or '.join(route.tiers)}"
    return f"{text}, none for {some(route.unreachable_from)}" if route.unreachable_from else text
