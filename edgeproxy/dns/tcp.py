"""One TCP connection. Queries may be pipelined or split, and replies go as they are ready (RFC 7766)."""

import asyncio
from functools import partial
from ipaddress import ip_address

from edgeproxy.dns.fair_share import FairShare
from edgeproxy.dns.message import HEADER_SIZE, ID_SIZE
from edgeproxy.dns.responder import Responder
from edgeproxy.dns.stats import DnsStats

MAX_CONNECTIONS = 256
MAX_PER_CLIENT = 64
MAX_PENDING = 16  # Queries of one connection that wait for an upstream. Further ones wait unread.
MAX_QUERY_SIZE = 4094

_PREFIX = 2  # The length before each message.


class TcpConnection(asyncio.BufferedProtocol):
    def __init__(
        self,
        responder: Responder,
        stats: DnsStats,
        connections: FairShare["TcpConnection"],
        idle_seconds: float,
    ) -> None:
        self._idle_seconds = idle_seconds
        self._responder, self._stats, self._connections = responder, stats, connections
        self._loop = asyncio.get_running_loop()
        self._buffer = bytearray(_PREFIX + MAX_QUERY_SIZE)
        self._filled = 0
        self._pending = 0
        self._congested = self._client_done = self._scheduled = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.Transport = transport  # type: ignore[assignment]
        self._idle = self._loop.call_later(self._idle_seconds, self.abort)
        host = (transport.get_extra_info("peername") or ("0.0.0.0",))[0]  # None after an early reset.
        self._client = ip_address(host).packed
        if self._make_room():
            self._connections.add(self, self._client)
            self._transport.set_write_buffer_limits(0)  # The kernel's buffer is enough.
        else:
            self.abort()

    def _make_room(self) -> bool:
        """Return whether there is room for this connection, if need be at the cost of another client's."""
        connections = self._connections
        at_own_limit = connections.count(self._client) >= MAX_PER_CLIENT
        if len(connections) < MAX_CONNECTIONS and not at_own_limit:
            return True
        self._stats.overloads += 1
        if evicted := connections.to_evict_for(self._client):
            connections.discard(evicted)
            evicted.abort()
        return evicted is not None

    def connection_lost(self, error: Exception | None) -> None:
        self._idle.cancel()
        self._connections.discard(self)

    def abort(self) -> None:
        self._transport.abort()

    def get_buffer(self, size_hint: int) -> memoryview:
        return memoryview(self._buffer)[self._filled :]

    def buffer_updated(self, size: int) -> None:
        self._filled += size
        self._advance()

    def eof_received(self) -> bool:
        self._client_done = True
        self._advance()
        return True  # A client may close its half and still wait for replies.

    def pause_writing(self) -> None:
        self._congested = True

    def resume_writing(self) -> None:
        self._congested = False
        self._advance()

    def _advance(self) -> None:
        """Read until a whole query is here, then stop reading until it has been answered."""
        transport = self._transport
        if transport.is_closing():
            return
        size = int.from_bytes(self._buffer[:_PREFIX])
        if self._filled >= _PREFIX and not HEADER_SIZE <= size <= MAX_QUERY_SIZE:
            self._stats.malformed += 1
            transport.close()
        elif self._filled < _PREFIX + size:
            if not self._client_done:
                transport.resume_reading()
            elif not self._pending:
                transport.close()
        else:
            transport.pause_reading()
            if not (self._scheduled or self._congested or self._pending == MAX_PENDING):
                # One query in each turn of the loop, so that a pipeline of them holds up nobody else.
                self._scheduled = True
                self._loop.call_soon(self._responder.scheduler.run, self._client, self._take_turn)

    def _take_turn(self) -> None:
        self._scheduled = False
        if not self._transport.is_closing():
            self._answer(self._pop(int.from_bytes(self._buffer[:_PREFIX])))
            self._advance()

    def _pop(self, size: int) -> bytes:
        end = _PREFIX + size
        query = bytes(self._buffer[_PREFIX:end])
        self._buffer[: self._filled - end] = self._buffer[end : self._filled]
        self._filled -= end
        return query

    def _answer(self, query: bytes) -> None:
        self._stats.tcp_queries += 1
        self._idle.cancel()
        self._idle = self._loop.call_later(self._idle_seconds, self.abort)
        reply = self._responder.respond(query[ID_SIZE:], tcp=True, client=self._client)
        if not isinstance(reply, bytes):
            self._pending += 1
            reply.add_done_callback(partial(self._send_late_reply, query[:ID_SIZE]))
        elif reply:
            self._write(query[:ID_SIZE], reply)

    def _send_late_reply(self, query_id: bytes, reply: asyncio.Future[bytes]) -> None:
        self._pending -= 1
        if not self._transport.is_closing():
            self._write(query_id, reply.result())
            self._advance()

    def _write(self, query_id: bytes, reply: bytes) -> None:
        self._transport.write((ID_SIZE + len(reply)).to_bytes(_PREFIX) + query_id + reply)
