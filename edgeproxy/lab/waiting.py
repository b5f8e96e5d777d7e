"""Waiting on conditions. Every limit is stretched on a slow machine."""

import time
from collections.abc import Callable
from typing import TypeVar

from edgeproxy.lab.pace import scaled

_T = TypeVar("_T")


def wait_for(condition: Callable[[], _T | None], what: str, seconds: float = 20, every: float = 0.02) -> _T:
    """Return the condition's first true value."""
    deadline = time.monotonic() + scaled(seconds)
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {scaled(seconds):g} s for {what}")
        time.sleep(every)
    return value


def wait_equal(observe: Callable[[], object], expected: object, seconds: float = 20) -> None:
    deadline = time.monotonic() + scaled(seconds)
    while (seen := observe()) != expected:
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {scaled(seconds):g} s for {expected!r}, and last saw {seen!r}")
        time.sleep(0.02)
