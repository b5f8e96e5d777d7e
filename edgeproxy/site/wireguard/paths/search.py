"""One search for a direct path, made on the side while traffic keeps to the path that works. No I/O.

Theory of operation. Both nodes do the same, and the second begins when it gets the first one's offer.

    locating   It asks a rendezvous where the peer's packets come from.
    offering   It sends a probe there with too few hops to arrive, which opens its own NAT. Then it offers
               the peer a nonce, inside the tunnel.
    probing    With the peer's offer, it pings each candidate address. It answers a ping to wherever that
               came from, which gets past random ports on one side if the other is reachable.
    found      A pong shows that an address works both ways. It still answers pings until its time is up.

No ping is sent before the peer's NAT is open. A router that takes unasked packets would note the ping as a
flow of its own, and then give the peer's packets another port.
"""

from collections.abc import Iterable

from edgeproxy.site.wireguard.identity import Identity
from edgeproxy.site.wireguard.paths.actions import Say, SendProbe, Surroundings, is_outside
from edgeproxy.site.wireguard.paths.messages import NONCE_BYTES, Endpoint, Kind, Locate, Offer, Probe

MAX_GIVEN, MAX_CANDIDATES = 5, 8
_MAX_PONGS, _MAX_NONCES = 64, 3  # So that no peer can have this node send without end.
_OPENING_HOPS = (2, 3, 4)  # Two get past the site's router, and later searches allow for more NATs than one.


class Search:
    """`rendezvous` is the end address of the one to ask, or None if the candidates are all there is."""

    def __init__(
        self,
        around: Surroundings,
        peer: Identity,
        candidates: Iterable[Endpoint],
        rendezvous: str | None,
        attempt: int,
        now: float,
    ) -> None:
        self.ends_at, self._next_try = now + around.timings.search, now
        self.found: Endpoint | None = None
        self.peer_is_on_tls = False
        self._around, self._peer, self._asking = around, peer, rendezvous
        self._candidates = [each for each in dict.fromkeys(candidates) if is_outside(each)][:MAX_GIVEN]
        self._hops = _OPENING_HOPS[attempt % len(_OPENING_HOPS)]
        self._nonce, self._theirs = around.random(NONCE_BYTES), b""
        self._peer_has_ours, self._owes_offer, self._pongs = False, False, 0
        self._early_ping: Endpoint | None = None
        self._nonces = 0

    @property
    def due(self) -> float:
        return min(self._next_try, self.ends_at)

    @property
    def peer_took_part(self) -> bool:
        return bool(self._theirs)

    def located(self, endpoint: Endpoint | None, now: float) -> None:
        if self._asking:
            self._asking, self._next_try, self.peer_is_on_tls = None, now, endpoint is None
            self._consider(endpoint)

    def offered(self, offer: Offer, now: float) -> None:
        self._peer_has_ours = offer.has_yours
        self._owes_offer |= not offer.has_yours
        if offer.nonce != self._theirs and self._nonces < _MAX_NONCES:
            self._nonces += 1
            self._theirs, self._owes_offer, self._next_try = offer.nonce, True, now
            if self._early_ping:
                self._send(Kind.PONG, self._early_ping)

    def probed(self, probe: Probe, source: Endpoint) -> None:
        if probe.nonce != self._nonce or not is_outside(source):
            return
        if probe.kind is Kind.PONG:
            self.found = self.found or source
            return
        is_new = self._consider(source)
        if not self._theirs:
            self._early_ping = source  # It has overtaken the offer.
        elif self._pongs < _MAX_PONGS:
            self._pongs += 1
            self._send(Kind.PONG, source)
            if is_new and not self.found:
                self._send(Kind.PING, source)

    def tick(self, now: float) -> None:
        if now < self._next_try:
            return
        do, self._next_try = self._around.do, now + self._around.timings.retry
        if self._asking:
            do(Say(self._asking, Locate(self._peer.number)))
            return
        for candidate in () if self.found else self._candidates:
            if self._theirs:
                self._send(Kind.PING, candidate)
            else:
                do(SendProbe(candidate, Probe(Kind.OPEN, self._around.own.number).pack(), self._hops))
        if self._owes_offer or not self._peer_has_ours:
            self._owes_offer = False
            do(Say(self._peer.end, Offer(self._nonce, bool(self._theirs))))

    def _consider(self, endpoint: Endpoint | None) -> bool:
        has_room = len(self._candidates) < MAX_CANDIDATES
        if endpoint and has_room and endpoint not in self._candidates and is_outside(endpoint):
            self._candidates.append(endpoint)
            return True
        return False

    def _send(self, kind: Kind, to: Endpoint) -> None:
        self._around.do(SendProbe(to, Probe(kind, self._around.own.number, self._theirs).pack()))
