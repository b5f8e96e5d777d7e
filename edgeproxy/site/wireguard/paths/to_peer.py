"""The path between two nodes of which neither is a rendezvous. No I/O.

Theory of operation. A path rests where it works without being kept alive: on the LAN for a member of this
node's group, and otherwise on a rendezvous. So an idle peer costs nothing, and a first packet need not wait.

                    traffic, and a search finds an address
          relayed ──────────────────────────────────────────▶ direct
          │   ▲   ◀──────────────────────────────────────────
          └───┘     no answer, or no traffic
    no answer, or that rendezvous is lost: take the next

A path is judged by echoes, and only while it has traffic. A change of path is one write of the endpoint, so
the session and its connections go on, and the peer's WireGuard follows by itself.

Packets that are still on their way through the rendezvous would turn both ends back. So when a path becomes
direct, the peer's relayed packets are *muted* for a moment.

A peer knows only the nodes that it wants and those that have *called* it. A call goes by a rendezvous, and is
repeated until the peer is heard. It is the called node that begins the handshake, since only it knows when
both have the keys, and two handshakes that cross spoil each other.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from edgeproxy.site.status import FarPeerStatus, Reason
from edgeproxy.site.wireguard.identity import Identity
from edgeproxy.site.wireguard.paths.actions import (
    NEVER,
    NODE_PORT,
    Echo,
    Reading,
    Say,
    Surroundings,
    Write,
    describe,
)
from edgeproxy.site.wireguard.paths.messages import Absent, Call, Endpoint, Hello, Located, Message
from edgeproxy.site.wireguard.paths.path import Path, doubled
from edgeproxy.site.wireguard.paths.search import Search
from edgeproxy.site.wireguard.paths.to_rendezvous import ToRendezvous

_NOT_SOUGHT: tuple[Reason, str] = ("idle", "a direct path is sought only while there is traffic")
_OVER_TLS: tuple[Reason, str] = ("over-tls", "this node's site blocks UDP")


class ToPeer(Path):
    """`links` has the paths to the rendezvous, by index. `addresses` gives those on the peer's Node."""

    def __init__(
        self,
        around: Surroundings,
        peer: Identity,
        links: Mapping[int, ToRendezvous],
        count: int,
        addresses: Callable[[str], Iterable[str]],
    ) -> None:
        super().__init__(around, peer)
        self.lan: Endpoint | None = None
        self.vias = tuple((peer.via(index), NODE_PORT) for index in range(count))
        self.muted_until = NEVER
        self.heard_at = -NEVER
        self._links, self._addresses = links, addresses
        self._next_echo = self._gives_up_at = self._next_call = self._greet_at = self._confirm_at = NEVER
        self._echoed_at = self._called_at = self._renewed_at = self._next_search = -NEVER
        self._calls = self._failures = self._lost_directs = 0
        self._has_session = self._sized = False
        self._why_relayed, self._why_absent = _NOT_SOUGHT, ""

    @property
    def relay(self) -> int | None:
        """The index of the rendezvous that carries it."""
        return self.vias.index(self.endpoint) if self.endpoint in self.vias else None

    @property
    def due(self) -> float:
        parks_at = self.traffic_at + self._timings.idle if self._is_punched else NEVER
        timers = (self._next_echo, self._gives_up_at, self._next_call, self._greet_at, self._confirm_at)
        return min(super().due, parks_at, self.muted_until, *timers)

    @property
    def _is_punched(self) -> bool:
        return self.endpoint != self.lan and self.relay is None

    @property
    def _is_over_tls(self) -> bool:
        return any(link.over_tls for link in self._links.values() if link.index == self.relay)

    def start(self, earlier: Reading | None, now: float) -> None:
        self._do(Write(self.peer.public_key, allowed=(f"{self.end}/32",), keepalive=0))
        if not (earlier and earlier.endpoint):
            self._point(self._resting_places()[0])
            self._greet_at, self._next_call = (now, NEVER) if self.lan else (NEVER, now)
            return
        # An earlier agent or device may have had traffic here a moment ago.
        self.endpoint, self._has_session = earlier.endpoint, earlier.handshake_age != NEVER
        if self._is_punched:
            self.traffic_at = now
        if not self._has_session:
            self._point(earlier.endpoint)
            self._greet_at, self._next_call = now, now + self._timings.call

    def set_lan(self, address: str | None, now: float) -> None:
        was_there, lan = self.lan and self.endpoint == self.lan, (address, NODE_PORT) if address else None
        if lan != self.lan:
            self.lan = lan
            if self.endpoint and (was_there or (lan and not self.in_use(now))):
                self._point(self._resting_places()[0])
                self._greet_at = now

    def links_changed(self, now: float) -> None:
        places = self._resting_places()
        if self.relay is not None and self.endpoint not in places:
            self._point(places[0])
            self._gives_up_at = NEVER
            if self._has_session:  # The peer may still reach that rendezvous, and must not use it.
                self._greet_at = now
        if self._calls or self._next_call != NEVER:
            self._calls, self._next_call = min(self._calls, 1), now

    def observe(self, reading: Reading, now: float) -> None:
        super().observe(reading, now)
        self._has_session = reading.handshake_age != NEVER

    def traffic(self, large: bool, now: float) -> None:
        if not self.in_use(now):
            self._failures = 0
            if now > self.heard_at + self._timings.session and self.relay is not None:
                self._calls, self._next_call = 0, now  # It may have forgotten this node.
        super().traffic(large, now)
        self._next_echo = min(self._next_echo, max(now, self._echoed_at + self._timings.echo))

    def answered(self, size: int, now: float) -> None:
        super().answered(size, now)
        self._hear(now)
        self._next_echo, self._gives_up_at, self._failures = NEVER, NEVER, 0
        if not self._sized and self.in_use(now):
            self._sized = True
            self.sizes.check(now)
        if self.relay is not None and self.in_use(now) and not self.search and now >= self._next_search:
            if self._is_over_tls and not self.lan:
                self._why_relayed = _OVER_TLS
            else:
                self._begin_search(now)

    def receive(self, message: Message, now: float) -> None:
        self._hear(now)
        super().receive(message, now)

    def told(self, news: Located | Absent, link: ToRendezvous, now: float) -> None:
        if isinstance(news, Absent):
            lack = "is not connected to" if news.has_key else "has no key that is believed by"
            self._why_absent = f"it {lack} the rendezvous {link.peer.node}"
        elif self.search:
            self.search.located(news.endpoint, now)

    def called(self, index: int, afresh: bool, now: float) -> None:
        crossed = now < self._called_at + self._timings.retry
        if crossed and self._calls and self._around.own.number > self.peer.number:
            return  # The peer acts on this node's call.
        self._calls, self._next_call = 0, NEVER
        afresh = afresh and now >= self._renewed_at + self._timings.handshake
        if afresh:
            self._renewed_at = now
        if afresh or self.relay is not None:
            self._point(self.vias[index], afresh)
        self._greet_at = now

    def tick(self, now: float) -> None:
        if now >= self._gives_up_at:
            self._fail(now)
        if self._is_punched and not self.in_use(now):
            self._point(self._resting_places()[0])
            self._why_relayed, self._greet_at, self._lost_directs = _NOT_SOUGHT, now, 0
        if now >= self._confirm_at:  # A relayed packet that WireGuard had already taken may have undone it.
            self._confirm_at = NEVER
            if self.search and self.search.found:
                self._point(self.search.found)
        if now >= self.muted_until:
            self.muted_until = NEVER
        if now >= self._next_call:
            self._call(now)
        if now >= self._greet_at:
            self._greet_at = NEVER
            self._do(Say(self.end, Hello()))
            self._do(Echo(self.end))
        if now >= self._next_echo:
            self._do(Echo(self.end))
            self._gives_up_at = min(self._gives_up_at, now + self._timings.silence)
            self._echoed_at, self._next_echo = now, now + self._timings.retry
        super().tick(now)

    def _hear(self, now: float) -> None:
        self.heard_at, self._has_session, self._why_absent = now, True, ""
        self._calls, self._next_call = 0, NEVER

    def _call(self, now: float) -> None:
        timings, links = self._timings, [link for link in self._links.values() if link.up]
        if not links:
            self._calls, self._next_call = self._calls or 1, NEVER  # Until `links_changed`.
            return
        links.sort(key=lambda link: link.index != self.relay)
        in_use = self.in_use(now)
        # While there is traffic, a handshake of this node's own is under way, and may well succeed.
        afresh = bool(self._calls or self._failures) or not (in_use or self._has_session)
        link = links[0 if self._failures else self._calls % len(links)]
        self._do(Say(link.end, Call(self.peer.number, afresh)))
        pause = doubled(timings.call, self._calls, timings.silence if in_use else timings.max_call)
        self._calls, self._called_at, self._next_call = self._calls + 1, now, now + pause

    def _fail(self, now: float) -> None:
        places, relay = self._resting_places(), self.relay
        self._gives_up_at, self._next_echo = NEVER, now if self.in_use(now) else NEVER
        if relay is None and self.endpoint:
            self._why_relayed = (
                "direct-lost",
                f"the direct path to {describe(self.endpoint)} stopped answering",
            )
            self._next_search = now + doubled(
                self._timings.silence, self._lost_directs, self._timings.max_search_again
            )
            self._lost_directs += 1
        if self.endpoint not in places:
            self._point(places[0])
            return
        self._failures += 1
        place = places[(places.index(self.endpoint) + 1) % len(places)]
        self._point(place, afresh=place == self.lan)
        if place != self.lan:
            self._next_call = now + (self._timings.call if relay is None else 0)

    def _resting_places(self) -> list[Endpoint]:
        """The best first. There is always one."""
        spread = self._around.own.number ^ self.peer.number  # Both ends prefer the same rendezvous.
        links = [link for link in self._links.values() if link.up]
        links.sort(key=lambda link: (link.over_tls, (link.index + spread) % len(self.vias)))
        places = [*filter(None, [self.lan]), *(self.vias[link.index] for link in links)]
        return places or [self.vias[self.relay or 0]]

    def _point(self, endpoint: Endpoint, afresh: bool = False) -> None:
        if endpoint != self.endpoint:
            self.sizes.path_changed()
        if endpoint in self.vias:
            self.muted_until = self._confirm_at = NEVER
        self.endpoint, self._has_session = endpoint, self._has_session and not afresh
        self._do(Write(self.peer.public_key, endpoint, (f"{self.end}/32",) if afresh else None, None, afresh))

    def _begin_search(self, now: float) -> None:
        given = [*filter(None, [self.lan]), *((each, NODE_PORT) for each in self._addresses(self.peer.node))]
        links = sorted(self._links.values(), key=lambda link: (not link.up, link.index != self.relay))
        self._search_among(given, links[0].end if links and links[0].up else None, now)
        if self._why_relayed == _NOT_SOUGHT:
            self._why_relayed = ("punching", "a direct path is being sought")

    def _found(self, endpoint: Endpoint, now: float) -> None:
        self._point(endpoint)
        self.traffic_at = max(self.traffic_at, now - self._timings.idle + self._timings.search)
        self.muted_until, self._confirm_at = now + self._timings.mute, now + self._timings.mute / 10
        self._next_echo, self._why_relayed = now, ("direct-lost", "the peer has gone back to the rendezvous")

    def _not_found(self, search: Search, now: float) -> None:
        self._next_search = now + self._search_pause()
        if self._is_over_tls:
            self._why_relayed = _OVER_TLS
        elif search.peer_is_on_tls:
            self._why_relayed = ("over-tls", "its site blocks UDP")
        elif not search.peer_took_part:
            self._why_relayed = ("punch-failed", "its agent took no part in the search for a direct path")
        else:
            self._why_relayed = (
                "punch-failed",
                "no probe got through: a NAT picks random ports, or a firewall is in the way",
            )

    def status(self, now: float) -> FarPeerStatus:
        link = None if self.relay is None else self._links.get(self.relay)
        status = partial(FarPeerStatus, self.peer.node, in_use=self.in_use(now), mtu=self.sizes.narrow)
        if self.relay is not None and not (link and link.up):
            return status("none", "this node reaches no rendezvous", reason="no-rendezvous")
        if self._why_absent and (self._calls > 1 or self._failures or not self._has_session):
            return status("none", self._why_absent, reason="absent")
        if self._failures or not self._has_session:
            why = "it has stopped answering" if self.heard_at > -NEVER else "it has not answered"
            return status("none", why, reason="silent")
        if link:
            return status("relayed", self._why_relayed[1], link.peer.node, reason=self._why_relayed[0])
        assert self.endpoint
        if self.endpoint == self.lan:
            return status("direct", "it is in this node's group", "", describe(self.endpoint), reason="lan")
        return status("direct", "probes got through both ways", "", describe(self.endpoint), reason="punched")
