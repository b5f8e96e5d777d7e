"""The UDP sockets on which the members of a group talk.

A source address proves little, since a pod's packet is masqueraded to its node's. But a pod's packet has been
forwarded, so it cannot arrive with the highest TTL (RFC 5082). So each datagram is handed on with its TTL.
"""

import asyncio
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from edgeproxy.runtime.problems import Problems
from edgeproxy.runtime.sockets import Sockets
from edgeproxy.site import filters
from edgeproxy.site.ip import MAX_TTL, MEMBER_PORT, Sender
from edgeproxy.site.members import Roster

_MAX_AT_ONCE = 64  # Datagrams between turns of the loop.
_MAX_BYTES = 1280
_IP_RECVTTL = 12  # linux/in.h
_TTL = struct.Struct("i")
_MAPPED = "::ffff:"


class Datagrams:
    """One non-blocking socket. An IPv6 one carries IPv4 too."""

    def __init__(self, sock: socket.socket, heard: Callable[[bytes, Sender], None]) -> None:
        self._socket, self._heard = sock, heard
        sock.setsockopt(socket.IPPROTO_IP, _IP_RECVTTL, 1)
        if sock.family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVHOPLIMIT, 1)
        asyncio.get_running_loop().add_reader(sock.fileno(), self._receive)

    def send(self, datagram: bytes, source: str, address: str, port: int, ttl: int = MAX_TTL) -> None:
        option = (socket.IPPROTO_IPV6, socket.IPV6_HOPLIMIT)
        if ":" not in address:
            option = (socket.IPPROTO_IP, socket.IP_TTL)
            if self._socket.family == socket.AF_INET6:
                source, address = _MAPPED + source, _MAPPED + address
        options = [*filters.source_option(source), (*option, _TTL.pack(ttl))]
        with suppress(OSError):  # As good as lost on the way.
            self._socket.sendmsg([datagram], options, 0, (address, port))

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._socket.close()

    def _receive(self) -> None:
        for _ in range(_MAX_AT_ONCE):
            try:
                datagram, options, _, source = self._socket.recvmsg(_MAX_BYTES, socket.CMSG_SPACE(_TTL.size))
            except OSError:
                return
            ttl = _TTL.unpack(options[0][2])[0] if options else 0
            self._heard(datagram, Sender(source[0].removeprefix(_MAPPED), source[1], ttl))


class MemberPort:
    """The port on which a node listens while it has peers. Each receiver passes over what is not its own."""

    def __init__(self, problems: Problems, sockets: Sockets) -> None:
        self.receivers: list[Callable[[bytes, Sender], None]] = []
        self._problems, self._sockets = problems, sockets
        self._address = ""
        self._open: Datagrams | None = None

    def follow(self, roster: Roster) -> None:
        address = ("::" if ":" in roster.own.address else "0.0.0.0") if roster.own and roster.peers else ""
        if address != self._address or not address:
            self.close()
            for other in {"0.0.0.0", "::"} - {address}:
                self._sockets.release(socket.SOCK_DGRAM, other, MEMBER_PORT)
        self._address = address

    def listen(self) -> None:
        """Call it after `follow`, and then now and again, since the port may be taken."""
        failure = None
        if self._address and not self._open:
            try:
                sock = self._sockets.listen(socket.SOCK_DGRAM, self._address, MEMBER_PORT)
                self._open = Datagrams(sock, self._receive)
            except OSError as error:
                failure = (
                    f"cannot listen: {error.strerror}; this node neither finds a relay nor is one,"
                    " and tells nobody of renumbered pods"
                )
        self._problems.set("PortTaken", f"UDP port {MEMBER_PORT}", failure)

    def send(self, datagram: bytes, source: str, address: str, port: int, ttl: int = MAX_TTL) -> None:
        if self._open:
            self._open.send(datagram, source, address, port, ttl)

    def close(self) -> None:
        if self._open:
            self._open.close()
            self._open = None

    def _receive(self, datagram: bytes, sender: Sender) -> None:
        for receiver in self.receivers:
            receiver(datagram, sender)
