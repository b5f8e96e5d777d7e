"""Keeps a member whose fault comes and goes from taking an address back each time. No I/O."""

from edgeproxy.site.gateway.timings import Timings


class Damping:
    """For one address. One fault is forgiven at once. Each that soon follows doubles the wait after it."""

    def __init__(self, timings: Timings) -> None:
        self.until = float("-inf")  # When the member is trusted again, once the fault is over.
        self._timings, self._faulty, self._wait = timings, False, 0.0

    def distrusts(self, faulty: bool, now: float) -> bool:
        timings = self._timings
        if faulty and not self._faulty:
            is_repeat = now < self.until + timings.forget
            self._wait = min(max(2 * self._wait, timings.distrust), timings.max_distrust) if is_repeat else 0
        if faulty or self._faulty:
            self.until = now + self._wait
        self._faulty = faulty
        return faulty or now < self.until
