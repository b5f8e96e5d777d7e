"""Hears of changes that others make to our tables.

This reads netlink itself: a socket filter keeps our own changes, which may be a hundred thousand
messages, from ever leaving the kernel.
"""

import ctypes
import errno
import socket
import struct
from collections.abc import Callable, Iterator

_NETLINK_NETFILTER = 12
_NFNLGRP_NFTABLES = 7
_SO_ATTACH_FILTER = 26
_NEWGEN, _GETGEN = 10 << 8 | 15, 10 << 8 | 16  # NFNL_SUBSYS_NFTABLES, and NFT_MSG_*
_HEADER = struct.Struct("=IHHII4xHH")  # nlmsghdr, nfgenmsg, and the first attribute's length and type.


def _open() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)


def generation() -> bytes:
    """A value that changes with every nftables transaction in this namespace."""
    with _open() as netlink:
        netlink.send(struct.pack("=IHHII4x", 20, _GETGEN, 1, 0, 0))
        return netlink.recv(256)[_HEADER.size : _HEADER.size + 4]


class ForeignChanges:
    def __init__(self, touch: Callable[[str], object]) -> None:
        """`touch` must make and delete a table of the given name, over the socket that is ours."""
        self._socket = _open()
        self._socket.setblocking(False)
        self._socket.bind((0, 1 << _NFNLGRP_NFTABLES - 1))
        marker = f"edgeproxy-{self._socket.getsockname()[0]}"
        touch(marker)
        own_port = next((port for port, _, table in self._events() if table == marker), None)
        if own_port is not None:
            self._ignore(own_port)

    def tables(self) -> set[tuple[int, str]] | None:
        """The (family, table) pairs changed since the last call. None if too much happened to tell."""
        try:
            return {(family, table) for _, family, table in self._events()}
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            self.tables()
            return None

    def _events(self) -> Iterator[tuple[int, int, str]]:
        while True:
            try:
                data = self._socket.recv(1 << 16)
            except BlockingIOError:
                return
            offset = 0
            while offset + _HEADER.size <= len(data):
                length, kind, _, _, port, attribute_length, _ = _HEADER.unpack_from(data, offset)
                if kind != _NEWGEN:  # Every other message begins with its table's name.
                    name = data[offset + _HEADER.size : offset + _HEADER.size + attribute_length - 5]
                    yield port, data[offset + 16], name.decode(errors="replace")
                offset += (length + 3) & ~3

    def _ignore(self, port: int) -> None:
        program = b"".join(
            struct.pack("=HBBI", *instruction)
            for instruction in (
                (0x20, 0, 0, 12),  # Load nlmsg_pid, which classic BPF reads as big-endian.
                (0x15, 0, 1, socket.htonl(port)),  # If it is ours,
                (0x06, 0, 0, 0),  # drop the message;
                (0x06, 0, 0, 0xFFFFFFFF),  # else keep all of it.
            )
        )
        buffer = ctypes.create_string_buffer(program)
        self._socket.setsockopt(
            socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", 4, ctypes.addressof(buffer))
        )
