"""Agents on simulated time, with real locks and sockets. Only the leader's thread is replaced."""

import asyncio
import socket
from contextlib import suppress

import pytest

from edgeproxy.runtime import handover_socket
from edgeproxy.runtime.config import Config
from edgeproxy.runtime.context import State
from edgeproxy.runtime.handover import Candidate, Handover, Timings
from edgeproxy.runtime.handover_socket import Pulse, Server
from edgeproxy.runtime.tasks import may_write

pytestmark = pytest.mark.looptime

TIMINGS = Timings()


def now():
    return asyncio.get_running_loop().time()


class OnTheLoop(Server):
    clock = staticmethod(now)

    def _start(self, listener):
        self._loop.add_reader(listener.fileno(), self._accept, listener)

    def _stop(self, listener):
        self._loop.remove_reader(listener.fileno())


class Agent:
    """It writes ten times a second, and takes `stop_seconds` over its last write."""

    def __init__(self, node, name, stop_seconds=0, start_seconds=0.5, online=True):
        self.node, self.name = node, name
        self.stop_seconds, self.start_seconds = stop_seconds, start_seconds
        self.listening, self.awake = False, asyncio.Event()
        self.awake.set()
        context = State(Config("node", state_dir=node.folder))
        candidate = Candidate(self.write, self.listen, self.retire, lambda: True, lambda: online)
        self.handover = Handover(context, candidate, TIMINGS, OnTheLoop)
        self.task = asyncio.create_task(self.handover.run())

    async def write(self):
        self.node.terms.append(self.name)
        began = now()
        try:
            while True:
                await self.awake.wait()
                if may_write.get()():
                    self.node.writes.append(self.name)
                await asyncio.sleep(0.1)
                self.handover.on_probation &= now() - began < self.start_seconds
        finally:
            await asyncio.sleep(self.stop_seconds)
            if self.stop_seconds:
                self.node.writes.append(self.name)

    async def listen(self):
        self.listening = True
        try:
            await asyncio.Future()
        finally:
            self.listening = False

    async def retire(self):
        pass

    def freeze(self):
        """A leader acts only when it is called, so it is enough that it takes no call."""
        self.awake.clear()
        self.handover._server._stop(self.handover._server._listener)

    def wake(self):
        self.awake.set()
        self.handover._server._start(self.handover._server._listener)

    async def exit(self):
        self.task.cancel()
        with suppress(asyncio.CancelledError):
            await self.task


class Node:
    def __init__(self, folder):
        self.folder, self.agents, self.terms, self.writes = folder, [], [], []

    def start(self, name, **options):
        self.agents.append(Agent(self, name, **options))
        return self.agents[-1]

    async def upgrade_through(self, names):
        for name in names:
            self.start(name)
            await asyncio.sleep(1)
        return self.agents

    def writers(self):
        """In the order of their writes, each once for as long as no other came between."""
        return "".join(
            name for name, last in zip(self.writes, ["", *self.writes], strict=False) if name != last
        )

    async def listened_for(self, seconds):
        for _ in range(int(seconds * 10)):
            await asyncio.sleep(0.1)
            assert any(agent.listening for agent in self.agents), f"nobody listens at {now():.1f} s"


@pytest.fixture
async def node(tmp_path):
    made = Node(tmp_path)
    yield made
    for agent in made.agents:
        agent.stop_seconds = 0
        agent.task.cancel()
    for outcome in await asyncio.gather(*(each.task for each in made.agents), return_exceptions=True):
        assert isinstance(outcome, asyncio.CancelledError)


async def test_listeners_outlast_a_slow_stop_and_a_slow_start(node):
    old = node.start("a", stop_seconds=70)
    await asyncio.sleep(1)
    new = node.start("b", start_seconds=20)
    await node.listened_for(85)
    assert old.listening
    await node.listened_for(10)
    assert (old.listening, new.listening, node.writers()) == (False, True, "ab")


async def test_listeners_close_last_at_exit(node):
    agent = node.start("a", stop_seconds=25)
    await asyncio.sleep(1)
    agent.task.cancel()
    await node.listened_for(24)
    await asyncio.sleep(2)
    assert agent.task.done()
    assert not agent.listening


