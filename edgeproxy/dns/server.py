"""The DNS half of the agent: its parts, and a pair of listeners on each of its addresses."""

import asyncio
import os
import socket
import struct
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress

from edgeproxy.cluster.records import Record, Service
from edgeproxy.dns.fair_share import FairShare
from edgeproxy.dns.forwarder import Forwarder
from edgeproxy.dns.name_files import NameFiles
from edgeproxy.dns.ports import Ports
from edgeproxy.dns.query_log import LoggingResponder
from edgeproxy.dns.responder import Responder
from edgeproxy.dns.saved_answers import SavedAnswers
from edgeproxy.dns.scheduler import Scheduler
from edgeproxy.dns.services import alias_target
from edgeproxy.dns.stats import DnsStats
from edgeproxy.dns.tcp import TcpConnection
from edgeproxy.dns.timings import Timings
from edgeproxy.dns.udp import UdpListener
from edgeproxy.dns.zone import Zone
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.problems import ObjectRef
from edgeproxy.runtime.tasks import Wakeup, run_together
from edgeproxy.scope.dns_addresses import DNS_PORT, KNOWS_KERNEL_DNS, KUBE_DNS, SPARE_DNS_PORT, dns_addresses

_BACKLOG = 1024
_LAST_REPLY_TURNS = 5  # Of the loop, in which the last failures are written to their clients.
_KINDS = {"tcp": socket.SOCK_STREAM, "udp": socket.SOCK_DGRAM}


