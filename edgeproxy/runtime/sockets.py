"""Listening sockets that outlive their users, so that a successor can take them with nothing lost."""

import socket
from collections.abc import Iterable

_IP_FREEBIND = 15  # linux/in.h. It also holds for IPv6 sockets.
_BACKLOG = 1024

_Name = tuple[socket.SocketKind, str, int]  # (type, address, port)


class Sockets:
    def __init__(self) -> None:
        self._held: dict[_Name, socket.socket] = {}
        self._unclaimed: set[_Name] = set()  # Taken over from a predecessor, and not asked for since.

    def listen(self, kind: socket.SocketKind, address: str, port: int, share: bool = False) -> socket.socket:
        """A non-blocking duplicate, which the caller closes. Raises OSError if the port is taken.

        The socket itself stays bound, and queues what arrives, until `release`. The address, in canonical
        form, need not be on an interface yet. "::" takes IPv4 too. With `share`, a UDP port may also be
        bound by another server that allows the same.
        """
        name = (kind, address, port)
        self._unclaimed.discard(name)
        if name not in self._held:
            self._held[name] = _bind(kind, address, port, share)
        duplicate = self._held[name].dup()
        duplicate.setblocking(False)
        return duplicate

    def release(self, kind: socket.SocketKind, address: str, port: int) -> None:
        """For a port that is no longer wanted. Not for a part that is merely cancelled."""
        if held := self._held.pop((kind, address, port), None):
            held.close()

    def holds(self, kind: socket.SocketKind, address: str, port: int) -> bool:
        return (kind, address, port) in self._held

    def descriptors(self) -> list[int]:
        return [held.fileno() for held in self._held.values()]

    def clear_priorities(self) -> None:
        """Before a handover, since the successor may not support kernel DNS: see KNOWS_KERNEL_DNS."""
        for held in self._held.values():
            held.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, 0)

    def adopt(self, descriptors: Iterable[int]) -> None:
        for descriptor in descriptors:
            inherited = socket.socket(fileno=descriptor)
            inherited.setblocking(False)
            inherited.set_inheritable(False)
            address, port = inherited.getsockname()[:2]
            self.release(inherited.type, address, port)
            self._held[inherited.type, address, port] = inherited
            self._unclaimed.add((inherited.type, address, port))

    def release_unclaimed(self) -> None:
        """For the ports that a predecessor had and this agent's flags do not name."""
        while self._unclaimed:
            self.release(*self._unclaimed.pop())

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].close()


def _bind(kind: socket.SocketKind, address: str, port: int, share: bool) -> socket.socket:
    bound = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind | socket.SOCK_NONBLOCK)
    try:
        bound.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)
        if address == "::":
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        if kind == socket.SOCK_STREAM or share:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind((address, port))
        if kind == socket.SOCK_STREAM:
            bound.listen(_BACKLOG)
    except OSError:
        bound.close()
        raise
    return bound
