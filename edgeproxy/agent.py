"""Wires the agent's parts together, and runs them until a signal."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable
from contextlib import suppress

import uvloop

from edgeproxy import __version__
from edgeproxy.admin.service import Admin
from edgeproxy.dataplane.service import Dataplane
from edgeproxy.dns.server import DnsServer
from edgeproxy.host import capabilities
from edgeproxy.host.monitor import HostMonitor
from edgeproxy.runtime import probe_files, tuning
from edgeproxy.runtime.config import Config
from edgeproxy.runtime.context import State
from edgeproxy.runtime.errors import FatalError
from edgeproxy.runtime.handover import Candidate, Handover
from edgeproxy.runtime.refresh import keep_fresh
from edgeproxy.runtime.tasks import run_together
from edgeproxy.site.service import Site
from edgeproxy.sources.feed import Feed

_RULES_FIRST_SECONDS = 5  # How long the source waits for the cache's state to reach the kernel.
_PROBATION_SECONDS = 15  # How long a successor has to become ready, before it gives the lead back.

log = logging.getLogger(__name__)


class Agent:
    def __init__(self, config: Config) -> None:
        self.context = context = State(config)
        self.host = HostMonitor()
        self.feed = Feed(context)
        self.dataplane = Dataplane(context, self.host)
        self.dns = DnsServer(context) if config.dns.enabled else None
        self.site = Site(
            context,
            context.findings,
            self.host,
            self.dataplane.progress,
            lambda: self.feed.status().reconnected_at,
        )
        self.admin = Admin(context, self.feed, self.dataplane, self.dns, self.site)
        self.handover = Handover(context, Candidate(self._lead, self._prepared, self._online))

    def ready(self) -> bool:
        serves_dns = self.dns is None or (self.dns.listening and self.dataplane.dns.settled)
        return self.dataplane.programmed and serves_dns

    async def run(self) -> None:
        await self.dataplane.open()
        if self.dns:
            self.dns.ports.steering = "rewrites" if self.dataplane.dns.rewrites_ports else "translates"
            self.dns.on_listeners = self.dataplane.dns.set_listeners
            self.dataplane.dns.on_other_server = self.dns.leave_port_53
        jobs = {
            "source": self._follow_source(),
            "view": keep_fresh(self.context.view),
            "host": self.host.run(),
            "handover": self.handover.run(),
            "start-up": self._see_start_up_through(),
        }
        if folder := self.context.config.probe_dir:
            jobs["probe-files"] = probe_files.keep(folder, self.ready, lambda: self.dataplane.healthy)
        try:
            await run_together(jobs)
        finally:
            if self.dns:
                await self.dns.close()
            await self.site.close()
            self.context.sockets.close()

    async def _lead(self) -> None:
        jobs = {
            "dataplane": self.dataplane.run(),
            "cache": self._keep_cache(),
            "site": self.site.run(),
            "admin": self.admin.run(),
        }
        if self.dns:
            jobs["dns"] = self.dns.run()
        await run_together(jobs)

    async def _keep_cache(self) -> None:
        await self.dataplane.progress.tried.wait()  # The first rules matter more, and need the interpreter.
        await self.feed.keep_cache()

    def _prepared(self) -> bool:
        return self.context.view.settled and self.host.known

    def _online(self) -> bool:
        status = self.feed.status()
        return status.connected and not status.from_cache

    async def _follow_source(self) -> None:
        if self.feed.load_cache():
            # The site needs its rules back more than it needs news.
            await _until(lambda: self.ready() or not self.handover.leading, _RULES_FIRST_SECONDS)
        await self.feed.run()

    async def _see_start_up_through(self) -> None:
        while not await _until(self.ready, 1):
            since = self.handover.succeeded_at
            if since and self.handover.leading and time.monotonic() - since > _PROBATION_SECONDS:
                causes = "; ".join(f"{each.subject}: {each.message}" for each in self.context.problems)
                raise FatalError(f"took over but cannot serve, so the old agent leads again. {causes}")
        self.context.sockets.release_unclaimed()
        tuning.settle_memory()
        log.info(
            "ready: %d Services, group %r", len(self.context.view.services), self.context.view.here.group
        )
        await asyncio.Future()


async def _until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        await asyncio.sleep(0.02)
        if (met := condition()) or time.monotonic() > deadline:
            return met


async def _run_until_signal(config: Config) -> None:
    running = asyncio.create_task(Agent(config).run(), name="agent")
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: running.cancelling() or running.cancel()
        )
    with suppress(asyncio.CancelledError):
        await running
    log.info("stopped; the rules stay in place")


def run(config: Config) -> None:
    capabilities.require("NET_ADMIN", *["NET_BIND_SERVICE"] * config.dns.enabled)
    tuning.tune_process()
    log.info("edgeproxy %s on node %s", __version__, config.node_name)
    uvloop.run(_run_until_signal(config))
