"""Whether the store is current, and since when it has not been."""

import time
from collections.abc import Callable


class Freshness:
    """Times are monotonic, so a step of the wall clock changes nothing."""

    def __init__(self) -> None:
        self.current = False
        self.from_cache = False
        self.reconnected_at: float | None = None
        self.on_lost: Callable[[], None] = lambda: None
        self._current_until: float | None = None
        self._in_outage = False

    @property
    def age_seconds(self) -> float | None:
        if self.current:
            return 0.0
        return None if self._current_until is None else time.monotonic() - self._current_until

    def loaded(self, age_seconds: float) -> None:
        self.from_cache = self._in_outage = True
        self._current_until = time.monotonic() - age_seconds

    def heard(self) -> None:
        """The source answers. Call it before what it says reaches the store."""
        if self._in_outage:
            self._in_outage, self.reconnected_at = False, time.monotonic()

    def caught_up(self) -> None:
        self.current, self.from_cache = True, False

    def fell_behind(self) -> None:
        if self.current:
            self.current, self._current_until = False, time.monotonic()
            self.on_lost()

    def link_lost(self) -> None:
        self.fell_behind()
        self._in_outage = self._current_until is not None
