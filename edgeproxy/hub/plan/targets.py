"""The places where an EdgeApplication runs, and how a workload is tied to one."""

import hashlib
from typing import NamedTuple

import msgspec

from edgeproxy.cluster import names
from edgeproxy.hub.names import TARGET_GROUP, TARGET_LABELS
from edgeproxy.hub.plan import overriders
from edgeproxy.hub.plan.objects import DEPLOYMENT, Fault, FieldError, Object, dig
from edgeproxy.hub.plan.selectors import Selector, check_value
from edgeproxy.hub.plan.spec import GroupEntry, LabelsEntry, Overriders, read, without_nulls


class Target(NamedTuple):
    name: str  # As the rollout order and the status call it: a group, or `targetNodeLabels[0]`.
    suffix: str  # Of its workloads' names.
    field: str
    overriders: Overriders
    selector: Selector | None = None  # None for a group.

    @property
    def label(self) -> dict[str, str]:
        return {TARGET_GROUP if self.selector is None else TARGET_LABELS: self.suffix}


def entries_of(application: Object, key: str) -> list[Object]:
    return dig(application, "spec", "workloadScope", key) or []


def read_targets(application: Object, faults: list[Fault]) -> list[Target]:
    """The good ones. Each of the others adds a fault."""
    targets: dict[str, Target] = {}
    for key, reader in (("targetNodeGroups", _group_target), ("targetNodeLabels", _label_target)):
        for index, entry in enumerate(entries_of(application, key)):
            field = f"spec.workloadScope.{key}[{index}]"
            try:
                target = reader(without_nulls(entry, field), field)
                overriders.check(target.overriders, f"{field}.overriders")
                if target.suffix in targets:
                    raise FieldError(field, f"it repeats {targets[target.suffix].field}")
                targets[target.suffix] = target
            except FieldError as error:
                faults.append(error.fault)
    return list(targets.values())


def _group_target(entry: Object, field: str) -> Target:
    group = read(entry, GroupEntry, field)
    check_value(group.name, f"{field}.name")
    return Target(group.name, group.name, field, group.overriders)


def _label_target(entry: Object, field: str) -> Target:
    labels = read(entry, LabelsEntry, field)
    selector = labels.label_selector
    selector.check(f"{field}.labelSelector")
    # For matchLabels alone, this is the name that KubeEdge gives.
    words = [key + value for key, value in sorted(selector.match_labels.items())]
    words += sorted(
        f"\n{each.key} {each.operator} {sorted(each.values)}" for each in selector.match_expressions
    )
    suffix = "ls-" + hashlib.sha256("".join(words).encode()).hexdigest()[:8]
    return Target(field.rpartition(".")[2], suffix, field, labels.overriders, selector)


def place(workload: Object, target: Target) -> None:
    """Edits the workload in place. The template's own constraints hold as well."""
    spec, metadata = workload["spec"], workload["metadata"]
    metadata["name"] += f"-{target.suffix}"
    metadata["labels"].update(target.label)
    spec["selector"].setdefault("matchLabels", {}).update(target.label)
    spec["template"].setdefault("metadata", {}).setdefault("labels", {}).update(target.label)
    if target.selector is None:
        spec["template"]["spec"].setdefault("nodeSelector", {})[names.KUBEEDGE_GROUP] = target.name
    else:
        _require(spec["template"]["spec"], target.selector)
        _spread(workload)


def _require(pod: Object, selector: Selector) -> None:
    if requirements := msgspec.json.decode(msgspec.json.encode(selector.requirements())):
        affinity = pod.setdefault("affinity", {}).setdefault("nodeAffinity", {})
        required = affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
        # Terms are alternatives, so each must carry the requirements.
        required["nodeSelectorTerms"] = [
            term | {"matchExpressions": [*term.get("matchExpressions", ()), *requirements]}
            for term in required.get("nodeSelectorTerms") or [{}]
        ]


def _spread(workload: Object) -> None:
    constraints = workload["spec"]["template"]["spec"].setdefault("topologySpreadConstraints", [])
    if any(each.get("topologyKey") == names.KUBEEDGE_GROUP for each in constraints):
        return
    # A hard constraint would let one full or offline site stall the rest, and bar nodes in no group.
    spread = {
        "topologyKey": names.KUBEEDGE_GROUP,
        "maxSkew": 1,
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": workload["spec"]["selector"],
    }
    if workload["kind"] == DEPLOYMENT.name:
        spread["matchLabelKeys"] = ["pod-template-hash"]  # Pods that a rollout will remove do not count.
    constraints.append(spread)
