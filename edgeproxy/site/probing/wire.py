"""The raw sockets that probes go out on.

Nothing here wakes the event loop: answers wait in the kernel until the next tick collects them.
"""

import errno
import random
import select
import socket
from collections.abc import Collection
from contextlib import suppress
from weakref import WeakSet, WeakValueDictionary

from edgeproxy.cluster.records import Family, family_of, socket_family
from edgeproxy.site import filters
from edgeproxy.site.probes import Outcome, Outcomes, Probe
from edgeproxy.site.probing import packets
from edgeproxy.site.routes import Route

_IPV6_FREEBIND = 78
_TTL_AT = 8  # In the IPv4 header.
_BUFFER_BYTES = 1 << 20  # Probes to dead hosts stay charged to their socket while ARP tries, for 3 s.
_NO_ROOM = (errno.EAGAIN, errno.ENOBUFS, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class Wire:
    def __init__(self) -> None:
        self.sent = 0
        self._tag = random.randrange(1, 0x10000)
        self._probes: WeakValueDictionary[int, Probe] = WeakValueDictionary()  # By their numbers.
        self._last_number = 0
        self._outcomes: Outcomes = {}
        self._asked: WeakSet[Probe] = WeakSet()  # Those with a SYN that is not answered yet.
        self._raw: dict[tuple[Family, str], socket.socket] = {}
        self._readable = select.poll()
        self._marked_for: dict[Family, int] = {}  # The mark that the TCP socket has.
        self._source_ports: dict[tuple[Family, int], tuple[socket.socket, int]] = {}  # By mark.

    def send(self, probe: Probe, route: Route) -> None:
        """Raises PermissionError without CAP_NET_RAW."""
        probe.address, source, mark = route
        if self._probes.get(probe.number) is not probe:
            self._assign_number(probe)
        family = family_of(probe.address)
        try:
            self._socket(family, "errors")
        except OSError as error:
            self.mark_unsent(probe)  # This host has no IPv6, say.
            if isinstance(error, PermissionError):
                raise
            return
        try:
            if probe.port:
                still_works = probe.source and probe.streak and not probe.misses and mark == probe.mark
                if source or not still_works:
                    probe.source = source or _source_towards(probe.address)
                probe.mark = mark
                self._asked.add(probe)
                for _ in range(probe.copies):
                    self._send_segment(probe, packets.SYN)
            else:
                echo = packets.echo(family, self._tag, probe.number)
                sock, options = self._socket(family, "echo"), filters.source_option(source) if source else []
                for _ in range(probe.copies):
                    sock.sendmsg([echo], options, _flags(probe), (probe.address, 0))
            self.sent += probe.copies
        except OSError as error:
            # EPERM: another program overwrote the hop's mark, and our own rule dropped the probe.
            if error.errno in _NO_ROOM or (mark and error.errno == errno.EPERM):
                self.mark_unsent(probe)  # Any other error, such as a lost route, is as good as silence.

    def mark_unsent(self, *probes: Probe) -> None:
        """These were not sent, so their silence tells nothing."""
        self._outcomes.update(dict.fromkeys(probes))

    def collect(self) -> Outcomes:
        """What has come in since the last call."""
        outcomes, self._outcomes = self._outcomes, {}
        readable = dict(self._readable.poll(0))
        for (family, kind), sock in list(self._raw.items()):
            read = packets.read_segment if kind == "tcp" else packets.read_icmp
            for packet, sender in filters.drain(sock) if sock.fileno() in readable else ():
                answer = read(family, packet, sender, self._tag)
                probe = self._probes.get(answer.number) if answer else None
                if not answer or not probe or probe.address != answer.address:
                    continue
                if answer.outcome is Outcome.ANSWER and probe.port:
                    with suppress(OSError):
                        self._send_segment(probe, packets.RST)
                    if probe not in self._asked:
                        continue  # A retransmitted SYN-ACK: the host may no longer be hearing us.
                    self._asked.remove(probe)
                if kind == "echo" and family == 4:
                    probe.ttl = packet[_TTL_AT]
                if outcomes.get(probe) is not Outcome.ANSWER:
                    outcomes[probe] = answer.outcome
        return outcomes

    def close(self) -> None:
        for sock in (*self._raw.values(), *(listener for listener, _ in self._source_ports.values())):
            sock.close()
        self._raw, self._source_ports, self._asked, self._outcomes = {}, {}, WeakSet(), {}
        self._readable, self._marked_for = select.poll(), {}

    def release_source_ports(self, marks_in_use: Collection[int]) -> None:
        """Those of the hops that have gone."""
        for key in [key for key in self._source_ports if key[1] and key[1] not in marks_in_use]:
            self._source_ports.pop(key)[0].close()

    def _assign_number(self, probe: Probe) -> None:
        while True:
            self._last_number = self._last_number % packets.MAX_NUMBER + 1
            if self._probes.setdefault(self._last_number, probe) is probe:
                probe.number = self._last_number
                return

    def _send_segment(self, probe: Probe, flag: int) -> None:
        family, mark = family_of(probe.address), probe.mark
        sock, source = self._socket(family, "tcp"), (probe.source, self._source_port(family, mark))
        segment = packets.segment(source, (probe.address, probe.port), self._tag, probe.number, flag)
        if self._marked_for.get(family, 0) != mark:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
            self._marked_for[family] = mark
        sock.sendmsg([segment], filters.source_option(probe.source), _flags(probe), (probe.address, 0))

    def _source_port(self, family: Family, mark: int) -> int:
        """One for each hop, so that conntrack tells apart two pods that have the same address.

        A listener that drops everything holds the port. Without it the kernel would answer each SYN-ACK
        with a reset of its own, which takes no hop and would go to the wrong pod.
        """
        if (family, mark) not in self._source_ports:
            listener = socket.socket(socket_family(family), socket.SOCK_STREAM)
            filters.accept_nothing(listener)
            listener.listen(0)
            self._source_ports[family, mark] = listener, listener.getsockname()[1]
        return self._source_ports[family, mark][1]

    def _socket(self, family: Family, kind: str) -> socket.socket:
        """Errors have a socket of their own, so that a flood of them cannot crowd out the answers."""
        if (family, kind) not in self._raw:
            icmp = socket.IPPROTO_ICMPV6 if family == 6 else socket.IPPROTO_ICMP
            protocol, words = {
                "tcp": (socket.IPPROTO_TCP, {8: self._tag}),
                "echo": (icmp, {0: packets.ECHO_REPLY[family] << 8, 4: self._tag}),
                "errors": (icmp, {0: int.from_bytes(packets.NO_NEIGHBOUR[family])}),
            }[kind]
            sock = socket.socket(socket_family(family), socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol)
            filters.accept_only(sock, words, after_ipv4_header=family == 4)
            if family == 6:  # No link has the tunnel address.
                with suppress(OSError):  # Before Linux 4.15, probes outside the tunnel still work.
                    sock.setsockopt(socket.IPPROTO_IPV6, _IPV6_FREEBIND, 1)
            for buffer in (socket.SO_SNDBUF, socket.SO_RCVBUF):
                sock.setsockopt(socket.SOL_SOCKET, buffer, _BUFFER_BYTES)
            self._readable.register(sock, select.POLLIN)
            self._raw[family, kind] = sock
        return self._raw[family, kind]


def _flags(probe: Probe) -> int:
    """Tell the kernel that the neighbour still answers, as TCP does (RFC 4861, 7.3.1).

    Otherwise it would check by ARP twice a minute, and on a lossy link now and then drop the neighbour.
    """
    return socket.MSG_CONFIRM if probe.streak and not probe.misses else 0


def _source_towards(address: str) -> str:
    with socket.socket(socket_family(family_of(address)), socket.SOCK_DGRAM) as sock:
        sock.connect((address, 9))  # This only looks up the route.
        return str(sock.getsockname()[0])
