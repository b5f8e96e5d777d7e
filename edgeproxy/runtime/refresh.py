"""The loop that keeps the view up with the store."""

import asyncio

from edgeproxy.runtime.tasks import Wakeup
from edgeproxy.scope.view import View

_BATCH = 100  # Services between turns of the loop: a few milliseconds, so that DNS stays prompt.


async def keep_fresh(view: View) -> None:
    view.on_dirty = dirty = Wakeup()
    while True:
        while view.refresh(_BATCH):  # noqa: ASYNC110
            await asyncio.sleep(0)
        await dirty.wait()
