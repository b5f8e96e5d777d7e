"""Follows this machine's links and addresses."""

import asyncio
import logging
import socket
import struct
from collections.abc import Callable

from edgeproxy.host.facts import HostFacts
from edgeproxy.runtime.tasks import Wakeup, in_thread

# linux/rtnetlink.h: links, and the addresses and routes of both families.
_GROUPS = 0x1 | 0x10 | 0x40 | 0x100 | 0x400
_NEW_ADDRESS, _NEW_ROUTE, _DELETED_ROUTE = 20, 24, 25
_EVENT = struct.Struct(
    "=4xH10xBB2xIH2x"
)  # Type, family, prefix length, link, and the first attribute's length.
_ENOUGH_BYTES = _EVENT.size + 16
_PAUSE_SECONDS = 0.2  # A starting pod causes a burst of events; one reading serves them all.

log = logging.getLogger(__name__)


class HostMonitor:
    def __init__(self) -> None:
        self.facts = HostFacts()
        self.known = False  # Whether `facts` has been read yet.
        self.observers: list[Callable[[], None]] = []

    async def run(self) -> None:
        changed = Wakeup()
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as events:
            events.setblocking(False)
            events.bind((0, _GROUPS))

            def drain() -> None:
                try:
                    while True:
                        if self._is_news(events.recv(_ENOUGH_BYTES)):
                            changed()
                except BlockingIOError:
                    pass
                except OSError:  # Some were lost to a full buffer.
                    changed()

            asyncio.get_running_loop().add_reader(events.fileno(), drain)
            try:
                while True:
                    if not await self._read():
                        changed()
                    await asyncio.sleep(_PAUSE_SECONDS)
                    await changed.wait()
            finally:
                asyncio.get_running_loop().remove_reader(events.fileno())

    def _is_news(self, event: bytes) -> bool:
        """A reading takes 10 ms or more, so spare it for renewed leases and for routes other than defaults."""
        kind, family, prefix_length, index, length = _EVENT.unpack_from(event)
        if kind == _NEW_ADDRESS and length - 4 == (16 if family == socket.AF_INET6 else 4):
            address = socket.inet_ntop(family, event[_EVENT.size : _EVENT.size + length - 4])
            return not any(link.index == index and address in link.addresses for link in self.facts.links)
        return kind not in (_NEW_ROUTE, _DELETED_ROUTE) or not prefix_length

    async def _read(self) -> bool:
        try:
            facts = await in_thread(_read_facts)
        except OSError as error:
            log.debug("reading the links was interrupted: %s", error)
            return False
        if facts != self.facts:
            self.facts, self.known = facts, True
            for observer in self.observers:
                observer()
        return True


def _read_facts() -> HostFacts:
    from edgeproxy.host import links  # Importing pyroute2 takes 0.1 s, which is better spent off the loop.

    return links.read_facts()
