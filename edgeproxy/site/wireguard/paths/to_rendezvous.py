"""A node's path to one rendezvous. No I/O.

Theory of operation. It is the only path that is kept alive, by echoes that the rendezvous's kernel answers.

    up ── no answer for a while ──▶ dialling ── any answer ──▶ up

A *way* is one of the rendezvous's addresses, over UDP or over TLS. Dialling tries the way that worked last,
and between its turns each of the others. Every turn makes the entry afresh, since a rendezvous that has
restarted has lost the session, and has the host name looked up again.

Over TLS, a search on the side tries UDP again.
"""

from collections.abc import Sequence
from typing import NamedTuple

from edgeproxy.site.status import FarPeerStatus, Reason, RendezvousStatus
from edgeproxy.site.wireguard.identity import Identity, via_range
from edgeproxy.site.wireguard.paths.actions import (
    NEVER,
    Echo,
    Reading,
    Resolve,
    Say,
    Surroundings,
    UseTls,
    Write,
    describe,
    is_over_tls,
)
from edgeproxy.site.wireguard.paths.messages import Endpoint, Hello
from edgeproxy.site.wireguard.paths.path import Path
from edgeproxy.site.wireguard.paths.search import Search

_DEVICE_KEEPALIVE = 25  # It holds the NAT open while no agent runs, and sends nothing while one does.
OVER_TLS = ("127.0.0.1", 0)  # In a write, it stands for the TLS client that `UseTls` has just started.


class Way(NamedTuple):
    address: str
    tls: bool


