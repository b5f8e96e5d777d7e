"""Verdicts on a bad link, on simulated time. LOSS_HOURS sets how long, and -s prints the figures."""

import os
import random
from collections import defaultdict

import pytest

from edgeproxy.cluster.names import GROUP_LABELS
from edgeproxy.cluster.records import KINDS, Endpoint, EndpointSlice, Namespace, Service, SlicePort
from edgeproxy.runtime.config import Config
from edgeproxy.runtime.context import State
from edgeproxy.site.members import roster_of
from edgeproxy.site.peers.group import Group
from edgeproxy.site.probes import TICK_SECONDS, Outcome
from edgeproxy.site.probing.prober import Prober
from edgeproxy.site.routes import Route
from tests.quick.site.simulation import Simulation, node

SECONDS = 3600 * float(os.environ.get("LOSS_HOURS", "1"))


class Link:
    """In place of the prober's sockets: the link to a member that has no agent, and to its pods."""

    def __init__(self, seed):
        self.loss, self.delay, self.bursts, self.silent = 0, 0, None, set()
        self.now, self._deaf_until = 0, 0
        self._chance, self._arriving = random.Random(seed), defaultdict(dict)

    def collect(self):
        self.now += 1
        chance, seconds = self._chance, self.now * TICK_SECONDS
        if self.bursts and chance.random() < TICK_SECONDS / self.bursts[0]:
            self._deaf_until = max(self._deaf_until, seconds + chance.uniform(0, self.bursts[1]))
        # Linux checks a neighbour twice a minute. After three lost tries it sends nothing until one succeeds.
        if not self.now % 70:
            tries = 0
            while tries < 100 and not (self._passes() and self._passes()):
                tries += 1
            self._deaf_until = max(self._deaf_until, seconds + tries - 3)
        return self._arriving.pop(self.now, {})

    def send(self, probe, route):
        if route.address in self.silent or self.now * TICK_SECONDS < self._deaf_until:
            return
        answers = sum(self._passes() for _ in range(probe.copies))
        if any(self._passes() for _ in range(min(answers, 1) if probe.port else answers)):
            late = int(self._chance.uniform(0.5, 1) * self.delay / TICK_SECONDS)
            self._arriving[self.now + 1 + late][probe] = Outcome.ANSWER

    def release_source_ports(self, marks):
        pass

    def _passes(self):
        return self._chance.random() >= self.loss


class Watcher:
    """One agent's real peers and probing, with one other member that has two pods."""

    NODE, PODS = node("there", 2).addresses[0], ("10.1.0.1", "10.1.0.2")
    marks_in_use = frozenset()

    def __init__(self, tmp_path, protocol="TCP", seed=1):
        random.seed(seed)
        self.state = state = State(Config("here", tmp_path))
        nodes, endpoints = (
            [node("here", 1), node("there", 2)],
            tuple(Endpoint(each, "there") for each in self.PODS),
        )
        self.group, self.link = Group(), Link(seed)
        self.prober = Prober(state, state.findings, self, self.group.condition_of, lambda: None, lambda: None)
        self.prober.wire = self.link
        ports = (SlicePort("p", protocol, 80),)
        web = EndpointSlice("default", "web", service="web", ports=ports, endpoints=endpoints)
        for record in (
            *nodes,
            Namespace("default"),
            Service("default", "web", cluster_ips=("10.96.0.2",)),
            web,
        ):
            state.store.put(record)
        for kind in KINDS:
            state.store.mark_listed(kind)
        state.view.refresh()
        self.prober.endpoints.follow(100)
        self.group.follow(roster_of(nodes[0], nodes, GROUP_LABELS, False), {})
        self.peer = self.group.by_name["there"]
        self.watch(10)

    def to_pod(self, node, address):
        return Route(address)

    def tick(self):
        outcomes, pods = self.prober.collect(self.group.by_name)
        self.group.judge(outcomes, pods)
        self.prober.judge(outcomes, self.group.now)
        self.prober.send(self.group.schedule.take(self.group.now), self.group.pod_questions(), self.group.now)

    def watch(self, seconds):
        """The length of each time that the member, or a port of it, was out of use."""
        ports = self.prober.endpoints.probes.values()
        return outages(seconds, lambda: self.tick() or self.peer.dead or any(port.dead for port in ports))

    def seconds_until(self, condition):
        for ticks in range(1, 200):
            self.tick()
            if condition():
                return ticks * TICK_SECONDS
        raise TimeoutError


