"""Traffic that goes on in the background, and counts what became of it."""

import threading
from collections import Counter

from edgeproxy.lab.waiting import wait_for


class Steady:
    def __init__(self, *probes):
        self.outcomes = [Counter() for _ in probes]
        self._stop = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=pair)
            for pair in zip(probes, self.outcomes, strict=True)
        ]

    def _repeat(self, probe, outcomes):
        while not self._stop.wait(0.002):
            outcomes[probe()] += 1

    def go_on(self):
        """Wait until every probe has run some more."""
        goals = [each.total() + 20 for each in self.outcomes]
        wait_for(
            lambda: all(each.total() >= goal for each, goal in zip(self.outcomes, goals, strict=True)),
            f"traffic {self.outcomes}",
        )

    def seen(self):
        return [set(each) for each in self.outcomes]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()
