"""The other members of the group: whether each is alive, and through whom it is reached. No I/O."""

from collections.abc import Callable, Mapping
from itertools import islice

from msgspec import Struct

from edgeproxy.site.members import Member, Roster
from edgeproxy.site.memory import KnownPeer
from edgeproxy.site.peers.messages import Kind, Message
from edgeproxy.site.probes import ENDPOINTS, NODES, Probe, Schedule

# These are in ticks.
OFFER_LIFE = 2  # Less than it takes to find a peer dead, so no offer outlives the peer that made it.
CALL_LIFE = 12
TRIAL = 8  # For a new relay to carry an echo. It may have links and rules to make first.
SHUN = 10  # A relay that offered, and then carried nothing, is not tried again for so long.
DISTRUST = 1200  # And for so long it comes last, and no relay that works is left for it.
PATIENCE = 4  # For a peer that is back from the dead to answer directly, before a relay is tried.
SLOW_ROUND = 4
POD_TRIES = 2  # For its pods to answer, before a silent peer is dead. They overlap with its last echoes.

WITNESSES = 4  # Members asked about one peer at a time.
MAX_SEARCHES = 8  # Peers asked about in one tick.


class PodAnswers(Struct):
    """What a peer's pods have said since its own address fell silent."""

    vouch: bool = False  # They answer, so the peer is alive and needs no relay.
    streak: int = 0
    misses: int = 0
    ticks: int = 0  # Since it fell silent.
    asked: bool = False  # Whether it has any pods to ask.


class Peer:
    def __init__(self, member: Member) -> None:
        self.member = member
        self.direct = Probe(member.name, member.address)
        self.dead = False  # No path to it works.
        self.relay = ""
        self.detour: Probe | None = None  # Echoes through the relay, which test the path that flows take.
        self.offers: dict[str, int] = {}  # By relay, the tick of its last offer.
        self.failed: dict[str, int] = {}  # By relay, the tick at which it failed its trial.
        self.offered_for = 0  # Ticks in a row with an offer and no direct answer.
        self.called = ("", 0)  # The relay that it uses to reach this node, and until which tick.
        self.asked_at = -SLOW_ROUND
        self.turn = 0
        self.pods = PodAnswers()

    @property
    def answering(self) -> bool:
        return (self.detour or self.direct).answering or (self.pods.vouch and self.pods.streak > 0)

    @property
    def heard(self) -> bool:
        return self.direct.answered or self.pods.vouch

    @property
    def known_by_pods(self) -> bool:
        """Only they show that it is alive."""
        return self.direct.dead and self.pods.vouch

    @property
    def in_doubt(self) -> bool:
        """It has fallen silent, and its fate or its path will be settled in a moment."""
        return not self.dead and not self.answering and (self.direct.answered or self.direct.dead)

    def next_node(self, now: int) -> str:
        """The relay that its frames go to, or "". Replies need one even before this node has chosen."""
        caller, until = self.called
        return self.relay or (caller if now < until and not self.direct.answering else "")


