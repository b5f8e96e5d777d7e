"""Which NodeGroup each node belongs to, the labels that say so, and each group's status."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from edgeproxy.cluster import names
from edgeproxy.hub.names import CLAIMED_BY, PREVIOUS_ZONE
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
    seniority,
    some,
)
from edgeproxy.hub.plan.pools import pool_of
from edgeproxy.hub.plan.selectors import check_labels, check_value


class NodeChange(NamedTuple):
    metadata: Object  # A merge patch.
    evict_first: bool = False  # Other groups' pods must go before the patch ends the old claim.


class Membership:
    """A node stays with the group that has it for as long as that wants it. Else the oldest gets it."""

    def __init__(self, groups: Iterable[Object], nodes: Iterable[Object]) -> None:
        self.groups = {name_of(group): group for group in sorted(groups, key=seniority)}
        self.nodes = {name_of(node): node for node in nodes}
        self.selected: dict[str, set[str]] = {}  # By group: the nodes that it wants, known or not.
        self.owners: dict[str, str] = {}  # By node.
        self._invalid: dict[str, Fault] = {}
        self._by_label: dict[tuple[str, str], set[str]] = defaultdict(set)
        for name, node in self.nodes.items():
            for label in _own_labels(node).items():
                self._by_label[label].add(name)
        wanted_by: dict[str, list[str]] = defaultdict(list)
        for name, group in self.groups.items():
            self.selected[name] = set() if is_deleted(group) else self._select(name, group)
            for wanted in self.selected[name] & self.nodes.keys():
                wanted_by[wanted].append(name)
        for name, rivals in wanted_by.items():
            holders = (annotations_of(self.nodes[name]).get(CLAIMED_BY), group_of(self.nodes[name]))
            self.owners[name] = next((each for each in holders if each and each in rivals), rivals[0])

    def _select(self, name: str, group: Object) -> set[str]:
        listed, labels = set(dig(group, "spec", "nodes") or ()), dig(group, "spec", "matchLabels")
        try:
            check_value(name, "metadata.name")
        except FieldError as error:
            self._invalid[name] = error.fault
            return set()
        if labels is None:
            return listed
        try:
            check_labels(labels, "spec.matchLabels")
            if labels.get(names.KUBEEDGE_GROUP, name) != name:
                raise FieldError("spec.matchLabels", f"{names.KUBEEDGE_GROUP} can only name this group")
        except FieldError as error:
            # A typo must not empty a site's group, so it keeps the members that it has.
            self._invalid[name] = error.fault
            return listed | self._by_label[names.KUBEEDGE_GROUP, name]
        matches = [self._by_label[label] for label in labels.items()] or [set(self.nodes)]
        return listed | set.intersection(*matches)

    def group_after(self, node: Object) -> str:
        """The node's group label once the hub is done. A label that concerns no NodeGroup is kept."""
        if owner := self.owners.get(name_of(node)):
            return owner
        return "" if CLAIMED_BY in annotations_of(node) or group_of(node) in self.groups else group_of(node)

    def change_for(self, node: Object) -> NodeChange | None:
        """The next write to this node. A move takes two: its labels, and after the eviction its claim."""
        owner, claim = self.owners.get(name_of(node)), annotations_of(node).get(CLAIMED_BY)
        zone = _own_labels(node).get(names.ZONE)
        zoned = bool(owner and dig(self.groups[owner], "spec", "topologyEnabled"))
        labels = {names.KUBEEDGE_GROUP: self.group_after(node) or None, names.ZONE: owner if zoned else zone}
        labels = _differing(labels, labels_of(node))
        annotations = {PREVIOUS_ZONE: (zone or "") if zoned else None}
        if not (labels and claim):
            annotations[CLAIMED_BY] = owner
        annotations = _differing(annotations, annotations_of(node))
        if not labels and not annotations:
            return None
        leaving = claim is not None and CLAIMED_BY in annotations
        return NodeChange({"labels": labels, "annotations": annotations}, evict_first=leaving)

    def faults(self, name: str) -> list[Fault]:
        found = [self._invalid[name]] if name in self._invalid else []
        try:
            pool_of(self.groups[name])
        except FieldError as error:
            found.append(error.fault)
        listed = dig(self.groups[name], "spec", "nodes") or ()
        for node in sorted(self.selected[name]):
            field = f"spec.nodes[{listed.index(node)}]" if node in listed else "spec.matchLabels"
            if node not in self.nodes:
                found.append(Fault("UnknownNode", field, f"there is no node {node}"))
            elif (owner := self.owners[node]) != name:
                found.append(Fault("NodeInOtherGroup", field, f"node {node} belongs to group {owner}"))
        return found

    def status(self, name: str, unlabelled: Mapping[str, str]) -> Object:
        """`unlabelled` says, by node, why the API server refused its label."""
        entries = [self._node_status(name, node, unlabelled) for node in sorted(self.selected[name])]
        members = [each for each in entries if each["selectionStatus"] == "Succeeded"]
        unready = [each["nodeName"] for each in members if each["readyStatus"] != "Ready"]
        faults = self.faults(name) + [
            Fault("Refused", f"node {node}", why)
            for node, why in sorted(unlabelled.items())
            if self.owners.get(node) == name
        ]
        if faults:
            message = faults[0].message
        elif not members:
            message = "selects no node"
        else:
            message = f"not ready: {some(unready)}" if unready else ""
        return {
            "observedGeneration": self.groups[name]["metadata"].get("generation"),
            "phase": PROCESSING if message else AVAILABLE,
            "ready": f"{len(members) - len(unready)}/{len(members)}",
            "message": message,
            "nodeStatuses": entries,
            "problems": problems(faults),
        }

    def _node_status(self, group: str, name: str, unlabelled: Mapping[str, str]) -> Object:
        node = self.nodes.get(name)
        if node is None:
            failure = "there is no such node"
        elif self.owners[name] != group:
            failure = f"it belongs to group {self.owners[name]}"
        else:
            failure = unlabelled.get(name, "")
        return {
            "nodeName": name,
            "readyStatus": readiness(node) if node else "Unknown",
            "selectionStatus": "Failed" if failure else "Succeeded",
            **({"selectionStatusReason": failure} if failure else {}),
        }


def readiness(node: Object) -> str:
    return {"True": "Ready", "False": "NotReady"}.get(condition(node, "Ready").get("status", ""), "Unknown")


def _own_labels(node: Object) -> dict[str, str]:
    """The node's labels, with its zone from before any group. Selecting by our own would oscillate."""
    previous = annotations_of(node).get(PREVIOUS_ZONE)
    if previous is None:
        return labels_of(node)
    others = {key: value for key, value in labels_of(node).items() if key != names.ZONE}
    return others | {names.ZONE: previous} if previous else others


def _differing(wanted: Mapping[str, str | None], present: Mapping[str, str]) -> dict[str, str | None]:
    return {key: value for key, value in wanted.items() if present.get(key) != value}
