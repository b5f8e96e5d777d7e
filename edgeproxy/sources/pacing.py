"""The event loop's time. Long jobs share the loop with DNS, so they step aside often."""

import asyncio
import time

_TURN_SECONDS = 0.001  # Several jobs may each take a turn in one pass of the loop.


def now() -> float:
    """Monotonic. Tests run the loop on simulated time."""
    return asyncio.get_running_loop().time()


class Pacer:
    def __init__(self) -> None:
        self._due = time.monotonic() + _TURN_SECONDS

    async def step(self) -> None:
        """Call it between small pieces of work."""
        if time.monotonic() > self._due:
            await asyncio.sleep(0)
            self._due = time.monotonic() + _TURN_SECONDS