class DnsServer:
    def __init__(self, context: Context, timings: Timings = Timings()) -> None:  # noqa: B008
        self.stats = DnsStats()
        self.listening = False  # On every address that it should.
        self.ports = Ports(context.config.state_dir)
        # Gets the port for each address and protocol, which the packet rules must lead to.
        self.on_listeners: Callable[[Mapping[tuple[str, str], int]], None] = lambda _: None
        self._context, self._config, self._timings = context, context.config.dns, timings
        self._forwarder = Forwarder(self._config, context.problems, self.stats, timings)
        self.zone = Zone(context.view, self._config.cluster_domain, self._config.stub_domains)
        kind = LoggingResponder if self._config.log_queries else Responder
        self.responder = kind(context.view, self.zone, self._forwarder, Scheduler(timings), self.stats)
        self._name_files = NameFiles(context, timings, self.responder.set_site_names)
        self._saved = SavedAnswers(self._forwarder.cache, context.config.state_dir, context.problems, timings)
        self._listeners: dict[str, ExitStack] = {}
        self._bound: dict[tuple[str, str], int] = {}
        self._connections: FairShare[TcpConnection] = FairShare()
        self._wakeup = Wakeup()
        context.store.on_synced.append(self._wakeup)
        context.store.observers.append(self._object_changed)
        for service in context.store.services.values():
            self._object_changed(None, service)

    async def run(self) -> None:
        """Cancelling it stops the listeners. Queries in flight and open connections are still answered."""
        self._forwarder.read_resolv_conf()
        self._saved.load()
        await self._name_files.load()
        jobs = {
            "dns listeners": self._listen(),
            "dns upstreams": self._forwarder.run(),
            "dns name files": self._name_files.run(),
            "dns saved answers": self._saved.run(),
        }
        try:
            await run_together(jobs)
        finally:
            self.listening = False
            while self._listeners:
                self._listeners.popitem()[1].close()

    def leave_port_53(self) -> None:
        """For when another server has bound the very same address, and now gets its queries."""
        if self.ports.give_way():
            for (address, protocol), port in list(self._bound.items()):
                if (protocol, port) == ("udp", DNS_PORT):
                    self._give_up(address)
            self._wakeup()

    async def close(self) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._timings.drain
        while loop.time() < deadline:
            if not (self.responder.waiting or self.responder.scheduler.throttled or self._connections):
                break
            await asyncio.sleep(0.02)
        await self._forwarder.close()
        for _ in range(_LAST_REPLY_TURNS):
            await asyncio.sleep(0.001)
        for connection in list(self._connections):
            connection.abort()

    async def _listen(self) -> None:
        store, loop = self._context.store, asyncio.get_running_loop()
        addresses = self._inherited()
        leaving: dict[str, float] = {}  # The addresses that are no longer wanted, and when to close each.
        while True:
            wanted = dns_addresses(store, self._config.addresses, self._config.kube_dns_takeover)
            now = loop.time()
            unwanted = (each for each in addresses if each not in wanted)
            leaving = {each: leaving.get(each, now + self._timings.linger) for each in unwanted}
            for address in [each for each in leaving if leaving[each] <= now]:
                self._give_up(address)
                del leaving[address]
            addresses = (*wanted, *leaving)
            self._forwarder.set_own_addresses(wanted)
            self.responder.set_own_addresses(wanted)
            for address in addresses:
                if address not in self._listeners:
                    await self._open(address)
            self.listening = all(each in self._listeners for each in wanted)
            # Until the cluster is known, an inherited address may be kube-dns's, so its rules must stay.
            served = self._listeners.keys() & (wanted if store.synced else addresses)
            self.on_listeners({name: port for name, port in self._bound.items() if name[0] in served})
            await self._wakeup.wait(None if self.listening and not leaving else self._timings.retry_bind)

    def _inherited(self) -> tuple[str, ...]:
        """Where a DNS port is already bound: by an earlier run, or by this agent's predecessor."""
        names = []
        for descriptor in self._context.sockets.descriptors():
            with socket.socket(fileno=os.dup(descriptor)) as held:
                names.append(held.getsockname())
        return tuple({name[0] for name in names if name[1] in (DNS_PORT, SPARE_DNS_PORT)})

    async def _open(self, address: str) -> None:
        loop = asyncio.get_running_loop()
        try:
            with ExitStack() as opened:
                stream = opened.enter_context(self._bind(address, "tcp"))
                datagram = self._bind(address, "udp")
                tag = struct.pack("I", KNOWS_KERNEL_DNS)
                with suppress(PermissionError):  # It takes NET_ADMIN.
                    datagram.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, tag)
                opened.callback(UdpListener(datagram, self.responder, self.stats).close)
                server = await loop.create_server(self._new_connection, sock=stream, backlog=_BACKLOG)
                opened.callback(server.close)
                self._listeners[address] = opened.pop_all()
        except OSError as error:
            self._release(address)  # A socket that nobody reads would leave its clients hanging.
            port = self.ports.choices("tcp")[-1]
            advice = f"free port {port} there (a server on 0.0.0.0 holds it too), or give --no-dns"
            self._context.problems.report("DnsPortUnavailable", address, f"{error.strerror}; {advice}")
        else:
            self._context.problems.clear("DnsPortUnavailable", address)

    def _bind(self, address: str, protocol: str) -> socket.socket:
        """An inherited socket is kept, whatever its port: queries are waiting in it."""
        sockets, kind = self._context.sockets, _KINDS[protocol]
        held = [port for port in (SPARE_DNS_PORT, DNS_PORT) if sockets.holds(kind, address, port)]
        port, *others = held or self.ports.choices(protocol)
        try:
            bound = sockets.listen(kind, address, port, share=port == DNS_PORT and bool(others))
        except OSError:
            if not (others and self.ports.give_way()):
                raise
            return self._bind(address, protocol)
        self._bound[address, protocol] = port
        return bound

    def _give_up(self, address: str) -> None:
        if listeners := self._listeners.pop(address, None):
            listeners.close()
        self._release(address)
        self._context.problems.clear("DnsPortUnavailable", address)

    def _release(self, address: str) -> None:
        for protocol, kind in _KINDS.items():
            self._bound.pop((address, protocol), None)
            for port in (DNS_PORT, SPARE_DNS_PORT):
                self._context.sockets.release(kind, address, port)

    def _new_connection(self) -> TcpConnection:
        return TcpConnection(self.responder, self.stats, self._connections, self._timings.tcp_idle)

    def _object_changed(self, old: Record | None, new: Record | None) -> None:
        service = new or old
        if not isinstance(service, Service):
            return
        if service.key == KUBE_DNS:
            self._wakeup()
        if any(isinstance(each, Service) and each.type == "ExternalName" for each in (old, new)):
            unusable = service is new and service.type == "ExternalName" and alias_target(service) is None
            subject = ObjectRef("Service", *service.key, service.uid)
            message = (
                f"externalName {service.external_name[:80]!r} is not a host name, so the Service's name does"
                " not resolve; for an IP address, use a headless Service with an EndpointSlice"
            )
            self._context.problems.set("UnusableExternalName", subject, message if unusable else None)
