"""A node's end of the TLS path to one rendezvous.

Theory of operation. It is idle until WireGuard sends a datagram to `endpoint`. It then dials, while the
datagram waits in the socket, and carries messages until the connection ends. After a failure it pauses for a
random time, so that a rendezvous's nodes do not all come back at once, and is then idle again. A connection
that is no longer used is closed by the rendezvous.
"""

import asyncio
import errno
import random
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from edgeproxy.runtime.config import HostPort, Rendezvous
from edgeproxy.runtime.tasks import Wakeup
from edgeproxy.site.wireguard.tls import frames
from edgeproxy.site.wireguard.tls.pipe import Pipe, loopback_to, tune

_MAX_STALE = 1024  # More datagrams than the socket's buffer holds.


class Timings(Struct, frozen=True):
    dial: float = 8  # For TCP's handshake, and again for TLS's. Each may lose three packets.
    dead: float = 10  # With data unacknowledged for so long, the NAT has forgotten the connection.
    pause: float = 2  # At most.


class TlsClient:
    """`place` gives the rendezvous's IP address and public key, or None while either is unknown."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        wireguard_port: int,
        place: Callable[[], tuple[str, str] | None],
        timings: Timings | None = None,
    ) -> None:
        self._rendezvous, self._place, self._timings = rendezvous, place, timings or Timings()
        self._datagrams = loopback_to(wireguard_port)
        self.endpoint: HostPort = self._datagrams.getsockname()
        self._changed = Wakeup()
        self.connected = False
        self.fault = ""  # Why the last attempt failed.
        # Called when a working connection ends. The rendezvous cannot reach this node until it sends again.
        self.on_lost: list[Callable[[], None]] = []

    def hang_up(self) -> None:
        """For a connection that carries nothing, as when a proxy takes data and loses it."""
        if self.connected:
            self._changed()

    async def run(self) -> None:
        with self._datagrams:
            while True:
                await self._until_used()
                if not ((place := self._place()) and await self._carry(*place)):
                    self._drop_stale()
                    await asyncio.sleep(random.uniform(0.25, 1) * self._timings.pause)

    async def _until_used(self) -> None:
        loop, used = asyncio.get_running_loop(), Wakeup()
        loop.add_reader(self._datagrams.fileno(), used)
        try:
            await used.wait()
        finally:
            loop.remove_reader(self._datagrams.fileno())

    def _drop_stale(self) -> None:
        with suppress(OSError):
            for _ in range(_MAX_STALE):
                self._datagrams.recv(1)

    async def _carry(self, address: str, public_key: str) -> bool:
        """Return, once the connection has ended, whether it worked."""
        where = f"TCP port {self._rendezvous.port} of {address}"
        try:
            stream = await self._dial(address, public_key)
        except OSError as error:
            self.fault = f"{where} {_dial_fault(error)}"
            return False
        changed = self._changed = Wakeup()
        errors: list[Exception] = []

        def opened() -> None:
            self.connected, self.fault = True, ""
            changed()

        def ended(error: Exception) -> None:
            errors.append(error)
            changed()

        pipe = Pipe(stream, self._datagrams, ended, opened)
        try:
            await changed.wait(self._timings.dial)
            if not self.connected:
                self.fault = f"{where} {_handshake_fault(errors)}"
            elif not errors:
                await changed.wait()
        finally:
            pipe.close()
            self.connected = False
        if not pipe.received:
            self.fault = self.fault or f"{where} speaks TLS, but WireGuard there does not answer"
            return False
        for observer in self.on_lost:
            observer()
        return True

    async def _dial(self, address: str, public_key: str) -> ssl.SSLSocket:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # WireGuard checks who it is.
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.set_alpn_protocols([frames.protocol_name(public_key)])
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as plain:
            plain.setblocking(False)
            tune(plain, self._timings.dead)
            async with asyncio.timeout(self._timings.dial):
                await asyncio.get_running_loop().sock_connect(plain, (address, self._rendezvous.port))
            # A firewall may admit by the name. Python sends none for an address.
            name = self._rendezvous.host
            return context.wrap_socket(plain, server_hostname=name, do_handshake_on_connect=False)


def _dial_fault(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return "does not answer"
    return "refuses connections" if error.errno == errno.ECONNREFUSED else f"is out of reach ({error})"


def _handshake_fault(errors: list[Exception]) -> str:
    if not errors:
        return "takes connections, but does not answer TLS"
    return "ends the TLS handshake: a proxy or another program answers there, or the rendezvous has a new key"
