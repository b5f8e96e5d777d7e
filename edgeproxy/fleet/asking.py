"""Runs one command in every agent's pod, as `kubectl exec` would. So it needs nothing new of an agent."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from edgeproxy.fleet.answers import Answer, Diagnosis, Report
from edgeproxy.fleet.roster import AGENT_PODS, CONTAINER, Target, Unasked, Why, node_row, pod_row, roster
from edgeproxy.hub.kube.client import ApiError, Client, connect
from edgeproxy.hub.plan.objects import MAX_MESSAGE, NODE, POD, Kind, Object
from edgeproxy.runtime.errors import FatalError

AT_ONCE = 50
MAX_ANSWER_BYTES = 2 << 20  # Several times a report with as many problems as an agent keeps.
USUAL_NAMESPACE = "kube-system"  # For a user who may not list the pods of all.

_Row = TypeVar("_Row")


async def ask_all(
    kubeconfig: Path | None,
    kind: type[Report],
    selector: str,
    seconds: float,
    progress: Callable[[int, int], None],
) -> tuple[list[Answer[Report]], list[Unasked]]:
    """`seconds` is for each node, and `progress` is told how many of how many are done."""
    async with connect(kubeconfig) as client:
        listed = await _roster(client, selector)
        waiting = [each for each in reversed(listed) if isinstance(each, Target)]
        unasked = [each for each in listed if isinstance(each, Unasked)]
        answers: list[Answer[Report]] = []
        total, skipped = len(waiting), len(unasked)

        async def work() -> None:
            while waiting:
                outcome = await _ask(client, waiting.pop(), kind, seconds)
                if isinstance(outcome, Unasked):
                    unasked.append(outcome)
                else:
                    answers.append(outcome)
                progress(len(answers) + len(unasked) - skipped, total)

        progress(0, total)
        async with asyncio.TaskGroup() as group:
            for number in range(min(total, AT_ONCE)):
                group.create_task(work(), name=f"asking {number}")
    return sorted(answers, key=lambda each: each.node), sorted(unasked, key=lambda each: each.node)


async def _roster(client: Client, selector: str) -> list[Target | Unasked]:
    async def rows(
        read: Callable[[Object], _Row], kind: Kind, labels: str, namespace: str = ""
    ) -> list[_Row]:
        pages = client.pages(kind, labels, namespace=namespace)
        return [read(item) async for page in pages for item in page["items"] or ()]

    if not (nodes := await rows(node_row, NODE, selector)):
        raise FatalError(f"no Node matches {selector}" if selector else "the cluster has no Nodes")
    where = "the cluster"
    try:
        pods = await rows(pod_row, POD, AGENT_PODS)
    except ApiError as error:
        if error.status != 403:
            raise
        pods, where = await rows(pod_row, POD, AGENT_PODS, USUAL_NAMESPACE), USUAL_NAMESPACE
    if not pods:
        raise FatalError(f"no pod in {where} is labelled {AGENT_PODS}: is edgeproxy installed there?")
    return list(roster(nodes, pods))


async def _ask(
    client: Client, target: Target, kind: type[Report], seconds: float
) -> Answer[Report] | Unasked:
    def unasked(reason: Why, detail: str) -> Unasked:
        words = " ".join(detail.replace(target.pod, "POD").split())
        return Unasked(target.node, target.group, reason, words[:MAX_MESSAGE])

    command = ("edgeproxy", "doctor" if kind is Diagnosis else "status", "--output=json")
    try:
        async with asyncio.timeout(seconds):
            done = await client.execute(
                POD.path(target.namespace, target.pod), CONTAINER, command, MAX_ANSWER_BYTES
            )
    except TimeoutError:
        return unasked("timed-out", f"no answer in {seconds:g} s")
    except ApiError as error:
        return unasked(_why(error), str(error))
    try:
        report = msgspec.json.decode(done.stdout, type=kind)
    except (ValueError, RecursionError) as error:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        if "no agent answers" in last_line:
            return unasked("agent-not-running", "no agent answers in its container")
        return unasked("failed", last_line or done.failure or f"its report cannot be read: {error}")
    # With no agent to ask, doctor judges the node by default settings, and may find all well.
    if isinstance(report, Diagnosis) and ("agent", "skipped") in {
        (f.check, f.result) for f in report.findings
    }:
        return unasked("agent-not-running", "no agent answers in its container")
    return Answer(target.node, target.group, report, msgspec.Raw(done.stdout))


def _why(error: ApiError) -> Why:
    """What a kubelet or a runtime refuses comes as an internal error, so only its words tell."""
    words = str(error)
    if error.status in (401, 403):
        return "denied"
    if error.status == 404 or any(each in words for each in ("container not found", "pod does not exist")):
        return "agent-not-running"
    return "failed" if 400 <= error.status < 500 or "error executing command" in words else "unreachable"
