"""From an EdgeApplication to the objects that it asks for."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import msgspec

from edgeproxy.cluster import names
from edgeproxy.hub.names import APPLICATION
from edgeproxy.hub.plan import changes, cost, overriders
from edgeproxy.hub.plan.objects import (
    ALLOWED_KINDS,
    EDGE_APPLICATION,
    JOB,
    PER_TARGET_KINDS,
    SERVICE,
    STATEFUL_SET,
    Fault,
    FieldError,
    Kind,
    Object,
    dig,
    key_of,
    name_of,
)
from edgeproxy.hub.plan.spec import Manifest, Workload, read, without_nulls
from edgeproxy.hub.plan.targets import Target, place, read_targets

ObjectId: TypeAlias = tuple[Kind, str]  # Within the application's namespace.

_MAX_STATEFUL_SET_NAME = 52  # With a revision's hash it becomes a label's value, or no pod is ever made.
_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")
_SCOPES = {names.SCOPE, names.KUBEEDGE_TOPOLOGY, names.OPENYURT_TOPOLOGY, names.SUPEREDGE_TOPOLOGY}


class Desired(NamedTuple):
    kind: Kind
    ordinal: int  # Of its manifest.
    body: Object
    target: Target | None = None  # None for an object that all targets share.

    @property
    def id(self) -> ObjectId:
        return self.kind, name_of(self.body)

    @property
    def field(self) -> str:
        return _field(self.ordinal)

    def __str__(self) -> str:
        return f"{self.kind.name} {name_of(self.body)}"


class Rendering(NamedTuple):
    objects: list[Desired]  # The shared ones first, since pods may need them.
    targets: list[Target]
    faults: list[Fault]  # If there are any, `objects` may lack some that are still meant to exist.


def render(application: Object) -> Rendering:
    faults: list[Fault] = []
    targets = read_targets(application, faults)
    shared: list[Desired] = []
    workloads: list[Desired] = []
    for ordinal, manifest in enumerate(dig(application, "spec", "workloadTemplate", "manifests") or ()):
        try:
            template = _template(application, ordinal, without_nulls(manifest, _field(ordinal)))
            (workloads if template.kind in PER_TARGET_KINDS else shared).append(template)
        except FieldError as error:
            faults.append(error.fault)
    try:
        cost.check(len(shared), [each.body for each in workloads], targets)
    except FieldError as error:
        return Rendering([], targets, [error.fault, *faults])
    objects: dict[ObjectId, Desired] = {}
    for desired in (*shared, *_copies(workloads, targets, faults)):
        if cause := _name_fault(desired, objects):
            faults.append(FieldError(f"{desired.field}.metadata.name", cause).fault)
        else:
            changes.stamp(desired.body)
            objects[desired.id] = desired
    return Rendering(list(objects.values()), targets, faults)


def owner_of(item: Object) -> Object:
    """The reference to the EdgeApplication that controls it, or an empty one."""
    owners = item["metadata"].get("ownerReferences") or ()
    return next(
        (each for each in owners if each.get("controller") and each["kind"] == EDGE_APPLICATION.name), {}
    )


def _field(ordinal: int) -> str:
    return f"spec.workloadTemplate.manifests[{ordinal}]"


def _template(application: Object, ordinal: int, manifest: Any) -> Desired:
    field, (namespace, name) = _field(ordinal), key_of(application)
    head = read(manifest, Manifest, field)
    kind = Kind(head.api_version, head.kind)
    if kind not in ALLOWED_KINDS:
        allowed = ", ".join(" ".join(each) for each in ALLOWED_KINDS)
        raise FieldError(f"{field}.kind", f"{' '.join(kind)[:80]!r} is not one of {allowed}")
    if head.metadata.namespace not in ("", namespace):
        raise FieldError(f"{field}.metadata.namespace", f"it must be the application's own, {namespace}")
    if kind in PER_TARGET_KINDS:
        read(manifest, Workload, field)
    if kind == JOB and dig(manifest, "spec", "ttlSecondsAfterFinished") is not None:
        raise FieldError(f"{field}.spec.ttlSecondsAfterFinished", "a Job that is deleted would be run again")
    annotations = dict(head.metadata.annotations)
    if kind == SERVICE:
        if not _SCOPES & annotations.keys():
            annotations[names.KUBEEDGE_TOPOLOGY] = "range-nodegroup"
        if not annotations.get(names.GATEWAY_ADDRESSES, "").strip():
            annotations.pop(names.GATEWAY_ADDRESSES, None)  # Left to the allocator, which we would fight.
    owner = {"apiVersion": EDGE_APPLICATION.api_version, "kind": EDGE_APPLICATION.name, "name": name}
    owner |= {"uid": application["metadata"]["uid"]}
    manifest.pop("status", None)
    manifest["metadata"] = {
        "name": head.metadata.name,
        "namespace": namespace,
        "labels": head.metadata.labels | {APPLICATION: name[:63].rstrip("-.")},
        "annotations": annotations,
        "ownerReferences": [{**owner, "controller": True, "blockOwnerDeletion": True}],
    }
    return Desired(kind, ordinal, manifest)


def _copies(workloads: list[Desired], targets: list[Target], faults: list[Fault]) -> Iterator[Desired]:
    bodies = [each.body for each in workloads]
    encoded = [msgspec.json.encode(each) for each in bodies]
    for target in targets if workloads else ():
        # Running without an override, such as a site's own database address, is worse than waiting.
        if errors := list(overriders.unmatched(target.overriders, bodies, f"{target.field}.overriders")):
            faults.extend(error.fault for error in errors)
            continue
        for workload, text in zip(workloads, encoded, strict=True):
            body = msgspec.json.decode(text)
            overriders.override(body, target.overriders)
            place(body, target)
            yield workload._replace(body=body, target=target)


def _name_fault(desired: Desired, others: dict[ObjectId, Desired]) -> str:
    name = name_of(desired.body)
    if not _NAME.fullmatch(name):
        return f"{name[:80]!r} is not a name: use lower-case letters, digits, '-' and '.'"
    if desired.kind == STATEFUL_SET and len(name) > _MAX_STATEFUL_SET_NAME:
        return f"{desired} has a name of more than {_MAX_STATEFUL_SET_NAME} characters"
    return f"{others[desired.id].field} also makes {desired}" if desired.id in others else ""
