"""The messages by which agents find a relay. No I/O.

A node that stops hearing a peer sends ASK to a third member, which passes it to the peer. The peer's OFFER
comes back the same way, so an offer proves all four legs. USE then travels like ASK, and tells the relay
and the peer to get ready. A message names all three nodes, and each of them accepts it only from the one
before it, so no message can loop or multiply.

A source address proves little, since a pod's packet is masqueraded to its node's. But a pod's packet has
been forwarded, so it cannot arrive with the highest TTL (RFC 5082), which is what agents send with. A lower
TTL may also mean a member behind a router, or one that runs release 0.1. `Group.receive` acts on such a
message only where this node's own probes bear it out.
"""

import struct
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from edgeproxy.site.ip import MAX_TTL, MEMBER_PORT, Sender
from edgeproxy.site.members import Member

_MAGIC = b"EPr1"
_LAYOUT = struct.Struct("!4sBIII")


class Kind(IntEnum):
    ASK = 1
    OFFER = 2
    USE = 3


class Message(NamedTuple):
    kind: Kind
    origin: Member
    relay: Member
    target: Member
    on_link: bool = True  # No step of its way was forwarded. The TTL carries this.

    @property
    def route(self) -> tuple[Member, Member, Member]:
        forward = (self.origin, self.relay, self.target)
        return forward[::-1] if self.kind is Kind.OFFER else forward

    def encode(self) -> bytes:
        numbers = (member.identity.number for member in (self.origin, self.relay, self.target))
        return _LAYOUT.pack(_MAGIC, self.kind, *numbers)


def decode(datagram: bytes, sender: Sender, own: Member, by_number: Mapping[int, Member]) -> Message | None:
    """The message, if it is among three members of the group and comes from the one before `own`."""
    on_link = sender.ttl == MAX_TTL
    # A node rewrites its agent's own source port while a pod's masqueraded flow holds it.
    if len(datagram) != _LAYOUT.size or not (on_link or sender.port == MEMBER_PORT):
        return None
    magic, kind, *numbers = _LAYOUT.unpack(datagram)
    if magic != _MAGIC or kind not in tuple(Kind) or len(by_number.keys() & numbers) != 3:
        return None
    origin, relay, target = (by_number[number] for number in numbers)
    message = Message(Kind(kind), origin, relay, target, on_link)
    first, middle, last = message.route
    return message if (sender.address, own) in ((first.address, middle), (middle.address, last)) else None
