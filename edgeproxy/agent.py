"""Wires the agent's parts together, and runs them until a signal."""

import asyncio
import logging
import signal
import time
from contextlib import suppress

import uvloop

from edgeproxy import __version__
from edgeproxy.admin.service import Admin
from edgeproxy.dataplane.service import Dataplane
from edgeproxy.dns.server import DnsServer
from edgeproxy.host import capabilities
from edgeproxy.host.monitor import HostMonitor
from edgeproxy.kernel_dns.service import KernelDns
from edgeproxy.runtime import handover, probation, probe_files, standby_pod, tuning
from edgeproxy.runtime.config import Config
from edgeproxy.runtime.context import State
from edgeproxy.runtime.errors import FatalError
from edgeproxy.runtime.refresh import keep_fresh
from edgeproxy.runtime.tasks import run_together
from edgeproxy.site.service import Site
from edgeproxy.sources.feed import Feed

_RULES_FIRST_SECONDS = 5  # How long the source waits for the cache's state to reach the kernel.

log = logging.getLogger(__name__)


class Agent:
    def __init__(self, config: Config, role: type[handover.Handover] = handover.Handover) -> None:
        self.context = context = State(config)
        self.host = HostMonitor()
        self.feed = Feed(context)
        self.dataplane = Dataplane(context, self.host)
        self.dns = DnsServer(context) if config.dns.enabled else None
        self.kernel_dns = KernelDns(
            context, self.host, self.dataplane.dns, self.dataplane.progress, self.dns, self._upgrading
        )
        self.site = Site(
            context,
            context.findings,
            self.host,
            self.dataplane.progress,
            self.feed,
            connected=self._online,
        )
        self.admin = Admin(context, self.feed, self.dataplane, self.dns, self.kernel_dns, self.site.status)
        candidate = handover.Candidate(
            self._write, self._listen, self.site.close, self._prepared, self._online
        )
        self.handover = role(context, candidate, handover.Timings())
        self._was_ready = asyncio.Event()

    def ready(self) -> bool:
        return not self.admin.waiting_for()

    async def run(self) -> None:
        await self.dataplane.open()
        await self.kernel_dns.open()
        if self.dns:
            self.dns.ports.steering = "rewrites" if self.dataplane.dns.rewrites_ports else "translates"
            self.dns.on_listeners = self.dataplane.dns.set_listeners
            self.dataplane.dns.on_other_server = self.dns.leave_port_53
        jobs = {
            "source": self._follow_source(),
            "view": self._keep_view(),
            "host": self.host.run(),
            "handover": self.handover.run(),
            "start-up": self._start_up(probation.Timings()),
        }
        if folder := self.context.config.probe_dir:
            subject = probe_files.Subject(self.ready, self._live, lambda: self.handover.has_standby)
            jobs["probe-files"] = probe_files.keep(folder, subject, self.context.problems)
        try:
            await run_together(jobs)
        finally:
            self.context.sockets.close()  # DNS sends its last replies through its own duplicates of these.
            if self.dns:
                await self.dns.close()

    async def _keep_view(self) -> None:
        await self.site.recall()
        await keep_fresh(self.context.view)

    async def _write(self) -> None:
        # The site stops last, so that its gateway addresses stay however long the others take.
        await run_together(
            {
                "dataplane": self.dataplane.run(),
                "cache": self._keep_cache(),
                "kernel dns": self.kernel_dns.run(),
                "standby pod": standby_pod.keep(self.context, self._was_ready),
            },
            {"site": self.site.run()},
        )

    async def _listen(self) -> None:
        jobs = {"admin": self.admin.run(), "health-checks": self.dataplane.health_checks.run()}
        await run_together(jobs | ({"dns": self.dns.run()} if self.dns else {}))

    async def _keep_cache(self) -> None:
        await self.dataplane.progress.tried.wait()  # Saving would slow the first rules down.
        await self.feed.keep_cache()

    def _prepared(self) -> bool:
        return self.context.view.settled and self.host.known

    def _online(self) -> bool:
        status = self.feed.status()
        return status.connected and not status.from_cache

    def _upgrading(self) -> bool:
        return self.handover.on_probation

    def _live(self) -> bool:
        """Always true on probation, when `_start_up` decides: it can tell a slow processor from a fault."""
        return self.dataplane.healthy or self.handover.can_give_back

    async def _follow_source(self) -> None:
        if self.feed.load_cache():
            # Write the cached state's rules first. Listing the cluster would compete for the processor.
            deadline = time.monotonic() + _RULES_FIRST_SECONDS
            while time.monotonic() < deadline:
                await asyncio.sleep(0.02)
                if self.ready() or not self.handover.writing:
                    break
        await self.feed.run()

    async def _start_up(self, timings: probation.Timings) -> None:
        trial = None
        while waiting_for := self.admin.waiting_for():
            if self.handover.on_probation:
                clocks = asyncio.get_running_loop().time(), time.process_time()
                trial = trial or probation.Probation(timings, *clocks)
                writing = self.dataplane.stuck_seconds() > 0
                cause = trial.look(*clocks, waiting_for, self.context.problems, writing)
                if cause and self.handover.can_give_back:  # With no standby to take over, it keeps trying.
                    raise FatalError(f"took over but cannot serve, so the old agent leads again: {cause}")
            await asyncio.sleep(timings.look)
        self.handover.on_probation = False
        self._was_ready.set()
        self.context.sockets.release_unclaimed()
        tuning.settle_memory()
        log.info(
            "ready: %d Services, group %r", len(self.context.view.services), self.context.view.here.group
        )
        await asyncio.Future()


async def _run_until_signal(config: Config, role: type[handover.Handover]) -> None:
    running = asyncio.create_task(Agent(config, role).run(), name="agent")
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: running.cancelling() or running.cancel()
        )
    with suppress(asyncio.CancelledError):
        await running
    log.info("stopped; the rules stay in place")


def run(config: Config, role: type[handover.Handover] = handover.Handover) -> None:
    capabilities.require("NET_ADMIN", *["NET_BIND_SERVICE"] * config.dns.enabled)
    tuning.tune_process()
    log.info("edgeproxy %s on node %s", __version__, config.node_name)
    uvloop.run(_run_until_signal(config, role))
