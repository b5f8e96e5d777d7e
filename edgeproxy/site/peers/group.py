"""Decides whether each other member of the group is alive, and through whom it is reached. No I/O.

Theory of operation. Once a tick, `judge` takes the outcomes of the last tick's probes and moves each peer
between four states:

    direct    Its Node's address answers echoes.
    by pods   That address is silent, but one of its pods answers. The address is stale or private.
    relayed   Both are silent, but a third member has offered a way, and echoes pass through that member.
    dead      None of these holds.

While it is still a suspect, the peer's pods and possible relays are asked as well. So the next state is
known by the time the direct path is given up, and a peer that can still be reached is never dead in between.
The direct path is probed in every state, and wins when it answers again.
"""

from collections.abc import Mapping
from itertools import islice

from msgspec import Struct

from edgeproxy.site.members import Member, Roster
from edgeproxy.site.peers.messages import Kind, Message
from edgeproxy.site.peers.peer import Peer
from edgeproxy.site.probes import (
    ENDPOINTS,
    LARGE_GROUP,
    SMALL_GROUP,
    Condition,
    KnownPeer,
    Outcome,
    Outcomes,
    PodQuestion,
    Probe,
    Schedule,
)

WITNESSES = 4  # Members asked about one peer at a time.
MAX_SEARCHES = 8  # Peers asked about in one tick.
COPIES = 4  # Of each message while a path is sought. An ASK and its OFFER take four steps, each lossy.
_SMALL_GROUP_SIZE = 50


class Timings(Struct, frozen=True):
    """In ticks."""

    offer_life: int = 2  # Less than it takes to find a peer dead, so no offer outlives the peer that made it.
    use_life: int = 12  # How long a USE holds, or may follow an offer. It spans three slow rounds.
    slow_round: int = 4  # Between the messages about a peer whose state is settled.
    trial: int = 8  # For a new relay to carry an echo. It may have links and rules to make first.
    backoff: int = 10  # A relay that offered, and then carried nothing, is not tried again for this long.
    distrust: int = 1200  # For this long, such a relay ranks last, and never replaces one that works.
    patience: int = 4  # For a peer that is back from the dead to answer directly, before a relay is tried.
    pod_tries: int = 2  # For its pods to answer before a silent peer is dead, from its first missed echoes.


