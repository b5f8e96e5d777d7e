"""The socket on which agents find a relay."""

import asyncio
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from edgeproxy.runtime.problems import Problems
from edgeproxy.runtime.sockets import Sockets
from edgeproxy.site import filters
from edgeproxy.site.members import Member, Roster
from edgeproxy.site.peers import messages
from edgeproxy.site.peers.messages import MAX_TTL, SEARCH_PORT, Message, Sender

_MAX_AT_ONCE = 64  # Datagrams between turns of the loop.
_IP_RECVTTL = 12  # linux/in.h
_TTL = struct.Struct("i")
# By family: the level, the option that asks for each datagram's TTL, and the one that carries it.
_TTL_OPTIONS = {
    socket.AF_INET: (socket.IPPROTO_IP, _IP_RECVTTL, socket.IP_TTL),
    socket.AF_INET6: (socket.IPPROTO_IPV6, socket.IPV6_RECVHOPLIMIT, socket.IPV6_HOPLIMIT),
}


class Search:
    def __init__(self, problems: Problems, sockets: Sockets, heard: Callable[[Message], None]) -> None:
        self._problems, self._sockets, self._heard = problems, sockets, heard
        self._socket: socket.socket | None = None
        self._own: Member | None = None
        self._by_number: dict[int, Member] = {}

    def follow(self, roster: Roster) -> None:
        """Only a group of three or more can relay."""
        own = roster.own if len(roster.peers) >= 2 else None
        if own is None or (self._own and _any(self._own) != _any(own)):
            self.close()
            for address in ("0.0.0.0", "::"):
                self._sockets.release(socket.SOCK_DGRAM, address, SEARCH_PORT)
        self._own = own
        self._by_number = {
            member.identity.number: member for member in (own, *roster.peers.values()) if member
        }
        self.listen()

    def listen(self) -> None:
        """Try again, if the port was taken."""
        failure = None
        if self._own and not self._socket:
            try:
                self._socket = self._sockets.listen(socket.SOCK_DGRAM, _any(self._own), SEARCH_PORT)
                level, ask_for_ttl, _ = _TTL_OPTIONS[self._socket.family]
                self._socket.setsockopt(level, ask_for_ttl, 1)
                asyncio.get_running_loop().add_reader(self._socket.fileno(), self._receive)
            except OSError as error:
                failure = f"cannot listen: {error.strerror}; this node neither finds a relay nor is one"
        self._problems.set("PortTaken", f"UDP port {SEARCH_PORT}", failure)

    def send(self, message: Message) -> None:
        """To the next member on its route."""
        if self._socket and self._own:
            to = message.route[-1] if message.relay == self._own else message.relay
            level, _, ttl = _TTL_OPTIONS[self._socket.family]
            options = filters.source_option(self._own.address)
            options.append((level, ttl, _TTL.pack(MAX_TTL if message.on_link else MAX_TTL - 1)))
            with suppress(OSError):  # As good as lost on the way.
                self._socket.sendmsg([message.encode()], options, 0, (to.address, SEARCH_PORT))

    def close(self) -> None:
        if self._socket:
            asyncio.get_running_loop().remove_reader(self._socket.fileno())
            self._socket.close()
            self._socket = None

    def _receive(self) -> None:
        assert self._socket and self._own
        for _ in range(_MAX_AT_ONCE):
            try:
                datagram, options, _, source = self._socket.recvmsg(64, socket.CMSG_SPACE(_TTL.size))
            except OSError:
                return
            sender = Sender(source[0], source[1], _TTL.unpack(options[0][2])[0] if options else 0)
            if message := messages.decode(datagram, sender, self._own, self._by_number):
                self._heard(message)


def _any(own: Member) -> str:
    return "::" if ":" in own.address else "0.0.0.0"
