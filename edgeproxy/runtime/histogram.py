"""A histogram that costs nothing until someone reads it."""

from bisect import bisect_left

BOUNDS = tuple(0.001 * 2**power for power in range(15))  # In seconds; kube-proxy's buckets.


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)  # Not cumulative. The last is above every bound.
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.total += seconds
