"""Many agents' reports as one: a line for each site, and like findings together. With `-o json` these are
printed as they are."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar

from msgspec import Raw, Struct

from edgeproxy.fleet.answers import Answer, Diagnosis, Finding, Report, Site, Status
from edgeproxy.fleet.roster import Unasked

_Line = TypeVar("_Line")

_SEVERITY = {"error": 0, "warning": 1}
_WORD = re.compile(r"\w(?:[\w.-]*\w)?")
# What differs from node to node for one and the same fault: addresses, pods' links, and counts.
_PARTICULAR = re.compile(
    r"[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*|\b(?:veth|cali|lxc)[0-9a-f]+\b|(?<![\w-])(?<!port )\d+(?:\.\d+)*"
)


class StatusLine(Struct, frozen=True):
    group: str | None
    nodes: int
    answered: int
    ready: int
    connected: int
    state_age_seconds: float | None  # The oldest, among agents that do not follow their source.
    dead_peers: list[str]  # By any member's word.
    gateways: int
    gateways_held: int
    out_of_scope: int  # Services, on the node that has the most.
    fallback: int
    problems: int  # Different ones.
    versions: list[str]


class DoctorLine(Struct, frozen=True):
    group: str | None
    nodes: int
    answered: int
    errors: list[str]  # The checks' names.
    warnings: list[str]


class Alike(Struct, frozen=True):
    """One fault on several nodes, in the words of the first of them."""

    check: str  # Or a problem's reason.
    result: str
    nodes: list[str]
    messages: list[str]
    remedies: list[str]
    identical: bool  # Whether those are every node's very words.


class NodeReport(Struct, frozen=True):
    node: str
    group: str | None
    report: Raw


class Summary(Struct, frozen=True):
    sites: list[StatusLine] | list[DoctorLine]
    findings: list[Alike]  # The gravest first, and then the most widespread.
    unasked: list[Unasked]
    nodes: list[NodeReport]

    @property
    def exit_status(self) -> int:
        if any(each.result == "error" for each in self.findings):
            return 1
        return 3 if not self.nodes or any(each.reason != "no-agent-pod" for each in self.unasked) else 0


def of_status(answers: Sequence[Answer[Status]], unasked: list[Unasked]) -> Summary:
    def findings(status: Status) -> Iterable[Finding]:
        if not status.ready:
            yield Finding("NotReady", "error", "The agent has no cluster state, rules or DNS.")
        for each in status.problems:
            yield Finding(each.reason, "warning", f"{each.subject}: {each.message}")

    sites = _by_site(answers, unasked, _status_line)
    return Summary(sites, _alike(answers, unasked, findings), unasked, _whole(answers))


def of_doctor(answers: Sequence[Answer[Diagnosis]], unasked: list[Unasked]) -> Summary:
    def findings(diagnosis: Diagnosis) -> Iterable[Finding]:
        return (each for each in diagnosis.findings if each.result != "ok")

    sites = _by_site(answers, unasked, _doctor_line)
    return Summary(sites, _alike(answers, unasked, findings), unasked, _whole(answers))


def shape(message: str, node_names: Collection[str]) -> str:
    """Equal for messages that tell of the same fault."""
    return _PARTICULAR.sub("#", _WORD.sub(lambda word: "#" if word[0] in node_names else word[0], message))


def _whole(answers: Sequence[Answer[Report]]) -> list[NodeReport]:
    return [NodeReport(each.node, each.group, each.whole) for each in answers]


def _by_site(
    answers: Sequence[Answer[Report]],
    unasked: list[Unasked],
    line: Callable[[str | None, int, list[Report]], _Line],
) -> list[_Line]:
    reports: defaultdict[str | None, list[Report]] = defaultdict(list)
    sizes: defaultdict[str | None, int] = defaultdict(int)
    for answer in answers:
        reports[answer.group].append(answer.report)
        sizes[answer.group] += 1
    for each in unasked:
        sizes[each.group] += 1
    in_order = sorted(sizes, key=lambda group: (group is None, _natural(group or "")))
    return [line(group, sizes[group], reports[group]) for group in in_order]


def _status_line(group: str | None, nodes: int, reports: list[Status]) -> StatusLine:
    sites = [each.site or Site() for each in reports]
    gateways = [gateway for site in sites for gateway in site.gateways]
    ages = [each.source.age_seconds for each in reports if not each.source.connected]
    return StatusLine(
        group,
        nodes,
        answered=len(reports),
        ready=sum(each.ready for each in reports),
        connected=sum(each.source.connected for each in reports),
        state_age_seconds=max((age for age in ages if age is not None), default=None),
        dead_peers=sorted({peer.name for site in sites for peer in site.peers if peer.health == "dead"}),
        gateways=len({each.address for each in gateways}),
        gateways_held=len({each.address for each in gateways if each.state == "holding"}),
        out_of_scope=max((each.services.get("out-of-scope", 0) for each in reports), default=0),
        fallback=max((each.services.get("fallback", 0) for each in reports), default=0),
        problems=len({(problem.reason, problem.subject) for each in reports for problem in each.problems}),
        versions=sorted({each.version for each in reports}),
    )


def _doctor_line(group: str | None, nodes: int, reports: list[Diagnosis]) -> DoctorLine:
    errors, warnings = (
        sorted({each.check for report in reports for each in report.findings if each.result == result})
        for result in ("error", "warning")
    )
    return DoctorLine(group, nodes, len(reports), errors, warnings)


def _alike(
    answers: Sequence[Answer[Report]], unasked: list[Unasked], findings: Callable[[Report], Iterable[Finding]]
) -> list[Alike]:
    node_names = {each.node for each in answers} | {each.node for each in unasked}
    found: defaultdict[tuple[str, str, str], dict[str, list[Finding]]] = defaultdict(dict)
    for answer in sorted(answers, key=lambda each: _natural(each.node)):
        for each in findings(answer.report):
            key = (each.check, each.result, shape(each.message, node_names))
            found[key].setdefault(answer.node, []).append(each)
    groups = []
    for (check, result, _), by_node in found.items():
        first, *others = by_node.values()
        messages = list(dict.fromkeys(each.message for each in first))
        remedies = list(dict.fromkeys(each.remedy for each in first if each.remedy))
        identical = all(each == first for each in others)
        groups.append(Alike(check, result, list(by_node), messages, remedies, identical))
    return sorted(groups, key=lambda each: (_SEVERITY.get(each.result, 2), -len(each.nodes), each.check))


def _natural(name: str) -> str:
    """Sorts shop-2 before shop-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
