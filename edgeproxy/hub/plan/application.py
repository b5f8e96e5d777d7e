"""The writes that one EdgeApplication needs now, and its status."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from edgeproxy.hub.names import ORDER
from edgeproxy.hub.plan import changes, order
from edgeproxy.hub.plan.objects import (
    AVAILABLE,
    PROCESSING,
    Fault,
    FieldError,
    Object,
    annotations_of,
    condition,
    dig,
    group_of,
    is_deleted,
    labels_of,
    name_of,
    problems,
    some,
)
from edgeproxy.hub.plan.progress import Progress, progress_of
from edgeproxy.hub.plan.rendering import Desired, ObjectId, Rendering
from edgeproxy.hub.plan.selectors import Selector
from edgeproxy.hub.plan.spec import read


class Placement(NamedTuple):
    """What the status needs to know of the cluster."""

    nodes: Collection[Object]
    groups: Collection[str]  # Those that have a node.
    pods: Collection[Object]  # Of label targets, in the application's namespace.


class Rollout:
    """`live` holds the objects that this application owns, and no other."""

    def __init__(self, application: Object, rendering: Rendering, live: Mapping[ObjectId, Object]) -> None:
        self.application, self.rendering, self.live = application, rendering, live
        self.progress = [(each, progress_of(each, live.get(each.id))) for each in rendering.objects]
        self.faults = list(rendering.faults)
        workloads: dict[str, dict[str, Progress]] = defaultdict(dict)
        for desired, progress in self.progress:
            if desired.target:
                workloads[desired.target.name][str(desired)] = progress
        targets = [target.name for target in rendering.targets]
        try:
            ranks = order.parse_order(annotations_of(application).get(ORDER, ""), targets)
            self.held, self.waiting_for = order.gate(ranks, workloads)
        except FieldError as error:
            # Whoever wrote an order meant to be careful, so a typo must not update every site at once.
            self.faults.append(error.fault)
            self.held, self.waiting_for = set(targets), f"a readable {ORDER}"

    def is_held(self, desired: Desired) -> bool:
        """The order holds back new templates only. Drift from the current one is always repaired."""
        if desired.target is None or desired.target.name not in self.held:
            return False
        live = self.live.get(desired.id)
        return live is None or not changes.is_current(live, desired.body)

    def writes(self) -> list[tuple[Desired, Object | None]]:
        """Each object to write, with its patch, or with None if it is to be created."""
        found: list[tuple[Desired, Object | None]] = []
        for desired in self.rendering.objects:
            live = self.live.get(desired.id)
            if self.is_held(desired):
                continue
            if live is None:
                found.append((desired, None))
            elif not is_deleted(live) and (patch := changes.patch_for(live, desired.body)):
                found.append((desired, patch))
        return found

    def dropped(self) -> list[ObjectId]:
        """The objects to delete. There are none while the spec has a fault, which may hide some."""
        if self.rendering.faults:
            return []
        wanted = {desired.id for desired in self.rendering.objects}
        return [key for key, live in self.live.items() if key not in wanted and not is_deleted(live)]

    def status(self, placement: Placement, refusals: Iterable[Fault] = ()) -> Object:
        faults = [*self.faults, *refusals]
        pending = [desired for desired, progress in self.progress if not progress.available]
        behind = {desired.target.name for desired in pending if desired.target}
        served = {desired.target.name for desired in self.rendering.objects if desired.target} - behind
        waiting_for = self.waiting_for if any(map(self.is_held, pending)) else ""
        unserved = self._unserved_groups(placement)
        if faults:
            message = faults[0].message
        elif empty := self._empty_targets(placement, behind):
            message = f"no node is in {some(empty)}"
        elif waiting_for:
            message = f"waiting for {waiting_for}"
        elif pending:
            message = f"not available: {some(map(str, pending), 3)}"
        else:
            message = f"no ready replica in {some(unserved)}" if unserved else ""
        counts = [progress for _, progress in self.progress]
        return {
            "observedGeneration": self.application["metadata"].get("generation"),
            "phase": PROCESSING if faults or pending else AVAILABLE,
            "ready": f"{sum(each.ready for each in counts)}/{sum(each.wanted for each in counts)}",
            "targets": f"{len(served)}/{len(self.rendering.targets)}",
            "message": message,
            "waitingFor": waiting_for,
            "unservedGroups": unserved,
            "workloadStatus": [_entry(desired, progress) for desired, progress in self.progress],
            "problems": problems(faults),
        }

    def _empty_targets(self, placement: Placement, among: set[str]) -> list[str]:
        return [
            target.name
            for target in self.rendering.targets
            if target.name in among
            and not (
                _selected(target.selector, placement) if target.selector else target.name in placement.groups
            )
        ]

    def _unserved_groups(self, placement: Placement) -> list[str]:
        """Groups that some target covers, and in which some manifest has no ready replica of any target."""
        covered: set[tuple[int, str]] = set()
        served: set[tuple[int, str]] = set()
        for desired, progress in self.progress:
            if desired.target is None:
                continue
            if desired.target.selector is None:
                groups = {desired.target.name}
                serving = groups if progress.ready else set()
            else:
                groups = set(map(group_of, _selected(desired.target.selector, placement)))
                serving = _groups_with_ready_pod(desired, placement)
            covered |= {(desired.ordinal, group) for group in groups if group}
            served |= {(desired.ordinal, group) for group in serving}
        return sorted({group for _, group in covered - served})


def _selected(selector: Selector, placement: Placement) -> Sequence[Object]:
    return [node for node in placement.nodes if selector.matches(labels_of(node))]


def _groups_with_ready_pod(desired: Desired, placement: Placement) -> set[str]:
    selector = read(desired.body["spec"]["selector"], Selector, desired.field)
    hosts = {
        dig(pod, "spec", "nodeName")
        for pod in placement.pods
        if selector.matches(labels_of(pod))
        and condition(pod, "Ready").get("status") == "True"
        and not is_deleted(pod)
    }
    return {group_of(node) for node in placement.nodes if name_of(node) in hosts}


def _entry(desired: Desired, progress: Progress) -> Object:
    group, _, version = desired.kind.api_version.rpartition("/")
    identifier = {
        "ordinal": desired.ordinal,
        **({"group": group} if group else {}),
        "version": version,
        "kind": desired.kind.name,
        "resource": desired.kind.plural,
        "namespace": desired.body["metadata"]["namespace"],
        "name": name_of(desired.body),
    }
    entry: Object = {"identifier": identifier, "conditions": AVAILABLE if progress.available else PROCESSING}
    return entry | {"ready": f"{progress.ready}/{progress.wanted}"} if desired.target else entry
