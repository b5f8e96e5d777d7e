"""Deaths and relays, tick by tick. A fault may begin up to one tick before the simulation's does."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeproxy.site.peers.group import COPIES, MAX_SEARCHES, WITNESSES
from edgeproxy.site.probes import LARGE_GROUP, TICK_SECONDS
from tests.quick.site.simulation import Simulation

PHASES = pytest.mark.parametrize("phase", [0, TICK_SECONDS])


@PHASES
@pytest.mark.parametrize("count", [2, 5, 200])
def test_a_node_is_dead_within_three_seconds_and_comes_back(count, phase):
    group = Simulation(count, running=min(count, 5))
    group.run(phase)
    peer = group.peer("n0", group.names[-1])
    group.down.add(group.names[-1])
    assert group.seconds_until(lambda: peer.dead) <= 2.5
    group.run(30)
    group.down.clear()
    assert group.seconds_until(lambda: not peer.dead or peer.relay) <= 2.5
    assert not peer.relay


def test_a_node_that_comes_and_goes_stays_out():
    group, changes, was_dead = Simulation(3), 0, False
    for step in range(1200):
        group.down = {"n1"} if step % 16 < 8 else set()
        group.run(TICK_SECONDS)
        changes += group.peer("n0", "n1").dead != was_dead
        was_dead = group.peer("n0", "n1").dead
    assert changes <= 5


@PHASES
def test_a_cut_is_bridged_without_a_death_and_heals(phase):
    group = Simulation(5, relays=["n3"])
    group.run(phase)
    group.cuts.add(("n0", "n1"))
    ends = group.peer("n0", "n1"), group.peer("n1", "n0")
    assert group.seconds_until(lambda: any(end.dead for end in ends) or group.carries("n0", "n1")) <= 3
    group.run(60)
    assert [(end.dead, end.relay) for end in ends] == [(False, "n3")] * 2
    group.cuts.clear()
    assert group.seconds_until(lambda: not any(end.relay for end in ends)) <= 3


@PHASES
def test_a_relayed_node_that_dies_is_dead_as_soon(phase):
    group = Simulation(4)
    group.cuts.add(("n0", "n1"))
    group.run(10 + phase)
    group.down.add("n1")
    assert group.seconds_until(lambda: group.peer("n0", "n1").dead) <= 2.5


def test_a_dead_relay_is_replaced_and_the_preferred_one_returns():
    group = Simulation(4, relays=["n3"])
    group.cuts.add(("n0", "n1"))
    group.run(10)
    group.down.add("n3")
    assert group.seconds_until(lambda: group.carries("n0", "n1")) <= 4.5
    group.down.clear()
    group.seconds_until(lambda: group.peer("n0", "n1").relay == "n3", limit=10)


def test_a_relay_that_offers_but_carries_nothing_is_given_up():
    group = Simulation(4, relays=["n3"])
    group.broken_relays.add("n3")
    group.cuts.add(("n0", "n1"))
    group.run(30)
    working = 0
    for _ in range(600):
        group.run(TICK_SECONDS)
        working += group.carries("n0", "n1")
    assert working == 600


@settings(max_examples=40)
@given(st.sets(st.sampled_from(list(itertools.combinations([f"n{i}" for i in range(6)], 2)))))
def test_whatever_the_cuts_a_peer_is_alive_just_if_two_steps_reach_it(cuts):
    group = Simulation(6)
    group.cuts = cuts
    group.run(20)
    linked = {pair for pair in itertools.permutations(group.names, 2) if tuple(sorted(pair)) not in cuts}
    for one, other in itertools.permutations(group.names, 2):
        reachable = (one, other) in linked or any({(one, via), (via, other)} <= linked for via in group.names)
        assert group.peer(one, other).dead != reachable
        assert group.carries(one, other) == reachable


def test_traffic_stays_bounded_when_half_of_200_nodes_die():
    group = Simulation(200, running=3)
    group.down = set(group.names[100:])
    group.run(30)
    assert sum(peer.dead for peer in group.peers["n0"].by_name.values()) == 100
    assert group.most_sent <= 2 * LARGE_GROUP.batch + MAX_SEARCHES * (WITNESSES + 1) * COPIES
