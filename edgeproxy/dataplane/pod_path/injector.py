"""Makes packets arrive on a pod's link, and watches what leaves this node.

The agent may not make or enter a network namespace. So it sends a frame out of its own link, where a tc
action moves it to the *ingress* of the pod's link. From there on the kernel cannot tell it from a pod's:
it meets the same rules, with the same link name. A packet socket then sees whatever gets past the last rule.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import NamedTuple

from edgeproxy.dataplane.model import DNS_LINK
from edgeproxy.dataplane.pod_path.entrances import Entrance
from edgeproxy.dataplane.pod_path.packets import Packet, parse
from edgeproxy.host import links, tc
from edgeproxy.host.netlink import NEIGHBOUR, Netlink
from edgeproxy.host.socket_options import attach_filter
from edgeproxy.runtime.tasks import in_thread

_ANY_PROTOCOL, _ETHER_TYPES = 3, {4: 0x0800, 6: 0x86DD}
_SENDER = b"\2\0edge"  # The frames' source: a locally administered MAC address.
_SNAP_BYTES = 256


class Watch(NamedTuple):
    """The packets that have a number in this range at this offset of their TCP or UDP header."""

    offset: int
    size: int  # 2 or 4 bytes.
    values: range


class Injector:
    def __init__(self, entrances: Collection[Entrance], watch: Watch, undo: ExitStack) -> None:
        self._kernel = undo.enter_context(Netlink())
        if not (link := links.index_of(DNS_LINK)):  # Under --no-dns.
            link = links.make_link(DNS_LINK)
            undo.callback(links.delete_link, DNS_LINK)
        tc.add_qdisc(self._kernel, link, "clsact")
        self._filter = tc.Filter(link, tc.EGRESS)
        self._filter.delete(self._kernel)  # That of an agent that was killed.
        self._sender = undo.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0))
        kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        self._tap = undo.enter_context(socket.socket(socket.AF_PACKET, kind, socket.htons(_ANY_PROTOCOL)))
        attach_filter(self._tap, _tap_filter(watch))
        self.sources = self._choose_sources(entrances, undo)

    async def send(self, packets: Mapping[Entrance, Iterable[bytes]]) -> None:
        await in_thread(self._send, packets)

    async def watch(self, seconds: float, is_last: Callable[[Packet], bool]) -> None:
        """Show `is_last` each packet that leaves, until it says so or the time is up."""
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def read() -> None:
            with suppress(OSError):
                if (packet := parse(self._tap.recv(_SNAP_BYTES))) and is_last(packet):
                    done.set()

        loop.add_reader(self._tap.fileno(), read)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await done.wait()
        finally:
            loop.remove_reader(self._tap.fileno())

    def _send(self, packets: Mapping[Entrance, Iterable[bytes]]) -> None:
        for entrance, batch in packets.items():
            ether_type = _ETHER_TYPES[entrance.family]
            try:
                self._filter.redirect(self._kernel, tc.TO_INGRESS, entrance.link_index, _SENDER[:4])
                for packet in batch:
                    frame = entrance.mac + _SENDER + ether_type.to_bytes(2) + packet
                    self._sender.sendto(frame, (DNS_LINK, ether_type))
            except OSError:
                if _still_there(entrance):
                    raise
            finally:
                self._filter.delete(self._kernel)

    def _choose_sources(self, entrances: Collection[Entrance], undo: ExitStack) -> dict[Entrance, str]:
        """On a subnet, an address that no neighbour has. The bridge's own MAC address stands in for its."""
        sources = {each: each.sources[0] for each in entrances if each.routed}
        neighbours = links.read_neighbours() if len(sources) < len(entrances) else {}
        in_use = {address for addresses in neighbours.values() for address in addresses}
        for entrance in (each for each in entrances if not each.routed):
            if source := next((each for each in entrance.sources if each not in in_use), None):
                entry = links.neighbour_body(entrance.link_index, source, entrance.mac)
                with suppress(OSError):  # The link has just gone.
                    self._kernel.new(NEIGHBOUR, entry)
                    undo.callback(self._forget_neighbour, entry)
                    sources[entrance] = source
        return sources

    def _forget_neighbour(self, entry: bytes) -> None:
        with suppress(OSError):
            self._kernel.delete(NEIGHBOUR, entry)


@asynccontextmanager
async def injecting(entrances: Collection[Entrance], watch: Watch) -> AsyncIterator[Injector]:
    """One at a time. It raises OSError without NET_RAW, or if the kernel lacks tc's clsact, u32 or mirred."""
    undo = ExitStack()
    try:
        yield await in_thread(Injector, entrances, watch, undo)
    finally:
        await in_thread(undo.close)  # Closing a packet socket waits for the kernel.


def _still_there(entrance: Entrance) -> bool:
    return entrance.link_index in dict(socket.if_nameindex())


def _tap_filter(watch: Watch) -> tuple[tuple[int, int, int, int], ...]:
    """The packet socket hears every link, so the kernel must leave out the rest of the node's traffic."""
    return (
        (0x20, 0, 0, 0xFFFFF004),  # Load the packet's type.
        (0x15, 0, 10, socket.PACKET_OUTGOING),
        (0x30, 0, 0, 0),  # Load the IP version,
        (0x74, 0, 0, 4),
        (0x01, 0, 0, 40),  # and put the header's length in X: IPv6's,
        (0x15, 1, 0, 6),
        (0xB1, 0, 0, 0),  # or else IPv4's.
        (0x48 if watch.size == 2 else 0x40, 0, 0, watch.offset),  # Load the number, from after the header.
        (0x35, 0, 3, watch.values.start),
        (0x35, 2, 0, watch.values.stop),
        (0x00, 0, 0, _SNAP_BYTES),
        (0x16, 0, 0, 0),  # Keep that much of it,
        (0x06, 0, 0, 0),  # or none.
    )
