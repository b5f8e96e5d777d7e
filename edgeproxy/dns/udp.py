"""The UDP listener. A repeated query costs one slice, one dict lookup and one copy."""

import asyncio
import socket
import time
from contextlib import suppress
from functools import partial

from edgeproxy.dns.batch import SLOTS, Batch, recvmmsg, sendmmsg
from edgeproxy.dns.message import ID_SIZE
from edgeproxy.dns.responder import SILENCE, Responder
from edgeproxy.dns.stats import DnsStats
from edgeproxy.host.socket_options import set_buffer_size
from edgeproxy.scope.dns_addresses import CHECK_QUERY

_BUFFER_SIZE = 1 << 20  # Some 2,500 queries: a burst waits here while the loop does other work.


class UdpListener:
    """It owns the socket, which must not block."""

    def __init__(self, sock: socket.socket, responder: Responder, stats: DnsStats) -> None:
        self._socket, self._descriptor = sock, sock.fileno()
        self._responder, self._stats = responder, stats
        self._batch = Batch(sock.family)
        self._pending = 0  # Replies that wait for an upstream, or for their client's turn.
        self._reading = True
        self._cpu_offset: float | None = None  # The processor's clock less the wall's, during one batch.
        for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            set_buffer_size(sock, option, _BUFFER_SIZE)
        asyncio.get_running_loop().add_reader(self._descriptor, self._read)

    def close(self) -> None:
        """Read no more. The socket stays open until the pending replies have gone."""
        asyncio.get_running_loop().remove_reader(self._descriptor)
        self._reading = False
        if not self._pending:
            self._socket.close()

    def _read(self) -> None:
        batch = self._batch
        count = recvmmsg(self._descriptor, batch.incoming, SLOTS, 0, None)
        if count <= 0:
            return
        self._stats.udp_queries += count
        self._cpu_offset = None
        data, query_sizes, reply_sizes = batch.data, batch.query_sizes, batch.reply_sizes
        packed, unsent = self._responder.packed.fixed, 0
        for slot, start, body in batch.first[count]:
            query = data[body : start + query_sizes[slot]]
            reply = packed.get(query)
            if reply is None:
                reply = self._respond(query, slot, start)
                if not reply:
                    # sendmmsg cannot skip a slot, so those before this one go now.
                    self._send(unsent, slot)
                    unsent = slot + 1
                    continue
            size = len(reply)
            data[body : body + size] = reply
            reply_sizes[slot] = size + ID_SIZE
        self._send(unsent, count)

    def _send(self, first: int, end: int) -> None:
        while first < end:
            sent = sendmmsg(self._descriptor, self._batch.outgoing[first], end - first, 0)
            first += sent if sent > 0 else 1  # One client that cannot be reached must not cost the others.

    def _respond(self, query: bytes, slot: int, start: int) -> bytes:
        """For a query with no packed reply. The result is empty if there is nothing to send now."""
        batch, responder, scheduler = self._batch, self._responder, self._responder.scheduler
        client = batch.addresses[batch.hosts[slot]]
        outcome = None
        # The agent's check of a pod's path may bear that pod's address, and must not wait behind its queries.
        if client not in scheduler.throttled or query == CHECK_QUERY:
            # Reading the processor's clock is a system call. So each query is timed by the wall's, and the
            # processor's is read only once in a batch, and again to confirm that a slow query was costly.
            began = time.perf_counter()
            if self._cpu_offset is None:
                self._cpu_offset = scheduler.cpu_clock() - began
            outcome = responder.respond(query, False, client)
            if time.perf_counter() - began > scheduler.costly:
                seconds, self._cpu_offset = scheduler.cpu_clock() - (began + self._cpu_offset), None
                if seconds > scheduler.costly:
                    scheduler.throttle(client, seconds)
            if isinstance(outcome, bytes):
                return outcome
        elif not scheduler.has_room(client):
            return responder.turn_away(query)
        self._pending += 1
        send = partial(self._send_late_reply, batch.data[start : start + ID_SIZE], batch.sender(slot))
        if outcome is None:
            scheduler.run(client, lambda: send(responder.respond(query, False, client)))
        else:
            send(outcome)
        return SILENCE

    def _send_late_reply(
        self, query_id: bytes, sender: tuple[str | int, ...], reply: bytes | asyncio.Future[bytes]
    ) -> None:
        if not isinstance(reply, bytes):
            reply.add_done_callback(lambda done: self._send_late_reply(query_id, sender, done.result()))
            return
        if reply:
            with suppress(OSError):
                self._socket.sendto(query_id + reply, sender)
        self._pending -= 1
        if not self._reading and not self._pending:
            self._socket.close()
