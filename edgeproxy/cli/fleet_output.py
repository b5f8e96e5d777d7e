"""`--all-nodes`, for `status` and `doctor`: progress, and what is printed. Only that flag imports it."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

from edgeproxy.cli import tables
from edgeproxy.fleet import asking, summary
from edgeproxy.fleet.answers import Answer, Diagnosis, Report, Status
from edgeproxy.fleet.roster import Unasked, Why
from edgeproxy.fleet.summary import Alike, DoctorLine, StatusLine, Summary
from edgeproxy.hub.kube.client import run_command
from edgeproxy.hub.plan.objects import some

_NAMES_SHOWN = 10  # JSON has them all.
_FINDINGS_SHOWN = 50
_PROGRESS_SECONDS = 5  # Between lines, where stderr is not a terminal.
_INDENT = " " * 9
_ADVICE: dict[Why, str] = {
    "no-agent-pod": "No DaemonSet of edgeproxy selects them.",
    "node-offline": "Their kubelets do not report. An agent that runs there serves its last state.",
    "agent-not-running": "See `kubectl describe` and `kubectl logs` of their pods.",
    "denied": "Asking needs the verbs get and create on pods/exec.",
    "unreachable": "`kubectl exec` has no way to them. On KubeEdge it needs cloudStream and edgeStream.",
    "timed-out": "They or their uplinks are slow, or just now down. --timeout gives them longer.",
    "failed": "The command gave no report there.",
}


def status(given: Mapping[str, Any]) -> int:
    return _show(summary.of_status(*_ask(given, Status)), given["output"])


def doctor(given: Mapping[str, Any]) -> int:
    return _show(summary.of_doctor(*_ask(given, Diagnosis)), given["output"])


def _ask(given: Mapping[str, Any], kind: type[Report]) -> tuple[list[Answer[Report]], list[Unasked]]:
    selector = given["selector"] or ""
    return run_command(asking.ask_all(given["kubeconfig"], kind, selector, given["timeout"], _progress()))


def _progress() -> Callable[[int, int], None]:
    due = 0.0

    def show(done: int, total: int) -> None:
        nonlocal due
        line = f"Asking agents: {done} of {total} done"
        if sys.stderr.isatty():
            click.echo("\r" + (line if done < total else " " * len(line) + "\r"), err=True, nl=False)
        elif time.monotonic() >= due and done < total:
            due = time.monotonic() + _PROGRESS_SECONDS
            click.echo(line, err=True)

    return show


def _show(found: Summary, output: str) -> int:
    if output == "json":
        tables.print_json(found)
        return found.exit_status
    rows = [
        {"group": each.group or "(none)", "answered": f"{each.answered}/{each.nodes}"}
        | (_status_cells(each) if isinstance(each, StatusLine) else _doctor_cells(each))
        for each in found.sites
    ]
    tables.print_table(list(rows[0]), [list(row.values()) for row in rows])
    for finding in found.findings[:_FINDINGS_SHOWN]:
        _print_finding(finding)
    if (more := len(found.findings) - _FINDINGS_SHOWN) > 0:
        click.echo(f"\nAnd {more} more findings: see `-o json`.")
    _print_unasked(found.unasked)
    return found.exit_status


def _status_cells(site: StatusLine) -> dict[str, object]:
    state = "current" if site.connected == site.answered else "none"
    if site.state_age_seconds is not None:
        state = f"{tables.duration(site.state_age_seconds)}-old"
    cells = {
        "ready": site.ready,
        "state": state,
        "dead-peers": site.dead_peers,
        "gateways": f"{site.gateways_held}/{site.gateways}" if site.gateways else None,
        "out-of-scope": site.out_of_scope,
        "fallback": site.fallback,
        "problems": site.problems,
        "version": site.versions,
    }
    return cells if site.answered else dict.fromkeys(cells)


def _doctor_cells(site: DoctorLine) -> dict[str, object]:
    return {"errors": site.errors, "warnings": site.warnings}


def _print_finding(finding: Alike) -> None:
    click.echo()
    result = click.style(
        tables.printable(finding.result).ljust(len(_INDENT)), fg=tables.COLOURS.get(finding.result)
    )
    click.echo(result + tables.printable(f"{finding.check} on {_named(finding.nodes)}"))
    whose = "" if finding.identical else f"As on {finding.nodes[0]}: "
    for message in finding.messages[:_NAMES_SHOWN]:
        tables.print_paragraph(whose + message, _INDENT)
    if (more := len(finding.messages) - _NAMES_SHOWN) > 0:
        click.echo(f"{_INDENT}And {more} more like these.")
    for remedy in finding.remedies[:_NAMES_SHOWN]:  # Not wrapped, so that a command in it can be copied.
        click.echo(f"{_INDENT}Remedy: {tables.printable(remedy)}")


def _print_unasked(unasked: Sequence[Unasked]) -> None:
    by_reason: defaultdict[Why, list[Unasked]] = defaultdict(list)
    for each in unasked:
        by_reason[each.reason].append(each)
    for reason, nodes in sorted(by_reason.items()):
        click.echo()
        click.echo("unasked".ljust(len(_INDENT)) + f"{reason} on {_named([each.node for each in nodes])}")
        tables.print_paragraph(_ADVICE[reason], _INDENT)
        by_detail: defaultdict[str, list[str]] = defaultdict(list)
        for each in nodes:
            by_detail[each.detail].append(each.node)
        for detail, names in list(by_detail.items())[:_NAMES_SHOWN]:
            if detail:
                tables.print_paragraph(f"{some(names, 3)}: {detail}", _INDENT)


def _named(nodes: Sequence[str]) -> str:
    return nodes[0] if len(nodes) == 1 else f"{len(nodes)} nodes: {some(nodes, _NAMES_SHOWN)}"
