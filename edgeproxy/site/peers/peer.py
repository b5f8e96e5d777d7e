"""What is known of one other member of the group. No I/O."""

from msgspec import Struct

from edgeproxy.scope.findings import MemberState, Origin
from edgeproxy.site.members import Member
from edgeproxy.site.probes import Probe

_MAX_ROUTERS = 16


class Pods(Struct):
    """What a peer's pods have said since its own address fell silent."""

    any_pod: Probe  # Stands for all its pods: an answer from any counts. It starts out dead.
    ticks: int = 0  # Since the address fell silent.
    asked: bool = False  # Whether the peer has any pods to ask.

    @property
    def vouch(self) -> bool:
        """They answer, so the peer is alive and needs no relay."""
        return not self.any_pod.dead


class Peer:
    def __init__(self, member: Member) -> None:
        self.member = member
        self.dead = False  # No path to it works.
        self.direct = Probe(member.name, member.address)
        self.forget_pods()
        self.relay = ""
        self.relay_since = 0  # The tick at which it was chosen.
        self.relayed: Probe | None = None  # Echoes through the relay, which test the path that flows take.
        self.offers: dict[str, int] = {}  # By relay, the tick of its last offer.
        self.failed: dict[str, int] = {}  # By relay, the tick at which it failed its trial.
        self.offered_for = 0  # Ticks in a row with an offer and no direct answer.
        self.its_relay = ("", 0)  # The relay that it uses to reach this node, and until which tick.
        self.asked_at = 0  # The last tick in which other members were asked about it.
        self.times_asked = 0

    def forget_pods(self) -> None:
        self.pods = Pods(Probe(self.member.name, "", answered=True, dead=True, rise=1))

    @property
    def slack(self) -> int:
        return max((self.relayed or self.direct).slack, self.pods.any_pod.slack)

    @property
    def answering(self) -> bool:
        return (self.relayed or self.direct).answering or (self.pods.vouch and self.pods.any_pod.answering)

    @property
    def heard(self) -> bool:
        """Its address has answered at some time, or its pods answer now."""
        return self.direct.answered or self.pods.vouch

    @property
    def routers(self) -> int:
        """How many lie on its way here. A kernel's echoes start from a TTL of 64, 128 or 255."""
        ttl = self.direct.ttl
        return next((start - ttl for start in (64, 128, 255) if 0 <= start - ttl <= _MAX_ROUTERS), 0)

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
        direct = self.direct
        return not (self.dead or self.answering) and (
            direct.answered or direct.dead or direct.failed_lookups > 0
        )

    @property
    def state(self) -> tuple[MemberState, Origin]:
        state = MemberState(
            "dead" if self.dead else "alive" if self.heard or self.relay else "unknown",
            self.relay,
            self.known_by_pods,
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
