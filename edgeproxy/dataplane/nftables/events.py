"""Hears of changes that others make to nftables.

The kernel announces every change, and our own may be a hundred thousand messages. A socket filter drops
those before they leave the kernel.
"""

import errno
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress

from edgeproxy.dataplane.backend import BackendError
from edgeproxy.dataplane.nftables.requests import CHAIN_NAME, NETLINK_NETFILTER, TABLE_NAME, name_in
from edgeproxy.host import netlink
from edgeproxy.host.socket_options import attach_filter, set_buffer_size

_NFNLGRP_NFTABLES = 7
_BUFFER_BYTES = 2 << 20  # Holds a busy half second of kube-proxy's or a network plugin's changes.


class ForeignChanges:
    """Both families share one, and one libnftables context, so that neither's writes count as foreign."""

    def __init__(self, element_port: int) -> None:
        """`element_port` is that of our other socket, which writes elements."""
        self._element_port = element_port
        self._socket: socket.socket | None = None
        self._intact: set[tuple[int, str]] = set()  # (address family, table)

    def watch(self, domain: int, table: str, touch: Callable[[str], object]) -> None:
        """From now on. `touch` must make and delete a chain of the given name, over our own socket."""
        if self._socket is None:
            try:
                self._socket = _subscribe(touch, self._element_port)
            except OSError as error:
                raise BackendError(f"cannot follow changes to nftables: {error.strerror}") from error
        self._read()
        self._intact.add((domain, table))

    def intact(self, domain: int, table: str) -> bool:
        """Whether nobody else has changed the table since `watch`."""
        self._read()
        return (domain, table) in self._intact

    def _read(self) -> None:
        while self._socket:
            try:
                for event in _events(self._socket):
                    self._intact.discard((event.body[0], name_in(event.body, TABLE_NAME)))
                return
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                self._intact.clear()  # Too much happened to tell.


def _subscribe(touch: Callable[[str], object], element_port: int) -> socket.socket:
    events = netlink.open_socket(NETLINK_NETFILTER)
    events.setblocking(False)
    set_buffer_size(events, socket.SO_RCVBUF, _BUFFER_BYTES)
    events.bind((0, 1 << _NFNLGRP_NFTABLES - 1))
    # libnftables does not tell its socket's port. So make a change through it, and read the event's port.
    marker = f"marker-{events.getsockname()[0]}"
    touch(marker)
    library_ports = {event.port for event in _events(events) if name_in(event.body, CHAIN_NAME) == marker}
    _ignore(events, [*library_ports, element_port])
    return events


def _events(events: socket.socket) -> Iterator[netlink.Message]:
    with suppress(BlockingIOError):
        while True:
            yield from netlink.receive(events)


def _ignore(events: socket.socket, ports: list[int]) -> None:
    instructions = [(0x20, 0, 0, 12)]  # Load nlmsg_pid, which classic BPF reads as big-endian.
    for port in ports:  # If it is ours, drop the message.
        instructions += [(0x15, 0, 1, socket.htonl(port)), (0x06, 0, 0, 0)]
    attach_filter(events, [*instructions, (0x06, 0, 0, 0xFFFFFFFF)])  # Else keep all of it.
