"""Whether a pod's query gets its answer, and whether its connection to a Service gets on its way."""

import asyncio
import itertools
import random
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from edgeproxy.dataplane.model import CHECK_PORTS, Vip
from edgeproxy.dataplane.pod_path import packets
from edgeproxy.dataplane.pod_path.entrances import Entrance, Path
from edgeproxy.dataplane.pod_path.injector import Watch, injecting
from edgeproxy.dataplane.pod_path.packets import ACK, RST, SYN, Packet
from edgeproxy.scope.dns_addresses import CHECK_QUERY, CHECK_REPLY

WAITS = (0.05, 0.2, 0.5)  # Seconds after each try. Nothing leaves the node, so only load can delay a reply.

_QUERY_ID = b"\0\0"


class _Probe(NamedTuple):
    """The flow that tries one path."""

    source: str
    port: int
    vip: Vip
    sequence: int  # For TCP.

    def opening(self) -> bytes:
        if self.vip.protocol == "udp":
            return packets.udp(self.source, self.port, self.vip, _QUERY_ID + CHECK_QUERY)
        return packets.tcp(self.source, self.port, self.vip, self.sequence, SYN)

    def reset(self) -> bytes:
        return packets.tcp(self.source, self.port, self.vip, self.sequence + 1, RST)

    def is_answered_by(self, packet: Packet) -> bool:
        to_us = (packet.destination, packet.destination_port) == (self.source, self.port)
        from_vip = (packet.source, packet.protocol, packet.source_port) == self.vip[1:]
        return to_us and from_vip and (packet.protocol == "udp" or packet.flags == SYN | ACK)

    def leaves_as(self, packet: Packet) -> bool:
        """After NAT, only the sequence number is sure to be as it was sent."""
        is_our_syn = packet.sequence == self.sequence and packet.flags == SYN
        return is_our_syn and packet.destination != self.vip.address


class PathChecker:
    """A result has each path that could be tried, with None if nothing came. Each call may raise OSError."""

    def __init__(self) -> None:
        self._one_at_a_time = asyncio.Lock()
        # A flow that conntrack remembers would pass any firewall, so a port is not soon used again.
        self._turns = itertools.count(random.randrange(len(CHECK_PORTS)))

    async def dns(self, paths: Collection[Path], waits: Sequence[float] = WAITS) -> dict[Path, Packet | None]:
        """The reply to a query, or the acceptance of a connection."""
        to_our_ports = Watch(offset=2, size=2, values=CHECK_PORTS)
        return await self._try(paths, waits, to_our_ports, _Probe.is_answered_by)

    async def services(self, paths: Collection[Path]) -> dict[Path, Packet | None]:
        """The SYN, as it leaves for an endpoint."""
        first = random.getrandbits(31)
        our_sequences = Watch(offset=4, size=4, values=range(first, first + len(paths)))
        return await self._try(paths, WAITS, our_sequences, _Probe.leaves_as, first)

    async def _try(
        self,
        paths: Collection[Path],
        waits: Sequence[float],
        watch: Watch,
        matches: Callable[[_Probe, Packet], bool],
        first_sequence: int = 0,
    ) -> dict[Path, Packet | None]:
        if not paths:
            return {}
        async with self._one_at_a_time, injecting({each for each, _ in paths}, watch) as injector:
            port = CHECK_PORTS[next(self._turns) % len(CHECK_PORTS)]
            probes = {
                (entrance, vip): _Probe(injector.sources[entrance], port, vip, sequence)
                for sequence, (entrance, vip) in enumerate(paths, first_sequence)
                if entrance in injector.sources
            }
            seen: dict[Path, Packet | None] = dict.fromkeys(probes)
            pending = set(probes)

            def is_last(packet: Packet) -> bool:
                for path in [each for each in pending if matches(probes[each], packet)]:
                    seen[path] = packet
                    pending.remove(path)
                return not pending

            async def send(along: Iterable[Path], make: Callable[[_Probe], bytes]) -> None:
                by_entrance: dict[Entrance, list[bytes]] = {}
                for path in along:
                    by_entrance.setdefault(path[0], []).append(make(probes[path]))
                await injector.send(by_entrance)

            for seconds in waits:
                if pending:
                    await send(pending, _Probe.opening)
                    await injector.watch(seconds, is_last)
            await send((path for path in probes if path[1].protocol == "tcp"), _Probe.reset)
            return seen


def is_from_another_server(reply: Packet) -> bool:
    return reply.protocol == "udp" and reply.payload != _QUERY_ID + CHECK_REPLY
