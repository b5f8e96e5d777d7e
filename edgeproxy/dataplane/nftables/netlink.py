"""The few requests that go to the kernel directly, because libnftables would read everything to make them."""

import errno
import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from edgeproxy.dataplane.backend import BackendError

# linux/netfilter/nfnetlink.h and nf_tables.h
_NETLINK_NETFILTER, _SUBSYSTEM = 12, 10
_ERROR, _DONE, _BATCH_BEGIN, _BATCH_END = 2, 3, 16, 17
_DELETE_TABLE, _GET_CHAIN, _GET_SET, _GET_GENERATION = (_SUBSYSTEM << 8 | each for each in (2, 4, 10, 16))
_REQUEST, _ACKNOWLEDGE, _DUMP = 0x1, 0x4, 0x300
TABLE_NAME, _SET_NAME, CHAIN_NAME = 1, 2, 3  # Attributes. Every kind of object has its table's name first.
_HEADER = struct.Struct("=IHHII")


class Message(NamedTuple):
    kind: int
    port: int  # The socket whose request caused it.
    body: bytes

    @property
    def domain(self) -> int:
        return self.body[0]

    def text(self, wanted: int) -> str:
        offset = 4
        while offset + 4 <= len(self.body):
            length, attribute = struct.unpack_from("=HH", self.body, offset)
            if attribute == wanted:
                return self.body[offset + 4 : offset + length].rstrip(b"\0").decode(errors="replace")
            offset += max(4, (length + 3) & ~3)
        return ""


def open_socket() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)


def receive(netlink: socket.socket) -> Iterator[Message]:
    """The messages of one datagram."""
    data, offset = netlink.recv(1 << 16), 0
    while offset + _HEADER.size <= len(data):
        length, kind, _, _, port = _HEADER.unpack_from(data, offset)
        yield Message(kind, port, data[offset + _HEADER.size : offset + length])
        offset += max(_HEADER.size, (length + 3) & ~3)


def generation() -> bytes:
    """A value that changes with every nftables transaction in this namespace."""
    return _ask(_message(_GET_GENERATION, _ACKNOWLEDGE))[0].body[:12]


def chain_names(domain: int, table: str) -> list[str]:
    found = _ask(_message(_GET_CHAIN, _DUMP, domain, table))
    return [each.text(CHAIN_NAME) for each in found if each.text(TABLE_NAME) == table]


def set_names(domain: int, table: str) -> list[str]:
    """Maps too, but not the sets that are written inside a rule."""
    names = (each.text(_SET_NAME) for each in _ask(_message(_GET_SET, _DUMP, domain, table)))
    return [name for name in names if not name.startswith("__")]


def delete_table(domain: int, table: str) -> bool:
    """Return whether it was there."""
    if not (chain_names(domain, table) or set_names(domain, table)):
        return False
    _ask(_message(_BATCH_BEGIN) + _message(_DELETE_TABLE, _ACKNOWLEDGE, domain, table) + _message(_BATCH_END))
    return True


def _message(kind: int, flags: int = 0, domain: int = 0, table: str = "") -> bytes:
    body = struct.pack("!BBH", domain, 0, _SUBSYSTEM)
    if table:
        name = table.encode() + b"\0"
        body += struct.pack("=HH", 4 + len(name), TABLE_NAME) + name + bytes(-len(name) % 4)
    return _HEADER.pack(_HEADER.size + len(body), kind, _REQUEST | flags, 0, 0) + body


def _ask(request: bytes) -> list[Message]:
    """A missing table gives no messages."""
    replies: list[Message] = []
    try:
        with open_socket() as netlink:
            netlink.send(request)
            while True:
                for message in receive(netlink):
                    if message.kind not in (_ERROR, _DONE):
                        replies.append(message)
                    elif (code := -struct.unpack_from("=i", message.body)[0]) in (0, errno.ENOENT):
                        return replies
                    else:
                        raise OSError(code, os.strerror(code))
    except OSError as error:
        raise BackendError(f"nftables does not answer: {error.strerror}") from error
