"""`doctor` on the node itself. What it imports needs Linux, which a laptop may lack."""

import asyncio
from typing import Any

import click
from msgspec import structs

from edgeproxy.admin.doctor.checks import diagnose
from edgeproxy.admin.doctor.evidence import AgentEvidence
from edgeproxy.admin.doctor.findings import Finding
from edgeproxy.admin.doctor.gather import look_at_host, look_at_process
from edgeproxy.admin.local_socket import NoAgentError, Question, ask
from edgeproxy.admin.reporter import Reporter
from edgeproxy.cli import flags, node_view, tables
from edgeproxy.runtime.errors import FatalError
from edgeproxy.runtime.problems import Problem

_INDENT = " " * 9


def run(given: dict[str, Any]) -> int:
    try:
        agent = ask(given["state_dir"], Question("doctor"), AgentEvidence)
    except NoAgentError:
        agent = _in_place_of_agent(given)
    findings = diagnose(look_at_host(agent.config, try_ports=not agent.running), agent)
    if given["output"] == "json":
        tables.print_json({"findings": findings})
    else:
        for finding in findings:
            _print(finding)
    return int(any(finding.result == "error" for finding in findings))


def _in_place_of_agent(given: dict[str, Any]) -> AgentEvidence:
    config = flags.to_config(given)
    evidence = AgentEvidence(False, config, look_at_process(config))
    if not node_view.has_source(given):
        return evidence
    try:
        context = node_view.read_cluster(config)
    except FatalError as error:
        return structs.replace(evidence, problems=(Problem("SourceUnreadable", "the source", str(error)),))
    return structs.replace(evidence, cluster=asyncio.run(Reporter(context).cluster_evidence()))


def _print(finding: Finding) -> None:
    click.echo(
        click.style(finding.result.ljust(len(_INDENT)), fg=tables.COLOURS.get(finding.result)) + finding.check
    )
    if finding.message:
        tables.print_paragraph(finding.message, _INDENT)
        # Not wrapped, so that a command in it can be copied.
        click.echo(f"{_INDENT}Remedy: {tables.printable(finding.remedy)}")
