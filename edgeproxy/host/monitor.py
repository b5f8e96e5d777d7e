"""Follows this machine's links and addresses."""

import asyncio
import logging
from collections.abc import Callable

from edgeproxy.host import links, netlink
from edgeproxy.host.facts import HostFacts
from edgeproxy.runtime.readers import keep_reading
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
        with netlink.subscribe(_GROUPS) as events:

            def drain() -> None:
                if netlink.drain(events, self._changes_facts):
                    changed()

            keep_reading(events.fileno(), drain)
            try:
                while True:
                    if not await self._read():
                        changed()
                    await asyncio.sleep(_PAUSE_SECONDS)
                    await changed.wait()
            finally:
                asyncio.get_running_loop().remove_reader(events.fileno())

    def _changes_facts(self, event: netlink.Message) -> bool:
        """A renewed address does not, and neither does a kind of route that the facts leave out."""
        if event.kind == netlink.ADDRESS and (new := links.parse_address(event.body)):
            return not any(
                link.index == new.link and new.address in link.addresses for link in self.facts.links
            )
        if event.kind in (netlink.ROUTE, netlink.ROUTE + 1):
            is_default = not event.body[1]  # The prefix length.
            return is_default or links.parse_route(event.body) is not None
        return True

    async def _read(self) -> bool:
        try:
            facts = await in_thread(links.read_facts)
        except OSError as error:
            log.debug("reading the links was interrupted: %s", error)
            return False
        if facts != self.facts:
            self.facts, self.known = facts, True
            for observer in self.observers:
                observer()
        return True
