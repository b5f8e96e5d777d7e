"""Keeps each Node's group label true, and each NodeGroup's status.

A claim on the Node, not a finalizer, records that the label is ours. So a NodeGroup can be deleted while no
hub runs, and the next one still frees its nodes.
"""

from edgeproxy.cluster.records import Key
from edgeproxy.hub.controllers.work import EVERYTHING, Batch, Controller
from edgeproxy.hub.kube.client import ApiError
from edgeproxy.hub.kube.mirror import Mirror
from edgeproxy.hub.kube.writer import REFUSALS, Writer
from edgeproxy.hub.names import TARGET_GROUP
from edgeproxy.hub.plan.membership import Membership, NodeChange
from edgeproxy.hub.plan.objects import POD, Object, group_of, is_deleted, name_of

KUBEEDGE_FINALIZER = "apps.kubeedge.io/nodegroup-controller"  # Left on groups that KubeEdge once ran.


class NodeGroups(Controller):
    name = "NodeGroup"

    def __init__(self, writer: Writer, groups: Mirror, nodes: Mirror) -> None:
        super().__init__((groups, nodes))
        self._writer, self._groups, self._nodes = writer, groups, nodes
        for mirror in self.mirrors:
            mirror.observers.append(lambda old, new: self.mark(EVERYTHING))

    async def reconcile(self, key: Key) -> None:
        membership = Membership(self._groups.items.values(), self._nodes.items.values())
        changes = [
            (node, change) for node in membership.nodes.values() if (change := membership.change_for(node))
        ]
        refused: dict[str, str] = {}
        unfinished = {name_of(node) for node, _ in changes}

        async def relabel(step: tuple[Object, NodeChange]) -> None:
            node, change = step
            try:
                if change.evict_first:
                    await self._evict_strangers(node)
                await self._writer.patch(self._nodes, node, {"metadata": change.metadata})
            except ApiError as error:
                if error.status not in REFUSALS:
                    raise
                refused[name_of(node)] = str(error)
                self.mark_later(key)
            unfinished.remove(name_of(node))

        async def report(name: str) -> None:
            group = membership.groups[name]
            if is_deleted(group):
                await self._let_go(group)
            elif not unfinished & membership.selected[name]:  # A status must not run ahead of the labels.
                await self._writer.set_status(self._groups, group, membership.status(name, refused))

        with Batch() as batch:
            await batch.each(changes, relabel)
            await batch.each(membership.groups, report)

    async def _evict_strangers(self, node: Object) -> None:
        """Otherwise a pod made for the old group would serve the new one, and the old would lack it."""
        strangers = await self._writer.client.request(
            "GET",
            POD.path(),
            labelSelector=f"{TARGET_GROUP},{TARGET_GROUP}!={group_of(node)}",
            fieldSelector=f"spec.nodeName={name_of(node)}",
        )
        for pod in strangers["items"] or ():
            if not is_deleted(pod):
                await self._writer.delete(POD, pod)

    async def _let_go(self, group: Object) -> None:
        finalizers = group["metadata"].get("finalizers", ())
        if KUBEEDGE_FINALIZER in finalizers and not self._nodes.under(name_of(group)):
            rest = [each for each in finalizers if each != KUBEEDGE_FINALIZER]
            await self._writer.patch(self._groups, group, {"metadata": {"finalizers": rest}})
