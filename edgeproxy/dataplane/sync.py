"""The one loop that writes rules to the kernel.

Theory of operation. Events only wake the loop. Each pass then works out all that has changed, and hands it to
one `Writer` for each IP family. A pass that fails is repeated. Between passes, a second task asks the back
end whether someone else has changed the rules, and if so has them written anew. A turn as leader goes through
three phases:

    WAITING    The cluster's state is not yet whole. The Services' rules stay as the last agent left them.
               Only the node's own rules are written, so that DNS starts without waiting for the cluster.
    STARTING   The state is whole, and the Services' rules are written from scratch. Once that has succeeded,
               what other back ends left is removed, and `Progress.programmed` is set.
    FOLLOWING  Each change is a small update.

The loop may be cancelled at any time. A write stops between two transactions, and the next leader, this agent
or another, assumes nothing about what the kernel holds.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from enum import Enum, auto

from msgspec import Struct

from edgeproxy.cluster.records import Family, Key, family_of
from edgeproxy.dataplane.backend import BackendError
from edgeproxy.dataplane.model import Frontend, HostRules, Vip
from edgeproxy.dataplane.node_rules import NodeRules
from edgeproxy.dataplane.planner import Planner
from edgeproxy.dataplane.progress import Progress
from edgeproxy.dataplane.sweeper import Sweeper
from edgeproxy.dataplane.writer import Writer
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.histogram import Histogram
from edgeproxy.runtime.tasks import Wakeup, in_thread, run_together
from edgeproxy.scope.policy import API_SERVER

log = logging.getLogger(__name__)


class Timings(Struct, frozen=True):
    """In seconds. Each back end says how often it should be asked for drift."""

    retry: float = 1  # After a failed pass. Most failures are another program's brief hold on a lock.
    unhealthy: float = 60  # How long a change may wait for the kernel, as in kube-proxy.
    tidy_up: float = 10  # How long STARTING waits for the iptables tools, which may hang. They go on after.


class Phase(Enum):
    WAITING = auto()
    STARTING = auto()
    FOLLOWING = auto()


class Stats:
    def __init__(self) -> None:
        self.failures = 0
        self.drift_repairs = 0
        self.last_sync = 0.0  # Unix time at which the kernel was last known to be right.
        self.sync_seconds = Histogram()
        self.programming_seconds = Histogram()  # From the change of a pod to the kernel.


class Sync:
    def __init__(
        self,
        context: Context,
        planner: Planner,
        node: NodeRules,
        sweeper: Sweeper,
        wakeup: Wakeup,
        timings: Timings,
    ) -> None:
        self.stats, self.progress = Stats(), Progress()
        self.backend_name = ""
        self.writers: dict[Family, Writer] = {}
        self._context, self._planner, self._node, self._sweeper = context, planner, node, sweeper
        self._wakeup, self._timings = wakeup, timings
        self._kernel = asyncio.Lock()  # Back ends are not made for two threads.
        self._behind_since: float | None = None  # On the loop's clock.
        # Planned, but not yet given to a writer. If a write never begins, they wait here for the next turn.
        self._changes: list[tuple[Family, Mapping[Vip, Frontend | None]]] = []
        # Their TCP flows are swept too: a SYN that is being repeated would reach the address's next pod.
        self._recorrected: set[Vip] = set()

    @property
    def phase(self) -> Phase:
        if not (self._context.view.complete and self._node.allows_services):
            return Phase.WAITING
        return Phase.FOLLOWING if self.progress.programmed.is_set() else Phase.STARTING

    @property
    def healthy(self) -> bool:
        return self.stuck_seconds() < self._timings.unhealthy

    def stuck_seconds(self) -> float:
        """How long the oldest change has waited for the kernel."""
        return 0.0 if self._behind_since is None else asyncio.get_running_loop().time() - self._behind_since

    async def kernel_agrees(self, service: Key) -> bool:
        async with self._kernel:
            for family, writer in self.writers.items():
                held = self._planner.claims.held_by(service)
                frontends = [each for each in held if each.vip.family == family]
                if frontends and not (writer.trusted and await in_thread(writer.backend.holds, frontends)):
                    return False
        return self.phase is Phase.FOLLOWING

    async def run(self) -> None:
        for writer in self.writers.values():
            writer.distrust()  # Another agent may have written anything meanwhile.
        try:
            await run_together({"rules": self._keep_rules(), "drift": self._watch_for_drift()})
        finally:
            self.progress.programmed.clear()
            self.progress.tried.clear()
            self.progress.notify()
            self._behind_since = None

    async def _keep_rules(self) -> None:
        while True:
            if self._behind_since is None:
                self._behind_since = asyncio.get_running_loop().time()
            async with self._kernel:
                succeeded = await self._pass(self.phase)
            await self._wakeup.wait(None if succeeded else self._timings.retry)

    async def _watch_for_drift(self) -> None:
        while True:
            await asyncio.sleep(self.writers[4].backend.drift_check_seconds)
            async with self._kernel:
                for writer in (each for each in self.writers.values() if not each.retired):
                    check = writer.backend.drifted
                    if drift := await in_thread(check) if writer.backend.drift_check_blocks else check():
                        log.warning("%s; restoring them", drift)
                        self.stats.drift_repairs += 1
                        writer.distrust()
                        self._node.dns.distrust()
                        self._wakeup()
            if self.progress.programmed.is_set() and self._behind_since is None:
                self.stats.last_sync = time.time()

    async def _pass(self, phase: Phase) -> bool:
        """Return whether nothing is left to retry."""
        began, planner = time.monotonic(), self._planner
        planner.follow_setup()
        for _ in planner.plan() if phase is not Phase.WAITING else ():
            await asyncio.sleep(0)
        triggers = planner.take_trigger_times() if self._context.view.settled else []
        self._recorrected.update(planner.take_recorrected() if self._context.view.settled else ())
        checks = dict(planner.checks)
        rules = self._node.wanted(checks)

        has_addresses = await self._node.before_write(rules)
        for family, changes in planner.take_changes().items():
            self._node.forward_policy.follow(changes, rules.health_check_ports if rules else ())
            self._changes.append((family, changes))
        try:
            wrote, failures = await in_thread(self._write, phase, rules)
        finally:
            for writer in self.writers.values():
                self._sweeper.check(writer.take_unswept())
        written = {vip for vip in self._recorrected if vip.family not in failures}
        self._sweeper.check(written)
        self._recorrected -= written
        if wrote:
            self.stats.sync_seconds.observe(time.monotonic() - began)
        self._report(failures)
        if rules:
            self._sweeper.follow_dns(rules.dns, first=not self._node.dns.settled)
        has_addresses &= await self._node.after_write(rules)

        # A host that lacks the second family of a dual-stack cluster is still of use.
        if self._primary_family() not in failures:
            self._behind_since = None
            if phase is not Phase.WAITING:
                self.stats.last_sync = time.time()
                for trigger in triggers:
                    self.stats.programming_seconds.observe(max(0.0, self.stats.last_sync - trigger))
                self._node.health_checks.publish(checks)
            if phase is Phase.STARTING:
                await self._node.tidy_up(self._timings.tidy_up)
                self.progress.programmed.set()
                self.progress.notify()
                log.info("programmed %d frontends", len(planner.claims.holders))
        if phase is not Phase.WAITING:
            self.progress.tried.set()
        return has_addresses and not failures

    def _write(self, phase: Phase, rules: HostRules | None) -> tuple[bool, dict[Family, str]]:
        """Return whether any frontend was written, and what failed. It blocks."""
        while self._changes:
            family, changes = self._changes.pop(0)
            self.writers[family].want(changes)
        pod_cidrs = None if phase is Phase.WAITING else self._planner.setup.pod_cidrs
        rules_first = phase is not Phase.FOLLOWING and self._node.go_first
        wrote, failures = False, {}
        for family, writer in self.writers.items():
            try:
                wrote |= writer.write(rules, pod_cidrs, rules_first)
            except BackendError as error:
                failures[family] = f"{self.backend_name}: {error}"
        return wrote, failures

    def _primary_family(self) -> Family:
        api_server = self._context.store.services.get(API_SERVER)
        return family_of(api_server.cluster_ips[0]) if api_server and api_server.cluster_ips else 4

    def _report(self, failures: Mapping[Family, str]) -> None:
        self.stats.failures += len(failures)
        for family in self.writers:
            self._context.problems.set("RulesFailed", f"IPv{family} rules", failures.get(family))
        skipped = {key: why for writer in self.writers.values() for key, why in writer.skipped.items()}
        for key in self.progress.skipped | skipped.keys():
            message = f"the kernel refuses its rules: {skipped[key]}" if key in skipped else None
            self._context.problems.set("ServiceSkipped", f"Service {'/'.join(key)}", message)
        now = frozenset(failures), frozenset(skipped)
        if now != (self.progress.failing, self.progress.skipped):
            self.progress.failing, self.progress.skipped = now
            self.progress.notify()
