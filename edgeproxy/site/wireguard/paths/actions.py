"""What the state machines ask for, and what they are told of the device. No I/O."""

from collections.abc import Callable
from ipaddress import IPv4Network, ip_address
from math import inf
from typing import TypeAlias

from msgspec import Struct

from edgeproxy.site.wireguard.identity import OVERLAY_RANGE, Identity
from edgeproxy.site.wireguard.paths.messages import Endpoint, Message
from edgeproxy.site.wireguard.paths.timings import Timings

NODE_PORT = 4795  # WireGuard's, on every node but a rendezvous.
NEVER = inf

_OVERLAY = IPv4Network(OVERLAY_RANGE)


class Reading(Struct, frozen=True, gc=False):
    """One entry of the device."""

    endpoint: Endpoint | None = None
    handshake_age: float = NEVER
    received: int = 0  # Bytes.


class Write(Struct, frozen=True):
    """Make or change an entry. What is None stays as it is."""

    key: str
    endpoint: Endpoint | None = None
    allowed: tuple[str, ...] | None = None
    keepalive: int | None = None
    # Remove it first. That ends its session, and lets a handshake begin at once and with any timestamp.
    afresh: bool = False


class Remove(Struct, frozen=True):
    key: str


class UseTls(Struct, frozen=True):
    """Carry a rendezvous's packets over TLS to this address, or with None stop that."""

    rendezvous: int
    address: str | None


class Echo(Struct, frozen=True):
    to: str  # An end address.
    size: int = 0  # Of the whole packet. 0 is the smallest.


class Say(Struct, frozen=True):
    to: str
    message: Message


class SendProbe(Struct, frozen=True):
    """From WireGuard's port, outside the tunnel."""

    to: Endpoint
    payload: bytes
    hops: int = 64


class Resolve(Struct, frozen=True):
    rendezvous: int


class Release(Struct, frozen=True):
    caller: str


Action: TypeAlias = Write | Remove | UseTls | Echo | Say | SendProbe | Resolve | Release


class Surroundings(Struct, frozen=True):
    """What all of one node's machines share."""

    own: Identity
    timings: Timings
    do: Callable[[Action], None]
    random: Callable[[int], bytes]


def is_over_tls(endpoint: Endpoint | None) -> bool:
    return endpoint is not None and endpoint[0].startswith("127.")


def is_outside(endpoint: Endpoint) -> bool:
    """Whether it can be another host's, outside the tunnel."""
    address = ip_address(endpoint[0])
    special = address.is_loopback or address.is_multicast or address.is_unspecified or address.is_link_local
    is_mapped = getattr(address, "ipv4_mapped", None) is not None
    return bool(endpoint[1]) and not (special or is_mapped or address in _OVERLAY)


def describe(endpoint: Endpoint) -> str:
    host, port = endpoint
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
