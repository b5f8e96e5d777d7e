"""What members tell each other of their links, which neither their Nodes nor the election show.

A report travels as a VRRP packet of an unassigned type, so it needs no opening in a firewall beyond the
election's. keepalived discards it (RFC 9568, 5.2.2), as does an agent that knows no reports.
"""

import asyncio
import socket
import struct
from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec import Struct

from edgeproxy.cluster.records import family_of, socket_family
from edgeproxy.site import filters
from edgeproxy.site.gateway.placement import Reach
from edgeproxy.site.members import Member

_VRRP, _IP_PKTINFO = 112, 8
_MARKER = 0x3F00  # Version 3, type 15, and the router id 0, which no router has.
_HEADER = struct.Struct("!H?BB3x")  # The marker, whether to answer, and the numbers of MACs and routers.
MAX_MACS = 8  # With the most routers, a report then still fits in what a socket filter keeps.


class Report(Struct, frozen=True):
    macs: frozenset[bytes] = frozenset()  # The member may answer for an address from any of these.
    routers: dict[int, Reach] = {}  # By the id of each address's VRRP router.


def pack(report: Report, wants_answer: bool) -> bytes:
    macs = sorted(report.macs)[:MAX_MACS]
    routers = bytes(number for pair in report.routers.items() for number in pair)
    return _HEADER.pack(_MARKER, wants_answer, len(macs), len(report.routers)) + b"".join(macs) + routers


def unpack(packet: bytes) -> tuple[Report, bool] | None:
    if len(packet) < _HEADER.size:
        return None
    marker, wants_answer, mac_count, router_count = _HEADER.unpack_from(packet)
    end_of_macs = _HEADER.size + 6 * mac_count
    if marker != _MARKER or len(packet) != end_of_macs + 2 * router_count:
        return None
    macs = frozenset(packet[at : at + 6] for at in range(_HEADER.size, end_of_macs, 6))
    pairs = zip(packet[end_of_macs::2], packet[end_of_macs + 1 :: 2], strict=True)
    return Report(macs, {router: Reach(bits & 7) for router, bits in pairs}), wants_answer


class LinkReports:
    def __init__(
        self, own_report: Callable[[], Report], changed: Callable[[], None], arrived_by: Callable[[int], None]
    ) -> None:
        """`arrived_by` is told the index of the link by which each IPv4 report has come."""
        self.by_member: dict[str, Report] = {}  # The last of each, which stands while it is silent.
        self.heard: set[str] = set()  # Those whose reports have come since the last `exchange`.
        self._own_report, self._changed, self._arrived_by = own_report, changed, arrived_by
        self._socket: socket.socket | None = None
        self._source = ""
        self._names: dict[str, str] = {}  # By address.

    def exchange(self, own: Member, peers: Mapping[str, Member]) -> None:
        """Send ours to all, and ask for those that are missing. What is lost goes with the next call."""
        self.by_member = {name: report for name, report in self.by_member.items() if name in peers}
        self.heard = set()
        self._names = {peer.address: name for name, peer in peers.items()}
        if own.address != self._source:
            self.close()
            with suppress(OSError):  # The host lacks that address, which the status says.
                self._open(own.address)
        report = self._own_report()
        for name, peer in peers.items():
            self._send(pack(report, name not in self.by_member), peer.address)

    def reaches(self, router: int) -> dict[str, Reach]:
        """By member, for those that have reported on this router's address."""
        return {name: each.routers[router] for name, each in self.by_member.items() if router in each.routers}

    def close(self) -> None:
        if self._socket:
            asyncio.get_running_loop().remove_reader(self._socket.fileno())
            self._socket.close()
        self._socket, self._source = None, ""

    def _open(self, source: str) -> None:
        family = family_of(source)
        sock = socket.socket(socket_family(family), socket.SOCK_RAW | socket.SOCK_NONBLOCK, _VRRP)
        try:
            filters.accept_only(sock, {0: _MARKER}, after_ipv4_header=family == 4)
            sock.bind((source, 0))
            if family == 4:
                sock.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, 1)
        except OSError:
            sock.close()
            raise
        self._socket, self._source = sock, source
        asyncio.get_running_loop().add_reader(sock.fileno(), self._receive, sock)

    def _send(self, packet: bytes, to: str) -> None:
        if self._socket:
            with suppress(OSError):
                self._socket.sendto(packet, (to, 0))

    def _receive(self, sock: socket.socket) -> None:
        try:
            packet, extras, _, (sender, *_) = sock.recvmsg(256, socket.CMSG_SPACE(12))
        except OSError:
            return
        start = (packet[0] & 0x0F) * 4 if sock.family == socket.AF_INET else 0
        if (name := self._names.get(sender)) and (read := unpack(packet[start:])):
            report, wants_answer = read
            self.heard.add(name)
            for _, _, packet_info in extras:
                self._arrived_by(struct.unpack_from("I", packet_info)[0])
            if wants_answer:
                self._send(pack(self._own_report(), False), sender)
            if self.by_member.get(name) != report:
                self.by_member[name] = report
                self._changed()
