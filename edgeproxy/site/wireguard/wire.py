"""The sockets by which paths are judged and sought. None of them carries traffic.

    messages  UDP inside the tunnel, between agents.
    echoes    ICMP inside the tunnel. The far kernel answers, so a stopped agent does not fail a path.
    usage     Tells which peers have traffic, from one IP header for each peer every few seconds.
    probes    Raw UDP with WireGuard's own port, outside the tunnel. It is open only during a search.

What comes in waits in `events`, until the owner takes it.
"""

import asyncio
import socket
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from edgeproxy.dataplane.model import WIREGUARD_LINK
from edgeproxy.host.links import domain_of
from edgeproxy.host.socket_options import attach_filter, set_buffer_size
from edgeproxy.runtime.readers import keep_reading
from edgeproxy.site.wireguard.identity import Identity, end_address, number_at
from edgeproxy.site.wireguard.paths import messages, packets
from edgeproxy.site.wireguard.paths.actions import Echo, Say, SendProbe
from edgeproxy.site.wireguard.paths.messages import Endpoint, Message, Probe
from edgeproxy.site.wireguard.paths.sizes import LARGE

MAX_EVENTS = 4096
MAX_EVENTS_A_SECOND = 250  # From one peer, or from all strangers together.
MAX_NOTED = 500  # Addresses in the usage filter, which the kernel's limit on a socket's options bounds.

_READS_A_TURN = 64
_BUFFER_BYTES = 1 << 20
_ETH_P_ALL, _IP_MTU_DISCOVER, _PMTUDISC_DONT, _PMTUDISC_PROBE, _UDP_CHECKSUM_AT = 3, 10, 0, 3, 6
_IGNORES_ECHOES = Path("/proc/sys/net/ipv4/icmp_echo_ignore_all")
_END_OCTET = socket.inet_aton(end_address(0))[0]
_LARGE_BIT = 1 << 24

# Classic BPF, from linux/filter.h.
_LOAD_VALUE, _LOAD_WORD, _LOAD_HALF, _LOAD_BYTE = 0x00, 0x20, 0x28, 0x30
_LOAD_WORD_AT_X, _LOAD_HALF_AT_X, _LOAD_BYTE_AT_X = 0x40, 0x48, 0x50
_X_FROM_HEADER_LENGTH, _X_FROM_VALUE, _X_FROM_A, _XOR_X = 0xB1, 0x01, 0x07, 0xAC
_SKIP, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x05, 0x15, 0x35, 0x06
_DROP, _KEEP = (_RETURN, 0, 0, 0), (_RETURN, 0, 0, 0xFFFF)

_Program: TypeAlias = list[tuple[int, int, int, int]]


class Heard(NamedTuple):
    sender: int
    message: Message


class Answered(NamedTuple):
    sender: int
    size: int


class Used(NamedTuple):
    peer: int
    large: bool


class Probed(NamedTuple):
    probe: Probe
    source: Endpoint


Event: TypeAlias = Heard | Answered | Used | Probed