class Peers:
    def __init__(self, forget: Callable[[Probe], None]) -> None:
        self.by_name: dict[str, Peer] = {}
        self.schedule = Schedule(NODES)
        self._forget = forget

    def follow(self, roster: Roster, known: Mapping[str, KnownPeer]) -> None:
        """`known` is what an earlier agent found out."""
        for name, peer in list(self.by_name.items()):
            if name not in roster.peers or roster.peers[name].address != peer.member.address:
                self._set_relay(peer, "")
                self._retire(self.by_name.pop(name).direct)
        for name, member in roster.peers.items():
            if name not in self.by_name:
                self.by_name[name] = peer = Peer(member)
                self.schedule.add(peer.direct)
                if (past := known.get(name)) and past.address == member.address:
                    peer.direct.answered, peer.direct.dead = past.answered, past.dead or bool(past.relay)
                    peer.dead = past.dead
                    self._set_relay(peer, past.relay if past.relay in roster.peers else "")
            self.by_name[name].member = member

    def known(self) -> dict[str, KnownPeer]:
        return {
            name: KnownPeer(peer.member.address, peer.direct.answered, peer.dead, peer.relay)
            for name, peer in self.by_name.items()
        }

    def hear(self, message: Message, now: int) -> None:
        """Take an OFFER or a USE that ends at this node."""
        if message.kind is Kind.OFFER:
            self.by_name[message.target.name].offers[message.relay.name] = now
        else:
            self.by_name[message.origin.name].called = (message.relay.name, now + CALL_LIFE)

    def hear_pods(self, heard: Mapping[str, bool], now: int) -> None:
        """Call it in every tick, before `decide`. `heard` says of some peers whether their pods answered."""
        for name, peer in self.by_name.items():
            direct, pods = peer.direct, peer.pods
            silent = direct.dead or (direct.answered and not direct.answering)
            # An answer through a relay says nothing of the direct way.
            if not silent or peer.next_node(now) or (peer.dead and direct.answering):
                peer.pods = PodAnswers() if pods.ticks else pods
                continue
            if pods.ticks and name in heard:
                pods.asked = True
                pods.streak, pods.misses = (pods.streak + 1, 0) if heard[name] else (0, pods.misses + 1)
                if heard[name] or pods.misses >= NODES.fall:
                    pods.vouch = pods.streak >= (direct.rise if peer.dead else 1)
            pods.ticks += 1

    def pods_to_ask(self, now: int) -> list[Peer]:
        def is_due(peer: Peer) -> bool:
            settled = not peer.pods.streak if peer.dead else peer.pods.streak > 0
            return not settled or not now % (ENDPOINTS.every if peer.dead else NODES.every)

        return [peer for peer in self.by_name.values() if peer.pods.ticks and is_due(peer)]

    def decide(self, now: int) -> None:
        """Settle each peer's fate and path, once the tick's probes are judged."""
        for peer in self.by_name.values():
            pods = peer.pods
            awaited = not peer.dead and (pods.ticks == 1 or (pods.asked and pods.ticks <= POD_TRIES))
            if peer.direct.dead and not (pods.vouch or awaited):
                self._choose_relay(peer, now)
                peer.dead = not peer.relay or (peer.dead and not peer.answering)
            elif peer.dead or peer.relay:
                self._set_relay(peer, "")
                peer.dead, peer.offered_for = False, 0

    def messages(self, own: Member, now: int) -> list[Message]:
        """What to send in this tick, each to its relay."""
        due = [peer for peer in self.by_name.values() if self._needs_word(peer, now)]
        if not due:
            return []
        reached = [peer.member for peer in self.by_name.values() if peer.direct.answering]
        preferred = [member for member in reached if member.preferred_relay]
        messages = []
        for peer in sorted(due, key=lambda each: (each.dead, each.asked_at))[:MAX_SEARCHES]:
            peer.asked_at, peer.turn = now, peer.turn + 1
            relay = self.by_name[peer.relay].member if peer.relay else None
            asked = _some(preferred, peer.turn)
            if relay is None or not peer.answering:
                offering = [member for member in reached if member.name in peer.offers]
                asked = [*offering[:1], *asked, *_some(reached, peer.turn), *reached[:WITNESSES]]
            elif relay.preferred_relay:
                asked = []
            witnesses = (each for each in dict.fromkeys(asked) if each not in (peer.member, relay))
            messages += [Message(Kind.ASK, own, each, peer.member) for each in islice(witnesses, WITNESSES)]
            if relay:
                messages.append(Message(Kind.USE, own, relay, peer.member))
        return messages

    def _needs_word(self, peer: Peer, now: int) -> bool:
        if peer.in_doubt or (peer.dead and (peer.offered_for or peer.relay)):
            return True
        return peer.direct.dead and not peer.pods.vouch and now - peer.asked_at >= SLOW_ROUND

    def _choose_relay(self, peer: Peer, now: int) -> None:
        relay = self.by_name.get(peer.relay)
        if peer.detour and (not relay or peer.detour.dead or peer.detour.misses >= TRIAL):
            if not peer.detour.answered:
                peer.failed[peer.relay] = now
            self._set_relay(peer, "")
            relay = None
        peer.failed = {name: at for name, at in peer.failed.items() if now - at < DISTRUST}
        peer.offers = {name: at for name, at in peer.offers.items() if now - at <= OFFER_LIFE}
        shunned = {name for name, at in peer.failed.items() if now - at < SHUN}
        usable = [self.by_name[name].member for name in peer.offers.keys() & self.by_name.keys() - shunned]
        peer.offered_for = peer.offered_for + 1 if usable and not peer.direct.answering else 0
        if peer.offered_for > (PATIENCE if peer.dead else 0):
            best = min(
                usable, key=lambda each: (peer.failed.get(each.name, 0), not each.preferred_relay, each.name)
            )
            if relay is None or (
                best.preferred_relay > relay.member.preferred_relay and best.name not in peer.failed
            ):
                self._set_relay(peer, best.name)

    def _set_relay(self, peer: Peer, relay: str) -> None:
        if peer.detour:
            self._retire(peer.detour)
        peer.relay, peer.detour = relay, None
        if relay:
            peer.detour = Probe(peer.member.name, peer.member.identity.tunnel_address(4), eager=True)
            self.schedule.add(peer.detour)

    def _retire(self, probe: Probe) -> None:
        self.schedule.remove(probe)
        self._forget(probe)


def _some(members: list[Member], turn: int) -> list[Member]:
    """Two of them, and the next two at the next turn."""
    return [members[(2 * turn + step) % len(members)] for step in (0, 1)] if members else []
