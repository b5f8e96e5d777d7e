"""What agents say to each other about paths. No I/O.

A *message* goes inside the tunnel, between end addresses, so its source address proves who sent it. It is a
MessagePack array. A later release may add fields at its end, or new kinds, which this one passes over.

A *probe* goes outside, between WireGuard's own ports, where anyone can send. It counts only if it has the
nonce that its receiver has just offered inside the tunnel.
"""

import struct
from enum import IntEnum
from ipaddress import ip_address
from typing import Annotated, NamedTuple, TypeAlias

import msgspec
from msgspec import Meta, Struct

from edgeproxy.site.wireguard.identity import MAX_NUMBER

PORT = 479  # Only root can bind a port this low, and so speak for the node.
MAX_MESSAGE = 512
NONCE_BYTES = 12
PROBE_MAGIC = b"\xffepx"  # No message of WireGuard's begins so.

_PROBE = struct.Struct(f"!4sBI{NONCE_BYTES}s")

Endpoint: TypeAlias = tuple[str, int]
_Number: TypeAlias = Annotated[int, Meta(ge=1, le=MAX_NUMBER)]
_Nonce: TypeAlias = Annotated[bytes, Meta(min_length=NONCE_BYTES, max_length=NONCE_BYTES)]
_Name: TypeAlias = Annotated[str, Meta(max_length=253, pattern=r"\A[a-z0-9][-a-z0-9.]*\Z")]


class _Message(Struct, frozen=True, array_like=True):
    pass


class Call(_Message, frozen=True, tag=1):
    """To a rendezvous: introduce me to this node. With `afresh`, I have no session with it that works."""

    number: _Number
    afresh: bool


class Introduce(_Message, frozen=True, tag=2):
    """From a rendezvous: this node calls."""

    node: _Name
    number: _Number
    public_key: str
    afresh: bool


class Hello(_Message, frozen=True, tag=3):
    """To a peer: I have your key, and this is the path to me. Sending it starts a handshake, if need be."""


class Locate(_Message, frozen=True, tag=4):
    """To a rendezvous: where do this node's packets come from?"""

    number: _Number


class Located(_Message, frozen=True, tag=5):
    number: _Number
    address: bytes  # Empty if they come over TLS.
    port: Annotated[int, Meta(ge=0, le=65535)]

    def __post_init__(self) -> None:
        if len(self.address) not in (0, 4, 16):
            raise ValueError("not an IP address")

    @property
    def endpoint(self) -> Endpoint | None:
        return (str(ip_address(self.address)), self.port) if self.address else None


class Absent(_Message, frozen=True, tag=6):
    """From a rendezvous, to a call: this node is not connected to me."""

    number: _Number
    has_key: bool


class Offer(_Message, frozen=True, tag=7):
    """To a peer: my NAT is ready for your probes, and I take those that have this nonce."""

    nonce: _Nonce
    has_yours: bool


Message: TypeAlias = Call | Introduce | Hello | Locate | Located | Absent | Offer

_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def pack(message: Message) -> bytes:
    return msgspec.msgpack.encode(message)


def read(datagram: bytes) -> Message | None:
    try:
        return _decoder.decode(datagram) if len(datagram) <= MAX_MESSAGE else None
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return None


class Kind(IntEnum):
    OPEN = 0  # It is meant to get no further than the sender's own NAT.
    PING = 1
    PONG = 2


class Probe(NamedTuple):
    kind: Kind
    sender: int  # Its number.
    nonce: bytes = bytes(NONCE_BYTES)  # The receiver's.

    def pack(self) -> bytes:
        return _PROBE.pack(PROBE_MAGIC, *self)


def read_probe(datagram: bytes) -> Probe | None:
    if len(datagram) != _PROBE.size:
        return None
    magic, kind, sender, nonce = _PROBE.unpack(datagram)
    return (
        Probe(Kind(kind), sender, nonce) if magic == PROBE_MAGIC and kind in (Kind.PING, Kind.PONG) else None
    )