class Wire:
    """The constructor raises OSError. A packet that cannot be sent counts as lost."""

    def __init__(self, own: Identity, port: int, usage_seconds: float, wake: Callable[[], None]) -> None:
        self.events: list[Event] = []
        self._own, self._port, self._usage_seconds, self._wake = own, port, usage_seconds, wake
        self._loop = asyncio.get_running_loop()
        self._counts: Counter[int] = Counter()
        self._counted_second, self._answers_echoes = 0, False
        self._noted: set[int] = set()
        self._forgetting: asyncio.TimerHandle | None = None
        self._probes: dict[int, socket.socket] = {}
        with ExitStack() as undo:
            self._messages = undo.enter_context(
                self._inside(socket.SOCK_DGRAM, 0, messages.PORT, _PMTUDISC_DONT)
            )
            self._echoes = undo.enter_context(
                self._inside(socket.SOCK_RAW, socket.IPPROTO_ICMP, 0, _PMTUDISC_PROBE)
            )
            self._usage = undo.enter_context(
                socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
            )
            self._filter_echoes()
            self._filter_usage()
            self._usage.bind((WIREGUARD_LINK, _ETH_P_ALL))
            readers = (self._read_messages, self._read_echoes, self._read_usage)
            for each, reader in zip((self._messages, self._echoes, self._usage), readers, strict=True):
                keep_reading(each.fileno(), reader)
                undo.callback(self._loop.remove_reader, each.fileno())
            self._undo = undo.pop_all()

    def close(self) -> None:
        if self._forgetting:
            self._forgetting.cancel()
        self.set_probing(False)
        self._undo.close()

    def take(self) -> list[Event]:
        events, self.events = self.events, []
        return events

    def follow_host(self) -> None:
        """Where the kernel is told to ignore echoes, the agent answers its peers' itself."""
        with suppress(OSError):
            if (ignores := _IGNORES_ECHOES.read_text().strip() != "0") != self._answers_echoes:
                self._answers_echoes = ignores
                self._filter_echoes()

    def set_probing(self, wanted: bool) -> None:
        while self._probes and not wanted:
            _, each = self._probes.popitem()
            self._loop.remove_reader(each.fileno())
            each.close()
        for domain in (socket.AF_INET, socket.AF_INET6) if wanted and not self._probes else ():
            with (
                suppress(OSError),
                socket.socket(domain, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.IPPROTO_UDP) as raw,
            ):
                attach_filter(raw, _probe_filter(domain, self._port))
                if domain == socket.AF_INET6:
                    raw.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_CHECKSUM, _UDP_CHECKSUM_AT)
                self._probes[domain] = kept = raw.dup()
                self._loop.add_reader(kept.fileno(), self._read_probes, kept)

    def send(self, action: Say | Echo | SendProbe) -> None:
        with suppress(OSError):
            if isinstance(action, Say):
                self._messages.sendto(messages.pack(action.message), (action.to, messages.PORT))
            elif isinstance(action, Echo):
                self._echoes.sendto(packets.echo(action.size), (action.to, 0))
            elif raw := self._probes.get(domain_of(action.to[0])):
                is_ipv4 = raw.family == socket.AF_INET
                option = (
                    (socket.IPPROTO_IP, socket.IP_TTL)
                    if is_ipv4
                    else (socket.IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS)
                )
                raw.setsockopt(*option, action.hops)
                raw.sendto(packets.datagram(self._port, action.to[1], action.payload), (action.to[0], 0))

    def _inside(self, kind: int, protocol: int, port: int, discovery: int) -> socket.socket:
        with socket.socket(socket.AF_INET, kind | socket.SOCK_NONBLOCK, protocol) as inside:
            inside.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, WIREGUARD_LINK.encode())
            inside.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # A leader that hangs keeps its own.
            inside.setsockopt(socket.IPPROTO_IP, _IP_MTU_DISCOVER, discovery)
            for option in (
                socket.SO_RCVBUF,
                socket.SO_SNDBUF,
            ):  # What waits for a handshake is charged to it.
                set_buffer_size(inside, option, _BUFFER_BYTES)
            inside.bind((self._own.end, port))
            return inside.dup()

    def _add(self, sender: int, event: Event) -> None:
        if (second := int(self._loop.time())) != self._counted_second:
            self._counted_second, self._counts = second, Counter()
        self._counts[sender] += 1
        if self._counts[sender] <= MAX_EVENTS_A_SECOND and len(self.events) < MAX_EVENTS:
            self.events.append(event)
            self._wake()

    def _read_messages(self) -> None:
        for datagram, (address, port) in _waiting(self._messages, messages.MAX_MESSAGE + 1):
            if (
                (sender := _number_of(address))
                and port == messages.PORT
                and (message := messages.read(datagram))
            ):
                self._add(sender, Heard(sender, message))

    def _read_echoes(self) -> None:
        for packet, (address, _) in _waiting(self._echoes, 2048):
            if (sender := _number_of(address)) and packets.is_answer(packet):
                self._add(sender, Answered(sender, len(packet)))
            elif sender and self._answers_echoes and (answer := packets.answer_to(packet)):
                with suppress(OSError):
                    self._echoes.sendto(answer, (address, 0))

    def _read_probes(self, raw: socket.socket) -> None:
        for packet, (address, *_) in _waiting(raw, 256):
            data = packets.after_ipv4_header(packet) if raw.family == socket.AF_INET else packet
            if found := packets.read_datagram(data, self._port):
                self._add(0, Probed(found[0], (address.partition("%")[0], found[1])))

    def _read_usage(self) -> None:
        count = len(self._noted)
        for header, _ in _waiting(self._usage, 20):
            length, source, destination = struct.unpack("!2xH8xII", header.ljust(20, b"\0"))
            note = source ^ destination | _LARGE_BIT * (length >= LARGE)
            if note not in self._noted and len(self._noted) < MAX_EVENTS:
                self._noted.add(note)
                peer = (note ^ self._own.number) % _LARGE_BIT
                self._add(peer, Used(peer, length >= LARGE))
        if len(self._noted) != count:
            self._filter_usage()
            self._forgetting = self._forgetting or self._loop.call_later(self._usage_seconds, self._forget)

    def _forget(self) -> None:
        self._noted, self._forgetting = set(), None
        self._filter_usage()

    def _filter_usage(self) -> None:
        with suppress(OSError):
            attach_filter(
                self._usage, _usage_filter(self._noted) if len(self._noted) <= MAX_NOTED else [_DROP]
            )

    def _filter_echoes(self) -> None:
        """A rendezvous must not wake for the echoes of a thousand nodes."""
        replies = [(_X_FROM_HEADER_LENGTH, 0, 0, 0), (_LOAD_BYTE_AT_X, 0, 0, 0), *_unless(packets.ECHO_REPLY)]
        attach_filter(self._echoes, [*([] if self._answers_echoes else replies), _KEEP])


