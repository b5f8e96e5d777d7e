"""A netlink(7) socket, and the framing of its messages and attributes."""

import errno
import os
import socket
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

# Each is the number of RTM_NEW..., which RTM_DEL... and RTM_GET... follow.
LINK, ADDRESS, ROUTE, NEIGHBOUR, RULE, QDISC, FILTER, NETCONF = 16, 20, 24, 28, 32, 36, 44, 80

# What each kind's body begins with, ahead of its attributes.
LINK_HEADER = struct.Struct("2xHIII")  # Hardware type, index, flags, the flags to change.
ADDRESS_HEADER = struct.Struct("BBBBI")  # Family, prefix length, flags, scope, link.
NEIGHBOUR_HEADER = struct.Struct("B3xIH2x")  # Family, link, state.
ROUTE_HEADER = struct.Struct("BB2xBBBBI")  # Family, prefix length, table, protocol, scope, type, flags.

REPLACE, EXCLUSIVE, CREATE = 0x100, 0x200, 0x400
_REQUEST, ACK, DUMP = 1, 4, 0x300
_ERROR, _DONE = 2, 3
_DUMP_INTERRUPTED = 0x10  # NLM_F_DUMP_INTR: the table changed meanwhile, so entries may be missing.
_DUMP_TRIES = 10
HEADER = struct.Struct("IHHII")
_ATTRIBUTE = struct.Struct("HH")
_RECEIVE_BYTES = 1 << 16  # The kernel sends at most 32 KiB at a time.


def u32(value: int) -> bytes:
    return struct.pack("I", value)


def text(value: str) -> bytes:
    return value.encode() + b"\0"


def pack(attributes: Mapping[int, bytes] | Iterable[tuple[int, bytes]]) -> bytes:
    pairs = attributes.items() if isinstance(attributes, Mapping) else attributes
    return b"".join(
        _ATTRIBUTE.pack(4 + len(value), kind) + value + bytes(-len(value) % 4) for kind, value in pairs
    )


def unpack(data: bytes) -> dict[int, bytes]:
    attributes, at = {}, 0
    while at + 4 <= len(data):
        length, kind = _ATTRIBUTE.unpack_from(data, at)
        attributes[kind & 0x3FFF] = data[at + 4 : at + length]
        at += max(4, length + 3 & ~3)
    return attributes


def read_u32(attributes: Mapping[int, bytes], wanted: int) -> int:
    """0 if it is missing."""
    return int(struct.unpack("I", attributes.get(wanted, bytes(4)))[0])


def read_text(value: bytes) -> str:
    return value.rstrip(b"\0").decode(errors="replace")


class Message(NamedTuple):
    kind: int
    body: bytes
    port: int  # The socket whose request caused it.
    flags: int


def request(kind: int, flags: int, body: bytes) -> bytes:
    return HEADER.pack(HEADER.size + len(body), kind, _REQUEST | flags, 0, 0) + body


def receive(sock: socket.socket) -> Iterator[Message]:
    """The messages of one datagram."""
    data, at = sock.recv(_RECEIVE_BYTES), 0
    while at + HEADER.size <= len(data):
        length, kind, flags, _, port = HEADER.unpack_from(data, at)
        yield Message(kind, data[at + HEADER.size : at + length], port, flags)
        at += max(HEADER.size, length + 3 & ~3)


def open_socket(protocol: int = socket.NETLINK_ROUTE) -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)


def subscribe(groups: int) -> socket.socket:
    """A non-blocking socket for the kernel's routing events. `groups` is a mask of RTNLGRP_... bits."""
    events = open_socket()
    events.setblocking(False)
    events.bind((0, groups))
    return events


def drain(events: socket.socket, matters: Callable[[Message], bool]) -> bool:
    """Read all the events that wait. Return whether one of them matters, or some were lost."""
    found = False
    while True:
        try:
            found |= any(map(matters, receive(events)))
        except BlockingIOError:
            return found
        except OSError:  # The socket's buffer was full.
            found = True


class Netlink:
    """Every call blocks, and raises OSError for what the kernel refuses."""

    def __init__(self, protocol: int = socket.NETLINK_ROUTE) -> None:
        self._socket = open_socket(protocol)

    def __enter__(self) -> "Netlink":
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def new(self, kind: int, body: bytes, flags: int = CREATE | REPLACE) -> None:
        self._call(kind, ACK | flags, body)

    def delete(self, kind: int, body: bytes) -> None:
        self._call(kind + 1, ACK, body)

    def get(self, kind: int, body: bytes) -> bytes:
        return self._call(kind + 2, ACK, body)[0]

    def dump(self, kind: int, body: bytes) -> list[bytes]:
        for _ in range(_DUMP_TRIES - 1):
            with suppress(InterruptedError):
                return self._call(kind + 2, DUMP, body)
        return self._call(kind + 2, DUMP, body)

    def _call(self, kind: int, flags: int, body: bytes) -> list[bytes]:
        return self.exchange(request(kind, flags, body))

    def exchange(self, requests: bytes) -> list[bytes]:
        """The bodies of the replies, up to the first acknowledgement or the end of a dump."""
        self._socket.send(requests)
        replies: list[bytes] = []
        interrupted = False
        while True:
            for kind, reply, _, flags in receive(self._socket):
                interrupted |= bool(flags & _DUMP_INTERRUPTED)
                if kind not in (_ERROR, _DONE):
                    replies.append(reply)
                elif code := -struct.unpack_from("i", reply)[0]:
                    raise OSError(code, os.strerror(code))
                elif interrupted:
                    raise InterruptedError(errno.EINTR, "the kernel's table keeps changing while it is read")
                else:
                    return replies
