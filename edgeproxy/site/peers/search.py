"""Sends and receives the messages by which agents find a relay."""

from collections.abc import Callable

from edgeproxy.site.ip import MAX_TTL, MEMBER_PORT, Sender
from edgeproxy.site.members import Member, Roster
from edgeproxy.site.peers import messages
from edgeproxy.site.peers.messages import Message
from edgeproxy.site.port import MemberPort


class Search:
    def __init__(self, port: MemberPort, heard: Callable[[Message], None]) -> None:
        self._port, self._heard = port, heard
        self._own: Member | None = None
        self._by_number: dict[int, Member] = {}
        port.receivers.append(self._receive)

    def follow(self, roster: Roster) -> None:
        """Only a group of three or more can relay."""
        self._own = own = roster.own if len(roster.peers) >= 2 else None
        self._by_number = {
            member.identity.number: member for member in (own, *roster.peers.values()) if member
        }

    def send(self, message: Message) -> None:
        """To the next member on its route."""
        if self._own:
            to = message.route[-1] if message.relay == self._own else message.relay
            ttl = MAX_TTL if message.on_link else MAX_TTL - 1
            self._port.send(message.encode(), self._own.address, to.address, MEMBER_PORT, ttl)

    def _receive(self, datagram: bytes, sender: Sender) -> None:
        if self._own and (message := messages.decode(datagram, sender, self._own, self._by_number)):
            self._heard(message)
