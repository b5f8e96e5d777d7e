"""The holder on simulated time. The test plays keepalived, the kernel and the LAN."""

import asyncio
import errno
from contextlib import suppress

import pytest

from edgeproxy.host.facts import Link
from edgeproxy.host.links import FOR_EVER
from edgeproxy.runtime.problems import Problems
from edgeproxy.runtime.tasks import Wakeup
from edgeproxy.site.gateway.damping import Damping
from edgeproxy.site.gateway.election import Election, Router
from edgeproxy.site.gateway.holder import Holder, Wanted
from edgeproxy.site.gateway.timings import Timings

pytestmark = pytest.mark.looptime

ADDRESS, LINK, TIMINGS = "192.0.2.10", Link("eth0", 2), Timings()
ELECTION = Election("eth0", "192.0.2.1", ("192.0.2.2",), (Router(ADDRESS, 11, 200),))


def now():
    return asyncio.get_running_loop().time()


class Node:
    def __init__(self):
        self.wanted = Wanted(ELECTION, {ADDRESS: LINK}, {ADDRESS: False}, contested=True)
        self.expires, self.announced, self.questions = 0, 0, 0
        self.another_answers = self.refuses = False
        self.started, self.problems, self.wakeup = [], Problems(), Wakeup()
        self.holder = Holder(self.problems, TIMINGS, self.wakeup, self, self.start_keepalived)

    @property
    def holds(self):
        return now() < self.expires

    @property
    def keepalived(self):
        return self.started[-1]

    async def run(self, seconds):
        """Return for how long the address was here."""

        async def follow():
            while True:
                await self.wakeup.wait(await self.holder.update(self.wanted))

        task, ticks = asyncio.create_task(follow()), 0
        for _ in range(round(seconds * 10)):
            await asyncio.sleep(0.1)
            ticks += self.holds
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        return ticks / 10

    def start_keepalived(self, election, held, *_):
        self.started.append(Keepalived(election, ADDRESS in held))
        return self.keepalived

    def tidy(self, links):
        return {ADDRESS: LINK.index} if self.holds else {}

    def hold(self, address, link, lease, announce):
        if self.refuses:
            raise OSError(errno.ENOBUFS, "No buffer space available")
        self.expires, self.announced = now() + lease, self.announced + announce

    def release(self, address, link):
        self.expires = 0

    def leave(self, links, leases):
        self.expires = now() + leases.get(ADDRESS, 0)
        return lambda: None

    async def answered_elsewhere(self, links):
        self.questions += 1
        await asyncio.sleep(4 * TIMINGS.quick_answer)
        return set(links) if self.another_answers else set()


class Keepalived:
    def __init__(self, election, as_owner):
        self.as_owner, self.won, self.failure, self.running = as_owner, None, "", True
        self.update(election)

    def update(self, election):
        self.priority = election.routers[0].priority

    def has_won(self, address):
        return self.won

    def kill(self):
        self.running = False

    resign = kill


async def standby():
    node = Node()
    await node.run(3)
    return node


async def holding():
    node = await standby()
    node.keepalived.won = True
    await node.run(3)
    return node


@pytest.mark.parametrize(("another_answers", "delay"), [(False, 0.2), (True, 1.6)])
async def test_a_winner_takes_a_free_address_at_once_and_a_held_one_later(another_answers, delay):
    node = await standby()
    assert (node.holds, node.keepalived.priority) == (False, 200)
    node.keepalived.won, node.another_answers = True, another_answers
    assert await node.run(60) == pytest.approx(60 - delay, abs=0.15)
    assert node.keepalived.priority == 201


async def test_a_win_by_lost_adverts_takes_nothing():
    node = await standby()
    node.keepalived.won = node.another_answers = True
    await node.run(1.4)
    assert node.keepalived.priority == 200
    node.keepalived.won = False
    assert (await node.run(5), node.announced) == (0, 0)


async def test_an_address_taken_from_a_holder_that_answers_can_still_go_back():
    node = await standby()
    node.keepalived.won = node.another_answers = True
    await node.run(3)
    assert (node.holds, node.keepalived.priority) == (True, 200)


async def test_a_loser_lets_go_at_once():
    node = await holding()
    node.keepalived.won = False
    assert await node.run(1) == 0


@pytest.mark.parametrize("another_answers", [False, True])
async def test_a_new_keepalived_keeps_the_address_unless_it_has_moved(another_answers):
    node = await holding()
    first, announced = node.keepalived, node.announced
    first.failure, node.another_answers, node.questions = "it ended", another_answers, 0
    await node.run(1)
    assert [each.reason for each in node.problems] == ["KeepalivedFailed"]
    assert not first.running
    assert node.keepalived.as_owner is not another_answers
    assert await node.run(60) == (0 if another_answers else 60), "however long it takes to speak"
    assert node.announced == announced
    assert node.questions < 40


async def test_an_address_that_the_kernel_refuses_is_left_to_the_others():
    node = await standby()
    node.keepalived.won = node.refuses = True
    await node.run(5)
    assert node.keepalived.priority == 20
    assert [each.reason for each in node.problems] == ["AddressFailed"]
    node.refuses = False
    await node.run(3)
    assert (node.holds, node.keepalived.priority, len(node.problems)) == (True, 201, 0)


async def test_a_fault_that_returns_is_not_forgiven_at_once():
    node, priorities = await holding(), []
    for faulty, seconds in ((True, 1), (False, 1), (True, 1), (False, 29), (False, 2)):
        node.wanted = node.wanted._replace(faulty={ADDRESS: faulty})
        assert await node.run(seconds) == seconds, "nobody better has won it"
        priorities.append(node.keepalived.priority)
    assert priorities == [21, 201, 21, 21, 201]


@pytest.mark.parametrize(("period", "returns"), [(4, 1), (40, 2), (120, 30)])
def test_how_often_a_flapping_member_returns_in_an_hour(period, returns):
    damping = Damping(TIMINGS)
    story = "".join("ty"[damping.distrusts(second % period == 0, second)] for second in range(3600))
    assert story.count("yt") == returns


async def test_a_lone_node_holds_for_ever_with_no_keepalived():
    node = Node()
    node.wanted = node.wanted._replace(election=None, contested=False)
    assert await node.run(5) == 5
    assert node.expires > FOR_EVER
    assert not node.started


async def test_keepalived_speaks_on_until_a_slow_successor_is_ready():
    node = await holding()
    node.holder.step_aside()
    await asyncio.sleep(10)
    assert node.holds
    assert node.keepalived.running
    await node.holder.close()
    assert not node.keepalived.running
