"""What is known of one other member of the group. No I/O."""

from msgspec import Struct

from edgeproxy.scope.findings import MemberState, Origin
from edgeproxy.site.members import Member
from edgeproxy.site.probes import Probe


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
        self.dead = False  # No path to it works.
        self.direct = Probe(member.name, member.address)
        self.pods = PodAnswers()
        self.relay = ""
        self.relayed: Probe | None = None  # Echoes through the relay, which test the path that flows take.
        self.offers: dict[str, int] = {}  # By relay, the tick of its last offer.
        self.failed: dict[str, int] = {}  # By relay, the tick at which it failed its trial.
        self.offered_for = 0  # Ticks in a row with an offer and no direct answer.
        self.its_relay = ("", 0)  # The relay that it uses to reach this node, and until which tick.
        self.asked_at = 0  # The last tick in which other members were asked about it.
        self.times_asked = 0

    @property
    def answering(self) -> bool:
        return (self.relayed or self.direct).answering or (self.pods.vouch and self.pods.streak > 0)

    @property
    def heard(self) -> bool:
        return self.direct.answered or self.pods.vouch

    @property
    def missed(self) -> bool:
        """This node's own echoes suggest that the direct path is broken."""
        return self.direct.dead or (self.direct.answered and self.direct.misses > 0)

    @property
    def known_by_pods(self) -> bool:
        """Only its pods show that it is alive."""
        return self.direct.dead and self.pods.vouch

    @property
    def in_doubt(self) -> bool:
        """It has fallen silent, and will soon be found dead or be given a relay."""
        return not self.dead and not self.answering and (self.direct.answered or self.direct.dead)

    @property
    def state(self) -> tuple[MemberState, Origin]:
        state = MemberState(
            "dead" if self.dead else "alive" if self.heard or self.relay else "unknown", self.relay
        )
        return state, Origin.EARLIER_AGENT if self.direct.inherited else Origin.PROBES

    @property
    def problem(self) -> tuple[str, str] | None:
        """A reason and a message for the operator."""
        if self.dead:
            return "PeerUnreachable", "it does not answer, so its endpoints are out of use"
        if self.relay:
            message = f"it does not answer directly, so Service traffic goes through {self.relay}"
            return "PeerUnreachable", message
        if self.known_by_pods:
            address = self.member.address
            return "PeerAddressSilent", f"it does not answer at {address}, but its pods do, and stay in use"
        return None

    def next_node(self, now: int) -> str:
        """The relay that its frames go to, or "". Replies need one even before this node has chosen."""
        relay, until = self.its_relay
        return self.relay or (relay if now < until and not self.direct.answering else "")
