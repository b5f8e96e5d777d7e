import itertools

from msgspec import structs

from edgeproxy.cluster.names import GROUP_LABELS
from edgeproxy.dataplane.model import MAX_HOP_ID
from edgeproxy.site.members import Identity, Member, roster_of
from edgeproxy.site.tunnel.hop_ids import assign_hops
from tests.quick.site.simulation import node


def test_only_an_unrouted_node_deals_with_other_groups():
    nodes = [node("a", 1), node("b", 2), node("c", 3, "depot"), structs.replace(node("d", 4), addresses=())]
    routed, unrouted = (roster_of(nodes[0], nodes, GROUP_LABELS, whole) for whole in (False, True))
    assert (list(routed.peers), list(routed.others)) == (["b"], [])
    assert (list(unrouted.peers), list(unrouted.others)) == (["b"], ["c"])


def test_nodes_in_no_group_are_no_peers():
    nodes = [node("a", 1, ""), node("b", 2, "")]
    assert not roster_of(nodes[0], nodes, GROUP_LABELS, False).everyone
    assert list(roster_of(nodes[0], nodes, GROUP_LABELS, True).others) == ["b"]


def test_names_whose_hashes_collide_get_numbers_that_both_agree_on():
    seen = {}
    for index in itertools.count():
        alone = node(f"n{index}", index % 1000)
        if (
            twin := seen.setdefault(roster_of(alone, [alone], GROUP_LABELS, False).own.identity.number, alone)
        ) is not alone:
            break
    one, other = (
        roster_of(alone, [alone, twin], GROUP_LABELS, False),
        roster_of(twin, [twin, alone], GROUP_LABELS, False),
    )
    assert one.own.identity.number != other.own.identity.number
    assert (one.own, one.peers[twin.name]) == (other.peers[alone.name], other.own)


def test_a_node_keeps_its_hop_whoever_comes_and_goes():
    members = {name: Member(Identity(name, 5), "10.0.0.1") for name in "abc"}
    first = assign_hops({name: members[name] for name in "bc"}, {}, MAX_HOP_ID)
    second = assign_hops({name: members[name] for name in "ac"}, first, MAX_HOP_ID)
    assert second["c"] == first["c"] != second["a"]


def test_hops_run_out_without_repeating():
    members = {f"n{i}": Member(Identity(f"n{i}", i), "10.0.0.1") for i in range(MAX_HOP_ID + 5)}
    hops = assign_hops(members, {}, MAX_HOP_ID)
    assert sorted(hops.values()) == list(range(1, MAX_HOP_ID + 1))


def test_hops_keep_clear_of_other_programs_marks_for_as_long_as_they_can():
    def ids(count):
        members = {f"n{i}": Member(Identity(f"n{i}", i * 7919), "10.0.0.1") for i in range(count)}
        return set(assign_hops(members, {}, MAX_HOP_ID).values())

    assert ids(255) == set(range(1, 256))
    assert not ids(2000) & {mark & MAX_HOP_ID for mark in (0x1BD00, 0x1BD21, 0x1E00, 0x1337, 0x3F00, 0x1234)}


def test_a_narrower_mask_renumbers_only_the_hops_that_it_cannot_hold():
    members = {name: Member(Identity(name, 5), "10.0.0.1") for name in "ab"}
    hops = assign_hops(members, {"a": 7, "b": 4000}, most=15)
    assert hops["a"] == 7 != hops["b"] <= 15
