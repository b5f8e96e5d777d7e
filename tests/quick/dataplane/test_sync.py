"""The phases, retries and drift checks of the loop that writes rules, on simulated time."""

import asyncio
from contextlib import asynccontextmanager
from unittest.mock import AsyncMock, Mock

import pytest

from edgeproxy.cluster.records import KINDS, Namespace, Service, ServicePort
from edgeproxy.dataplane.model import HostRules
from edgeproxy.dataplane.planner import Planner
from edgeproxy.dataplane.sync import Phase, Sync, Timings
from edgeproxy.dataplane.writer import Writer
from edgeproxy.runtime.config import Config
from edgeproxy.runtime.context import State
from edgeproxy.runtime.tasks import SupersededError, Wakeup, may_write
from tests.quick.dataplane.kernel import Kernel

pytestmark = pytest.mark.looptime

TIMINGS = Timings(retry=7, unhealthy=100, tidy_up=3)


class Agent:
    """A real planner and real writers. The node's own rules are always ready, and never change."""

    def __init__(self):
        self.state, self.kernels, wakeup = State(Config("here")), {4: Kernel(), 6: Kernel()}, Wakeup()
        self.node = Mock(go_first=False, tidy_up=AsyncMock(), wanted=lambda _: HostRules())
        self.node.before_write = self.node.after_write = AsyncMock(return_value=True)
        self.sync = Sync(self.state, Planner(self.state, wakeup), self.node, Mock(), wakeup, TIMINGS)
        self.sync.writers = {family: Writer(family, kernel) for family, kernel in self.kernels.items()}

    async def learn(self, *addresses):
        """The cluster has one Service for each of these."""
        ports = (ServicePort("", "UDP", 80, 0),)
        services = [
            Service("default", f"svc{number}", cluster_ips=(address,), ports=ports)
            for number, address in enumerate(addresses)
        ]
        store = self.state.store
        for key in store.services.keys() - {each.key for each in services}:
            store.delete(Service, key)
        for each in (Namespace("default"), *services):
            store.put(each)
        for kind in KINDS:
            store.mark_listed(kind)
        self.state.view.refresh()
        await asyncio.sleep(1)

    @asynccontextmanager
    async def leading(self):
        task = asyncio.create_task(self.sync.run())
        await asyncio.sleep(1)
        try:
            yield
        finally:
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

    def calls(self, family=4):
        return self.kernels[family].take_calls()

    def problems(self):
        return [(each.reason, each.subject) for each in self.state.problems]


@pytest.fixture
def agent():
    return Agent()


async def test_it_waits_then_starts_then_follows(agent):
    phases = []
    agent.node.tidy_up.side_effect = lambda _: phases.append((agent.sync.phase, agent.calls()))
    async with agent.leading():
        await asyncio.sleep(1000)
        assert (agent.sync.phase, agent.calls(), agent.sync.healthy) == (Phase.WAITING, "host", True)
        assert not agent.sync.progress.tried.is_set()
        await agent.learn("10.96.0.1")
        await agent.learn("10.96.0.2")
        assert phases == [(Phase.STARTING, "rewrite host")]
        assert (agent.sync.phase, agent.calls()) == (Phase.FOLLOWING, "update")
    assert not agent.sync.progress.programmed.is_set()
    async with agent.leading():
        assert phases[1:] == [(Phase.STARTING, "rewrite host")], "each turn as leader starts from scratch"


async def test_the_services_wait_for_the_nodes_hops(agent):
    agent.node.allows_services = False
    async with agent.leading():
        await agent.learn("10.96.0.1")
        assert (agent.sync.phase, agent.calls()) == (Phase.WAITING, "host")


