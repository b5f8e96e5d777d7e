"""One question to one upstream."""

import asyncio
import os
import socket
from contextlib import suppress

from edgeproxy.dns import message as m
from edgeproxy.dns.decode import MalformedError, read_reply
from edgeproxy.dns.encode import pack_query
from edgeproxy.dns.message import Answer, Question
from edgeproxy.runtime.config import HostPort

_MAX_DATAGRAM = 4096  # Above the size that we offer, for servers that ignore it.


async def exchange(upstream: HostPort, question: Question, edns: bool) -> Answer:
    """Raises OSError if the upstream cannot be reached. The caller sets the time limit."""
    body = pack_query(question, edns)
    answer = await _over_udp(upstream, question, body)
    if not answer.flags & m.TC:
        return answer
    try:
        return await _over_tcp(upstream, question, body)
    except (OSError, MalformedError):
        return m.FAILURE  # The upstream is there, but not for this question.


async def _over_udp(upstream: HostPort, question: Question, body: bytes) -> Answer:
    """A new socket gets a random port from the kernel, and hears the upstream alone (RFC 5452)."""
    loop, query_id = asyncio.get_running_loop(), os.urandom(m.ID_SIZE)
    family, address = _address_of(upstream)
    with socket.socket(family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sock:
        sock.connect(address)
        sock.send(query_id + body)
        while True:
            packet = await loop.sock_recv(sock, _MAX_DATAGRAM + 1)
            with suppress(MalformedError):  # A forgery must not end the wait for the real reply.
                if len(packet) > _MAX_DATAGRAM and packet.startswith(query_id):
                    return Answer(flags=m.TC)
                return read_reply(packet, query_id, question)


async def _over_tcp(upstream: HostPort, question: Question, body: bytes) -> Answer:
    loop, query_id = asyncio.get_running_loop(), os.urandom(m.ID_SIZE)
    family, address = _address_of(upstream)
    with socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as sock:
        with suppress(BlockingIOError):
            sock.connect(address)  # Sending waits for it, and reports how it went.
        await loop.sock_sendall(sock, (m.ID_SIZE + len(body)).to_bytes(2) + query_id + body)
        received = b""
        while len(received) < (end := 2 + int.from_bytes(received[:2])):
            if not (more := await loop.sock_recv(sock, m.MAX_TCP_SIZE)):
                raise MalformedError("it ends early")
            received += more
    answer = read_reply(received[2:end], query_id, question)
    return m.FAILURE if answer.flags & m.TC else answer


def _address_of(upstream: HostPort) -> tuple[socket.AddressFamily, tuple[str | int, ...]]:
    host, port = upstream
    if ":" not in host:
        return socket.AF_INET, upstream
    host, _, link = host.partition("%")  # Router advertisements give link-local name servers.
    index = int(link) & 0xFFFFFFFF if link.isdigit() else socket.if_nametoindex(link) if link else 0
    return socket.AF_INET6, (host, port, 0, index)
