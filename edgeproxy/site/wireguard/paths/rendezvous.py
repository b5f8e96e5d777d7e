"""The rendezvous's own part: its paths to the nodes that dial it, and its answers to them. No I/O.

It keeps nothing for a pair of nodes. Its kernel forwards their packets, which only they can decrypt.
"""

from collections.abc import Mapping
from ipaddress import ip_address

from edgeproxy.site.status import FarPeerStatus
from edgeproxy.site.wireguard.identity import Identity
from edgeproxy.site.wireguard.paths.actions import (
    NEVER,
    Reading,
    Say,
    Surroundings,
    Write,
    describe,
    is_over_tls,
)
from edgeproxy.site.wireguard.paths.messages import Absent, Call, Hello, Introduce, Locate, Located
from edgeproxy.site.wireguard.paths.path import Path


class ToClient(Path):
    """The client chooses this path and keeps it alive, and WireGuard follows."""

    def __init__(self, around: Surroundings, peer: Identity, index: int) -> None:
        super().__init__(around, peer)
        self.connected = False
        self._allowed = (f"{self.end}/32", f"{peer.via(index)}/32")
        self._received, self._received_at, self._greet_at = 0, -NEVER, NEVER

    @property
    def due(self) -> float:
        return min(super().due, self._greet_at)

    def start(self, earlier: Reading | None, now: float) -> None:
        lost_session = earlier and earlier.handshake_age == NEVER and not is_over_tls(earlier.endpoint)
        endpoint = earlier.endpoint if earlier and lost_session else None
        self._do(Write(self.peer.public_key, endpoint, self._allowed, 0))
        if endpoint:  # The client would take ten seconds to notice.
            self._greet_at = now
        if earlier:
            self.observe(earlier, now)

    def observe(self, reading: Reading, now: float) -> None:
        super().observe(reading, now)
        if reading.received != self._received:
            self._received, self._received_at = reading.received, now
        has_session = reading.handshake_age != NEVER
        self.connected = has_session and now < self._received_at + self._timings.client_silence
        if has_session and not self.connected:
            # WireGuard refuses a handshake dated before the last, and a node may reboot into the past.
            self._do(Write(self.peer.public_key, None, self._allowed, afresh=True))

    def tick(self, now: float) -> None:
        if now >= self._greet_at:
            self._greet_at = NEVER
            self._do(Say(self.end, Hello()))
        super().tick(now)

    def status(self, now: float) -> FarPeerStatus:
        name, in_use = self.peer.node, self.in_use(now)
        if not (self.connected and self.endpoint):
            return FarPeerStatus(
                name, "none", "it is not connected to this rendezvous", in_use=in_use, reason="absent"
            )
        if is_over_tls(self.endpoint):
            return FarPeerStatus(
                name, "direct", "it dials this rendezvous over TLS", in_use=in_use, reason="over-tls"
            )
        why, endpoint = "it dials this rendezvous", describe(self.endpoint)
        return FarPeerStatus(
            name, "direct", why, "", endpoint, in_use, self.sizes.narrow, reason="rendezvous"
        )


def answers(question: Call | Locate, asker: ToClient, by_number: Mapping[int, Path]) -> list[Say]:
    other = by_number.get(question.number)
    if not isinstance(other, ToClient) or other is asker:
        return [Say(asker.end, Absent(question.number, has_key=False))]
    replies = [] if other.connected else [Say(asker.end, Absent(question.number, has_key=True))]
    if isinstance(question, Call):  # Whatever the last reading says: the node may have connected since.
        caller = asker.peer
        replies.append(
            Say(other.end, Introduce(caller.node, caller.number, caller.public_key, question.afresh))
        )
    elif other.connected and other.endpoint:
        address, port = (b"", 0) if is_over_tls(other.endpoint) else _packed(*other.endpoint)
        replies.append(Say(asker.end, Located(question.number, address, port)))
    return replies


def _packed(address: str, port: int) -> tuple[bytes, int]:
    return ip_address(address).packed, port
