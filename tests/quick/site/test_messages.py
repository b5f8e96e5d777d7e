"""What a member does on another's word. n0 is the origin, n1 the relay and n2 the target."""

import pytest

from edgeproxy.site.peers.messages import Kind, Message
from tests.quick.site.simulation import Simulation


def message(group, kind, on_link):
    return Message(kind, *(group.rosters[name].own for name in group.names), on_link)


@pytest.mark.parametrize("on_link", [True, False])
@pytest.mark.parametrize("receiver", ["n1", "n2"])
def test_a_use_alone_builds_nothing(receiver, on_link):
    group = Simulation(3)
    group.peers[receiver].receive(message(group, Kind.USE, on_link))
    assert not group.peers[receiver].uses


@pytest.mark.parametrize(
    ("on_link", "cut", "agreed"), [(False, False, False), (False, True, True), (True, False, True)]
)
def test_a_forwarded_question_counts_only_if_the_target_misses_the_origin_too(on_link, cut, agreed):
    group = Simulation(3)
    group.down = {"n0"} if cut else set()
    group.run(1.5)
    relay, target = group.peers["n1"], group.peers["n2"]
    if offer := target.receive(relay.receive(message(group, Kind.ASK, on_link))):
        relay.receive(offer)
    target.receive(relay.receive(message(group, Kind.USE, on_link)))
    assert target.uses == relay.uses == agreed
    group.run(6)
    relay.receive(message(group, Kind.USE, on_link))  # The offer has lapsed.
    assert relay.uses == agreed
