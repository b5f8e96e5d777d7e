"""A member whose Node's address is silent, on simulated time."""

import random

import pytest

from edgeproxy.cluster.names import GROUP_LABELS
from edgeproxy.site.members import roster_of
from edgeproxy.site.peers.group import Group
from edgeproxy.site.probes import Outcome
from tests.quick.site.simulation import node


class Watcher:
    def __init__(self):
        nodes = [node("here", 1), node("there", 2)]
        self.peers, self.now = Group(), 0
        self.peers.follow(roster_of(nodes[0], nodes, GROUP_LABELS, False), {})
        self.peer = self.peers.by_name["there"]

    def verdicts(self, ticks, address, pods):
        """Whether it is dead after each tick. `pods` says whether they answer; None is a node without any."""
        found = []
        for _ in range(ticks):
            outcomes = dict.fromkeys(self.peers.schedule.take(self.now), address)
            heard = {each.node: pods() for each in self.peers.pod_questions() if pods}
            self.now += 1
            self.peers.judge(outcomes, heard)
            found.append(self.peer.dead)
        return found


@pytest.mark.parametrize("silence", [Outcome.SILENCE, Outcome.NO_NEIGHBOUR])
@pytest.mark.parametrize("answered_for", [0, 10, 11])
def test_it_is_not_dead_even_for_a_moment_while_its_pods_answer(silence, answered_for):
    watcher = Watcher()
    watcher.verdicts(answered_for, Outcome.ANSWER, lambda: True)
    assert not any(watcher.verdicts(100, silence, lambda: True))


def test_lost_answers_count_as_they_do_for_echoes():
    watcher, chance, lost = Watcher(), random.Random(1), []

    def at_most_two_in_a_row():
        lost.append(chance.random() < 0.4 and lost[-2:] != [True, True] and len(lost) > 0)
        return not lost[-1]

    assert not any(watcher.verdicts(1000, Outcome.NO_NEIGHBOUR, at_most_two_in_a_row))


@pytest.mark.parametrize("answered_for", [10, 11])
def test_asking_its_pods_does_not_delay_the_finding_of_a_dead_node(answered_for):
    for pods in (None, lambda: False):
        watcher = Watcher()
        watcher.verdicts(answered_for, Outcome.ANSWER, pods)
        assert watcher.verdicts(5, Outcome.SILENCE, pods).index(True) == 3


def test_it_dies_and_returns_with_its_pods():
    watcher = Watcher()
    watcher.verdicts(20, Outcome.NO_NEIGHBOUR, lambda: True)
    assert watcher.verdicts(6, Outcome.NO_NEIGHBOUR, lambda: False)[-1]
    assert watcher.verdicts(2, Outcome.NO_NEIGHBOUR, lambda: True) == [True, True]
    assert not watcher.verdicts(8, Outcome.NO_NEIGHBOUR, lambda: True)[-1]
