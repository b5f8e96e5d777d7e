"""The hub's /livez, /readyz and /metrics. Nothing that fails here may stop the hub."""

import asyncio
import errno
import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import msgspec

from edgeproxy import __version__
from edgeproxy.admin import exposition
from edgeproxy.admin.exposition import Metric, Values, counter, gauge
from edgeproxy.admin.health import NOT_FOUND
from edgeproxy.hub.controllers.work import Controller
from edgeproxy.hub.kube.lease import Lease
from edgeproxy.hub.kube.mirror import Mirror
from edgeproxy.runtime import http
from edgeproxy.runtime.config import HostPort
from edgeproxy.runtime.problems import Problems
from edgeproxy.runtime.sockets import Sockets

RETRY_SECONDS = 2  # For a port that something else holds.


class Monitor:
    def __init__(self, lease: Lease, problems: Problems) -> None:
        self._lease, self._problems = lease, problems
        self._controllers: Sequence[Controller] = ()  # Empty while standing by.

    @contextmanager
    def leading(self, controllers: Sequence[Controller]) -> Iterator[None]:
        self._controllers = controllers
        try:
            yield
        finally:
            self._controllers = ()

    async def serve(self, address: HostPort, with_metrics: bool) -> None:
        async def respond(path: str) -> http.Response:
            if path == "/metrics" and with_metrics:
                return http.Response(200, exposition.render(self._metrics()), exposition.CONTENT_TYPE)
            return self._health(path)

        with closing(Sockets()) as sockets:
            await http.serve(await self._listener(sockets, *address), respond)

    async def _listener(self, sockets: Sockets, host: str, port: int) -> socket.socket:
        subject = f"port {port} of {host}"
        while True:
            try:
                listener = sockets.listen(socket.SOCK_STREAM, host, port)
            except OSError as error:
                if (host, error.errno) == ("::", errno.EAFNOSUPPORT):  # The kernel has no IPv6.
                    host = "0.0.0.0"
                    continue
                self._problems.report("PortTaken", subject, f"{error.strerror}; the hub works on without it")
                await asyncio.sleep(RETRY_SECONDS)
            else:
                self._problems.clear("PortTaken", subject)
                return listener

    def _health(self, path: str) -> http.Response:
        """A restart mends nothing but a hung loop, so to answer at all is to be alive."""
        if path in ("/livez", "/healthz"):
            return http.Response(200, msgspec.json.encode({"healthy": True}))
        if path != "/readyz":
            return NOT_FOUND
        waiting = self._waiting_for()
        body = {"ready": not waiting, "leading": bool(self._controllers), "waitingFor": waiting}
        return http.Response(503 if waiting else 200, msgspec.json.encode(body))

    def _waiting_for(self) -> list[str]:
        """A standby is ready too, or no rollout could pass a leader."""
        needed = (each for each in self._mirrors() if each.needed.is_set())
        unlisted = sorted({each.kind.plural for each in needed if not each.listed.is_set()})
        return unlisted if self._lease.seen else ["the Lease", *unlisted]

    def _mirrors(self) -> set[Mirror]:
        return {mirror for controller in self._controllers for mirror in controller.mirrors}

    def _metrics(self) -> Iterator[Metric]:
        yield gauge("hub_info", "Always 1.", {(__version__,): 1}, "version")
        yield gauge("hub_leading", "Whether this replica holds the Lease.", bool(self._controllers))
        yield gauge("hub_ready", "Whether /readyz passes.", not self._waiting_for())
        problems: Values = Counter((each.reason,) for each in self._problems)
        yield gauge("hub_problems", "What is wrong now.", problems, "reason")
        objects: Counter[tuple[str, ...]] = Counter()
        for mirror in self._mirrors():
            objects[mirror.kind.name,] += len(mirror.items)
        yield gauge("hub_objects", "Objects held.", objects, "kind")
        work = {(each.name,): each.progress() for each in self._controllers}
        for make, name, description, field in (
            (counter, "hub_reconciles", "Passes over one piece of work.", "passes"),
            (counter, "hub_reconcile_failures", "Passes that failed, and are tried again.", "failures"),
            (gauge, "hub_pending", "Pieces of work that are not yet done.", "pending"),
            (gauge, "hub_pending_seconds", "How long the oldest has waited.", "pending_seconds"),
        ):
            yield make(
                name, description, {key: getattr(each, field) for key, each in work.items()}, "controller"
            )
        for controller in self._controllers:
            yield from controller.metrics()
        yield from exposition.process_metrics()
