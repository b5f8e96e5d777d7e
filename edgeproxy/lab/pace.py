"""The lab's time limits are written for a fast, idle machine. This stretches them for any other."""

import math
import os
import time

from edgeproxy.runtime.errors import FatalError

VARIABLE = "LAB_SLOWDOWN"

_ROUNDS_A_SECOND = 7000  # Of the work in `measure`, on a server's idle core.
_SAMPLE_SECONDS = 0.3  # Three periods of a cgroup's CPU quota.
_MAX_SLOWDOWN = 100


def measure() -> int:
    """How many times slower this machine is. It goes by the wall clock, so that other load counts too."""
    began, rounds = time.monotonic(), 0
    while (elapsed := time.monotonic() - began) < _SAMPLE_SECONDS or not rounds:
        sorted(map(str, range(1000)))
        rounds += 1
    return min(max(1, int(_ROUNDS_A_SECOND * elapsed / rounds)), _MAX_SLOWDOWN)


def slowdown() -> float:
    """The sandbox sets it from `measure`, unless the user has."""
    text = os.environ.get(VARIABLE) or "1"
    if not (text.replace(".", "", 1).isdecimal() and 1 <= float(text) <= _MAX_SLOWDOWN):
        raise FatalError(f"{VARIABLE} must be a number from 1 to {_MAX_SLOWDOWN}, not {text!r}")
    return float(text)


def scaled(seconds: float) -> float:
    return seconds * slowdown()


def scaled_for_reply(seconds: float) -> float:
    """Stretched less: one reply takes little work, and every lost or dropped packet is waited for in full."""
    return seconds * math.sqrt(slowdown())
