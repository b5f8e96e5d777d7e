"""When to probe, and what the answers amount to. No I/O.

Theory of operation. Time is counted in ticks, and never read from a clock. A probe is sent in one tick and
judged in the next, so an agent that was stalled finds its answers waiting, and takes nobody for dead. An
answer counts in whichever tick it arrives.

    alive    It is probed with one packet in each round.
    suspect  It has missed a probe. It gets several packets in every tick, and one answer clears it.
    dead     It was silent for `fall` ticks, or refused. `rise` answers bring it back.

The extra packets deal with random loss. They do not help against a link that goes deaf for a moment, as
Wi-Fi does, and as any lossy link does when ARP fails. So misses that ended in an answer are remembered, and
allow a target extra ticks of silence, its `slack`. A clean link has none, so a death on it is found at once.
"""

from enum import Enum
from itertools import islice
from typing import NamedTuple, TypeAlias

from msgspec import Struct

from edgeproxy.cluster.records import Key
from edgeproxy.scope.findings import Listing

TICK_SECONDS = 0.5


class Outcome(Enum):
    ANSWER = "answer"
    RESET = "reset"
    NO_NEIGHBOUR = "no neighbour"
    SILENCE = "silence"


class Timings(Struct, frozen=True):
    every: int  # Ticks between rounds. A batch costs half as much CPU as the same probes spread out.
    batch: int  # The most probes in one round from each queue: the suspects, the dead, and the rest.
    fall: int  # Silent probes in a row that mean death on a clean link.
    copies: int  # Packets for a suspect in one tick, as far as the batch has room.
    lookups: int  # Failed neighbour lookups that mean death, for something that has never answered.
    # Silent probes after which those lookups are forgotten. It takes many, because kernels limit the rate of
    # the ICMP errors that report them.
    forget: int = 30
    rise: int = 3  # Answers that bring back the dead.
    max_rise: int = 48  # `rise` doubles up to this while something keeps dying.
    stable: int = 120  # Ticks. Alive for so long, it no longer counts as flapping.
    history: int = 120  # Probes for which a run of misses is remembered.
    recent: int = 30  # Probes for which a single miss is remembered.
    slack_per_miss: int = 4  # Ticks, for each remembered miss but the first.
    max_slack: int = 20  # Ticks. It outlasts three failed neighbour lookups in a row.


# For members. Both find a death within 2.5 s. At 30% loss each way, a tick's 8 echoes are all lost
# once in 200 times.
SMALL_GROUP = Timings(every=1, batch=200, fall=4, copies=8, lookups=2, forget=60)
LARGE_GROUP = Timings(every=2, batch=200, fall=3, copies=8, lookups=2)
# For TCP ports. It finds a death within 9 s, among up to 100 ports. More copies would not help: Linux answers
# a repeated SYN only once in half a second.
ENDPOINTS = Timings(every=6, batch=50, fall=6, copies=2, lookups=1)


class Probe(Struct, eq=False, weakref=True):
    """Something that is probed, and what is known of it."""

    node: str
    address: str
    port: int = 0  # 0: ICMP echo.
    in_tunnel: bool = False  # An echo to the node inside the tunnel. A suspect until it first answers.
    inherited: bool = False  # The verdict is an earlier agent's, and no probe has confirmed it yet.
    answered: bool = False  # Ever.
    dead: bool = False
    streak: int = 0  # Answers since it was last silent for long enough to die.
    misses: int = 0  # Silent probes in a row.
    failed_lookups: int = 0  # Since anything else was heard of it.
    losses: int = 0  # A bit for each past probe, the latest lowest. 1 is a miss that an answer followed.
    slack: int = 0  # Misses that it is allowed on top of `fall`, because of its `losses`.
    rise: int = 0  # The answers that it needs while it is dead, if more than usual.
    revived_at: int | None = None
    copies: int = 1  # Packets to send in this tick.
    number: int = 0  # What its packets carry, so that an answer finds it.
    source: str = ""  # The local address that its packets leave from, once looked up.
    mark: int = 0  # Of the hop that its last packet took.
    ttl: int = 0  # With which its last echo came back.

    @property
    def answering(self) -> bool:
        """It answers, apart from the misses that are usual on its link."""
        return self.streak > 0 and self.misses <= self.slack

    @property
    def gone(self) -> bool:
        """Dead, and not merely a port that a Service declares and nothing ever listened on."""
        return self.dead and (self.answered or self.failed_lookups > 0)

    @property
    def urgent(self) -> bool:
        """Whether the verdict may be about to change."""
        if self.dead:
            return self.streak > 0
        return (self.misses > 0 or not self.streak) and (self.answered or self.in_tunnel)

    def record(self, outcome: Outcome, timings: Timings, now: int) -> None:
        if outcome is Outcome.ANSWER:
            self._record_answer(timings, now)
        elif outcome is Outcome.RESET:
            self.misses = self.failed_lookups = 0
            self._die(timings, now)
        elif self.answered:  # A failed lookup is then only a miss: ARP is lost like anything else.
            self.misses += 1
            if self.misses >= timings.fall + self.slack:
                self._die(timings, now)
        elif outcome is Outcome.NO_NEIGHBOUR:
            self.misses, self.failed_lookups = 0, self.failed_lookups + 1
            if self.failed_lookups >= timings.lookups + bool(self.slack):
                self._die(timings, now)
        else:
            self.misses += 1
            if self.misses >= timings.forget:  # Lookups fail no more: it is up, behind a firewall.
                self.dead, self.inherited, self.failed_lookups = False, False, 0

    def _record_answer(self, timings: Timings, now: int) -> None:
        missed = self.misses if self.streak else 0
        if missed or self.losses:
            self.losses = (self.losses << missed | _ones(missed)) << 1 & _ones(timings.history)
        self.slack = _slack(self.losses, timings) if self.losses else 0
        self.answered, self.streak, self.misses, self.failed_lookups = True, self.streak + 1, 0, 0
        if self.dead and self.streak >= (self.rise or timings.rise):
            self.dead, self.revived_at = False, now
        self.inherited &= self.dead

    def _die(self, timings: Timings, now: int) -> None:
        if not self.dead:
            flapping = self.revived_at is not None and now - self.revived_at < timings.stable
            self.rise = min(2 * max(self.rise, timings.rise), timings.max_rise) if flapping else 0
        self.dead, self.inherited, self.streak = True, False, 0