async def test_agents_that_start_together_each_become_ready_in_turn(node):
    agents = [node.start(name, start_seconds=3) for name in "abcd"]
    await node.listened_for(12)
    assert sorted(node.writers()) == sorted(node.terms) == list("abcd")
    assert min(node.writes.count(name) for name in "bcd") >= 30
    assert [agent.name for agent in agents if agent.listening] == node.terms[-1:]


async def test_one_standby_stands_in_and_the_woken_leader_waits_for_its_last_write(node):
    a, b, c = await node.upgrade_through("abc")
    a.stop_seconds = b.stop_seconds = 2
    c.freeze()
    await asyncio.sleep(TIMINGS.hung - 0.1)
    assert node.terms == list("abc")
    await asyncio.sleep(20)
    c.wake()
    await asyncio.sleep(10)
    assert node.writers() == "".join(node.terms) in ("abcac", "abcbc")
    assert [agent.listening for agent in node.agents] == [False, False, True]


async def test_a_leader_starts_afresh_even_if_the_stand_in_has_gone_before_its_loop_turns(node):
    _, new = await node.upgrade_through("ab")
    new.freeze()
    await asyncio.sleep(10)
    server = new.handover._server
    called, server._called = server._called, lambda: None
    server._start(server._listener)
    await asyncio.sleep(2)
    server._called = called
    await asyncio.sleep(1)
    assert node.terms == list("abab")


async def test_a_leader_that_is_only_slow_is_left_alone_in_the_end(node):
    _, new = await node.upgrade_through("ab")
    for _ in range(6):
        new.freeze()
        await asyncio.sleep(10)
        assert node.agents[0].listening
        new.wake()
        await asyncio.sleep(1)
    assert node.writers() == "ababab"


async def test_the_standby_and_not_a_waiting_candidate_follows_a_leader_that_exits(node):
    _, new = await node.upgrade_through("ab")
    for delay in range(5):  # So that some candidate is sure to look before the standby does.
        await asyncio.sleep(0.01)
        node.start(str(delay), online=False)
    await asyncio.sleep(1)
    await new.exit()
    await asyncio.sleep(5)
    assert node.writers() == "aba"


async def test_the_woken_leader_waits_for_a_release_that_stood_in(node):
    (leader,) = await node.upgrade_through("a")

    async def ping_as_the_release():
        with handover_socket._call(node.folder, b"ping") as call:
            await asyncio.sleep(0.05)
            assert call.recv(16) == b"online"

    await ping_as_the_release()
    leader.freeze()
    await asyncio.sleep(6)
    node.writes.clear()
    leader.wake()
    await ping_as_the_release()
    await asyncio.sleep(1.5)  # It is stopping.
    assert not node.writes
    await ping_as_the_release()
    await asyncio.sleep(0.5)
    assert node.writes
    assert node.terms == ["a", "a"]


async def test_a_candidate_that_goes_away_leaves_the_lead_where_it_was(node):
    node.start("a", stop_seconds=5)
    await asyncio.sleep(1)
    new = node.start("b")
    await asyncio.sleep(1)
    await new.exit()
    await node.listened_for(6)
    assert node.terms == ["a", "a"]


async def test_the_handover_needs_no_file(node):
    (node.folder / handover_socket.FILE_NAME).mkdir()  # Like a read-only disk, it fails unlink and bind.
    await node.upgrade_through("abc")
    assert node.writers() == "abc"


async def test_sockets_go_with_the_lead(node):
    (old,) = await node.upgrade_through("a")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as unbound:
        old.handover._context.sockets.adopt([unbound.detach()])
    _, new = await node.upgrade_through("b")
    for agent in (old, new):
        assert agent.handover._context.sockets.holds(socket.SOCK_DGRAM, "0.0.0.0", 0)
        agent.handover._context.sockets.close()


@pytest.mark.parametrize(
    ("share", "alive_for"),
    [(0.05, 40), (1, 2), (0, 0), (0.001, 0)],
    ids=["starved", "spins", "blocked", "naps"],
)
def test_a_long_turn_of_the_loop_is_judged_by_its_processor_time(share, alive_for):
    pulse = Pulse(lambda: None)
    answers = [pulse.is_alive(second, 1 + second * share) for second in range(60)]
    assert answers == [second < max(alive_for, 1) for second in range(60)]
