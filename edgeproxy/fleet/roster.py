"""Which pod to ask on each node, or why there is none."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct

from edgeproxy.cluster import names
from edgeproxy.hub.plan.objects import Object, condition, dig, is_deleted, key_of, labels_of, name_of
from edgeproxy.scope.tiers import group_of

AGENT_PODS = "app.kubernetes.io/name=edgeproxy"
CONTAINER = "edgeproxy"

Why: TypeAlias = Literal[
    "no-agent-pod",  # No DaemonSet selects the node, which may be as meant.
    "node-offline",
    "agent-not-running",
    "denied",
    "unreachable",  # The API server has no way to the kubelet, or we have none to the API server.
    "timed-out",
    "failed",  # The command ran, and gave no report.
]


class Unasked(Struct, frozen=True):
    node: str
    group: str | None
    reason: Why
    detail: str = ""


class Target(NamedTuple):
    node: str
    group: str | None
    namespace: str
    pod: str


class NodeRow(NamedTuple):
    name: str
    labels: dict[str, str]
    offline: str  # Says since when. Empty if the kubelet reports, even that it is not ready.


class PodRow(NamedTuple):
    node: str
    namespace: str
    name: str
    stopped: str  # Why the agent's container does not run.
    group_labels: tuple[str, ...]
    rank: tuple[bool, bool, bool, str]  # Of the two pods of an upgrade, the higher is asked.


def node_row(node: Object) -> NodeRow:
    ready = condition(node, "Ready")
    since = f"silent since {ready.get('lastTransitionTime') or 'an unknown time'}"
    return NodeRow(name_of(node), labels_of(node), since if ready.get("status") == "Unknown" else "")


def pod_row(pod: Object) -> PodRow:
    arguments = _agent_of(dig(pod, "spec", "containers")).get("args") or []
    status = _agent_of(dig(pod, "status", "containerStatuses"))
    running = dig(status, "state", "running") is not None
    causes = (dig(status, "state", state, "reason") for state in ("waiting", "terminated"))
    stopped = "" if running else next(filter(None, causes), dig(pod, "status", "phase") or "Pending")
    rank = (running, not is_deleted(pod), bool(status.get("ready")), pod["metadata"]["creationTimestamp"])
    return PodRow(_node_of(pod), *key_of(pod), stopped, tuple(_group_labels(arguments)), rank)


def roster(nodes: Iterable[NodeRow], pods: Iterable[PodRow]) -> Iterator[Target | Unasked]:
    best = {pod.node: pod for pod in sorted(pods, key=lambda pod: pod.rank)}
    in_use = sorted({key for pod in best.values() for key in pod.group_labels})
    for node in nodes:
        pod = best.get(node.name)
        keys = pod.group_labels or names.GROUP_LABELS if pod else (*in_use, *names.GROUP_LABELS)
        group = group_of(node.labels, keys) or None
        if pod is None:
            yield Unasked(node.name, group, "no-agent-pod")
        elif node.offline:
            yield Unasked(node.name, group, "node-offline", node.offline)
        elif pod.stopped:
            yield Unasked(node.name, group, "agent-not-running", pod.stopped)
        else:
            yield Target(node.name, group, pod.namespace, pod.name)


def _agent_of(containers: list[Object] | None) -> Object:
    return next((each for each in containers or () if each["name"] == CONTAINER), {})


def _node_of(pod: Object) -> str:
    """A DaemonSet's pod that does not fit on its node names that only in its affinity."""
    required = dig(pod, "spec", "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
    fields = (
        each for term in dig(required, "nodeSelectorTerms") or () for each in term.get("matchFields", ())
    )
    return str(dig(pod, "spec", "nodeName") or next((each["values"][0] for each in fields), ""))


def _group_labels(arguments: list[str]) -> Iterator[str]:
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if before == "--group-label" or argument.startswith("--group-label="):
            yield argument.removeprefix("--group-label=")
