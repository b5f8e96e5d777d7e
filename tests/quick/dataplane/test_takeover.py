"""The takeover's decision, where pods enter, and the packets of a check."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeproxy.dataplane.dns.takeover import CHECK_SECONDS, LINKS_AT_ONCE, Takeover
from edgeproxy.dataplane.model import Vip
from edgeproxy.dataplane.pod_path import packets
from edgeproxy.dataplane.pod_path.entrances import Entrance, entrances
from edgeproxy.host.facts import HostFacts, Link

VIP = Vip(4, "10.96.0.10", "udp", 53)
MAC = bytes(6)
KINDS = {"cni0": (False, True), "docker0": (False, False)}  # (routed, in the pod range)


def entrance(name):
    return Entrance(name, 4, 1, MAC, ("10.244.1.254",), *KINDS.get(name, (True, True)))


@pytest.mark.parametrize(
    ("checks", "taken", "blocked"),
    [
        ({}, (), ""),
        ({"cni0": ""}, (), ""),
        ({"cni0": "+"}, None, ""),
        ({"cni0": "-"}, (), ""),
        ({"cni0": "--"}, (), "cni0"),
        ({"cni0": "+-"}, None, ""),
        ({"cni0": "+-+-"}, None, ""),
        ({"cni0": "+--"}, (), "cni0"),
        ({"cni0": "+--+"}, None, ""),
        ({"cali1": "+", "cali2": ""}, None, ""),
        ({"cali1": "+", "cali2": "--", "cali3": ""}, ("cali1",), ""),
        ({"cali1": "--", "cali2": "--"}, (), "cali1 cali2"),
        ({"cni0": "+", "docker0": "--"}, ("cni0",), ""),
        ({"cni0": "--", "docker0": "+"}, ("docker0",), "cni0"),
    ],
)
def test_whose_queries_are_taken(checks, taken, blocked):
    takeover = Takeover()
    takeover.follow([entrance(name) for name in checks], [VIP])
    for name, results in checks.items():
        for result in results:
            takeover.record({(entrance(name), VIP): result == "+"}, 0)
    assert takeover.links_for(VIP) == taken
    assert [each.link for each, _ in takeover.blocked()] == blocked.split()


@pytest.mark.parametrize(
    ("firewalls", "passes", "checked_at"),
    [
        ("aaaaaaa", True, [0, 15, 30]),
        ("aabbbbb", True, [0, 10, 25]),
        ("???????", True, [0, 5, 10, 15, 20, 25, 30]),
        ("aaaaaaa", False, [0, 5, 10, 15, 20, 25, 30]),
    ],
)
def test_routine_checks_are_rare_only_while_all_is_known_to_be_the_same(firewalls, passes, checked_at):
    takeover, times = Takeover(), []
    takeover.follow([entrance("cni0")], [VIP])
    for step, firewall in enumerate(firewalls):
        takeover.skip_routine(now := step * CHECK_SECONDS, None if firewall == "?" else firewall.encode())
        if paths := takeover.due(now):
            takeover.record(dict.fromkeys(paths, passes), now)
            times.append(now)
    assert times == checked_at


def test_many_links_take_turns_until_one_changes():
    takeover, now = Takeover(), 1.0
    takeover.follow([entrance(f"cali{number}") for number in range(3 * LINKS_AT_ONCE)], [VIP])
    for _ in range(3):
        paths = takeover.due(now)
        assert len(paths) == LINKS_AT_ONCE and not takeover.settled
        takeover.record(dict.fromkeys(paths, True), now)
    assert takeover.settled and takeover.next_check() == now + 3 * CHECK_SECONDS
    for _ in range(2):
        assert not takeover.due(now)
        takeover.record({paths[0]: False}, now)
    assert len(takeover.due(now)) == LINKS_AT_ONCE


def test_where_pods_enter():
    def link(name, kind, *prefixes, **more):
        addresses = tuple(each.partition("/")[0] for each in prefixes)
        return Link(name, len(name), kind, addresses=addresses, prefixes=prefixes, **{"mac": MAC} | more)

    facts = HostFacts(
        (
            link("eth1", "veth"),
            link("lan2", "veth", "10.9.0.1/24"),
            link("cni0", "bridge", "10.9.9.1/24", "10.244.1.254/24", "fe80::1/64", "fd44::1/64"),
            link("empty", "bridge", "10.244.2.1/24", carrier=False),
            link("cali12", "veth", host_routes=("10.7.0.5",)),
            link("unrouted", "veth", "10.244.3.1/32"),
        )
    )
    pods = ["10.244.0.0/16"]
    outside = facts.outside_links([], pods)
    assert outside == ("eth1", "lan2")
    found = [(each.link, each.sources[0], each.routed) for each in entrances(facts, outside, pods)]
    assert found == [
        ("cni0", "10.244.1.253", False),
        ("cni0", "fd44::ffff:ffff:ffff:fffe", False),
        ("cali12", "10.7.0.5", True),
    ]


@given(st.binary(max_size=80))
def test_any_bytes_can_be_parsed(data):
    assert (packet := packets.parse(data)) is None or packet.protocol in ("tcp", "udp")
