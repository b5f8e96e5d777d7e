"""Asks a LAN who has an address, and tells it that this node has: ARP, and IPv6 neighbour discovery."""

import asyncio
import socket
import struct
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from edgeproxy.cluster.records import FAMILIES, Family, family_of
from edgeproxy.host.facts import Link
from edgeproxy.site import filters
from edgeproxy.site.ip import packed, unpacked

_ARP, _REQUEST, _REPLY = 0x0806, 1, 2
_ARP_LAYOUT = struct.Struct("!HHBBH6s4s6s4s")  # RFC 826, for Ethernet and IPv4.
_SOLICITATION, _ADVERTISEMENT, _SOLICITED, _OVERRIDE = 135, 136, 0x40, 0x20  # RFC 4861.
_ND_LAYOUT = struct.Struct("!BxxxBxxx16sBB6s")  # With one option: a link-layer address.
_SOURCE_MAC, _TARGET_MAC = 1, 2


class Lan:
    """One link. The constructor raises OSError if its sockets cannot be had."""

    def __init__(self, link: Link) -> None:
        self.name, self._index = link.name, link.index
        self._arp = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._nd: socket.socket | None = None
        try:
            filters.accept_only(self._arp, {6: _REPLY})
            self._arp.bind((link.name, _ARP))
        except OSError:
            self._arp.close()
            raise

    def ask(self, address: str) -> bool:
        """Return whether the question went out. For IPv4 it is RFC 5227's probe, which changes no cache."""
        with suppress(OSError):
            if family_of(address) == 4:
                self._send_arp(bytes(4), packed(address))
            else:
                solicited = unpacked(packed("ff02::1:ff00:0")[:13] + packed(address)[13:])
                self._send_nd(solicited, _SOLICITATION, 0, address, _SOURCE_MAC)
            return True
        return False

    def announce(self, address: str) -> None:
        with suppress(OSError):
            if family_of(address) == 4:
                self._send_arp(packed(address), packed(address))
            else:
                self._send_nd("ff02::1", _ADVERTISEMENT, _OVERRIDE, address, _TARGET_MAC)

    def answers(self, override_only: bool) -> Iterator[tuple[str, bytes]]:
        """The addresses that other hosts have answered for since the last call, with their MACs."""
        for family, sock in zip(FAMILIES, (self._arp, self._nd), strict=True):
            for packet, _ in filters.drain(sock) if sock else ():
                if (answer := read_answer(family, packet, override_only)) and answer[1] != self._mac():
                    yield answer

    def close(self) -> None:
        self._arp.close()
        if self._nd:
            self._nd.close()

    def _mac(self) -> bytes:
        return bytes(self._arp.getsockname()[4])

    def _send_arp(self, sender: bytes, target: bytes) -> None:
        packet = _ARP_LAYOUT.pack(1, 0x0800, 6, 4, _REQUEST, self._mac(), sender, bytes(6), target)
        self._arp.sendto(packet, (self.name, _ARP, 0, 0, b"\xff" * 6))

    def _send_nd(self, to: str, kind: int, flags: int, address: str, option: int) -> None:
        if self._nd is None:
            self._nd = discovery_socket(self.name, {0: _ADVERTISEMENT << 8})
        packet = _ND_LAYOUT.pack(kind, flags, packed(address), option, 1, self._mac())
        self._nd.sendto(packet, (to, 0, 0, self._index))


class Lans:
    """Each link's sockets are opened when they are first needed, which may raise OSError."""

    def __init__(self) -> None:
        self._open: dict[int, Lan] = {}

    def on(self, link: Link) -> Lan:
        if link.index not in self._open:
            self._open[link.index] = Lan(link)
        return self._open[link.index]

    def keep_only(self, links: Iterable[Link]) -> None:
        names = {link.index: link.name for link in links}
        for index in [index for index, lan in self._open.items() if names.get(index) != lan.name]:
            self._open.pop(index).close()

    async def who_has(
        self, questions: Collection[tuple[str, Link]], times: int, wait: float, override_only: bool = False
    ) -> dict[str, set[bytes]]:
        """The MACs that answer for each address on its link. One that cannot be asked about is left out."""
        self._answers(override_only)  # Discard the answers to earlier questions.
        asked = {(address, link.index) for address, link in questions}
        found: dict[str, set[bytes]] = {}
        for _ in range(times):
            for address, link in questions:
                if self.on(link).ask(address):
                    found.setdefault(address, set())
            await asyncio.sleep(wait)
            for index, address, mac in self._answers(override_only):
                if (address, index) in asked:
                    found.get(address, set()).add(mac)
        return found

    def _answers(self, override_only: bool) -> list[tuple[int, str, bytes]]:
        return [
            (index, *answer) for index, lan in self._open.items() for answer in lan.answers(override_only)
        ]


def discovery_socket(link: str, words: dict[int, int]) -> socket.socket:
    """For neighbour discovery on one link. It receives the messages that have these 16-bit words."""
    sock = socket.socket(socket.AF_INET6, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.IPPROTO_ICMPV6)
    try:
        filters.accept_only(sock, words)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, link.encode())
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS, 255)
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_LOOP, 0)
    except OSError:
        sock.close()
        raise
    return sock


def solicitations_for(address: str) -> dict[int, int]:
    """The words, by their offsets, of a neighbour solicitation for the address."""
    target = enumerate(struct.unpack("!8H", packed(address)))
    return {0: _SOLICITATION << 8} | {8 + 2 * place: word for place, word in target}


def answer_for(address: str, mac: bytes) -> bytes:
    return _ND_LAYOUT.pack(_ADVERTISEMENT, _SOLICITED | _OVERRIDE, packed(address), _TARGET_MAC, 1, mac)


def read_answer(family: Family, packet: bytes, override_only: bool = False) -> tuple[str, bytes] | None:
    """The address and the MAC in an ARP reply or a neighbour advertisement.

    With `override_only`, an advertisement counts only if it has the Override flag. The kernel's own answer
    for an anycast address lacks it, and goes on even while the agent that joined the address hangs.
    """
    if family == 4 and len(packet) >= _ARP_LAYOUT.size:
        *kind, mac, address, _, _ = _ARP_LAYOUT.unpack_from(packet)
        return (unpacked(address), mac) if kind[1:] == [0x0800, 6, 4, _REPLY] else None
    if family == 6 and len(packet) >= _ND_LAYOUT.size:
        message, flags, address, option, _, mac = _ND_LAYOUT.unpack_from(packet)
        if override_only and not flags & _OVERRIDE:
            return None
        return (unpacked(address), mac) if (message, option) == (_ADVERTISEMENT, _TARGET_MAC) else None
    return None
