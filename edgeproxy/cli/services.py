"""`edgeproxy services`"""

import asyncio
from typing import Any

import click
from msgspec import structs

from edgeproxy.admin.local_socket import Question, ask
from edgeproxy.admin.reporter import Reporter
from edgeproxy.admin.reports import ServiceList, ServiceSummary
from edgeproxy.cli import flags, node_view, tables


@click.command()
@flags.flag("--namespace", "List only this Namespace.", "-n", metavar="NAME")
@node_view.any_node
def services(**given: Any) -> None:
    """List each Service's scope, winning tier and endpoints kept.

    It asks this node's agent. With --node-name or a source, it reads the cluster and works out what that
    node would see.
    """
    if context := node_view.work_out(given):
        report = asyncio.run(Reporter(context).services())
    else:
        report = ask(given["state_dir"], Question("services"), ServiceList)
    shown = [each for each in report.services if given["namespace"] in (None, each.namespace)]
    if given["output"] == "json":
        tables.print_json(structs.replace(report, services=shown))
    else:
        tables.print_table(("namespace", "name", "scope", "tier", "endpoints", "state"), map(_row, shown))


def _row(each: ServiceSummary) -> tuple[object, ...]:
    state = "left-alone" if each.left_alone else each.state
    return each.namespace, each.name, each.scope, each.tier, f"{each.kept}/{each.total}", state
