"""Follows this machine's links and addresses."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress

from edgeproxy.host.facts import HostFacts
from edgeproxy.runtime.tasks import Wakeup, in_thread

# linux/rtnetlink.h: links, and the addresses and routes of both families.
_GROUPS = 0x1 | 0x10 | 0x40 | 0x100 | 0x400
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
                # An event only says "look again", so those lost to a full buffer do not matter.
                with suppress(OSError):
                    while events.recv(1):
                        pass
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
