"""Just enough of rtnetlink(7).

A tunnel has nine entries for each node, and all are read back whenever one may have changed. pyroute2
takes nine times as long over that: 0.8 s in a cluster of a thousand nodes.
"""

import os
import socket
import struct
from collections.abc import Iterable, Iterator, Mapping

# Each is the number of RTM_NEW..., which RTM_DEL... and RTM_GET... follow.
LINK, ADDRESS, ROUTE, NEIGHBOUR, RULE, QDISC, FILTER, NETCONF = 16, 20, 24, 28, 32, 36, 44, 80

REPLACE, CREATE = 0x100, 0x400
_REQUEST, _ACK, _DUMP = 1, 4, 0x300
_ERROR, _DONE = 2, 3
_HEADER = struct.Struct("IHHII")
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


def receive(sock: socket.socket) -> Iterator[tuple[int, bytes]]:
    """The type and body of each message in one datagram."""
    data, at = sock.recv(_RECEIVE_BYTES), 0
    while at + _HEADER.size <= len(data):
        length, kind, *_ = _HEADER.unpack_from(data, at)
        yield kind, data[at + _HEADER.size : at + length]
        at += max(_HEADER.size, length + 3 & ~3)


def open_socket() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)


class Netlink:
    """Every call blocks, and raises OSError for what the kernel refuses."""

    def __init__(self) -> None:
        self._socket = open_socket()

    def __enter__(self) -> "Netlink":
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def new(self, kind: int, body: bytes, flags: int = CREATE | REPLACE) -> None:
        self._call(kind, _ACK | flags, body)

    def delete(self, kind: int, body: bytes) -> None:
        self._call(kind + 1, _ACK, body)

    def get(self, kind: int, body: bytes) -> bytes:
        return self._call(kind + 2, _ACK, body)[0]

    def dump(self, kind: int, body: bytes) -> list[bytes]:
        return self._call(kind + 2, _DUMP, body)

    def _call(self, kind: int, flags: int, body: bytes) -> list[bytes]:
        self._socket.send(_HEADER.pack(_HEADER.size + len(body), kind, _REQUEST | flags, 0, 0) + body)
        replies: list[bytes] = []
        while True:
            for its_kind, reply in receive(self._socket):
                if its_kind not in (_ERROR, _DONE):
                    replies.append(reply)
                elif code := -struct.unpack_from("i", reply)[0]:
                    raise OSError(code, os.strerror(code))
                else:
                    return replies
