"""Hears of changes that others make to nftables.

This reads netlink itself: a socket filter keeps our own changes, which may be a hundred thousand
messages, from ever leaving the kernel.
"""

import ctypes
import errno
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress

from edgeproxy.dataplane.backend import BackendError
from edgeproxy.dataplane.nftables import netlink

_NFNLGRP_NFTABLES = 7
_SO_ATTACH_FILTER = 26


class ForeignChanges:
    def __init__(self, touch: Callable[[str], object]) -> None:
        """`touch` must make and delete a chain of the given name, over the socket that is ours."""
        self._socket = netlink.open_socket()
        self._socket.setblocking(False)
        self._socket.bind((0, 1 << _NFNLGRP_NFTABLES - 1))
        marker = f"marker-{self._socket.getsockname()[0]}"
        touch(marker)
        try:
            ours = {event.port for event in self._events() if event.text(netlink.CHAIN_NAME) == marker}
        except OSError as error:
            raise BackendError(f"cannot follow changes to nftables: {error.strerror}") from error
        for port in ours:
            self._ignore(port)

    def tables(self) -> set[tuple[int, str]] | None:
        """The (address family, table) pairs changed since the last call. None if too much happened to tell."""
        try:
            return {(event.domain, event.text(netlink.TABLE_NAME)) for event in self._events()}
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            self.tables()
            return None

    def _events(self) -> Iterator[netlink.Message]:
        with suppress(BlockingIOError):
            while True:
                yield from netlink.receive(self._socket)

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
