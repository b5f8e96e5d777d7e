"""The rendezvous's end of the TLS paths. It faces the internet.

Theory of operation. A connection passes through three stages. Each has places of its own (see places.py) and
a time limit, so one that is at an earlier stage can never displace one at a later stage.

    silent    It has sent nothing, and holds only its socket. Its first bytes must name the protocol, which
              takes the rendezvous's public key. Otherwise it is closed, before any work on TLS.
    on trial  TLS is set up, and a few of its messages a second go to WireGuard, which ignores strangers.
    a node    WireGuard has answered it, so it holds a peer's private key. It stays while WireGuard sends.

In the first two stages, an address from which a node has come before is favoured. WireGuard sees each
connection at a loopback address of its own. So its rate limits tell them apart, and no newcomer inherits the
endpoint of a node that has gone.
"""

import asyncio
import errno
import random
import socket
import ssl
from contextlib import suppress
from functools import partial
from ipaddress import IPv4Network

from msgspec import Struct

from edgeproxy.runtime.context import Context
from edgeproxy.runtime.tasks import in_thread
from edgeproxy.site.status import TlsServerStatus
from edgeproxy.site.wireguard.tls import certificate, frames
from edgeproxy.site.wireguard.tls.pipe import Pipe, loopback_to, tune
from edgeproxy.site.wireguard.tls.places import Places, source_of

UNAVAILABLE = "WireGuardTlsUnavailable"

_LOOPBACK = IPv4Network("127.128.0.0/9")
_HELLO_BYTES = 1024  # OpenSSL names the protocol in the first few hundred.
_ACCEPTS_A_TURN = 16


class Limits(Struct, frozen=True):
    silent: int = 512
    on_trial: int = 128
    nodes: int = 1200
    silent_seconds: float = 8
    trial_seconds: float = 20  # WireGuard repeats a handshake every 5 s.
    idle_seconds: float = 180  # Its sessions last no longer.
    dead_seconds: float = 30  # With data unacknowledged.
    retry_seconds: float = 2  # For a port that is taken, or a lack of descriptors.


class _Connection:
    __slots__ = ("answered_at", "datagrams", "pipe", "plain", "source", "stage", "timer")

    def __init__(self, plain: socket.socket, source: bytes) -> None:
        self.plain, self.source, self.answered_at = plain, source, 0.0
        self.stage: Places[_Connection] | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.datagrams: socket.socket | None = None
        self.pipe: Pipe | None = None


