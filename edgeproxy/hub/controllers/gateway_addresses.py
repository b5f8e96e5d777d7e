"""Gives gateway Services their addresses. One worker plans for all of them, so none is given twice."""

from edgeproxy.cluster import names
from edgeproxy.cluster.records import Key
from edgeproxy.hub.controllers.work import EVERYTHING, Batch, Controller
from edgeproxy.hub.kube.mirror import Mirror, whole
from edgeproxy.hub.kube.writer import Writer, timestamp
from edgeproxy.hub.names import ALLOCATED
from edgeproxy.hub.plan import gateways
from edgeproxy.hub.plan.objects import SERVICE, Object, annotations_of, condition


class GatewayAddresses(Controller):
    name = "gateway address"

    def __init__(self, writer: Writer, groups: Mirror, nodes: Mirror) -> None:
        self._writer, self._groups, self._nodes = writer, groups, nodes
        self._services = Mirror(SERVICE, slim=_if_concerned)
        super().__init__((self._services, groups, nodes))
        self._services.observers.append(lambda old, new: self.mark(EVERYTHING))
        groups.observers.append(self._group_changed)

    def _group_changed(self, old: Object | None, new: Object | None) -> None:
        before, after = (
            annotations_of(each).get(names.GATEWAY_POOL) if each else None for each in (old, new)
        )
        if before != after:
            self.mark(EVERYTHING)

    async def reconcile(self, key: Key) -> None:
        objects = (mirror.items.values() for mirror in (self._services, self._groups, self._nodes))
        with Batch() as batch:
            await batch.each(gateways.allocate(*objects), self._write)

    async def _write(self, allocation: gateways.Allocation) -> None:
        service, fault = allocation.service, allocation.fault
        if allocation.annotations:
            # The reply brings on another pass, which writes the status from what is then true.
            await self._writer.patch(
                self._services, service, {"metadata": {"annotations": allocation.annotations}}
            )
        elif patch := gateways.status_patch(allocation, service, timestamp()):
            if fault and "conditions" in patch:
                await self._writer.warn(SERVICE, service, fault.reason, fault.message)
            await self._writer.patch(self._services, service, {"status": patch}, "/status")


def _if_concerned(service: Object) -> Object | None:
    marked = ALLOCATED in annotations_of(service) or condition(service, gateways.CONDITION)
    return whole(service) if gateways.is_gateway(service) or marked else None