class Group:
    def __init__(self, timings: Timings = Timings()) -> None:  # noqa: B008
        self.now = 0  # The tick.
        self.by_name: dict[str, Peer] = {}
        self.schedule = Schedule(SMALL_GROUP)
        self.uses = 0  # USE messages accepted: each says that relayed traffic passes or ends here.
        self._timings = timings
        self._own: Member | None = None
        # Offers that this node made or passed on, by (origin, relay, target): the tick of their expiry.
        self._offered: dict[tuple[str, str, str], int] = {}

    def follow(self, roster: Roster, known: Mapping[str, KnownPeer]) -> None:
        """`known` is what an earlier agent found out."""
        self._own = roster.own
        self.schedule.timings = SMALL_GROUP if len(roster.peers) < _SMALL_GROUP_SIZE else LARGE_GROUP
        for name, peer in list(self.by_name.items()):
            if name not in roster.peers or roster.peers[name].address != peer.member.address:
                self._set_relay(peer, "")
                self.schedule.remove(self.by_name.pop(name).direct)
        for name, member in roster.peers.items():
            if name not in self.by_name:
                self.by_name[name] = peer = Peer(member)
                self.schedule.add(peer.direct)
                if (past := known.get(name)) and past.address == member.address:
                    peer.direct.answered, peer.direct.dead = past.answered, past.dead or bool(past.relay)
                    peer.dead, peer.direct.inherited = past.dead, past.answered or peer.direct.dead
                    self._set_relay(peer, past.relay if past.relay in roster.peers else "")
            self.by_name[name].member = member

    def known(self) -> dict[str, KnownPeer]:
        return {
            name: KnownPeer(peer.member.address, peer.direct.answered, peer.dead, peer.relay)
            for name, peer in self.by_name.items()
        }

    def condition_of(self, node: str) -> Condition:
        peer = self.by_name.get(node)
        return Condition(peer.heard and not peer.dead, peer.in_doubt, peer.slack) if peer else Condition()

    def judge(self, outcomes: Outcomes, pods: Mapping[str, bool]) -> None:
        """Begin a tick. `pods` says of some peers whether their pods answered."""
        self.now += 1
        self._offered = {trio: until for trio, until in self._offered.items() if self.now < until}
        self.schedule.judge(outcomes, self.now)
        for name, peer in self.by_name.items():
            self._hear_pods(peer, pods.get(name))
            self._decide(peer)

    def receive(self, message: Message) -> Message | None:
        """Return what to send because of it. A USE counts only after an OFFER for the same three nodes."""
        origin, relay, target = trio = message.origin.name, message.relay.name, message.target.name
        passing, until = message.relay == self._own, self.now + self._timings.use_life
        if message.kind is Kind.ASK and not passing:
            if not (message.on_link or self.by_name[origin].missed):
                return None
            self._offered[trio] = until
            return message._replace(kind=Kind.OFFER)
        if message.kind is Kind.OFFER and passing:
            self._offered[trio] = until
        elif message.kind is Kind.OFFER:
            self.by_name[target].offers[relay] = self.now
        # An agent that has just started made no offer, but may see for itself that the origin is cut off.
        elif message.kind is Kind.USE and (
            trio in self._offered or (not passing and self.by_name[origin].missed)
        ):
            self._offered[trio], self.uses = until, self.uses + 1
            if not passing:
                self.by_name[origin].its_relay = (relay, until)
        return message if passing else None

    def pod_questions(self) -> list[PodQuestion]:
        """For the peers whose address is silent: in every tick until the answer is clear, and then rarely."""
        questions = []
        for name, peer in self.by_name.items():
            pods = peer.pods.any_pod
            dead, answering = peer.dead and not pods.streak, pods.streak > 0 and not pods.misses
            settled = dead if peer.dead else answering
            every = (ENDPOINTS if peer.dead else self.schedule.timings).every
            if peer.pods.ticks and not (settled and self.now % every):
                questions.append(PodQuestion(name, peer.member.address, dead, answering))
        return questions

    def messages(self) -> list[Message]:
        """What to send in this tick, each to its relay."""
        own, due = self._own, [peer for peer in self.by_name.values() if self._needs_messages(peer)]
        if not (own and due):
            return []
        reached = [peer.member for peer in self.by_name.values() if peer.direct.answering]
        preferred = [member for member in reached if member.preferred_relay]
        messages = []
        for peer in sorted(due, key=lambda each: (each.dead, each.asked_at))[:MAX_SEARCHES]:
            peer.asked_at, peer.times_asked = self.now, peer.times_asked + 1
            relay = self.by_name[peer.relay].member if peer.relay else None
            asked = _some(preferred, peer.times_asked)
            if relay is None or not peer.answering:
                offering = [member for member in reached if member.name in peer.offers]
                asked = [*offering[:1], *asked, *_some(reached, peer.times_asked), *reached[:WITNESSES]]
            elif relay.preferred_relay:
                asked = []
            witnesses = (each for each in dict.fromkeys(asked) if each not in (peer.member, relay))
            due_now = [Message(Kind.ASK, own, each, peer.member) for each in islice(witnesses, WITNESSES)]
            if relay:
                due_now.append(Message(Kind.USE, own, relay, peer.member))
            messages += due_now * (COPIES if _is_seeking(peer) else 1)
        return messages

    def _needs_messages(self, peer: Peer) -> bool:
        if _is_seeking(peer):
            return True
        due = self.now - peer.asked_at >= self._timings.slow_round
        return due and peer.direct.dead and not peer.pods.vouch

    def _hear_pods(self, peer: Peer, answered: bool | None) -> None:
        direct, pods = peer.direct, peer.pods
        # On a lossy link a single miss is usual, and no reason to ask.
        silent = (
            direct.dead or direct.failed_lookups or (direct.answered and direct.misses > bool(direct.slack))
        )
        # An answer through a relay says nothing of the direct path.
        if not silent or peer.next_node(self.now) or (peer.dead and direct.answering):
            if pods.ticks:
                peer.forget_pods()
            return
        if not pods.ticks:
            pods.any_pod.losses = direct.losses  # They lie behind the same link.
        elif answered is not None:
            if peer.dead:
                pods.any_pod.rise = max(pods.any_pod.rise, direct.rise or self.schedule.timings.rise)
            pods.asked = True
            pods.any_pod.record(
                Outcome.ANSWER if answered else Outcome.SILENCE, self.schedule.timings, self.now
            )
        pods.ticks += 1

    def _decide(self, peer: Peer) -> None:
        pods = peer.pods
        awaited = not peer.dead and (
            pods.ticks == 1 or (pods.asked and pods.ticks <= self._timings.pod_tries)
        )
        if peer.direct.dead and not (pods.vouch or awaited):
            self._choose_relay(peer)
            if not peer.relayed or peer.relayed.answered:
                peer.dead = not peer.relayed
            else:  # No echo has passed yet. If our tunnel is slow to come up, it dies but keeps its relay.
                peer.dead |= self.now - peer.relay_since > self._timings.trial
        elif peer.dead or peer.relay:
            self._set_relay(peer, "")
            peer.dead, peer.offered_for = False, 0

    def _choose_relay(self, peer: Peer) -> None:
        """Drop a relay that carries no echoes, and take the best offer if there is none or it is better."""
        relay, echoes, now, timings = self.by_name.get(peer.relay), peer.relayed, self.now, self._timings
        if echoes and (not relay or echoes.dead or (not echoes.answered and echoes.misses >= timings.trial)):
            if not echoes.answered:
                peer.failed[peer.relay] = now
            self._set_relay(peer, "")
            relay = None
        peer.failed = {name: at for name, at in peer.failed.items() if now - at < timings.distrust}
        peer.offers = {name: at for name, at in peer.offers.items() if now - at <= timings.offer_life}
        backing_off = {name for name, at in peer.failed.items() if now - at < timings.backoff}
        usable = [
            self.by_name[name].member for name in peer.offers.keys() & self.by_name.keys() - backing_off
        ]
        peer.offered_for = peer.offered_for + 1 if usable and not peer.direct.answering else 0
        if peer.offered_for > (timings.patience if peer.dead else 0):
            best = min(
                usable, key=lambda each: (peer.failed.get(each.name, 0), not each.preferred_relay, each.name)
            )
            if relay is None or (
                best.preferred_relay > relay.member.preferred_relay and best.name not in peer.failed
            ):
                self._set_relay(peer, best.name)

    def _set_relay(self, peer: Peer, relay: str) -> None:
        if peer.relayed:
            self.schedule.remove(peer.relayed)
        peer.relay, peer.relay_since, peer.relayed = relay, self.now, None
        if relay:
            peer.relayed = Probe(
                peer.member.name,
                "",
                in_tunnel=True,
                losses=self.by_name[relay].direct.losses if relay in self.by_name else 0,
            )
            self.schedule.add(peer.relayed)


def _is_seeking(peer: Peer) -> bool:
    """Whether a relay is wanted at once: the peer has just fallen silent, or is dead but may be reachable."""
    return peer.in_doubt or (peer.dead and bool(peer.offered_for or peer.relay))


def _some(members: list[Member], turn: int) -> list[Member]:
    """Two of the members, taken in rotation."""
    return [members[(2 * turn + step) % len(members)] for step in (0, 1)] if members else []
