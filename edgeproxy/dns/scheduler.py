"""Shares the processor between clients, so that costly queries delay only the client that sends them.

Most queries take microseconds, and are answered at once. But one for the SRV records of 1,000 endpoints takes
milliseconds, and nothing else runs meanwhile. So each query's processor time is measured:

- A client whose query was costly becomes *throttled*: its further work waits in a queue of its own.
- The queues are served one job at a time, starting with the client that has had the least time.
- After each costly job the queues rest for as long as it took. So throttled clients together get at most half
  of the time, and everyone else waits for at most one costly job.
- A client whose queue is empty at its turn is no longer throttled.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from edgeproxy.dns.fair_share import Client
from edgeproxy.dns.timings import Timings

# UDP queries in the queues. TCP needs no limit here: a connection queues one job, and is not read meanwhile.
MAX_QUEUED_PER_CLIENT, MAX_QUEUED = 256, 2048

_JOBS_PER_TURN = 128  # If they are cheap. More than a batch of datagrams, so that a queue can empty.


class _Queue(deque[Callable[[], None]]):
    seconds = 0.0  # Of processor time that its client has had.


class Scheduler:
    def __init__(self, timings: Timings, cpu_clock: Callable[[], float] = time.thread_time) -> None:
        """The clock is not the wall's, or a busy machine would make every query look costly."""
        self.cpu_clock, self.costly = cpu_clock, timings.costly_query
        self.throttled: dict[Client, _Queue] = {}
        self._queued = 0
        self._next_turn: asyncio.TimerHandle | None = None

    def has_room(self, client: Client) -> bool:
        return self._queued < MAX_QUEUED and len(self.throttled[client]) < MAX_QUEUED_PER_CLIENT

    def run(self, client: Client, job: Callable[[], None]) -> None:
        """Now, or in its turn if the client is throttled."""
        if client in self.throttled:
            self.throttled[client].append(job)
            self._queued += 1
        elif (seconds := self._timed(job)) > self.costly:
            self.throttle(client, seconds)

    def throttle(self, client: Client, seconds: float) -> None:
        """For a client that has just had that much time outside the queues."""
        least = min((each.seconds for each in self.throttled.values()), default=0.0)
        self.throttled.setdefault(client, _Queue()).seconds = least + seconds
        if self._next_turn is None:
            self._rest(seconds)

    def _rest(self, seconds: float) -> None:
        self._next_turn = asyncio.get_running_loop().call_later(seconds, self._take_turn)

    def _take_turn(self) -> None:
        seconds = 0.0
        try:
            for _ in range(_JOBS_PER_TURN):
                if seconds > self.costly or not self.throttled:
                    break
                client, queue = min(self.throttled.items(), key=lambda each: each[1].seconds)
                if queue:
                    self._queued -= 1
                    seconds = self._timed(queue.popleft())
                    queue.seconds += seconds
                else:
                    del self.throttled[client]
        finally:  # A job that raises must not strand the others.
            self._next_turn = None
            if self.throttled:
                self._rest(seconds)

    def _timed(self, job: Callable[[], None]) -> float:
        began = self.cpu_clock()
        job()
        return self.cpu_clock() - began
