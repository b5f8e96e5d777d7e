"""The kernel's WireGuard, by generic netlink (linux/wireguard.h). Every call blocks.

The messages are packed here, because a rendezvous reads a thousand peers every few seconds, and pyroute2's
classes are too slow for that. docs/architecture.md has the figures.
"""

import socket
import struct
import time
from binascii import a2b_base64, b2a_base64
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Final

from edgeproxy.dataplane.model import WIREGUARD_LINK
from edgeproxy.host.links import domain_of
from edgeproxy.host.netlink import ACK, DUMP, Netlink, pack, request, text, u32, unpack
from edgeproxy.site.wireguard.paths.actions import NEVER, Reading, Remove, Write
from edgeproxy.site.wireguard.paths.messages import Endpoint

_GENERIC, _CONTROLLER, _GET_FAMILY, _FAMILY_ID, _FAMILY_NAME = 16, 16, 3, 1, 2
_GET, _SET = 0, 1
_IFNAME, _PRIVATE_KEY, _LISTEN_PORT, _PEERS = 2, 3, 6, 8
_PUBLIC_KEY, _FLAGS, _ENDPOINT, _KEEPALIVE, _HANDSHAKE, _RECEIVED, _ALLOWED = 1, 3, 4, 5, 6, 7, 9
_REMOVE, _REPLACE_ALLOWED = 1, 2
_FAMILY, _ADDRESS, _PREFIX_LENGTH = 1, 2, 3
_NESTED = 0x8000
_MAX_BATCH_BYTES = 16384  # An attribute's length has 16 bits.
_U16 = struct.Struct("H")


class KernelDevice:
    kind: Final = "kernel"
    lifeline = None

    def __init__(self) -> None:
        with Netlink(_GENERIC) as kernel:
            question = _header(_GET_FAMILY) + pack({_FAMILY_NAME: text("wireguard")})
            reply = kernel.exchange(request(_CONTROLLER, ACK, question))[0]
        (self._family,) = _U16.unpack(unpack(reply[4:])[_FAMILY_ID])

    def configure(self, private_key: bytes, port: int) -> None:
        self._call(_SET, ACK, {_PRIVATE_KEY: private_key, _LISTEN_PORT: _U16.pack(port)})

    def read(self) -> dict[str, Reading]:
        readings, now = {}, time.time()
        for reply in self._dump():
            for peer in map(unpack, _members(unpack(reply[4:]).get(_PEERS, b""))):
                if _HANDSHAKE in peer:  # Otherwise it only continues a long list of addresses.
                    (seconds,), (received,) = (
                        struct.unpack_from("Q", peer[each]) for each in (_HANDSHAKE, _RECEIVED)
                    )
                    key = b2a_base64(peer[_PUBLIC_KEY], newline=False).decode()
                    age = max(0, now - seconds) if seconds else NEVER
                    readings[key] = Reading(_read_endpoint(peer.get(_ENDPOINT, b"")), age, received)
        return readings

    def write(self, changes: Sequence[Write | Remove]) -> None:
        batch = b""
        for change in changes:
            batch += pack((_NESTED, pack(peer)) for peer in _peers(change))
            if len(batch) > _MAX_BATCH_BYTES:
                self._call(_SET, ACK, {_PEERS | _NESTED: batch})
                batch = b""
        if batch:
            self._call(_SET, ACK, {_PEERS | _NESTED: batch})

    def close(self) -> None:
        pass

    def _dump(self) -> list[bytes]:
        with suppress(InterruptedError):
            return self._call(_GET, DUMP, {})
        return self._call(_GET, DUMP, {})

    def _call(self, command: int, flags: int, attributes: dict[int, bytes]) -> list[bytes]:
        body = _header(command) + pack({_IFNAME: text(WIREGUARD_LINK), **attributes})
        with Netlink(_GENERIC) as kernel:
            return kernel.exchange(request(self._family, flags, body))


def _header(command: int) -> bytes:
    return bytes((command, 1, 0, 0))


def _peers(change: Write | Remove) -> Iterator[dict[int, bytes]]:
    peer = {_PUBLIC_KEY: a2b_base64(change.key)}
    if isinstance(change, Remove) or change.afresh:
        yield peer | {_FLAGS: u32(_REMOVE)}
    if isinstance(change, Remove):
        return
    if change.endpoint:
        peer[_ENDPOINT] = _pack_endpoint(*change.endpoint)
    if change.keepalive is not None:
        peer[_KEEPALIVE] = _U16.pack(change.keepalive)
    if change.allowed is not None:
        peer[_FLAGS] = u32(_REPLACE_ALLOWED)
        peer[_ALLOWED | _NESTED] = pack((_NESTED, _pack_range(each)) for each in change.allowed)
    yield peer


def _pack_range(prefix: str) -> bytes:
    address, _, length = prefix.partition("/")
    return pack(
        {
            _FAMILY: _U16.pack(socket.AF_INET),
            _ADDRESS: socket.inet_aton(address),
            _PREFIX_LENGTH: bytes([int(length)]),
        }
    )


def _pack_endpoint(address: str, port: int) -> bytes:
    """A sockaddr_in or a sockaddr_in6."""
    start, packed = (
        _U16.pack(domain := domain_of(address)) + port.to_bytes(2),
        socket.inet_pton(domain, address),
    )
    return start + (packed + bytes(8) if domain == socket.AF_INET else bytes(4) + packed + bytes(4))


def _read_endpoint(raw: bytes) -> Endpoint | None:
    if not raw:
        return None
    (domain,) = _U16.unpack_from(raw)
    return socket.inet_ntop(domain, raw[4:8] if domain == socket.AF_INET else raw[8:24]), int.from_bytes(
        raw[2:4]
    )


def _members(nested: bytes) -> Iterator[bytes]:
    """Those of a list, which all have one type."""
    at = 0
    while at + 4 <= len(nested):
        (length,) = _U16.unpack_from(nested, at)
        yield nested[at + 4 : at + length]
        at += max(4, length + 3 & ~3)
