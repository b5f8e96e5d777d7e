"""Keeps the objects of each EdgeApplication as it asks, and its status. The garbage collector removes them
with the application."""

import asyncio
from collections.abc import Hashable, Iterator

from edgeproxy.cluster.records import Key
from edgeproxy.hub.controllers.slim import slim_pod
from edgeproxy.hub.controllers.work import Batch, Controller
from edgeproxy.hub.kube.client import ApiError
from edgeproxy.hub.kube.mirror import Mirror
from edgeproxy.hub.kube.writer import REFUSALS, Writer
from edgeproxy.hub.names import APPLICATION, TARGET_LABELS
from edgeproxy.hub.plan import changes
from edgeproxy.hub.plan.application import Placement, Rollout
from edgeproxy.hub.plan.objects import (
    ALLOWED_KINDS,
    EDGE_APPLICATION,
    POD,
    Fault,
    Object,
    group_of,
    is_deleted,
    key_of,
    labels_of,
    name_of,
)
from edgeproxy.hub.plan.rendering import Desired, ObjectId, Rendering, owner_of, render
from edgeproxy.hub.plan.targets import entries_of

_BY_LABELS = ("labels",)  # Indexes the applications that have a label target.


class Applications(Controller):
    name = "EdgeApplication"
    workers = 8

    def __init__(self, writer: Writer, nodes: Mirror) -> None:
        self._writer, self._nodes = writer, nodes
        self._applications = Mirror(EDGE_APPLICATION, index=_interests)
        self._pods = Mirror(POD, TARGET_LABELS, slim_pod, index=lambda pod: [key_of(pod)[0]])
        self._owned = {kind: Mirror(kind, APPLICATION, index=_owner) for kind in ALLOWED_KINDS}
        self._taken: dict[Key, set[ObjectId]] = {}  # By application: names that were someone else's.
        super().__init__((self._applications, nodes, self._pods, *self._owned.values()))
        self._applications.observers.append(lambda old, new: self.mark(key_of(new or old or {})))
        self._pods.observers.append(self._pod_changed)
        nodes.observers.append(self._node_changed)
        for mirror in self._owned.values():
            mirror.observers.append(self._owned_changed)

    def _owned_changed(self, old: Object | None, new: Object | None) -> None:
        for item in filter(None, (old, new)):
            if owner := owner_of(item):
                self.mark((key_of(item)[0], owner["name"]))

    def _pod_changed(self, old: Object | None, new: Object | None) -> None:
        self._mark_interested((*_BY_LABELS, key_of(new or old or {})[0]))

    def _node_changed(self, old: Object | None, new: Object | None) -> None:
        if not (old and new and labels_of(old) == labels_of(new)):
            self._mark_interested(_BY_LABELS, *(group_of(node) for node in (old, new) if node))

    def _mark_interested(self, *interests: Hashable) -> None:
        for interest in interests:
            for application in self._applications.under(interest):
                self.mark(key_of(application))

    async def reconcile(self, key: Key) -> None:
        application = self._applications.items.get(key)
        if application is None or is_deleted(application):
            self._taken.pop(key, None)
            return
        # A large one takes a second or two, and neither other applications nor the Lease may wait for that.
        rendering = await asyncio.to_thread(render, application)
        rollout = self._rollout(application, rendering)
        faults: list[Fault] = []
        taken = self._taken.setdefault(key, set())
        taken &= {desired.id for desired in rendering.objects}

        async def write(step: tuple[Desired, Object | None]) -> None:
            desired, patch = step
            try:
                if patch:
                    await self._writer.patch(self._owned[desired.kind], rollout.live[desired.id], patch)
                elif not await self._create(desired, taken):
                    cause = f"{desired} exists and is not this application's, so it is left alone"
                    faults.append(Fault("NotOwned", f"{desired.field}.metadata.name", cause))
            except ApiError as error:
                if error.status not in REFUSALS:
                    raise
                faults.append(Fault("Refused", desired.field, f"{desired}: {error}"))

        async def report() -> None:
            groups = [each.name for each in rendering.targets if self._nodes.under(each.name)]
            placement = Placement(self._nodes.items.values(), set(groups), self._pods.under(key[0]))
            now = self._rollout(application, rendering) if writes else rollout
            await self._writer.set_status(
                self._applications, application, now.status(placement, sorted(faults))
            )

        writes = rollout.writes()
        with Batch() as batch:
            await batch.each((step for step in writes if not step[0].target), write)
            await batch.each((step for step in writes if step[0].target), write)
            await batch.each(rollout.dropped(), lambda each: self._writer.delete(each[0], rollout.live[each]))
            if not batch.outdated:
                await report()
        if faults:
            self.mark_later(key)

    def _rollout(self, application: Object, rendering: Rendering) -> Rollout:
        owner = (key_of(application)[0], application["metadata"]["uid"])
        live = {
            (kind, name_of(each)): each
            for kind, mirror in self._owned.items()
            for each in mirror.under(owner)
        }
        return Rollout(application, rendering, live)

    async def _create(self, desired: Desired, taken: set[ObjectId]) -> bool:
        """False if another's object has the name. No watch shows those, so each is fetched again."""
        mirror, path = self._owned[desired.kind], desired.kind.path(*key_of(desired.body))
        existing = await self._writer.client.find(path) if desired.id in taken else None
        if existing is None:
            taken.discard(desired.id)
            try:
                await self._writer.create(mirror, desired.body)
                return True
            except ApiError as error:
                # A Service with a fixed address or node port fails on those before it fails on its name.
                if error.status not in (409, 422) or not (existing := await self._writer.client.find(path)):
                    raise
        if owner_of(existing).get("uid") != owner_of(desired.body)["uid"]:
            taken.add(desired.id)
            return False
        if patch := changes.patch_for(existing, desired.body):  # Ours, but it has lost the label we watch by.
            await self._writer.patch(mirror, existing, patch)
        return True


def _owner(item: Object) -> list[Hashable]:
    return [(key_of(item)[0], owner_of(item).get("uid"))]


def _interests(application: Object) -> Iterator[Hashable]:
    yield from (entry.get("name") for entry in entries_of(application, "targetNodeGroups"))
    if entries_of(application, "targetNodeLabels"):
        yield from (_BY_LABELS, (*_BY_LABELS, key_of(application)[0]))
