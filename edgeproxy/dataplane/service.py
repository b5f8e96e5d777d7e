"""The one loop that writes to the kernel."""

import asyncio
import logging
import time
from contextlib import suppress

from edgeproxy.cluster.records import Family, Key, family_of
from edgeproxy.dataplane import backends
from edgeproxy.dataplane.backend import BackendError
from edgeproxy.dataplane.dns.service import DnsPath
from edgeproxy.dataplane.forward_policy import ForwardPolicy
from edgeproxy.dataplane.health_checks import HealthChecks
from edgeproxy.dataplane.localhost import LocalhostLinks
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.model import HOP_LINK, Frontend, HostRules, Vip
from edgeproxy.dataplane.planner import Planner
from edgeproxy.dataplane.pod_path import samples
from edgeproxy.dataplane.pod_path.checks import PathChecker
from edgeproxy.dataplane.pod_path.trial import Trial
from edgeproxy.dataplane.progress import Progress
from edgeproxy.dataplane.sweeper import Sweeper
from edgeproxy.dataplane.writer import Writer
from edgeproxy.host import sysctls
from edgeproxy.host.monitor import HostMonitor
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.histogram import Histogram
from edgeproxy.runtime.tasks import Wakeup, in_thread, run_together
from edgeproxy.scope.findings import Findings
from edgeproxy.scope.policy import API_SERVER

UNHEALTHY_AFTER_SECONDS = 60  # As kube-proxy: how long a change may wait for the kernel.
_RETRY_SECONDS = 1
_PLAN_BATCH = 50  # Services between turns of the loop: a few milliseconds, so that DNS stays prompt.

log = logging.getLogger(__name__)


class Stats:
    def __init__(self) -> None:
        self.syncs = 0  # Writes of one family's frontends.
        self.failures = 0
        self.drift_repairs = 0
        self.last_sync = 0.0  # Unix time at which the kernel was last known to be right.
        self.sync_seconds = Histogram()
        self.programming_seconds = Histogram()  # From the change of a pod to the kernel.


