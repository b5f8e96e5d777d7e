"""Finds out that a group slice has been left behind, as it is when pods move while the hub is down. No I/O.

Theory of operation. A quiet hub and a dead one look the same, and a heartbeat would cost every uplink. But
the site's probes notice when a listed pod no longer answers.

    trusted     No ready endpoint has begun to fail since the slice last changed.
    suspected   One has, and the hub has not said so. The originals are asked, and again at growing intervals.
    stale       They lack an endpoint that the slice has. They are used until it changes, or agrees with them.
"""

from collections.abc import Iterable

from edgeproxy.cluster.records import EndpointSlice

_GROWTH = 6


def _ready(slices: Iterable[EndpointSlice]) -> set[tuple[str, str]]:
    return {(each.node, each.address) for owner in slices for each in owner.endpoints if each.ready}


class Staleness:
    def __init__(self, first_pause: float, stale: bool = False) -> None:
        self.stale = stale
        self.check_at: float | None = None
        self._first_pause = self._pause = first_pause
        self._parts: tuple[EndpointSlice, ...] | None = None
        self._known: set[tuple[str, str]] = set()  # The failing endpoints, when they were last looked at.

    def observe(self, parts: tuple[EndpointSlice, ...], failing: set[tuple[str, str]], now: float) -> None:
        """`failing` has the node and address of each endpoint that fails its probes."""
        failing = failing and failing & _ready(parts)
        if self._parts is not None and parts != self._parts:  # The hub is alive.
            self.stale, self.check_at = False, None
        elif not failing:
            self.check_at = None
        elif failing - self._known:
            self._pause = self._first_pause
            self.check_at = min(now + self._pause, self.check_at or float("inf"))
        self._parts, self._known = parts, failing

    def is_due(self, now: float) -> bool:
        return self.check_at is not None and now >= self.check_at

    def compare(self, originals: Iterable[EndpointSlice], now: float) -> None:
        """Call it whenever the originals are at hand."""
        if self.stale or self.is_due(now):
            self.stale = not _ready(self._parts or ()) <= _ready(originals)
        if self.is_due(now):
            self._pause *= _GROWTH
            self.check_at = now + self._pause
