"""What a controller says of its own work."""

import asyncio

import pytest

from edgeproxy.hub.controllers.work import Controller, Progress
from edgeproxy.hub.kube.client import ApiError


class Slow(Controller):
    name = "slow"
    broken = False

    async def reconcile(self, key):
        await asyncio.sleep(2)
        if self.broken:
            raise ApiError(500, "etcd is full")


@pytest.mark.looptime
async def test_work_is_pending_until_a_pass_that_began_after_it_succeeds():
    controller = Slow(())
    running = asyncio.create_task(controller.run())
    for _ in range(200):  # Never idle, but never behind.
        controller.mark(("a", "b"))
        await asyncio.sleep(0.5)
        assert controller.progress().pending_seconds < 5
    await asyncio.sleep(10)
    done = controller.progress()
    assert done == Progress(done.passes, 0, 0, 0)

    controller.broken = True
    controller.mark(("a", "b"))
    await asyncio.sleep(100)
    stuck = controller.progress()
    assert (stuck.pending, round(stuck.pending_seconds)) == (1, 100) and stuck.failures > 3

    controller.broken = False
    await asyncio.sleep(60)
    assert controller.progress().pending == 0
    running.cancel()
