"""Whether a pod's query gets its answer, and whether its connection to a Service gets on its way."""

import asyncio
import itertools
import random
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

from edgeproxy.dataplane.model import CHECK_PORTS, Vip
from edgeproxy.dataplane.pod_path import packets
from edgeproxy.dataplane.pod_path.entrances import Entrance
from edgeproxy.dataplane.pod_path.injector import Watch, injecting
from edgeproxy.dataplane.pod_path.packets import ACK, RST, SYN, Packet
from edgeproxy.scope.dns_addresses import CHECK_QUERY, CHECK_REPLY

Path: TypeAlias = tuple[Entrance, Vip]

WAITS = (0.05, 0.2, 0.5)  # Seconds after each try. Nothing leaves the node, so only load can delay a reply.

_QUERY_ID = b"\0\0"


class PathChecker:
    """Its results hold the paths that could be tried. Each call may raise OSError, as `injecting` does."""

    def __init__(self) -> None:
        self._one_at_a_time = asyncio.Lock()
        # A flow that conntrack remembers would pass any firewall, so a port is not soon used again.
        self._turns = itertools.count(random.randrange(len(CHECK_PORTS)))

    async def dns(self, paths: Collection[Path], waits: Sequence[float] = WAITS) -> dict[Path, Packet | None]:
        """The reply to a query, or the acceptance of a connection."""

        def answers(packet: Packet, source: str, port: int, vip: Vip) -> bool:
            to_us = (packet.destination, packet.destination_port) == (source, port)
            from_vip = (packet.source, packet.protocol, packet.source_port) == vip[1:]
            return to_us and from_vip and (vip.protocol == "udp" or packet.flags == SYN | ACK)

        watch = Watch(2, 2, CHECK_PORTS)
        return await self._try(paths, waits, watch, 0, lambda packet, _, *flow: answers(packet, *flow))

    async def services(self, paths: Collection[Path]) -> dict[Path, Packet | None]:
        """The SYN, as it leaves for an endpoint. Only its sequence number is sure to be as it was sent."""
        first = random.getrandbits(31)

        def leaves(packet: Packet, sequence: int, source: str, port: int, vip: Vip) -> bool:
            return packet.sequence == sequence and packet.flags == SYN and packet.destination != vip.address

        return await self._try(paths, WAITS, Watch(4, 4, range(first, first + len(paths))), first, leaves)

    async def _try(
        self,
        paths: Collection[Path],
        waits: Sequence[float],
        watch: Watch,
        first_sequence: int,
        matches: Callable[[Packet, int, str, int, Vip], bool],
    ) -> dict[Path, Packet | None]:
        if not paths:
            return {}
        async with self._one_at_a_time, injecting({each for each, _ in paths}, watch) as injector:
            port = CHECK_PORTS[next(self._turns) % len(CHECK_PORTS)]
            flows = {
                (entrance, vip): (sequence, injector.sources[entrance], port, vip)
                for sequence, (entrance, vip) in enumerate(paths, first_sequence)
                if entrance in injector.sources
            }
            seen: dict[Path, Packet | None] = dict.fromkeys(flows)
            pending = set(flows)

            def is_last(packet: Packet) -> bool:
                for path in [each for each in pending if matches(packet, *flows[each])]:
                    seen[path] = packet
                    pending.remove(path)
                return not pending

            for seconds in waits:
                if pending:
                    await injector.send(_by_entrance({path: _opening(*flows[path]) for path in pending}))
                    await injector.watch(seconds, is_last)
            resets = {path: _reset(*flow) for path, flow in flows.items() if path[1].protocol == "tcp"}
            await injector.send(_by_entrance(resets))
            return seen


def is_from_another_server(reply: Packet) -> bool:
    return reply.protocol == "udp" and reply.payload != _QUERY_ID + CHECK_REPLY


def _opening(sequence: int, source: str, port: int, vip: Vip) -> bytes:
    if vip.protocol == "udp":
        return packets.udp(source, port, vip, _QUERY_ID + CHECK_QUERY)
    return packets.tcp(source, port, vip, sequence, SYN)


def _reset(sequence: int, source: str, port: int, vip: Vip) -> bytes:
    return packets.tcp(source, port, vip, sequence + 1, RST)


def _by_entrance(by_path: dict[Path, bytes]) -> dict[Entrance, list[bytes]]:
    grouped: dict[Entrance, list[bytes]] = {}
    for (entrance, _), packet in by_path.items():
        grouped.setdefault(entrance, []).append(packet)
    return grouped
