"""The standby's part in the handover, whose theory is in `runtime/handover.py`.

It takes only a lock that is free. It never asks for the lead, and never writes beside a leader that hangs. So
it cannot fight an agent of any release. To the others it is a leader that cannot reach its source, from which
any of them may take over. It then answers queries until its successor is ready, and leads again if that dies.
"""

import asyncio
import os

from edgeproxy.runtime import handover_socket
from edgeproxy.runtime.config import CACHE_FILE
from edgeproxy.runtime.handover import Handover
from edgeproxy.runtime.tasks import run_together


class NotNeededError(Exception):
    """Ends the standby's spell awake. The message says why."""


class StandbyHandover(Handover):
    async def run(self) -> None:
        await run_together({"leave": self._leave_when_asked()}, {"handover": super().run()})

    async def _leave_when_asked(self) -> None:
        asked = asyncio.Event()
        self._server.on_leave = asked.set
        await asked.wait()
        if self._lock.descriptor is not None:
            os.dup(self._lock.descriptor)  # It keeps the lock until the process sleeps, after its last write.
        raise NotNeededError("`edgeproxy cleanup` is running")

    async def _stand_by(self) -> None:
        while not self._context.store.synced:  # noqa: ASYNC110
            await asyncio.sleep(self._timings.poll)
        while not self._try_lock():
            if not self._has_led:
                raise NotNeededError("another agent leads")
            answer = await handover_socket.ping(self._folder, True, self._timings.reply)
            if answer and not answer.starting:
                raise NotNeededError("another agent has taken over")
            await asyncio.sleep(self._timings.poll)
        if not (self._folder / CACHE_FILE).exists():  # `cleanup` has had the lock since the cache was read.
            raise NotNeededError("the cache has been removed")