class Dataplane:
    def __init__(self, context: Context, host: HostMonitor) -> None:
        self.stats = Stats()
        self.backend_name = ""
        self.progress = Progress()
        self._context, self._host = context, host
        self._wakeup = Wakeup()
        self._planner = Planner(context, self._wakeup)
        self._marks = Marks(context.config.proxy.mark_mask)
        self._sweeper = Sweeper(context, host, self._planner.claims.holders)
        self._checker = PathChecker()
        self.dns = DnsPath(context, host, lambda: self._planner.setup, self._checker, self._wakeup)
        self._health_checks = HealthChecks(context, lambda: self.healthy)
        self._forward_policy = ForwardPolicy(context, self._marks)
        self._localhost = LocalhostLinks(context, host)
        self._writers: dict[Family, Writer] = {}
        self._in_use: set[Family] = set()
        self._kernel = asyncio.Lock()  # Back ends are not made for two threads.
        self._waiting_since: float | None = None
        self._skipped: set[Key] = set()
        context.findings.observers.append(self._findings_changed)
        host.observers.append(self._wakeup)

    @property
    def programmed(self) -> bool:
        return self.progress.programmed.is_set()

    @property
    def healthy(self) -> bool:
        return self.stuck_seconds() < UNHEALTHY_AFTER_SECONDS

    @property
    def frontend_count(self) -> int:
        return len(self._planner.claims.holders)

    @property
    def flows_deleted(self) -> int:
        return self._sweeper.deleted

    def stuck_seconds(self) -> float:
        """How long the oldest change has waited for the kernel."""
        return 0.0 if self._waiting_since is None else time.monotonic() - self._waiting_since

    def frontends_of(self, service: Key) -> list[Frontend]:
        return self._planner.claims.held_by(service)

    def _findings_changed(self, old: Findings, new: Findings) -> None:
        if old.hops is not new.hops or old.gateways is not new.gateways:  # The rest comes through the view.
            self._wakeup()

    async def kernel_agrees(self, service: Key) -> bool:
        async with self._kernel:
            for family, writer in self._writers.items():
                frontends = [each for each in self.frontends_of(service) if each.vip.family == family]
                if frontends and not (writer.trusted and await in_thread(writer.backend.holds, frontends)):
                    return False
        return self.programmed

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

    async def open(self) -> None:
        """Choose the back end, or raise FatalError. It changes no rule."""
        if not self._writers:
            wanted = self._context.config.proxy.backend
            self.backend_name, chosen = await in_thread(backends.choose, wanted, self._marks)
            self._writers = {family: Writer(backend) for family, backend in chosen.items()}
            self.dns.rewrites_ports = await in_thread(chosen[4].rewrites_ports)

    async def run(self) -> None:
        await self.open()
        self._in_use = set(self._writers)  # Another agent may have written anything meanwhile.
        for writer in self._writers.values():
            writer.distrust()
        try:
            await run_together(
                {
                    "rules": self._keep_rules(),
                    "drift": self._watch_for_drift(),
                    "dns path": self.dns.run(),
                    "conntrack": self._sweeper.run(self.progress.tried),
                    "health-checks": self._health_checks.run(),
                    "forward-policy": self._forward_policy.run(lambda: self.programmed),
                    "localhost": self._localhost.run(),
                }
            )
        finally:
            self.progress.programmed.clear()
            self.progress.tried.clear()
            self._waiting_since = None

    async def _keep_rules(self) -> None:
        while True:
            self._waiting_since = self._waiting_since or time.monotonic()
            async with self._kernel:
                succeeded = await self._sync()
            await self._wakeup.wait(None if succeeded else _RETRY_SECONDS)

    async def _watch_for_drift(self) -> None:
        while True:
            await asyncio.sleep(self._writers[4].backend.drift_check_seconds)
            async with self._kernel:
                for family in self._in_use:
                    backend = self._writers[family].backend
                    if await in_thread(backend.drifted) if backend.drift_check_blocks else backend.drifted():
                        log.warning("someone else changed our IPv%d rules; restoring them", family)
                        self.stats.drift_repairs += 1
                        self._writers[family].distrust()
                        self.dns.distrust()
                        self._wakeup()
            if self.programmed and self._waiting_since is None:
                self.stats.last_sync = time.time()

    async def _sync(self) -> bool:
        began, planner = time.monotonic(), self._planner
        planner.follow_setup()
        knows_hops = self._context.findings.latest.hops is not None
        has_state = self._context.view.complete and knows_hops and self._host.known
        has_state = has_state and not (self._dns_goes_first and self.dns.rules() is None)
        while has_state and planner.dirty:
            planner.plan(_PLAN_BATCH)
            if planner.dirty:
                await asyncio.sleep(0)
        triggers = planner.take_trigger_times() if self._context.view.settled else []
        checks, rules = dict(planner.checks), self._host_rules()
        has_addresses = rules is None or await self.dns.before_rules(rules.dns)
        syncs = self.stats.syncs
        written = {
            family: await self._sync_family(family, changes, rules, has_state)
            for family, changes in planner.take_changes().items()
        }
        if self.stats.syncs > syncs:
            self.stats.sync_seconds.observe(time.monotonic() - began)
        self._report_skipped()
        if rules:
            self._sweeper.follow_dns(rules.dns, first=not self.dns.settled)
            has_addresses = await self.dns.after_rules(rules.dns) and has_addresses
        # A host that lacks the second family of a dual-stack cluster is still of use.
        if written[self._primary_family()]:
            self._waiting_since = None
            if has_state:
                self.stats.last_sync = time.time()
                for trigger in triggers:
                    self.stats.programming_seconds.observe(max(0.0, self.stats.last_sync - trigger))
                self._health_checks.publish(checks)
                if not self.programmed:
                    await self._finish_first_sync()
        if has_state:
            self.progress.tried.set()
        return all(written.values()) and has_addresses

    @property
    def _dns_goes_first(self) -> bool:
        """A predecessor may keep tracked queries from kube-dns's pods by its Services' rules alone."""
        return self._context.config.dns.conntrack and not self.programmed

    def _primary_family(self) -> Family:
        api_server = self._context.store.services.get(API_SERVER)
        return family_of(api_server.cluster_ips[0]) if api_server and api_server.cluster_ips else 4

    async def _sync_family(
        self, family: Family, changes: dict[Vip, Frontend | None], rules: HostRules | None, has_state: bool
    ) -> bool:
        failure, writer = None, self._writers[family]
        self._forward_policy.follow(changes, rules.health_check_ports if rules else ())
        if changes or family in self._in_use or (rules and _uses(rules, family)):
            try:
                wrote = await in_thread(self._write, family, changes, rules, has_state)
                self.stats.syncs += wrote
            except BackendError as error:
                self.stats.failures += 1
                failure = f"{self.backend_name}: {error}"
        self._context.problems.set("RulesFailed", f"IPv{family} rules", failure)
        self._sweeper.check(writer.unswept)
        writer.unswept = set()
        return failure is None

    def _write(
        self, family: Family, changes: dict[Vip, Frontend | None], rules: HostRules | None, has_state: bool
    ) -> bool:
        writer = self._writers[family]
        writer.want(changes)
        if not (family == 4 or writer.has_frontends or (rules and _uses(rules, family))):
            if has_state and rules and family in self._in_use:
                writer.retire()
                self._in_use.remove(family)
            return False
        self._in_use.add(family)
        wrote = False
        if rules:
            writer.write_new_hops(rules)
        if rules and self._dns_goes_first:
            with suppress(BackendError):  # The second write will tell, once the frontends are served.
                writer.write_host_rules(rules)
        if has_state:
            wrote = writer.write_frontends(
                [cidr for cidr in self._planner.setup.pod_cidrs if family_of(cidr) == family]
            )
        if rules:
            writer.write_host_rules(rules)
        return wrote

    def _host_rules(self) -> HostRules | None:
        """None until those of DNS are known; and the hops, if there are any."""
        dns, hops = self.dns.rules(), self._context.findings.latest.hops
        if dns is None or (hops is None and self._host.facts.link(HOP_LINK)):
            return None
        return HostRules(
            dns=dns,
            health_check_ports=tuple(sorted({check.port for check in self._planner.checks.values()})),
            localhost_node_ports=self._context.config.proxy.localhost_node_ports,
            hops=hops.value.rules if hops else None,
        )

    async def _finish_first_sync(self) -> None:
        """Only now that ours are in place may another back end's rules go."""
        await self._forward_policy.put_right()
        try:
            for removed in await in_thread(backends.remove_rules, self.backend_name):
                log.info("removed %s, left by another back end", removed)
        except BackendError as error:
            log.warning("cannot remove the rules of another back end: %s", error)
        if self._context.config.proxy.enabled:
            sysctls.tune(self._context.config.sysctl_dir)
        self.progress.programmed.set()
        log.info("programmed %d frontends", self.frontend_count)

    def _report_skipped(self) -> None:
        skipped = {key: why for writer in self._writers.values() for key, why in writer.skipped.items()}
        for key in self._skipped | skipped.keys():
            message = f"the kernel refuses its rules: {skipped[key]}" if key in skipped else None
            self._context.problems.set("ServiceSkipped", f"Service {'/'.join(key)}", message)
        self._skipped = set(skipped)


def _uses(rules: HostRules, family: Family) -> bool:
    """Hops run over IPv4 wherever the nodes have it."""
    peer_families = set(map(family_of, rules.hops.peers if rules.hops else ()))
    return bool(rules.dns.of_family(family)) or peer_families == {family}
