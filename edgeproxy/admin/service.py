"""Serves operators: two HTTP ports, the local socket, and Events."""

import asyncio
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec import structs

from edgeproxy import __version__
from edgeproxy.admin import exposition, health, local_socket, metrics
from edgeproxy.admin.doctor.evidence import AgentEvidence
from edgeproxy.admin.events import Events
from edgeproxy.admin.local_socket import Question
from edgeproxy.admin.mistakes import report_unreadable_scopes
from edgeproxy.admin.reporter import Reporter, ServiceCounts
from edgeproxy.admin.reports import Explanation, KernelDnsReport, ProblemReport, SourceReport, Status
from edgeproxy.cluster.records import KINDS, Key
from edgeproxy.dataplane.frontends import setup_of
from edgeproxy.dataplane.service import Dataplane
from edgeproxy.dns.server import DnsServer
from edgeproxy.kernel_dns.service import KernelDns
from edgeproxy.runtime import http
from edgeproxy.runtime.config import HostPort
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.tasks import run_together
from edgeproxy.site.status import SiteStatus
from edgeproxy.sources.feed import Feed

RETRY_SECONDS = 2  # For a port that something else holds, as kube-proxy does during a migration.
_NAME_CHECK_SECONDS = 5  # The longest that commands find no agent after a standby has dropped the socket.


class Admin:
    """Nothing that fails here may stop the agent."""

    def __init__(
        self,
        context: Context,
        feed: Feed,
        dataplane: Dataplane,
        dns: DnsServer | None,
        kernel_dns: KernelDns,
        site_status: Callable[[], SiteStatus],
    ) -> None:
        self._context, self._feed, self._dataplane = context, feed, dataplane
        self._dns, self._kernel_dns, self._site_status = dns, kernel_dns, site_status
        self._reporter = Reporter(context, dataplane.frontends_of)
        self._events = Events(
            context.config.node_name, context.problems, feed.create, lambda: feed.status().connected
        )
        self._one_scrape = asyncio.Lock()
        report_unreadable_scopes(context)

    async def run(self) -> None:
        config = self._context.config
        await run_together(
            {
                "health": self._serve_port("--health-address", config.health_address, self._health),
                "metrics": self._serve_port("--metrics-address", config.metrics_address, self._metrics),
                "local socket": self._serve_locally(),
                "events": self._events.run(),
            }
        )

    async def _serve_port(self, flag: str, address: HostPort, handler: http.Handler) -> None:
        listen = partial(self._context.sockets.listen, socket.SOCK_STREAM, *address)
        advice = f"stop what holds it, most often kube-proxy, or choose another with {flag}"
        subject = f"port {address[1]} of {address[0]}"
        await http.serve(await self._listener(listen, "PortTaken", subject, advice), handler)

    async def _serve_locally(self) -> None:
        folder = self._context.config.state_dir
        listen = partial(local_socket.listen, folder)
        advice = "commands cannot ask the agent until this folder is writable"
        while True:
            listener = await self._listener(listen, "LocalSocketUnavailable", str(folder), advice)
            with listener, suppress(local_socket.AbandonedError):
                await run_together(
                    {
                        "questions": local_socket.serve(listener, self._answer),
                        "socket name": local_socket.watch_name(folder, _NAME_CHECK_SECONDS),
                    }
                )

    async def _listener(
        self, listen: Callable[[], socket.socket], reason: str, subject: str, advice: str
    ) -> socket.socket:
        while True:
            try:
                listener = listen()
            except OSError as error:
                self._context.problems.report(reason, subject, f"{error.strerror}; {advice}")
                await asyncio.sleep(RETRY_SECONDS)
            else:
                self._context.problems.clear(reason, subject)
                return listener

    def waiting_for(self) -> tuple[str, ...]:
        """What keeps the agent from being ready."""
        done = {
            "cluster state": self._context.view.complete,
            "rules": self._dataplane.programmed,
            "DNS": self._dns is None
            or (self._dns.listening and self._dataplane.dns.settled and self._kernel_dns.settled),
        }
        return tuple(name for name, is_done in done.items() if not is_done)

    async def _health(self, path: str) -> http.Response:
        if path == "/healthz":
            self._feed.follow_taints()
        node, dataplane = self._context.store.own_node, self._dataplane
        eligible = node is not None and not node.draining
        state = health.ProxyStatus(dataplane.healthy, eligible, dataplane.stats.last_sync, self.waiting_for())
        return health.respond(path, state, time.time())

    async def _metrics(self, path: str) -> http.Response:
        if path == "/proxyMode":
            return http.Response(200, self._dataplane.backend_name.encode(), "text/plain")
        if path != "/metrics":
            return await self._health(path)
        async with self._one_scrape:
            counts = await self._reporter.count_services()
            dns = self._dns.stats if self._dns else None
            collected = metrics.collect(self._status(counts), counts.degraded, self._dataplane, dns)
            return http.Response(200, exposition.render(collected), exposition.CONTENT_TYPE)

    async def _answer(self, question: Question) -> object:
        match question.about:
            case "status":
                return self._status(await self._reporter.count_services())
            case "services":
                return await self._reporter.services()
            case "explain":
                return await self._explain((question.namespace, question.name))
            case "doctor":
                from edgeproxy.admin.doctor.gather import look_at_process

                config, cluster = self._context.config, await self._reporter.cluster_evidence()
                paths = await self._dataplane.try_pod_paths()
                process, problems, site = (
                    look_at_process(config),
                    tuple(self._context.problems),
                    self._site_status(),
                )
                return AgentEvidence(
                    True, config, process, cluster, problems, paths, site.wireguard, site.peers
                )

    def _status(self, counts: ServiceCounts) -> Status:
        context, source, kernel = self._context, self._feed.status(), self._kernel_dns
        problems = sorted((each.reason, each.subject, each.message) for each in context.problems)
        return Status(
            version=__version__,
            node=context.config.node_name,
            group=context.view.here.group or None,
            ready=not self.waiting_for(),
            source=SourceReport(
                source.description, source.platform, source.connected, source.from_cache, source.age_seconds
            ),
            backend=self._dataplane.backend_name or None,
            dns_addresses=setup_of(context.config, context.view).dns_addresses,
            objects={kind.__name__: len(context.store.table(kind)) for kind in KINDS},
            services=counts.by_state,
            site=self._site_status(),
            problems=[ProblemReport(*each) for each in problems],
            dns_kernel=KernelDnsReport(kernel.why_off or None, len(kernel.links), kernel.answered),
        )

    async def _explain(self, key: Key) -> Explanation:
        report, site = self._reporter.explain(key), self._site_status()
        if site.wireguard:
            from edgeproxy.admin.wireguard import with_paths

            hops = self._context.findings.latest.hops
            report = with_paths(report, site.wireguard, hops.value.encrypted if hops else ())
        gateways = tuple(each for each in site.gateways if "/".join(key) in each.services)
        agrees = await self._dataplane.kernel_agrees(key) if report.routes else None
        in_kernel = self._kernel_dns.answers_for(key)
        return structs.replace(report, gateways=gateways, kernel_agrees=agrees, dns_in_kernel=in_kernel)
