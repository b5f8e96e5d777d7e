"""Takes part in the election, and keeps on this node the addresses that it wins.

Theory of operation

keepalived says who has won an address, but VRRP gives up on a holder after three lost adverts, and a new
keepalived knows nothing at first. So wherever the election and the kernel disagree, the LAN is asked.

    standby ── wins ──▶ taking ── nobody else answers, or it has won for long enough ──▶ holding
       ▲                  │                                                              │  ▲
       ├───── loses ──────┴──────────────────────────────────────────────────────────────┤  │ wins
       │                                             keepalived or the agent is replaced ▼  │
       └───────────────────────── another answers ─────────────────────────────────── keeping

A holder's priority is one above its equals', so a member that has only missed adverts loses again before it
has taken anything. A member with a fault stays in the election at a low priority, and so holds the address
only if no healthy member can. An address is leased, so that it leaves a node whose agent has died or hung.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from enum import Enum, auto
from typing import NamedTuple

from msgspec import structs

from edgeproxy.host.facts import Link
from edgeproxy.host.links import FOR_EVER
from edgeproxy.runtime.problems import Problems
from edgeproxy.site.gateway.addresses import Addresses
from edgeproxy.site.gateway.damping import Damping
from edgeproxy.site.gateway.election import Election, last_resort
from edgeproxy.site.gateway.keepalived import Keepalived
from edgeproxy.site.gateway.timings import Timings

_TIMER_STEP = 0.001  # The loop rounds a shorter wait down to nothing, and would spin.

log = logging.getLogger(__name__)


class Role(Enum):
    STANDBY = auto()
    TAKING = auto()
    HOLDING = auto()
    KEEPING = auto()


class Wanted(NamedTuple):
    election: Election | None  # None: there is no other member to vote, so this node wins every address.
    links: Mapping[str, Link]  # The addresses that this node may hold.
    faulty: Mapping[str, bool]  # For every claimed address, whether this node has a fault in serving it.
    contested: bool  # Whether another member could take over.


class _AddressState:
    """One address's role, since when it has had it, and when the next step is due."""

    def __init__(self, role: Role, now: float) -> None:
        self.role, self.since, self.due = role, now, now
        self.renewals = self.lease = 0
        self.disputed_until = now  # Until then, a holder that it took the address from can still win.