class TlsServer:
    def __init__(
        self, context: Context, port: int, wireguard_port: int, public_key: str, limits: Limits | None = None
    ) -> None:
        self._context, self._port, self._wireguard_port = context, port, wireguard_port
        self._protocol, self._limits = frames.protocol_name(public_key), limits or Limits()
        self._silent: Places[_Connection] = Places(self._limits.silent)
        self._on_trial: Places[_Connection] = Places(self._limits.on_trial)
        self._nodes: Places[_Connection] = Places(self._limits.nodes)
        self._known: dict[bytes, None] = {}  # Sources of nodes, the latest last.
        self._serial = random.randrange(_LOOPBACK.num_addresses)  # Not where a predecessor began.
        self._listening, self._turned_away = False, 0

    def status(self) -> TlsServerStatus:
        strangers = len(self._silent) + len(self._on_trial)
        return TlsServerStatus(self._listening, len(self._nodes), strangers, self._turned_away)

    async def run(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._tls, listener = await self._open()
        self._listening = True
        try:
            while True:
                starved = asyncio.Event()
                self._loop.add_reader(listener.fileno(), self._accept, listener, starved)
                await starved.wait()
                self._loop.remove_reader(listener.fileno())
                await asyncio.sleep(self._limits.retry_seconds)
        finally:
            self._listening = False
            self._loop.remove_reader(listener.fileno())
            listener.close()
            for connection in (*self._silent, *self._on_trial, *self._nodes):
                self._close(connection)

    async def _open(self) -> tuple[ssl.SSLContext, socket.socket]:
        problems, subject = self._context.problems, f"TCP port {self._port}"
        tls: ssl.SSLContext | None = None
        while True:
            try:
                tls = tls or await in_thread(certificate.server_context, self._protocol)
                listener = self._listen()
            except OSError as error:
                message = f"{error.strerror or error}, so sites that block UDP cannot reach this rendezvous"
                problems.report(UNAVAILABLE, subject, message)
                await asyncio.sleep(self._limits.retry_seconds)
            else:
                problems.clear(UNAVAILABLE, subject)
                tune(listener, self._limits.dead_seconds)
                return tls, listener

    def _listen(self) -> socket.socket:
        try:
            return self._context.sockets.listen(socket.SOCK_STREAM, "::", self._port)
        except OSError as error:
            if error.errno != errno.EAFNOSUPPORT:
                raise
            return self._context.sockets.listen(socket.SOCK_STREAM, "0.0.0.0", self._port)

    def _accept(self, listener: socket.socket, starved: asyncio.Event) -> None:
        for _ in range(_ACCEPTS_A_TURN):
            try:
                plain, address = listener.accept()
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM):
                    starved.set()
                    return
                continue  # The connection has failed already.
            plain.setblocking(False)
            connection = _Connection(plain, source_of(address[0]))
            self._move(connection, self._silent, self._limits.silent_seconds)
            self._loop.add_reader(plain.fileno(), self._greet, connection)

    def _greet(self, connection: _Connection) -> None:
        with suppress(OSError):
            if self._protocol.encode() in connection.plain.recv(_HELLO_BYTES, socket.MSG_PEEK):
                self._begin_trial(connection)
                return
        self._close(connection)

    def _begin_trial(self, connection: _Connection) -> None:
        self._serial += 1
        address = _LOOPBACK[self._serial % (_LOOPBACK.num_addresses - 1)]  # The last is for broadcasts.
        connection.datagrams = loopback_to(self._wireguard_port, str(address))
        self._loop.remove_reader(connection.plain.fileno())
        connection.pipe = Pipe(
            self._tls.wrap_socket(connection.plain, server_side=True, do_handshake_on_connect=False),
            connection.datagrams,
            lambda _: self._close(connection),
            on_answer=partial(self._answered, connection),
        )
        self._move(connection, self._on_trial, self._limits.trial_seconds)

    def _answered(self, connection: _Connection) -> None:
        connection.answered_at = self._loop.time()
        if connection.stage is self._on_trial:
            self._known.pop(connection.source, None)
            self._known[connection.source] = None
            if len(self._known) > self._limits.nodes:
                del self._known[next(iter(self._known))]
            self._move(connection, self._nodes, self._limits.idle_seconds)

    def _move(self, connection: _Connection, stage: Places[_Connection], seconds: float) -> None:
        self._leave_stage(connection)
        connection.stage, connection.timer = stage, self._loop.call_later(seconds, self._expire, connection)
        favoured = stage is not self._nodes and connection.source in self._known
        if evicted := stage.add(connection, connection.source, favoured):
            self._close(evicted)

    def _expire(self, connection: _Connection) -> None:
        left = connection.answered_at + self._limits.idle_seconds - self._loop.time()
        if connection.stage is self._nodes and left > 0:
            connection.timer = self._loop.call_later(left, self._expire, connection)
        else:
            self._close(connection)

    def _leave_stage(self, connection: _Connection) -> None:
        if connection.stage is not None and connection.timer:
            connection.stage.discard(connection)
            connection.timer.cancel()
        connection.stage = connection.timer = None

    def _close(self, connection: _Connection) -> None:
        self._turned_away += connection.stage is not self._nodes
        self._leave_stage(connection)
        if connection.pipe:
            connection.pipe.close()
            connection.pipe = None  # It refers to the connection, and a cycle would keep TLS's buffers.
        elif connection.plain.fileno() >= 0:  # TLS takes the descriptor, even if it then fails.
            self._loop.remove_reader(connection.plain.fileno())
            connection.plain.close()
        if connection.datagrams:
            connection.datagrams.close()
