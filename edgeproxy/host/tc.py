"""Traffic-control filters, as in tc(8). Every call blocks."""

import socket
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from edgeproxy.host.netlink import CREATE, EXCLUSIVE, FILTER, QDISC, Netlink, pack, text

# linux/pkt_sched.h, linux/pkt_cls.h and linux/tc_act/tc_mirred.h
INGRESS, EGRESS = 0xFFFFFFF2, 0xFFFFFFF3  # Where a filter hangs. An `ingress` qdisc has only the first.
TO_EGRESS, TO_INGRESS = 1, 3  # Where a redirected frame goes.
_HEADER = struct.Struct("4xIIII")  # Link, handle, parent, and priority with protocol.
_QDISC_HANDLE, _QDISC_PARENT = 0xFFFF0000, 0xFFFFFFF1
_KIND, _OPTIONS, _U32_SELECTOR, _U32_ACTIONS, _MIRRED_PARAMETERS = 1, 2, 5, 7, 2
_STOLEN, _ANY_PROTOCOL = 4, socket.htons(3)


def add_qdisc(kernel: Netlink, link: int, kind: str) -> bool:
    """`kind` is "ingress" or "clsact". A link that has either one keeps it, and the result is then False."""
    try:
        header = _HEADER.pack(link, _QDISC_HANDLE, _QDISC_PARENT, 0)
        kernel.new(QDISC, header + pack({_KIND: text(kind)}), CREATE | EXCLUSIVE)
    except FileExistsError:
        return False
    return True


def links_with_qdisc() -> set[int]:
    """Those on which `add_qdisc` would change nothing."""
    with Netlink() as kernel:
        headers = map(_HEADER.unpack_from, kernel.dump(QDISC, bytes(_HEADER.size)))
        return {link for link, _, parent, _ in headers if parent == _QDISC_PARENT}


def delete_qdisc_if_unused(kernel: Netlink, link: int) -> None:
    if not any(kernel.dump(FILTER, _HEADER.pack(link, 0, parent, 0)) for parent in (INGRESS, EGRESS)):
        kernel.delete(QDISC, _HEADER.pack(link, _QDISC_HANDLE, _QDISC_PARENT, 0))


def handle_of(description: bytes) -> int:
    """Of a filter, as `Filter.read` gives it."""
    return int(_HEADER.unpack_from(description)[1])


class Filter(NamedTuple):
    """A filter's place."""

    link: int
    parent: int
    priority: int = 1
    handle: int = 0

    def write(self, kernel: Netlink, kind: str, options: Mapping[int, bytes]) -> None:
        """One that has the same handle is replaced in one step."""
        kernel.new(FILTER, self._header() + pack({_KIND: text(kind), _OPTIONS: pack(options)}), CREATE)

    def read(self, kernel: Netlink) -> list[bytes]:
        return kernel.dump(FILTER, self._header())

    def delete(self, kernel: Netlink) -> None:
        with suppress(OSError):  # It is not there.
            kernel.delete(FILTER, self._header())

    def redirect(self, kernel: Netlink, direction: int, link: int, sender: bytes = b"") -> None:
        """Move frames to a link: all, or those whose source MAC begins with the four bytes of `sender`."""
        # A terminal selector with one key: a mask, a value, and their offset from the IP header.
        selector = struct.pack("BxB13x4s4si4x", 1, 1, b"\xff" * len(sender), sender, -8 if sender else 0)
        parameters = struct.pack("8xi8xiI", _STOLEN, direction, link)
        action = pack({_KIND: text("mirred"), _OPTIONS: pack({_MIRRED_PARAMETERS: parameters})})
        self.write(kernel, "u32", {_U32_SELECTOR: selector, _U32_ACTIONS: pack({1: action})})

    def redirects(self, kernel: Netlink, direction: int, link: int) -> bool:
        return any(
            struct.pack("iI", direction, link) in each for each in self.read(kernel) if b"mirred" in each
        )

    def _header(self) -> bytes:
        return _HEADER.pack(self.link, self.handle, self.parent, self.priority << 16 | _ANY_PROTOCOL)
