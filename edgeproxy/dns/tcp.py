"""One TCP connection. Queries may be pipelined or split, and replies go as they are ready (RFC 7766)."""

import asyncio
from functools import partial

from edgeproxy.dns.message import HEADER_SIZE, ID_SIZE
from edgeproxy.dns.responder import Responder
from edgeproxy.dns.stats import DnsStats

MAX_CONNECTIONS = 256
MAX_PER_CLIENT = 64  # So that one pod cannot take them all.
MAX_PENDING = 16  # Queries of one connection that wait for an upstream. Further ones wait unread.
MAX_QUERY_SIZE = 4094

_PREFIX = 2  # The length before each message.


class TcpConnection(asyncio.BufferedProtocol):
    def __init__(
        self, responder: Responder, stats: DnsStats, connections: set["TcpConnection"], idle_seconds: float
    ) -> None:
        self.client, self._idle_seconds = "", idle_seconds
        self._responder, self._stats, self._connections = responder, stats, connections
        self._loop = asyncio.get_running_loop()
        self._buffer = bytearray(_PREFIX + MAX_QUERY_SIZE)
        self._filled = 0
        self._pending = 0
        self._congested = self._client_done = False
        self._next_turn: asyncio.Handle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.Transport = transport  # type: ignore[assignment]
        self._idle = self._loop.call_later(self._idle_seconds, self.abort)
        self.client = (transport.get_extra_info("peername") or ("",))[0]
        if (
            len(self._connections) >= MAX_CONNECTIONS
            or sum(each.client == self.client for each in self._connections) >= MAX_PER_CLIENT
        ):
            self._stats.overloads += 1
            self.abort()
        else:
            self._connections.add(self)
            self._transport.set_write_buffer_limits(0)  # The kernel's buffer is enough.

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
        self._schedule_turn()

    def _schedule_turn(self) -> None:
        if self._next_turn is None:
            self._next_turn = self._loop.call_soon(self._take_turn)

    def _take_turn(self) -> None:
        self._next_turn = None
        self._advance()

    def _advance(self) -> None:
        """Answer one query, and leave the next to a later turn of the loop: a reply may be large."""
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
            if not self._congested and self._pending < MAX_PENDING:
                self._answer(self._pop(size))
            if self._filled or self._client_done:
                if not transport.is_closing():
                    transport.pause_reading()
                if not self._congested and self._pending < MAX_PENDING:
                    self._schedule_turn()
            elif not transport.is_closing():
                transport.resume_reading()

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
        reply = self._responder.respond(query[ID_SIZE:], tcp=True)
        if not isinstance(reply, bytes):
            self._pending += 1
            reply.add_done_callback(partial(self._send_late_reply, query[:ID_SIZE]))
        elif reply:
            self._write(query[:ID_SIZE], reply)

    def _send_late_reply(self, query_id: bytes, reply: asyncio.Future[bytes]) -> None:
        self._pending -= 1
        if not self._transport.is_closing():
            self._write(query_id, reply.result())
            self._schedule_turn()

    def _write(self, query_id: bytes, reply: bytes) -> None:
        self._transport.write((ID_SIZE + len(reply)).to_bytes(_PREFIX) + query_id + reply)