class ToRendezvous(Path):
    """`relays` is false on a node that is a rendezvous itself, and so has no use for another's help."""

    def __init__(self, around: Surroundings, peer: Identity, index: int, port: int, relays: bool) -> None:
        super().__init__(around, peer)
        self.index, self.up = index, False
        self._port, self._allowed = port, (f"{self.end}/32", *[via_range(index)] * relays)
        self._addresses: Sequence[str] = ()
        self._way: Way | None = None
        self._last_good: Way | None = None
        self._turns, self._udp_blocked, self._was_up = 0, False, False
        self._next_echo = self._gives_up_at = self._next_search = NEVER
        self._unanswered = False

    @property
    def due(self) -> float:
        return min(super().due, self._next_echo, self._gives_up_at, self._next_search)

    @property
    def over_tls(self) -> bool:
        return is_over_tls(self.endpoint)

    def start(self, earlier: Reading | None, addresses: Sequence[str], now: float) -> None:
        self._addresses = addresses
        self._do(Write(self.peer.public_key, allowed=self._allowed))
        if earlier and earlier.endpoint and addresses:
            over_tls, address = is_over_tls(earlier.endpoint), earlier.endpoint[0]
            self._last_good = Way(address if address in addresses else addresses[0], over_tls)
            if earlier.handshake_age < self._timings.session:  # It may be carrying traffic.
                self._take(self._last_good, afresh=False)
                self._next_echo, self._gives_up_at = now, now + self._timings.silence
                return
        self._gives_up_at = now

    def resolved(self, addresses: Sequence[str], now: float) -> None:
        is_news, self._addresses = set(addresses) != set(self._addresses), addresses
        if is_news and not self.up:
            self._turns, self._gives_up_at = 0, now

    def nudge(self, now: float) -> None:
        """Something has changed that the rendezvous learns of only from this node's next packet."""
        self._next_echo = min(self._next_echo, now)

    def answered(self, size: int, now: float) -> None:
        super().answered(size, now)
        if not self.up:
            self.up = self._was_up = True
            self._last_good, self._turns = self._way, 0
            self._do(Say(self.end, Hello()))  # Its agent then looks at its device.
            self.sizes.path_changed()
            self.sizes.check(now)
            self._next_search = now + self._timings.retry
        keepalive = self._timings.keepalive_over_tls if self.over_tls else self._timings.keepalive
        self._unanswered, self._next_echo, self._gives_up_at = False, now + keepalive, NEVER

    def observe(self, reading: Reading, now: float) -> None:
        was_over_tls, self.endpoint = self.over_tls, reading.endpoint or self.endpoint
        if self.over_tls and not was_over_tls:
            self._next_search = now

    def tick(self, now: float) -> None:
        if now >= self._gives_up_at:
            self._dial(now)
        if now >= self._next_echo:
            self._do(Echo(self.end))
            if self.up and not self._unanswered:
                self._unanswered, self._gives_up_at = True, now + self._timings.silence
            self._next_echo = now + (self._timings.retry if self._turns < 2 else self._timings.echo)
        if now >= self._next_search:
            self._next_search = NEVER
            if self.up and self.over_tls and not self.search:
                self._begin_search(now)
        super().tick(now)

    def _dial(self, now: float) -> None:
        self.up, self.search, silence = False, None, self._timings.silence
        self._do(Resolve(self.index))
        ways = [Way(address, tls) for tls in (False, True) for address in self._addresses]
        if not ways:
            self._next_echo, self._gives_up_at = NEVER, now + silence
            return
        first = self._last_good if self._last_good in ways else ways[0]
        assert first
        others = [way for way in ways if way != first]
        turn, self._turns = self._turns, self._turns + 1
        way = others[(turn // 2 - 1) % len(others)] if turn and not turn % 2 else first
        self._take(way, afresh=True)
        # The first turn is short, as one lost handshake would cost 5 s. TLS needs three more round trips.
        patience = (2 if turn > 1 else 1) if way.tls else (0.75 if turn else 0.25)
        self._next_echo, self._gives_up_at = now, now + patience * silence

    def _take(self, way: Way, afresh: bool) -> None:
        self._way, self.endpoint = way, OVER_TLS if way.tls else (way.address, self._port)
        self._do(UseTls(self.index, way.address if way.tls else None))
        self._do(Write(self.peer.public_key, self.endpoint, self._allowed, _DEVICE_KEEPALIVE, afresh))
        self._udp_blocked &= way.tls

    def _begin_search(self, now: float) -> None:
        self._search_among(((address, self._port) for address in self._addresses), None, now)

    def _found(self, endpoint: Endpoint, now: float) -> None:
        if self.over_tls and endpoint[0] in self._addresses:
            self._last_good = Way(endpoint[0], tls=False)
            self._take(self._last_good, afresh=False)
            self.sizes.path_changed()
            self.sizes.check(now)
            self.nudge(now)

    def _not_found(self, search: Search, now: float) -> None:
        self._udp_blocked, self._next_search = self.over_tls, now + self._search_pause()

    def report(self, host: str) -> RendezvousStatus:
        name, port = self.peer.node, self._port
        if not self._way:
            return RendezvousStatus(name, "", "none", f"the name {host} has no address", "unresolved")
        address = describe((self._way.address, port))
        if not self.up and self._turns > 3:
            why = f"{host} answers on neither UDP nor TCP port {port}, or does not have this node's key"
            return RendezvousStatus(name, address, "none", why, "silent")
        if not self.up:
            why = "it has stopped answering" if self._was_up else "it has not answered yet"
            return RendezvousStatus(name, address, "none", why, "starting")
        if not self.over_tls:
            return RendezvousStatus(name, address, "udp", "it answers on UDP", mtu=self.sizes.narrow)
        why = f"UDP port {port} of {host} does not answer, and TCP does"
        return RendezvousStatus(name, address, "tls", why, "", self._udp_blocked, self.sizes.narrow)

    def status(self, now: float) -> FarPeerStatus:
        report = self.report(self._way.address if self._way else self.peer.node)
        if not self.up:
            why = f"it is a rendezvous, and {report.why}" if self._way else "its host name has no address"
            return FarPeerStatus(report.name, "none", why, in_use=self.in_use(now), reason="silent")
        why = "it is a rendezvous" + (", reached over TLS because UDP does not answer" * self.over_tls)
        reason: Reason = "over-tls" if self.over_tls else "rendezvous"
        return FarPeerStatus(
            report.name, "direct", why, "", report.address, self.in_use(now), report.mtu, reason=reason
        )
