"""What the paths to all kinds of peer have in common. No I/O.

The endpoint belongs to WireGuard, which moves it to wherever a peer's packets come from. So a machine takes
each reading as the truth, and writes an endpoint only to change the path.
"""

from collections.abc import Iterable

from edgeproxy.site.status import FarPeerStatus
from edgeproxy.site.wireguard.identity import Identity
from edgeproxy.site.wireguard.paths.actions import NEVER, Reading, Surroundings
from edgeproxy.site.wireguard.paths.messages import Endpoint, Message, Offer, Probe
from edgeproxy.site.wireguard.paths.search import Search
from edgeproxy.site.wireguard.paths.sizes import Sizes


class Path:
    def __init__(self, around: Surroundings, peer: Identity) -> None:
        self.peer, self.end = peer, peer.end
        self.endpoint: Endpoint | None = None
        self.search: Search | None = None
        self.sizes = Sizes(around, self.end)
        self.traffic_at = -NEVER
        self._around, self._timings, self._do = around, around.timings, around.do
        self._failed_searches = 0

    @property
    def due(self) -> float:
        """When `tick` has something to do."""
        return min(self.sizes.due, self.search.due if self.search else NEVER)

    def in_use(self, now: float) -> bool:
        return now < self.traffic_at + self._timings.idle

    def observe(self, reading: Reading, now: float) -> None:
        if reading.endpoint and reading.endpoint != self.endpoint:
            self.endpoint = reading.endpoint
            self.sizes.path_changed()

    def traffic(self, large: bool, now: float) -> None:
        self.traffic_at = now
        if large:
            self.sizes.check(now)

    def answered(self, size: int, now: float) -> None:
        """An echo has come back."""
        self.sizes.answered(size)

    def receive(self, message: Message, now: float) -> None:
        if isinstance(message, Offer):
            if not self.search and not message.has_yours:
                self._begin_search(now)
            if self.search:
                self.search.offered(message, now)

    def probed(self, probe: Probe, source: Endpoint, now: float) -> None:
        if self.search:
            earlier = self.search.found
            self.search.probed(probe, source)
            if self.search.found and not earlier:
                self._failed_searches = 0
                self._found(self.search.found, now)

    def tick(self, now: float) -> None:
        self.sizes.tick(now)
        if search := self.search:
            if now < search.ends_at:
                search.tick(now)
            else:
                self.search = None
                if not search.found:
                    self._not_found(search, now)
                    self._failed_searches += 1

    def status(self, now: float) -> FarPeerStatus:
        raise NotImplementedError

    def _begin_search(self, now: float) -> None:
        self._search_among((), None, now)

    def _search_among(self, candidates: Iterable[Endpoint], rendezvous: str | None, now: float) -> None:
        self.search = Search(self._around, self.peer, candidates, rendezvous, self._failed_searches, now)

    def _found(self, endpoint: Endpoint, now: float) -> None:
        pass

    def _not_found(self, search: Search, now: float) -> None:
        pass

    def _search_pause(self) -> float:
        return doubled(self._timings.search_again, self._failed_searches, self._timings.max_search_again)


def doubled(first: float, times: int, most: float) -> float:
    return min(first * (1 << min(times, 32)), most)
