"""When the file `ready` appears, on simulated time."""

import asyncio
import math

import pytest

from edgeproxy.runtime import probe_files
from edgeproxy.runtime.config import Config
from edgeproxy.runtime.context import State

pytestmark = pytest.mark.looptime


@pytest.mark.parametrize(
    ("standby_until", "expected"),
    [
        pytest.param(0, 3, id="a first start"),
        pytest.param(math.inf, 13, id="an upgrade"),
        pytest.param(7, 7, id="the old agent leaves early"),
    ],
)
async def test_an_agent_that_is_ready_after_three_seconds(tmp_path, standby_until, expected):
    loop = asyncio.get_running_loop()
    began = loop.time()

    def age():
        return loop.time() - began

    agent = probe_files.Subject(lambda: age() >= 3, lambda: True, lambda: age() < standby_until)
    keeping = asyncio.create_task(probe_files.keep(tmp_path, agent, State(Config("node")).problems))
    await asyncio.sleep(expected - 0.5)
    assert {each.name for each in tmp_path.iterdir()} == {"live"}
    await asyncio.sleep(1)
    assert {each.name for each in tmp_path.iterdir()} == {"live", "ready"}
    keeping.cancel()