async def test_a_failure_is_retried_and_makes_the_agent_unhealthy_if_it_lasts(agent):
    async with agent.leading():
        agent.kernels[4].refused_calls = {"rewrite", "try_out"}
        await agent.learn("10.96.0.1")
        assert agent.sync.progress.tried.is_set()
        assert (agent.sync.phase, agent.problems()) == (Phase.STARTING, [("RulesFailed", "IPv4 rules")])
        await asyncio.sleep(TIMINGS.retry * 10)
        assert (agent.sync.stats.failures, agent.sync.healthy) == (11, True)
        await asyncio.sleep(TIMINGS.unhealthy - TIMINGS.retry * 10)
        assert not agent.sync.healthy
        agent.kernels[4].refused_calls = set()
        await asyncio.sleep(TIMINGS.retry)
        assert (agent.sync.phase, agent.problems(), agent.sync.healthy) == (Phase.FOLLOWING, [], True)


async def test_a_kernel_without_the_second_family_still_serves_the_first(agent):
    agent.kernels[6].refused_calls = {"rewrite", "try_out"}
    async with agent.leading():
        await agent.learn("10.96.0.1", "fd96::1")
        await asyncio.sleep(2 * TIMINGS.unhealthy)
        assert (agent.sync.phase, agent.problems()) == (Phase.FOLLOWING, [("RulesFailed", "IPv6 rules")])
        assert agent.sync.healthy


async def test_drift_is_repaired_at_the_next_check_and_in_its_own_family_alone(agent):
    async with agent.leading():
        await agent.learn("10.96.0.1", "fd96::1")
        agent.calls(4), agent.calls(6)
        agent.kernels[6].drift = "someone else changed our IPv6 rules"
        await asyncio.sleep(Kernel.drift_check_seconds)
        assert (agent.calls(4), agent.calls(6)) == ("", "rewrite host")
        await asyncio.sleep(100)
        assert (agent.calls(6), agent.sync.stats.drift_repairs) == ("", 1)


async def test_a_skipped_service_is_a_problem_until_it_goes(agent):
    agent.kernels[4].refused_services = {("default", "svc1")}
    async with agent.leading():
        await agent.learn("10.96.0.1", "10.96.0.2")
        assert (agent.sync.phase, agent.problems()) == (
            Phase.FOLLOWING,
            [("ServiceSkipped", "Service default/svc1")],
        )
        await agent.learn("10.96.0.1")
        assert agent.problems() == []


async def test_observers_hear_of_failures_and_skips_but_not_of_each_pass(agent):
    progress, heard = agent.sync.progress, []
    progress.observers.append(
        lambda: heard.append((progress.programmed.is_set(), progress.failing, progress.skipped))
    )
    async with agent.leading():
        await agent.learn("10.96.0.1")
        agent.kernels[4].refused_calls = {"update", "rewrite", "try_out"}
        await agent.learn("10.96.0.2")
        await asyncio.sleep(TIMINGS.retry * 3)
        agent.kernels[4].refused_calls, agent.kernels[4].refused_services = set(), {("default", "svc0")}
        await asyncio.sleep(TIMINGS.retry)
        assert heard == [(True, set(), set()), (True, {4}, set()), (True, set(), {("default", "svc0")})]


async def test_an_interruption_in_one_family_loses_no_change_of_the_other(agent):
    def interrupted(_):
        raise asyncio.CancelledError

    async with agent.leading():
        await agent.learn("10.96.0.1", "fd96::1")
        agent.kernels[4].update = interrupted
        await agent.learn("10.96.0.2", "fd96::2")
    async with agent.leading():
        assert [vip.address for each in agent.kernels.values() for vip in each.frontends] == [
            "10.96.0.2",
            "fd96::2",
        ]


async def test_a_change_that_another_agent_kept_it_from_writing_is_written_in_its_next_turn(agent):
    allowed = [True]
    token = may_write.set(lambda: allowed[0])
    superseded = asyncio.create_task(agent.sync.run())
    may_write.reset(token)
    await agent.learn("10.96.0.1")
    allowed[0] = False
    await agent.learn("10.96.0.2")
    assert isinstance(superseded.exception(), SupersededError)
    async with agent.leading():
        assert [vip.address for vip in agent.kernels[4].frontends] == ["10.96.0.2"]
