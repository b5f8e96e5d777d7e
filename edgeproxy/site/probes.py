"""When to probe, and what the answers amount to. No I/O.

Time is counted in ticks, not read from a clock. A probe is sent in one tick and judged in the next, so an
agent that was stalled finds its answers waiting and takes nobody for dead.
"""

from collections import OrderedDict
from enum import Enum
from itertools import islice, takewhile

from msgspec import Struct

TICK_SECONDS = 0.5

RISE = 3  # Answers in a row that bring back the dead.
MAX_RISE = 48  # RISE doubles up to this while something keeps dying.
STABLE_TICKS = 120  # Alive for so long, it no longer counts as flapping.
# Silent probes that outweigh a refusal, from something that has never answered. It takes many, because
# kernels limit the rate of the ICMP errors that report failed neighbour lookups.
FORGET = 30
_EASY_LOAD = 5  # Probes in a tick that cost next to nothing.


class Outcome(Enum):
    ANSWER = "answer"
    RESET = "reset"
    NO_NEIGHBOUR = "no neighbour"
    SILENCE = "silence"


class Pace(Struct, frozen=True):
    # Ticks between probes, while the verdict is not about to change. It grows with their number.
    shortest: int
    longest: int
    fall: int  # Silent probes in a row that mean death.
    budget: int  # Probes in one tick, at most.


NODES = Pace(shortest=2, longest=2, fall=3, budget=100)  # Dead within 2.5 s, in a group of up to 200.
ENDPOINTS = Pace(shortest=6, longest=14, fall=4, budget=50)  # Dead within 9 s, among up to 700 ports.


class Probe(Struct, eq=False, gc=False):
    """Something that is probed, and what is known of it."""

    node: str
    address: str
    port: int = 0  # 0: ICMP echo.
    eager: bool = False  # Probed in every tick until it first answers.
    answered: bool = False  # Ever.
    absent: bool = False  # The last that was heard of it is a failed neighbour lookup.
    dead: bool = False
    streak: int = 0  # Answers in a row.
    misses: int = 0  # Silent probes in a row.
    rise: int = RISE
    revived_at: int = -STABLE_TICKS
    number: int = 0  # What its packets carry, so that an answer finds it.
    source: str = ""  # The local address that its packets leave from, once looked up.

    @property
    def answering(self) -> bool:
        return self.streak > 0

    @property
    def gone(self) -> bool:
        """Dead, and not merely a port that a Service declares and nothing ever listened on."""
        return self.dead and (self.answered or self.absent)

    @property
    def urgent(self) -> bool:
        """Whether the verdict may be about to change."""
        return self.answering if self.dead else not self.answering and (self.answered or self.eager)

    def record(self, outcome: Outcome, fall: int, now: int) -> None:
        if outcome is not Outcome.SILENCE:
            self.absent = outcome is Outcome.NO_NEIGHBOUR
        if outcome is Outcome.ANSWER:
            self.answered, self.streak, self.misses = True, self.streak + 1, 0
            if self.dead and self.streak >= self.rise:
                self.dead, self.revived_at = False, now
            return
        self.streak, self.misses = 0, self.misses + 1 if outcome is Outcome.SILENCE else 0
        if outcome is not Outcome.SILENCE or (self.answered and self.misses >= fall):
            if not self.dead:
                flapping = now - self.revived_at < STABLE_TICKS
                self.dead, self.rise = True, min(self.rise * 2, MAX_RISE) if flapping else RISE
        elif not self.answered and self.misses >= FORGET:
            self.dead = False  # It is there again, behind its firewall.


class Rota:
    """Whose turn it is. With more probes than the budget allows, each is simply sent less often."""

    def __init__(self, pace: Pace) -> None:
        self.pace = pace
        self._due: OrderedDict[Probe, int] = OrderedDict()  # In the order of their turns.
        self.awaited: dict[Probe, int] = {}  # Sent in that tick, and not judged yet.

    def __len__(self) -> int:
        return len(self._due) + len(self.awaited)

    def hurry(self, probe: Probe) -> None:
        """Put it first in line, whether it is new or not."""
        if probe not in self.awaited:
            self._due[probe] = 0
            self._due.move_to_end(probe, last=False)

    def remove(self, probe: Probe) -> None:
        self._due.pop(probe, None)
        self.awaited.pop(probe, None)

    def take(self, now: int) -> list[Probe]:
        waiting = takewhile(lambda item: item[1] <= now, self._due.items())
        taken = [probe for probe, _ in islice(waiting, self.pace.budget)]
        for probe in taken:
            del self._due[probe]
            self.awaited[probe] = now
        return taken

    def judge(self, outcomes: dict[Probe, Outcome | None], now: int) -> list[Probe]:
        """Record a tick's outcomes, late ones too, and return the probes whose state changed.

        An awaited probe with no entry met silence. An entry of None says that it tells nothing.
        """
        interval = min(max(self.pace.shortest, len(self) // _EASY_LOAD), self.pace.longest)
        awaited, self.awaited = self.awaited, {}
        late = [probe for probe in outcomes if probe in self._due]
        changed = []
        for probe in (*awaited, *late):
            before = probe.dead, probe.answered, probe.gone
            if outcome := outcomes.get(probe, Outcome.SILENCE):
                probe.record(outcome, self.pace.fall, now)
            if before != (probe.dead, probe.answered, probe.gone):
                changed.append(probe)
            if probe.urgent and outcome:
                self.hurry(probe)
            elif probe in awaited:
                self._due[probe] = awaited[probe] + interval
        return changed
