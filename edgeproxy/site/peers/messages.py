"""How agents find a relay. No I/O.

A node that stops hearing a peer sends ASK to a third member, which passes it to the peer. The peer's OFFER
comes back the same way, so an offer proves all four legs. USE then travels like ASK, and tells the relay
and the peer to get ready. A message names all three nodes, and each of them accepts it only from the one
before it, so no message can loop or multiply.
"""

import struct
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from edgeproxy.site.members import Member

SEARCH_PORT = 4794  # UDP.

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

    @property
    def route(self) -> tuple[Member, Member, Member]:
        forward = (self.origin, self.relay, self.target)
        return forward[::-1] if self.kind is Kind.OFFER else forward

    def encode(self) -> bytes:
        return _LAYOUT.pack(
            _MAGIC,
            self.kind,
            self.origin.identity.number,
            self.relay.identity.number,
            self.target.identity.number,
        )


def decode(datagram: bytes, sender: str, own: Member, by_number: Mapping[int, Member]) -> Message | None:
    """The message, if it is among three members of the group and comes from the one before `own`."""
    if len(datagram) != _LAYOUT.size:
        return None
    magic, kind, *numbers = _LAYOUT.unpack(datagram)
    if magic != _MAGIC or kind not in tuple(Kind) or len(by_number.keys() & numbers) != 3:
        return None
    message = Message(Kind(kind), *(by_number[number] for number in numbers))
    first, middle, last = message.route
    return message if (sender, own) in ((first.address, middle), (middle.address, last)) else None
