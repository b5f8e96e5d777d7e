"""When a relay's tunnel goes, on simulated time."""

import asyncio

import pytest

from edgeproxy.site.tunnel.usage import Timings, Usage


@pytest.mark.looptime
@pytest.mark.parametrize(
    ("frames_until", "flows_until", "asked_at", "gone_at"),
    [
        (0, 0, None, 10),
        (0, 0, 5, 20),
        (3, 0, None, 130),
        (500, 0, None, 730),
        (3, 7200, None, 7210),  # A connection that says nothing for two hours.
    ],
)
async def test_it_stays_while_it_is_asked_for_or_has_frames_or_flows(
    frames_until, flows_until, asked_at, gone_at
):
    loop = asyncio.get_running_loop()
    began = loop.time()

    async def has_flows():
        return loop.time() - began < flows_until

    usage = Usage(lambda: int(min(loop.time() - began, frames_until)), has_flows, Timings())
    if asked_at:
        loop.call_later(asked_at, setattr, usage, "asked_for", True)
    await usage.until_unused()
    assert loop.time() - began == pytest.approx(gone_at)
