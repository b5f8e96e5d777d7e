"""Holds an IPv6 gateway address as an anycast address, which is in no link's list of addresses.

The kernel lists a link's newest IPv6 address first, and Calico, flannel and the kubelet take the first for
the node's. An anycast address is never a source either. It lasts while any socket has joined it.
"""

import asyncio
import socket
import struct
from contextlib import suppress
from pathlib import Path

from edgeproxy.host.facts import Link
from edgeproxy.site import filters
from edgeproxy.site.gateway import lan
from edgeproxy.site.ip import packed, unpacked

_IPV6_JOIN_ANYCAST = 27


class Anycast:
    """One address on one link. The constructor raises OSError, as when a link has it as a plain address."""

    def __init__(self, address: str, link: Link) -> None:
        self.link, self._address = link, address
        self._socket = lan.discovery_socket(link.name, lan.solicitations_for(address))
        try:
            request = packed(address) + struct.pack("I", link.index)
            self._socket.setsockopt(socket.IPPROTO_IPV6, _IPV6_JOIN_ANYCAST, request)
        except OSError:
            self._socket.close()
            raise
        asyncio.get_running_loop().add_reader(self._socket.fileno(), self._answer)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._socket.close()

    def _answer(self) -> None:
        """The kernel answers too, but for an anycast address only after up to 0.8 s (RFC 4861, 7.2.7)."""
        for _, asker in filters.drain(self._socket):
            if asker != "::":
                with suppress(OSError):
                    answer = lan.answer_for(self._address, self.link.mac)
                    self._socket.sendto(answer, (asker.partition("%")[0], 0, 0, self.link.index))


def joined() -> dict[str, int]:
    """All of this host's, whoever joined them, with the index of each one's link."""
    try:
        rows = [line.split() for line in Path("/proc/net/anycast6").read_text(errors="replace").splitlines()]
    except FileNotFoundError:  # The kernel has no IPv6.
        return {}
    return {unpacked(bytes.fromhex(row[-2])): int(row[0]) for row in rows}
