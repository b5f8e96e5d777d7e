"""When the cache is written to the disk, on simulated time."""

import asyncio

import pytest

from edgeproxy.dns import message as m
from edgeproxy.dns.cache import STALE_SECONDS, Cache
from edgeproxy.dns.saved_answers import SavedAnswers
from edgeproxy.dns.timings import Timings
from edgeproxy.runtime.problems import Problems
from tests.quick.dns.test_cache import QUESTION, found


class Counting(SavedAnswers):
    """Simulated time would run on while a thread writes."""

    def __init__(self, cache, folder):
        super().__init__(cache, folder, Problems(), Timings())
        self.writes = []

    async def _save(self, flush):
        self._unsaved = False
        self.writes.append(round(asyncio.get_running_loop().time()))


@pytest.mark.looptime
@pytest.mark.parametrize(("names", "writes"), [(1, range(1, 2)), (10**6, range(45, 60))])
async def test_a_day_of_queries_makes_few_writes(tmp_path, names, writes):
    saved = Counting(cache := Cache(), tmp_path)
    task = asyncio.create_task(saved.run())
    for number in range(24 * 30):
        cache.put(m.Question((str(number % names),), m.A), found(300 - number % 7), 0)
        await asyncio.sleep(120)
    task.cancel()
    await asyncio.wait([task])
    assert saved.writes[0] == 5 and len(saved.writes) in writes


def test_an_entry_keeps_its_age_whatever_the_clock_says_after_a_reboot():
    before, after = Cache(), Cache()
    before.put(QUESTION, found(60), 1_000_000)
    after.restore(before.saved(1_000_010), 5)
    assert after.get(QUESTION, 5).stale
    assert after.get(QUESTION, STALE_SECONDS - 10) and not after.get(QUESTION, STALE_SECONDS)
