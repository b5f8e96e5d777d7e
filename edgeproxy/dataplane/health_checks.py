"""healthCheckNodePort: tells a load balancer whether this node has an endpoint of its own."""

import asyncio
import json
import socket
from collections.abc import Callable, Mapping
from typing import NamedTuple

from edgeproxy.cluster.records import Key
from edgeproxy.runtime import http
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.tasks import Wakeup
from edgeproxy.scope.choice import ScopedService

_RETRY_SECONDS = 5


class Check(NamedTuple):
    port: int
    local_endpoints: int


def check_for(scoped: ScopedService, node: str) -> Check | None:
    """Terminating endpoints do not count, so that the balancer drains the node while they still serve."""
    service = scoped.service
    if not (service.health_check_node_port and service.external_local and service.type == "LoadBalancer"):
        return None
    ready: dict[int, set[str]] = {}
    for pool in scoped.pools:
        own = (each.address for each in pool.endpoints if each.node == node and each.ready)
        ready.setdefault(pool.family, set()).update(own)
    return Check(service.health_check_node_port, max(map(len, ready.values()), default=0))


class HealthChecks:
    def __init__(self, context: Context, proxy_healthy: Callable[[], bool]) -> None:
        self._context = context
        self._proxy_healthy = proxy_healthy
        self._by_port: dict[int, tuple[Key, int]] = {}
        self._address = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
        self._wakeup = Wakeup()

    def publish(self, checks: Mapping[Key, Check]) -> None:
        """Call it after the rules are in the kernel: a balancer acts on the answer at once."""
        before = self._by_port
        self._by_port = {each.port: (key, each.local_endpoints) for key, each in checks.items()}
        for port in before.keys() - self._by_port.keys():
            self._context.sockets.release(socket.SOCK_STREAM, self._address, port)
            self._context.problems.clear("PortTaken", f"healthCheckNodePort {port}")
        if before.keys() != self._by_port.keys():
            self._wakeup()

    async def run(self) -> None:
        servers: dict[int, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                for port in servers.keys() - self._by_port.keys():
                    servers.pop(port).cancel()
                for port in self._by_port.keys() - servers.keys():
                    if listener := self._listen(port):
                        serving = http.serve(listener, self._handler(port))
                        servers[port] = group.create_task(serving, name=f"health-check-{port}")
                await self._wakeup.wait(None if len(servers) == len(self._by_port) else _RETRY_SECONDS)

    def _listen(self, port: int) -> socket.socket | None:
        subject = f"healthCheckNodePort {port}"
        try:
            listener = self._context.sockets.listen(socket.SOCK_STREAM, self._address, port)
        except OSError as error:
            message = f"cannot listen for {'/'.join(self._by_port[port][0])}: {error.strerror}"
            self._context.problems.report("PortTaken", subject, message)
            return None
        self._context.problems.clear("PortTaken", subject)
        return listener

    def _handler(self, port: int) -> http.Handler:
        async def respond(_path: str) -> http.Response:
            (namespace, name), count = self._by_port.get(port, (("", ""), 0))
            healthy = self._proxy_healthy()
            body = {
                "service": {"namespace": namespace, "name": name},
                "localEndpoints": count,
                "serviceProxyHealthy": healthy,
            }
            weight = {"X-Load-Balancing-Endpoint-Weight": str(count)}
            return http.Response(200 if count and healthy else 503, json.dumps(body).encode(), headers=weight)

        return respond