def _slack(losses: int, timings: Timings) -> int:
    if losses.bit_count() > timings.history * 2 // 3:
        return 0  # No connection would get through such a link, so a relay or another endpoint is better.
    in_runs = losses & (losses << 1 | losses >> 1)
    remembered = (in_runs | losses & _ones(timings.recent)).bit_count()
    return min(max(remembered - 1, 0) * timings.slack_per_miss, timings.max_slack)


def _ones(count: int) -> int:
    return (1 << count) - 1


Outcomes: TypeAlias = dict[Probe, Outcome | None]  # None: the probe was not sent, and tells nothing.


class Condition(NamedTuple):
    """What the probes of endpoints need to know of their node."""

    alive: bool = False
    in_doubt: bool = False  # It has fallen silent, and has no verdict yet.
    slack: int = 0  # Of the link to it.


class PodQuestion(NamedTuple):
    """Asks whether any pod of a silent member answers."""

    node: str
    node_address: str
    dead: bool  # The member is held dead, and no pod has answered since.
    answering: bool  # A pod answered the last question.


class KnownPeer(Struct, frozen=True, gc=False):
    """A verdict on a member, as it is stored for the next agent."""

    address: str
    answered: bool
    dead: bool
    relay: str


class KnownPods(Struct, frozen=True, gc=False):
    """What is believed of a member's pods, as it is stored for the next agent."""

    doubted: bool = False
    corrections: tuple[tuple[Listing, str], ...] = ()


class PodMemory(Struct, frozen=True):
    boot: str = ""
    running: tuple[Key, ...] = ()  # This node's pods.
    gone: tuple[Key, ...] = ()
    members: dict[str, KnownPods] = {}


class DeadPort(NamedTuple):
    """A dead TCP port, as it is stored for the next agent."""

    node: str
    address: str
    port: int
    gone: bool


class Schedule:
    """Whose turn it is. With more probes than a round holds, each is simply sent less often."""

    def __init__(self, timings: Timings) -> None:
        self.timings = timings
        self.awaited: dict[Probe, None] = {}  # Sent, and not judged yet.
        # Three queues. A probe is in just one of them, or awaited.
        self._urgent: dict[Probe, None] = {}
        self._dead: dict[Probe, None] = {}
        self._rest: dict[Probe, None] = {}

    def __len__(self) -> int:
        return len(self.awaited) + len(self._urgent) + len(self._dead) + len(self._rest)

    def add(self, probe: Probe) -> None:
        """It is sent at once, unless there are so many that this would be a flood."""
        few = len(self) < 2 * self.timings.batch
        (self._urgent if few or probe.dead or probe.in_tunnel else self._rest)[probe] = None

    def hurry(self, probe: Probe) -> None:
        if probe not in self.awaited:
            self.remove(probe)
            self._urgent[probe] = None

    def remove(self, probe: Probe) -> None:
        for queue in (self.awaited, self._urgent, self._dead, self._rest):
            queue.pop(probe, None)

    def take(self, now: int) -> list[Probe]:
        timings, taken = self.timings, []
        copies = share(timings.batch, len(self._urgent), timings.copies)
        for queue in (self._urgent,) if now % timings.every else (self._urgent, self._dead, self._rest):
            for probe in list(islice(queue, timings.batch)):
                probe.copies = copies if queue is self._urgent and probe.urgent else 1
                self.awaited[probe] = queue.pop(probe)
                taken.append(probe)
        return taken

    def judge(self, outcomes: Outcomes, now: int) -> list[Probe]:
        """Record a tick's outcomes, late ones too, and return the probes whose verdict changed.

        An awaited probe with no entry met silence.
        """
        late = [each for each in outcomes if each in self._rest or each in self._dead or each in self._urgent]
        awaited, self.awaited = self.awaited, {}
        changed = []
        for probe in late:
            self.remove(probe)
        for probe in (*awaited, *late):
            before = probe.dead, probe.answered, probe.gone, probe.inherited
            if outcome := outcomes.get(probe, Outcome.SILENCE):
                probe.record(outcome, self.timings, now)
            if before != (probe.dead, probe.answered, probe.gone, probe.inherited):
                changed.append(probe)
            queue = self._urgent if probe.urgent and outcome else self._dead if probe.dead else self._rest
            queue[probe] = None
        return changed


def share(packets: int, among: int, most: int) -> int:
    """Divide `packets` among that many probes. Each gets at least one, and no more than `most`."""
    return max(1, min(most, packets // max(among, 1)))
