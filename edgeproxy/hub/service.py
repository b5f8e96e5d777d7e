"""The hub's wiring: stand for election, and run the chosen controllers while leading."""

import logging
from pathlib import Path

from msgspec import Struct

from edgeproxy.hub.controllers.applications import Applications
from edgeproxy.hub.controllers.gateway_addresses import GatewayAddresses
from edgeproxy.hub.controllers.group_slices import GroupSlices
from edgeproxy.hub.controllers.node_groups import NodeGroups
from edgeproxy.hub.controllers.slim import slim_node
from edgeproxy.hub.controllers.work import Controller
from edgeproxy.hub.kube.client import Client, connect
from edgeproxy.hub.kube.lease import Lease, LeaseLostError
from edgeproxy.hub.kube.mirror import Mirror
from edgeproxy.hub.kube.writer import Writer
from edgeproxy.hub.monitor import Monitor
from edgeproxy.hub.plan.objects import NODE, NODE_GROUP, group_of
from edgeproxy.runtime.config import HostPort
from edgeproxy.runtime.problems import Problems
from edgeproxy.runtime.tasks import run_together
from edgeproxy.scope.policy import Policy

log = logging.getLogger("edgeproxy.hub")


class HubConfig(Struct, frozen=True):
    kubeconfig: Path | None
    lease_namespace: str
    lease_seconds: int
    node_groups: bool
    edge_applications: bool
    gateway_addresses: bool
    group_slices: bool
    policy: Policy
    health_address: HostPort | None = None
    metrics_address: HostPort | None = None


async def run(config: HubConfig) -> None:
    """Endless. On cancellation it hands the Lease on."""
    async with connect(config.kubeconfig) as client:
        problems = Problems()
        lease = Lease(client, problems, config.lease_namespace, config.lease_seconds)
        monitor = Monitor(lease, problems)
        ports = {
            f"port {address}": monitor.serve(address, with_metrics=address == config.metrics_address)
            for address in {config.health_address, config.metrics_address}
            if address
        }
        await run_together({"election": _stand(config, client, problems, lease, monitor)}, ports)


async def _stand(
    config: HubConfig, client: Client, problems: Problems, lease: Lease, monitor: Monitor
) -> None:
    try:
        while True:
            await lease.acquire()
            try:
                await run_together(
                    {"lease": lease.keep(), "controllers": _lead(config, client, problems, monitor)}
                )
            except LeaseLostError as error:
                log.warning("no longer leading: %s", error)
                for problem in problems:
                    if problem.reason == "CannotWatch":  # A standby watches nothing.
                        problems.clear(problem.reason, problem.subject)
    finally:
        await lease.release()


async def _lead(config: HubConfig, client: Client, problems: Problems, monitor: Monitor) -> None:
    """Each term starts from fresh lists, and so knows all that the last leader wrote."""
    writer, groups = Writer(client), Mirror(NODE_GROUP)
    nodes = Mirror(NODE, slim=slim_node, index=lambda node: [group_of(node)])
    controllers: list[Controller] = []
    if config.node_groups:
        controllers.append(NodeGroups(writer, groups, nodes))
    if config.edge_applications:
        controllers.append(Applications(writer, nodes))
    if config.gateway_addresses:
        controllers.append(GatewayAddresses(writer, groups, nodes))
    if config.group_slices:  # It writes at each change of a pod, which is too often for the log.
        controllers.append(GroupSlices(Writer(client, logging.DEBUG), nodes, config.policy))
    mirrors = dict.fromkeys(mirror for controller in controllers for mirror in controller.mirrors)
    jobs = {
        f"watch {index} of {each.kind.plural}": each.run(client, problems)
        for index, each in enumerate(mirrors)
    }
    with monitor.leading(controllers):
        await run_together(jobs | {controller.name: controller.run() for controller in controllers})