class Holder:
    def __init__(
        self,
        problems: Problems,
        timings: Timings,
        wakeup: Callable[[], None],
        addresses: Addresses,
        start_keepalived: type[Keepalived] = Keepalived,
    ) -> None:
        self.held: dict[str, int] = {}  # With the index of each one's link.
        self._problems, self._timings, self._wakeup = problems, timings, wakeup
        self._addresses, self._start_keepalived = addresses, start_keepalived
        self._keepalived: Keepalived | None = None
        self._next_start = float("-inf")
        self._states: dict[str, _AddressState] = {}
        self._damping: dict[str, Damping] = {}
        self._refused: dict[str, str] = {}  # Why the kernel would not take an address.
        self._lingering: tuple[asyncio.TimerHandle, Callable[[], None]] | None = None

    async def update(self, wanted: Wanted) -> float | None:
        """Return the seconds until the next call is due. Raises OSError."""
        loop, links = asyncio.get_running_loop(), wanted.links
        self.held = self._addresses.tidy(links)
        for address, index in list(self.held.items()):
            if address not in links or links[address].index != index:
                self._release(address)
        self._follow_election(wanted, loop.time())
        in_doubt = {
            address: links[address]
            for address, each in self._states.items()
            if each.role in (Role.TAKING, Role.KEEPING) and each.due <= loop.time()
        }
        answered = await self._addresses.answered_elsewhere(in_doubt) if in_doubt else set()
        now = loop.time()
        self._follow_election(wanted, now)
        for address, state in self._states.items():
            lease = self._timings.lease if wanted.contested else FOR_EVER
            if address in in_doubt or (
                state.role is Role.HOLDING and (state.due <= now or state.lease != lease)
            ):
                self._act(address, links[address], lease, address in answered, now)
        self._problems.set("AddressFailed", "gateway addresses", "; ".join(self._refused.values()))
        self._supervise(wanted, now)
        if self._lingering and not any(each.role is Role.KEEPING for each in self._states.values()):
            self._end_lingering()  # This agent leads again, and its new keepalived has taken over.
        due = [each.due for each in self._states.values() if each.role is not Role.STANDBY]
        due += [at for at in (self._next_start, *(each.until for each in self._damping.values())) if at > now]
        return max(min(due) - now, _TIMER_STEP) if due else None

    def _follow_election(self, wanted: Wanted, now: float) -> None:
        if self._keepalived and self._keepalived.failure:
            self._lose_keepalived(self._keepalived.failure, wanted.links, now)
        earlier, self._states = self._states, {}
        for address in wanted.links:
            won = not wanted.election or (self._keepalived and self._keepalived.has_won(address))
            if won is False and address in self.held:
                self._release(address)
            if address in self.held:
                role = Role.HOLDING if won else Role.KEEPING
            else:
                role = Role.STANDBY if not won else Role.TAKING if wanted.election else Role.HOLDING
            state = earlier.get(address)
            self._states[address] = state if state and state.role is role else _AddressState(role, now)
        self._refused = {
            address: why
            for address, why in self._refused.items()
            if address in self._states and self._states[address].role is not Role.STANDBY
        }

    def _act(self, address: str, link: Link, lease: int, answered: bool, now: float) -> None:
        timings, state = self._timings, self._states[address]
        is_young = now - state.since < timings.contest
        if answered and state.role is Role.KEEPING:
            state.role = Role.STANDBY
            self._release(address)
        elif state.role is not Role.STANDBY and not (answered and state.role is Role.TAKING and is_young):
            try:
                self._addresses.hold(address, link, lease, announce=state.role is not Role.KEEPING)
            except OSError as error:
                self._refused[address] = f"cannot put {address} on this node: {error.strerror}"
                state.due, state.lease = now + timings.renew, lease
                return
            self._refused.pop(address, None)
            if address not in self.held:
                log.info("holding the gateway address %s", address)
                self.held[address], state.role = link.index, Role.HOLDING
                state.disputed_until = now + timings.renew * answered
            pauses = timings.announcements[state.renewals :] or [timings.renew]
            state.due, state.lease, state.renewals = now + pauses[0], lease, state.renewals + 1

    def _release(self, address: str) -> None:
        self._addresses.release(address, self.held.pop(address))
        log.info("gave up the gateway address %s", address)

    def _supervise(self, wanted: Wanted, now: float) -> None:
        """Start, update or stop keepalived. A fault lowers this node's priority, and holding raises it."""
        self._damping = {each: self._damping.get(each) or Damping(self._timings) for each in wanted.faulty}
        distrusted = {
            address
            for address, faulty in wanted.faulty.items()
            if self._damping[address].distrusts(faulty or address in self._refused, now)
        }
        if not (wanted.election and wanted.election.routers):
            if self._keepalived:
                self._keepalived.resign()
            self._keepalived = None
            self._problems.clear("KeepalivedFailed", "keepalived")
            return
        routers = []
        for router in wanted.election.routers:
            rank = last_resort(router.priority) if router.address in distrusted else router.priority
            state = self._states[router.address]
            is_holder = state.role is Role.HOLDING and now >= state.disputed_until
            routers.append(structs.replace(router, priority=rank + is_holder))
        election = structs.replace(wanted.election, routers=tuple(routers))
        try:
            if self._keepalived:
                self._keepalived.update(election)
                if now >= self._next_start:
                    self._problems.clear("KeepalivedFailed", "keepalived")
            elif now >= self._next_start:
                self._next_start = now + self._timings.restart
                self._keepalived = self._start_keepalived(election, self.held, self._timings, self._wakeup)
        except OSError as error:
            self._lose_keepalived(f"this node cannot stand for election: {error.strerror}", wanted.links, now)

    def _lose_keepalived(self, cause: str, addresses: Collection[str], now: float) -> None:
        self._problems.report("KeepalivedFailed", "keepalived", cause)
        if self._keepalived:
            self._keepalived.kill()
        self._keepalived = None
        for address in self._damping.keys() & addresses:
            self._damping[address].distrusts(True, now)

    def step_aside(self) -> None:
        """Leave the addresses to a successor. Until `close`, keepalived goes on sending adverts."""
        if not self._states:  # What lingers from an earlier term, if anything, is still needed.
            return
        self._end_lingering()
        leases = {address: each.lease for address, each in self._states.items() if address in self.held}
        longer = {address: max(lease, self._timings.handover) for address, lease in leases.items()}
        keepalived, let_go = self._keepalived, self._addresses.leave(self.held, longer)

        def finish() -> None:
            if keepalived:
                keepalived.kill()
            let_go()

        if self.held:
            self._lingering = asyncio.get_running_loop().call_later(self._timings.handover, finish), finish
        else:
            finish()
        self._keepalived, self._next_start, self._states, self.held = None, float("-inf"), {}, {}

    async def close(self) -> None:
        if self._lingering:
            await asyncio.sleep(self._timings.linger)
            self._end_lingering()

    def _end_lingering(self) -> None:
        if self._lingering:
            (timer, finish), self._lingering = self._lingering, None
            timer.cancel()
            finish()