def _waiting(sock: socket.socket, size: int) -> Iterator[tuple[bytes, Any]]:
    with suppress(OSError):
        for _ in range(_READS_A_TURN):
            yield sock.recvfrom(size)


def _number_of(address: str) -> int:
    """0 unless it is an end address."""
    return number_at(address) if address.startswith(f"{_END_OCTET}.") else 0


def _unless(value: int) -> _Program:
    """Drop the packet unless the accumulator has this value."""
    return [(_IF_EQUAL, 1, 0, value), _DROP]


def _when(value: int) -> _Program:
    return [(_IF_EQUAL, 0, 1, value), _DROP]


def _probe_filter(domain: int, port: int) -> _Program:
    return [
        (_X_FROM_HEADER_LENGTH if domain == socket.AF_INET else _X_FROM_VALUE, 0, 0, 0),
        (_LOAD_HALF_AT_X, 0, 0, 2),
        *_unless(port),
        (_LOAD_WORD_AT_X, 0, 0, 8),
        *_unless(int.from_bytes(messages.PROBE_MAGIC)),
        _KEEP,
    ]


def _usage_filter(noted: set[int]) -> _Program:
    """It passes the header of a packet between end addresses, unless it is ours or one like it is noted."""
    return [
        (_LOAD_BYTE, 0, 0, 0),
        *_unless(0x45),  # IPv4, with no options.
        (_LOAD_BYTE, 0, 0, 16),
        *_unless(_END_OCTET),
        (_LOAD_BYTE, 0, 0, 9),
        *_when(socket.IPPROTO_ICMP),
        (_LOAD_HALF, 0, 0, 22),
        *_when(messages.PORT),
        (_LOAD_WORD, 0, 0, 12),
        (_X_FROM_A, 0, 0, 0),
        (_LOAD_WORD, 0, 0, 16),
        (_XOR_X, 0, 0, 0),
        (_X_FROM_A, 0, 0, 0),
        (_LOAD_HALF, 0, 0, 2),
        (_IF_AT_LEAST, 0, 2, LARGE),
        (_LOAD_VALUE, 0, 0, _LARGE_BIT),
        (_SKIP, 0, 0, 1),
        (_LOAD_VALUE, 0, 0, 0),
        (_XOR_X, 0, 0, 0),
        *(instruction for note in noted for instruction in _when(note)),
        (_RETURN, 0, 0, 20),
    ]
