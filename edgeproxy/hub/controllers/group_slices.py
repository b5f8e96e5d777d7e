"""Writes each group its own slice of every Service that has the label `edgeproxy.io/slices=per-group`."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from edgeproxy.admin.exposition import Metric, gauge
from edgeproxy.cluster import names
from edgeproxy.cluster.records import Key
from edgeproxy.hub.controllers.work import Batch, Controller
from edgeproxy.hub.kube.client import ApiError
from edgeproxy.hub.kube.mirror import Mirror, Slim
from edgeproxy.hub.kube.writer import Writer
from edgeproxy.hub.plan.group_slices import Fleet, Plan, Share
from edgeproxy.hub.plan.objects import (
    ENDPOINT_SLICE,
    NAMESPACE,
    SERVICE,
    Object,
    annotations_of,
    digest,
    is_deleted,
    key_of,
    labels_of,
    name_of,
)
from edgeproxy.scope.policy import Policy
from edgeproxy.sources import decode
from edgeproxy.sources.group_slices import encode

_MAX_CONTENT = 200 << 10  # The API server allows an object 256 KiB of annotations.
_LABELS = {
    names.SLICES: names.PER_GROUP,  # So that agents leave out those of other groups.
    "service.kubernetes.io/headless": "",  # So that kube-proxy leaves them out.
    "endpointslice.kubernetes.io/managed-by": "hub.edgeproxy.io",
}


class _Wanted(NamedTuple):
    group: str
    share: Share
    digest: str


class GroupSlices(Controller):
    name = "group slice"
    workers = 4

    def __init__(self, writer: Writer, nodes: Mirror, policy: Policy) -> None:
        self._writer, self._nodes, self._policy = writer, nodes, policy
        self._services = Mirror(SERVICE, f"{names.SLICES}={names.PER_GROUP}", _with_record(decode.SERVICES))
        self._namespaces = Mirror(NAMESPACE, slim=_with_record(decode.NAMESPACES))
        self._written = Mirror(ENDPOINT_SLICE, names.FOR_GROUP, _slim_group_slice, _services_of)
        # Labelled or not: the controller relabels a Service's slices one by one, and a plan needs them all.
        self._originals = Mirror(
            ENDPOINT_SLICE, names.SERVICE_NAME, _with_record(decode.SLICES), _services_of
        )
        self._originals.needed.clear()
        super().__init__((self._services, self._namespaces, self._written, self._originals, nodes))
        self._fleet: Fleet | None = None
        self._plans: dict[Key, Plan] = {}
        self._wanted: dict[Key, dict[str, _Wanted]] = {}  # By Service, and then by the slice's name.
        self._services.observers.append(lambda old, new: self._replan(_services_of(old, new)))
        self._originals.observers.append(self._original_changed)
        self._namespaces.observers.append(self._namespace_changed)
        self._written.observers.append(self._written_changed)
        nodes.observers.append(self._node_changed)

    def metrics(self) -> Iterable[Metric]:
        wanted = [each.share for by_name in self._wanted.values() for each in by_name.values()]
        whole = sum(bool(share.why_whole) for share in wanted)
        yield gauge("hub_group_slices", "Group slices that the hub keeps.", len(wanted))
        yield gauge("hub_group_slices_unsplit", "Those that send their group to the originals.", whole)

    def _original_changed(self, old: Object | None, new: Object | None) -> None:
        for key in _services_of(old, new):
            if key in self._services.items:
                self.mark(key)

    def _namespace_changed(self, old: Object | None, new: Object | None) -> None:
        if namespace := new or old:
            self._replan(key for key in self._services.items if key[0] == name_of(namespace))

    def _node_changed(self, old: Object | None, new: Object | None) -> None:
        if old is None or new is None or labels_of(old) != labels_of(new):
            self._fleet = None
            self._replan(self._services.items)

    def _written_changed(self, old: Object | None, new: Object | None) -> None:
        for key in _services_of(old, new):
            self.mark(key)

    def _replan(self, services: Iterable[Key]) -> None:
        for key in services:
            self._plans.pop(key, None)
            self.mark(key)

    async def reconcile(self, key: Key) -> None:
        if key in self._services.items:
            self._originals.needed.set()
            await self._originals.listed.wait()
        wanted, live = self._follow(key), self._written.items
        changed = [name for name, each in wanted.items() if _digest_of(live, key[0], name) != each.digest]
        surplus = [each for each in self._written.under(key) if name_of(each) not in wanted]
        with Batch() as batch:
            await batch.each(changed, lambda name: self._write(key, name, wanted[name]))
            await batch.each(surplus, lambda each: self._writer.delete(ENDPOINT_SLICE, each))

    def _follow(self, key: Key) -> dict[str, _Wanted]:
        """By name. If this raises, the next call starts afresh."""
        service, namespace = self._services.items.get(key), self._namespaces.items.get(("", key[0]))
        plan, wanted = self._plans.pop(key, None), self._wanted.pop(key, {})
        if service is None or namespace is None:
            return {}
        known = wanted
        if plan is None:
            if self._fleet is None:
                labels = {name: labels_of(node) for (_, name), node in self._nodes.items.items()}
                self._fleet = Fleet(labels, self._policy)
            plan, wanted = Plan(service["record"], namespace["record"], self._fleet), {}
        for group, share in plan.follow(each["record"] for each in self._originals.under(key)).items():
            entry = known.get(name := _name(key[1], group))
            if entry is None or entry.share != share:
                entry = _Wanted(group, share, _digest(_metadata(key[1], group, share)))
            wanted[name] = entry
        self._plans[key], self._wanted[key] = plan, wanted
        return wanted

    async def _write(self, service: Key, name: str, wanted: _Wanted) -> None:
        metadata, key = _metadata(service[1], wanted.group, wanted.share), (service[0], name)
        owner = {"apiVersion": "v1", "kind": "Service", "name": service[1]}
        metadata["ownerReferences"] = [owner | {"uid": wanted.share.coverage.service_uid}]
        if live := self._written.items.get(key):
            # Without its managedFields, an event is a quarter smaller.
            await self._writer.patch(self._written, live, {"metadata": metadata | {"managedFields": [{}]}})
            return
        body = {"metadata": metadata | {"namespace": service[0], "name": name}, "addressType": "IPv4"}
        try:
            await self._writer.create(self._written, body)
        except ApiError as error:
            if error.status != 409:
                raise
            # Someone has taken off the label by which it is watched.
            found = await self._writer.client.request("GET", ENDPOINT_SLICE.path(*key))
            await self._writer.patch(self._written, found, {"metadata": metadata})


def _name(service: str, group: str) -> str:
    readable = re.sub("[^a-z0-9]+", "-", group.lower()) or "ungrouped"
    return f"{service}-{readable}-{digest([service, group])[:8]}"


def _metadata(service: str, group: str, share: Share) -> Object:
    content = encode(*share)
    if len(content) > _MAX_CONTENT:
        bare = msgspec.structs.replace(share.coverage, nodes=None, labels=())
        content = encode(bare, (), "it would be too large")
    labels = _LABELS | {names.FOR_GROUP: group, names.FOR_SERVICE: service}
    return {"labels": labels, "annotations": {names.GROUP_ENDPOINTS: content}}


def _digest(metadata: Object) -> str:
    """Of those fields that the hub writes."""
    item = {"metadata": metadata}
    labels = [labels_of(item).get(key) for key in (*_LABELS, names.FOR_GROUP, names.FOR_SERVICE)]
    return digest([labels, annotations_of(item).get(names.GROUP_ENDPOINTS)])


def _digest_of(live: dict[Key, Object], namespace: str, name: str) -> str | None:
    return found["digest"] if (found := live.get((namespace, name))) else None


def _identity(item: Object) -> Object:
    metadata = item["metadata"]
    return {key: metadata[key] for key in ("namespace", "name", "uid", "resourceVersion") if key in metadata}


def _slim_group_slice(item: Object) -> Object:
    service = labels_of(item).get(names.FOR_SERVICE, "")
    return {"metadata": _identity(item), "service": service, "digest": _digest(item["metadata"])}


def _with_record(resource: decode.Resource) -> Slim:
    """Cuts an object down to the record that an agent would make of it."""

    def slim(item: Object) -> Object | None:
        records = resource.decode(msgspec.json.encode(item)).records
        if not records or (resource is decode.SERVICES and is_deleted(item)):
            return None  # The garbage collector may be waiting for a Service's slices to go.
        service = labels_of(item).get(names.SERVICE_NAME) if resource is decode.SLICES else name_of(item)
        return {"metadata": _identity(item), "service": service, "record": records[0]}

    return slim


def _services_of(*items: Object | None) -> set[Key]:
    return {(key_of(item)[0], item["service"]) for item in items if item}
