"""Wires the data plane's parts together, and shows the rest of the agent how they fare."""

from edgeproxy.dataplane import backends
from edgeproxy.dataplane.dns.service import DnsPath
from edgeproxy.dataplane.health_checks import HealthChecks
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.node_rules import NodeRules
from edgeproxy.dataplane.planner import Planner
from edgeproxy.dataplane.pod_path import samples
from edgeproxy.dataplane.pod_path.checks import PathChecker
from edgeproxy.dataplane.pod_path.trial import Trial
from edgeproxy.dataplane.sweeper import Sweeper
from edgeproxy.dataplane.sync import Sync, Timings
from edgeproxy.dataplane.writer import Writer
from edgeproxy.host.monitor import HostMonitor
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.tasks import Wakeup, in_thread, run_together
from edgeproxy.scope.findings import Findings


class Dataplane:
    def __init__(self, context: Context, host: HostMonitor) -> None:
        self._config, self._wakeup, self._checker = context.config.proxy, Wakeup(), PathChecker()
        self._planner = planner = Planner(context, self._wakeup)
        self.dns = DnsPath(context, host, lambda: planner.setup, self._checker, self._wakeup)
        self.health_checks = HealthChecks(context, lambda: self.healthy)
        self._node = NodeRules(context, host, self.dns, self.health_checks)
        self._sweeper = Sweeper(context, host, planner.claims.holders)
        self._sync = sync = Sync(context, planner, self._node, self._sweeper, self._wakeup, Timings())
        self.stats, self.progress, self.kernel_agrees = sync.stats, sync.progress, sync.kernel_agrees
        self.frontends_of, self.stuck_seconds = planner.claims.held_by, sync.stuck_seconds
        context.findings.observers.append(self._findings_changed)
        host.observers.append(self._wakeup)

    @property
    def backend_name(self) -> str:
        return self._sync.backend_name

    @property
    def programmed(self) -> bool:
        return self.progress.programmed.is_set()

    @property
    def healthy(self) -> bool:
        return self._sync.healthy

    @property
    def frontend_count(self) -> int:
        return len(self._planner.claims.holders)

    @property
    def flows_deleted(self) -> int:
        return self._sweeper.deleted

    @property
    def refused_updates(self) -> int:
        return sum(writer.refused_updates for writer in self._sync.writers.values())

    async def open(self) -> None:
        """Choose the back end, or raise FatalError. It changes no rule."""
        marks = Marks(self._config.mark_mask)
        self._sync.backend_name, chosen = await in_thread(backends.choose, self._config.backend, marks)
        self._sync.writers = {family: Writer(family, backend) for family, backend in chosen.items()}
        self.dns.rewrites_ports = await in_thread(chosen[4].rewrites_ports)

    async def run(self) -> None:
        """One turn as leader, after `open`."""
        self._planner.follow_setup()  # DNS's first check finds pods' links by it, before the first pass.
        await run_together(
            {
                "node rules": self._node.run(self.backend_name),
                "sync": self._sync.run(),
            },
            {"conntrack": self._sweeper.run(self.progress.tried)},  # Last, to hear of an interrupted write.
        )

    async def try_pod_paths(self) -> Trial:
        """For the doctor."""
        if not self.dns.entrances():
            return Trial(failure="this node has no pod on a veth or a bridge")
        blocked = await self.dns.blocked()
        chosen = samples.choose(self._planner.claims.holders.values(), self.dns.entrances())
        try:
            lost, failure = samples.lost(chosen, await self._checker.services(chosen)), self.dns.failure
        except OSError as error:
            lost, failure = (), error.strerror or str(error)
        return Trial(blocked, lost, self._planner.setup.pod_cidrs, failure)

    def _findings_changed(self, old: Findings, new: Findings) -> None:
        if old.hops is not new.hops or old.gateways is not new.gateways:  # The rest comes through the view.
            self._wakeup()
