"""Whether an agent that has taken over, and is not ready yet, should give the lead back. No I/O.

Theory of operation

A slow processor is no reason to give up, so the time that has passed decides nothing. The agent looks at
itself many times a second. A look finds it *stalled* if a fault is reported that keeps it from being ready,
or if it is neither computing nor waiting for a write to the kernel. It fails once the stalls add up to the
limit. The sum starts again whenever it has one thing less to wait for.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from edgeproxy.runtime.problems import Problem

# The problems that keep each thing from being ready. Any other is beside the point.
_FAULTS = {"rules": ("RulesFailed",), "DNS": ("DnsPortUnavailable", "AddressFailed", "RulesFailed")}
_BUSY_SHARE = 0.1  # The share of a processor that counts as computing. An idle agent uses far less.
_MAX_STALL_A_LOOK = 1  # Seconds. A longer gap between two looks means that the process was frozen.


class Timings(NamedTuple):
    look: float = 0.02  # Between looks. It is also how soon the agent notices that it is ready.
    stalled: float = 15  # Long enough for many tries at what has failed.
    cpu: float = 300  # Processor time that no start needs, so that an endless loop fails too.


class Probation:
    def __init__(self, timings: Timings, now: float, cpu: float) -> None:
        self._timings, self._now, self._cpu, self._first_cpu = timings, now, cpu, cpu
        self._stalled, self._fewest = 0.0, float("inf")

    def look(
        self, now: float, cpu: float, waiting_for: Sequence[str], problems: Iterable[Problem], writing: bool
    ) -> str:
        """Return why it has failed, or "" if it has not. `cpu` is the process's processor time."""
        timings, reasons = self._timings, {reason for each in waiting_for for reason in _FAULTS.get(each, ())}
        faults = [f"{each.subject}: {each.message}" for each in problems if each.reason in reasons]
        if len(waiting_for) < self._fewest:
            self._stalled, self._fewest = 0, len(waiting_for)
        if faults:
            self._stalled += min(now - self._now, _MAX_STALL_A_LOOK)
        elif not writing and cpu - self._cpu < _BUSY_SHARE * timings.look:
            self._stalled += timings.look  # The real gap may be longer, for want of a processor.
        self._now, self._cpu = now, cpu
        awaited = " and ".join(waiting_for)
        if self._stalled > timings.stalled:
            return "; ".join(faults) or f"it has waited {timings.stalled:g} s for {awaited}, with no progress"
        if cpu - self._first_cpu > timings.cpu:
            return f"it still waits for {awaited} after {timings.cpu:g} s of processor time"
        return ""
