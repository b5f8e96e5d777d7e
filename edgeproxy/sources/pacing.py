"""Long jobs share the event loop with DNS, so they step aside often."""

import asyncio
import time

_TURN_SECONDS = 0.001  # Several jobs may each take a turn in one pass of the loop.


class Pacer:
    def __init__(self) -> None:
        self._due = time.monotonic() + _TURN_SECONDS

    async def step(self) -> None:
        """Call it between small pieces of work."""
        if time.monotonic() > self._due:
            await asyncio.sleep(0)
            self._due = time.monotonic() + _TURN_SECONDS