def outages(seconds, tick_and_see):
    found, was_out = [], False
    for _ in range(round(seconds / TICK_SECONDS)):
        if out := tick_and_see():
            found.append(TICK_SECONDS + (found.pop() if was_out else 0))
        was_out = out
    if seconds >= 600:
        share, longest = sum(found) / seconds, max(found, default=0)
        print(f"\nout {len(found)} times, {share:.4%} of the time, for {longest} s at most")
    return found


@pytest.mark.parametrize(
    ("link", "share"),
    [
        ({"loss": 0.2}, 0),
        ({"loss": 0.3}, 0.001),
        ({"loss": 0.2, "delay": 1}, 0),
        ({"bursts": (30, 1)}, 0.001),  # Deaf twice a minute, for up to a second.
        ({"loss": 0.1, "bursts": (20, 3)}, 0.01),
        ({"loss": 0.2, "silent": {Watcher.NODE}}, 0.001),  # Only its pods answer.
    ],
    ids=str,
)
def test_a_live_member_and_its_ports_stay_in_use(tmp_path, link, share):
    watcher = Watcher(tmp_path)
    vars(watcher.link).update(link)
    found = watcher.watch(SECONDS)
    assert sum(found) <= share * SECONDS
    assert max(found, default=0) <= 15


def test_loss_that_sets_in_on_a_clean_link_kills_nobody(tmp_path):
    for seed in range(100):
        watcher = Watcher(tmp_path, seed=seed)
        watcher.link.loss = 0.2
        assert not watcher.watch(20)


@pytest.mark.parametrize("protocol", ["TCP", "UDP"])
@pytest.mark.parametrize("silent", [set(), {Watcher.NODE}], ids=["by address", "by pods"])
def test_the_dead_come_back_however_late_the_answers(tmp_path, protocol, silent):
    watcher = Watcher(tmp_path, protocol)
    watcher.link.silent = {Watcher.NODE, *Watcher.PODS}
    watcher.watch(30)
    watcher.link.silent, watcher.link.delay = silent, 1.5
    watcher.watch(20)
    assert not watcher.watch(300)


@pytest.mark.parametrize(("loss", "clean_for", "within"), [(0, 0, 2.5), (0.2, 16, 2.5), (0.3, 0, 12.5)])
def test_a_real_death_is_found_and_so_is_the_return(tmp_path, loss, clean_for, within):
    for seed in range(10):
        watcher = Watcher(tmp_path, seed=seed)
        watcher.link.loss = loss
        watcher.watch(20)
        watcher.link.loss = 0
        watcher.watch(clean_for)
        watcher.link.silent, watcher.link.loss = {Watcher.NODE, *Watcher.PODS}, loss
        assert watcher.seconds_until(lambda: watcher.peer.dead) <= within  # noqa: B023
        watcher.link.silent = set()
        assert watcher.seconds_until(lambda: not watcher.peer.dead) <= 6  # noqa: B023


def test_a_link_that_passes_next_to_nothing_is_out_most_of_the_time(tmp_path):
    watcher = Watcher(tmp_path, "UDP")
    watcher.link.loss = 0.8
    assert sum(watcher.watch(600)) > 500


def test_a_relay_is_not_blamed_while_this_node_is_slow_to_build_its_tunnel():
    group = Simulation(3)
    group.without_tunnel.add("n0")
    group.cuts.add(("n0", "n1"))
    group.run(60)
    peer = group.peer("n0", "n1")
    assert (peer.dead, peer.relay, peer.failed) == (True, "n2", {})
    group.without_tunnel.clear()
    assert group.seconds_until(lambda: not peer.dead) <= 1


@pytest.mark.parametrize(("loss", "share"), [(0.2, 0), (0.3, 0.01)])
def test_a_relayed_member_stays_in_use_when_every_link_is_lossy(loss, share):
    group = Simulation(3)
    group.loss = loss
    group.run(30)
    group.cuts.add(("n0", "n1"))
    group.seconds_until(lambda: group.carries("n0", "n1"), limit=20)
    group.run(5)
    found = outages(SECONDS, lambda: group.run(TICK_SECONDS) or not group.carries("n0", "n1"))
    assert sum(found) <= share * SECONDS
    group.cuts.clear()
    group.seconds_until(lambda: not group.peer("n0", "n1").relay, limit=10)
