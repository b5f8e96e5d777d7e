"""When to probe, and what the answers amount to. No I/O.

Time is counted in ticks, not read from a clock. A probe is sent in one tick and judged in the next, so an
agent that was stalled finds its answers waiting and takes nobody for dead.
"""

from enum import Enum
from itertools import islice
from typing import NamedTuple, TypeAlias

from msgspec import Struct

TICK_SECONDS = 0.5

RISE = 3  # Answers in a row that bring back the dead.
MAX_RISE = 48  # RISE doubles up to this while something keeps dying.
STABLE_TICKS = 120  # Alive for so long, it no longer counts as flapping.
# Silent probes that outweigh a refusal, from something that has never answered. It takes many, because
# kernels limit the rate of the ICMP errors that report failed neighbour lookups.
FORGET = 30


class Outcome(Enum):
    ANSWER = "answer"
    RESET = "reset"
    NO_NEIGHBOUR = "no neighbour"
    SILENCE = "silence"


class Pace(Struct, frozen=True):
    every: int  # Ticks between rounds. A batch costs half as much CPU as the same probes spread out.
    batch: int  # Probes in one round, at most. The dead, and those about to change, have as many again.
    fall: int  # Silent probes in a row that mean death.


NODES = Pace(every=2, batch=200, fall=3)  # Dead within 2.5 s, in a group of up to 200.
ENDPOINTS = Pace(every=7, batch=50, fall=4)  # Dead within 9 s, among up to 100 ports.


class Probe(Struct, eq=False, weakref=True):
    """Something that is probed, and what is known of it."""

    node: str
    address: str
    port: int = 0  # 0: ICMP echo.
    in_tunnel: bool = False  # An echo to the node inside the tunnel. Sent in every tick until it answers.
    inherited: bool = False  # The verdict is an earlier agent's, and no probe has confirmed it yet.
    answered: bool = False  # Ever.
    absent: bool = False  # The last that was heard of it is a failed neighbour lookup.
    dead: bool = False
    streak: int = 0  # Answers in a row.
    misses: int = 0  # Silent probes in a row.
    rise: int = RISE
    revived_at: int = -STABLE_TICKS
    number: int = 0  # What its packets carry, so that an answer finds it.
    source: str = ""  # The local address that its packets leave from, once looked up.
    mark: int = 0  # Of the hop that its last packet took.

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
        return self.answering if self.dead else not self.answering and (self.answered or self.in_tunnel)

    def record(self, outcome: Outcome, fall: int, now: int) -> None:
        if outcome is not Outcome.SILENCE:
            self.absent = outcome is Outcome.NO_NEIGHBOUR
        if outcome is Outcome.ANSWER:
            self.answered, self.streak, self.misses = True, self.streak + 1, 0
            if self.dead and self.streak >= self.rise:
                self.dead, self.revived_at = False, now
            self.inherited &= self.dead
            return
        self.streak, self.misses = 0, self.misses + 1 if outcome is Outcome.SILENCE else 0
        if outcome is not Outcome.SILENCE or (self.answered and self.misses >= fall):
            self.inherited = False
            if not self.dead:
                flapping = now - self.revived_at < STABLE_TICKS
                self.dead, self.rise = True, min(self.rise * 2, MAX_RISE) if flapping else RISE
        elif not self.answered and self.misses >= FORGET:
            self.dead = self.inherited = False  # It is there again, behind its firewall.


Outcomes: TypeAlias = dict[Probe, Outcome | None]  # None: the probe was not sent, and tells nothing.


class Condition(NamedTuple):
    """What the probes of endpoints need to know of their node."""

    alive: bool = False
    in_doubt: bool = False  # It has fallen silent, and has no verdict yet.


class PodQuestion(NamedTuple):
    """Asks whether any pod of a silent member answers."""

    node: str
    node_address: str
    dead: bool  # The member is held dead.
    answering: bool  # A pod answered the last question.


class KnownPeer(Struct, frozen=True, gc=False):
    """A verdict on a member, as it is stored for the next agent."""

    address: str
    answered: bool
    dead: bool
    relay: str


class DeadPort(NamedTuple):
    """The same for a port."""

    node: str
    address: str
    port: int
    gone: bool


class Schedule:
    """Whose turn it is. With more probes than a round holds, each is simply sent less often."""

    def __init__(self, pace: Pace) -> None:
        self.pace = pace
        self.awaited: dict[Probe, None] = {}  # Sent, and not judged yet.
        # Three queues. A probe is in just one of them, or awaited.
        self._urgent: dict[Probe, None] = {}
        self._dead: dict[Probe, None] = {}
        self._rest: dict[Probe, None] = {}

    def __len__(self) -> int:
        return len(self.awaited) + len(self._urgent) + len(self._dead) + len(self._rest)

    def add(self, probe: Probe) -> None:
        """It is sent at once, unless there are so many that this would be a flood."""
        few = len(self) < 2 * self.pace.batch
        (self._urgent if few or probe.dead or probe.in_tunnel else self._rest)[probe] = None

    def hurry(self, probe: Probe) -> None:
        if probe not in self.awaited:
            self.remove(probe)
            self._urgent[probe] = None

    def remove(self, probe: Probe) -> None:
        for queue in (self.awaited, self._urgent, self._dead, self._rest):
            queue.pop(probe, None)

    def take(self, now: int) -> list[Probe]:
        taken: list[Probe] = []
        for queue in (self._urgent,) if now % self.pace.every else (self._urgent, self._dead, self._rest):
            for probe in list(islice(queue, self.pace.batch)):
                self.awaited[probe] = queue.pop(probe)
                taken.append(probe)
        return taken

    def judge(self, outcomes: Outcomes, now: int) -> list[Probe]:
        """Record a tick's outcomes, late ones too, and return the probes whose state changed.

        An awaited probe with no entry met silence. An entry of None says that it tells nothing.
        """
        late = [each for each in outcomes if each in self._rest or each in self._dead or each in self._urgent]
        awaited, self.awaited = self.awaited, {}
        changed = []
        for probe in late:
            self.remove(probe)
        for probe in (*awaited, *late):
            before = probe.dead, probe.answered, probe.gone, probe.inherited
            if outcome := outcomes.get(probe, Outcome.SILENCE):
                probe.record(outcome, self.pace.fall, now)
            if before != (probe.dead, probe.answered, probe.gone, probe.inherited):
                changed.append(probe)
            (self._urgent if probe.urgent and outcome else self._dead if probe.dead else self._rest)[
                probe
            ] = None
        return changed
