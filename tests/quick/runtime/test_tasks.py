"""No work outlives its owner, however often that is cancelled."""

import asyncio
import threading

import pytest

from edgeproxy.runtime.tasks import in_thread, run_together


@pytest.mark.parametrize("first_cause", ["cancellation", "failure"])
async def test_a_cancellation_during_teardown_still_waits_for_a_write(first_cause):
    began, may_end, fail, order = asyncio.Event(), threading.Event(), asyncio.Event(), []
    loop = asyncio.get_running_loop()

    def write():
        loop.call_soon_threadsafe(began.set)
        may_end.wait(30)
        order.append("written")

    async def owner():
        try:
            await run_together({"inner": run_together({"writer": in_thread(write)}), "other": fail.wait()})
        finally:
            order.append("lock released")

    task = asyncio.create_task(owner())
    await began.wait()
    (task.cancel if first_cause == "cancellation" else fail.set)()
    for _ in range(3):
        for _ in range(20):  # Turns of the loop, for the last cause to reach every task.
            await asyncio.sleep(0)
        task.cancel()
    may_end.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert order == ["written", "lock released"]
