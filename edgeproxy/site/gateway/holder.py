"""Takes part in the election, and keeps on this node the addresses that it wins."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from edgeproxy.host.facts import Link
from edgeproxy.host.links import FOR_EVER
from edgeproxy.runtime.context import Context
from edgeproxy.site.gateway import addresses, anycast
from edgeproxy.site.gateway.anycast import Anycast
from edgeproxy.site.gateway.election import SAFE_WORD, Election
from edgeproxy.site.gateway.keepalived import Keepalived
from edgeproxy.site.gateway.lan import Lans
from edgeproxy.site.gateway.timings import Timings

log = logging.getLogger(__name__)


class Holder:
    def __init__(self, context: Context, timings: Timings, wakeup: Callable[[], None], lans: Lans) -> None:
        self.held: dict[str, int] = {}
        self._context, self._timings, self._wakeup, self._lans = context, timings, wakeup, lans
        self._keepalived: Keepalived | None = None
        self._started_at = self._linger_until = float("-inf")
        self._lingering: Callable[[], None] | None = None  # What ends the lingering.
        self._anycast: dict[str, Anycast] = {}
        self._has_acted = False
        self._renewals: dict[str, tuple[float, int, int]] = {}  # When next, how many so far, and the lease.

    def present(self, wanted: Collection[str]) -> dict[str, int]:
        """Those of the `wanted` that are on this node, by this agent's doing or its predecessor's."""
        found = {address: each.link.index for address, each in self._anycast.items()}
        if not self._has_acted:
            found |= {address: link for address, link in anycast.joined().items() if address in wanted}
        return found | {address: link for address, link in addresses.held().items() if address in wanted}

    def update(self, election: Election | None, links: Mapping[str, Link], contested: bool) -> float | None:
        """`links` has the addresses that this node may hold. With no election, it holds them all.

        `contested` says whether another member could take over. Returns the seconds until the next call.
        """
        now = time.monotonic()
        for address, index in addresses.out_of_order().items():
            addresses.release(address, index)  # It is listed last once it is put back.
            addresses.hold(address, index, self._renewals.get(address, (0, 0, self._timings.lease))[2])
        self.held = addresses.held() | self.present(links)
        self._has_acted = True
        self._supervise(election, now)
        won = {address for address in links if election is None or self._has_won(address, now)}
        for address, index in list(self.held.items()):
            if address not in won or links[address].index != index:
                self._release(address)
                log.info("gave up the gateway address %s", address)
        self._renewals = {address: each for address, each in self._renewals.items() if address in self.held}
        for address in won:
            if ":" in address and address in self.held:
                self._join(address, links[address])  # Before the predecessor leaves it.
            if election is None or (self._keepalived and self._keepalived.has_won(address)):
                self._renew(address, links[address], self._timings.lease if contested else FOR_EVER, now)
        times = [due for due, _, _ in self._renewals.values()]
        if election:
            times += [self._started_at + self._timings.restart, self._started_at + self._timings.regain]
        return min((each - now for each in times if each > now), default=None)

    def step_aside(self) -> None:
        """Leave the addresses to a successor, with a full lease."""
        leases = {address: lease for address, (_, _, lease) in self._renewals.items()}
        keepalived, joined = self._keepalived, self._anycast
        for address in leases.keys() - joined.keys():
            with suppress(OSError):
                addresses.hold(address, self.held[address], leases[address])

        def finish() -> None:
            if keepalived:
                keepalived.kill()
            while joined:
                address, each = joined.popitem()
                each.close()
                # With no successor and no peer to take it, it has to outlast this process.
                with suppress(OSError):
                    if leases.get(address) == FOR_EVER and address not in anycast.joined():
                        addresses.hold(address, each.link.index, FOR_EVER)

        if keepalived or joined:
            linger = self._timings.linger if self.held else 0
            self._lingering, self._linger_until = finish, time.monotonic() + linger
            asyncio.get_running_loop().call_later(linger, finish)
        self._keepalived, self._started_at = None, float("-inf")
        self._renewals, self._anycast, self._has_acted = {}, {}, False

    async def close(self) -> None:
        if self._lingering:
            await asyncio.sleep(max(0.0, self._linger_until - time.monotonic()))
            self._lingering()

    def _join(self, address: str, link: Link) -> None:
        earlier = self._anycast.get(address)
        if not earlier or earlier.link.mac != link.mac:
            addresses.release(address, link.index)  # A predecessor may have left it as a plain address.
            self._anycast[address] = Anycast(address, link)
            if earlier:
                earlier.close()

    def _release(self, address: str) -> None:
        if joined := self._anycast.pop(address, None):
            joined.close()
        addresses.release(address, self.held.pop(address))

    def _has_won(self, address: str, now: float) -> bool:
        won = self._keepalived.has_won(address) if self._keepalived else False
        return address in self.held and now < self._started_at + self._timings.regain if won is None else won

    def _supervise(self, election: Election | None, now: float) -> None:
        problems = self._context.problems
        if self._keepalived and self._keepalived.ended:
            problems.report("KeepalivedFailed", "keepalived", f"it ended: {self._keepalived.last_words}")
            self._keepalived = None
        if election is None or not election.routers:
            if self._keepalived:
                self._keepalived.resign()
            self._keepalived = None
            problems.clear("KeepalivedFailed", "keepalived")
            return
        try:
            if not SAFE_WORD.fullmatch(election.link):
                raise OSError(0, f"it cannot be given the link name {election.link!r}")
            if self._keepalived:
                self._keepalived.update(election)
                if now >= self._started_at + self._timings.restart:
                    problems.clear("KeepalivedFailed", "keepalived")
            elif now >= self._started_at + self._timings.restart:
                self._started_at = now
                self._keepalived = Keepalived(
                    self._context.config.state_dir, election, self.held, self._wakeup
                )
        except OSError as error:
            problems.report(
                "KeepalivedFailed", "keepalived", f"this node can hold no gateway address: {error.strerror}"
            )

    def _renew(self, address: str, link: Link, lease: int, now: float) -> None:
        due, count, earlier_lease = self._renewals.get(address, (now, 0, 0))
        if now < due and lease == earlier_lease:
            return
        if address not in self.held:
            log.info("holding the gateway address %s", address)
        if ":" in address:
            self._join(address, link)
        else:
            addresses.hold(address, link.index, lease)
        self.held[address] = link.index
        self._lans.on(link).announce(address)
        pause = (
            self._timings.announcements[count]
            if count < len(self._timings.announcements)
            else self._timings.renew
        )
        self._renewals[address] = (now + pause, count + 1, lease)
