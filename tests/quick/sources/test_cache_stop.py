import asyncio
from concurrent.futures import Future

import pytest

from edgeproxy.sources.cache.keeper import _is_done


@pytest.mark.parametrize("turns", range(4))
async def test_a_stop_is_not_lost_when_a_write_ends_at_the_same_moment(turns):
    """The keeper would run on, and the handover would wait for it for ever."""
    write = Future()
    waiting = asyncio.create_task(_is_done(write, 5))
    await asyncio.sleep(0)
    write.set_result(True)
    for _ in range(turns):
        await asyncio.sleep(0)
    was_running = waiting.cancel()
    await asyncio.wait([waiting])
    assert waiting.cancelled() == was_running
