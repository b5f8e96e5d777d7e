"""Socket options. Filters (classic BPF) make the kernel hand over only what the agent asked for."""

import socket
import struct
from collections.abc import Iterator

from edgeproxy.host.socket_options import attach_filter
from edgeproxy.site.ip import packed

_IP_PKTINFO = 8
_LOAD_HALF_AFTER_X, _X_IS_ZERO, _X_IS_IP_HEADER, _JUMP_IF_EQUAL, _RETURN = 0x48, 0x01, 0xB1, 0x15, 0x06
_KEPT_BYTES = 160  # Enough for an ICMP error with the headers that it quotes.
_MAX_DRAINED = 1024  # Packets from one socket at a time, however fast they come.


def accept_only(sock: socket.socket, words: dict[int, int], after_ipv4_header: bool = False) -> None:
    """Pass the packets that have each of these 16-bit words at its offset."""
    program = [(_X_IS_IP_HEADER if after_ipv4_header else _X_IS_ZERO, 0, 0, 0)]
    for left, (offset, word) in zip(reversed(range(len(words))), words.items(), strict=True):
        program += [(_LOAD_HALF_AFTER_X, 0, 0, offset), (_JUMP_IF_EQUAL, 0, 2 * left + 1, word)]
    attach_filter(sock, [*program, (_RETURN, 0, 0, _KEPT_BYTES), (_RETURN, 0, 0, 0)])


def accept_nothing(sock: socket.socket) -> None:
    attach_filter(sock, [(_RETURN, 0, 0, 0)])


def source_option(address: str) -> list[tuple[int, int, bytes]]:
    """What makes `sendmsg` send from this local address."""
    if ":" in address:
        return [(socket.IPPROTO_IPV6, socket.IPV6_PKTINFO, packed(address) + bytes(4))]
    return [(socket.IPPROTO_IP, _IP_PKTINFO, struct.pack("i4s4x", 0, packed(address)))]


def drain(sock: socket.socket) -> Iterator[tuple[bytes, str]]:
    """What is waiting on a non-blocking socket, with its senders."""
    for _ in range(_MAX_DRAINED):
        try:
            packet, sender = sock.recvfrom(_KEPT_BYTES)
        except OSError:
            return
        yield packet, sender[0]
