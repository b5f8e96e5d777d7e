"""Whose key is believed, which number a node takes, and whose Nodes it follows."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeproxy.cluster.records import Node
from edgeproxy.site.wireguard import faults, keyring
from edgeproxy.site.wireguard.following import EVERYONE, MAX_BATCHES, MAX_NAMED, batches_for
from edgeproxy.site.wireguard.identity import Identity, numbers_for
from edgeproxy.site.wireguard.keyring import Keyring
from edgeproxy.site.wireguard.publication import number_for
from tests.lab.wireguard.keys import made_up_key

A, B, C = map(made_up_key, "abc")
OWN = Identity("here", numbers_for("here")[0], made_up_key("here"))


def twins():
    """Two names whose first numbers are equal."""
    seen = {}
    for count in range(100_000):
        name = f"till-{count}"
        if (other := seen.setdefault(numbers_for(name)[0], name)) != name:
            return sorted((name, other))
    raise AssertionError


def node(*keys, name="far", uid="1", accepted="", choice=0):
    text = " ".join([str(numbers_for(name)[choice]), *keys]) if keys else ""
    return Node(name, uid, wireguard=text, wireguard_accepted=accepted)


def after(*readings, ring=None):
    ring = ring or Keyring({}, {})
    for each in readings:
        ring.observe("far", each)
        ring.settle({"far"}, OWN)
    peer, fault = ring.believed.get("far"), ring.faults.get("far")
    return peer and peer.public_key, fault and fault.reason


@pytest.mark.parametrize(
    ("readings", "key", "reason"),
    [
        ([node(A)], A, None),
        ([node()], None, faults.KEY_MISSING),
        ([node(A), None], None, faults.KEY_MISSING),
        ([node(A), node(B, A)], A, faults.KEY_CHANGED),
        ([node(A), node(B)], A, faults.KEY_CHANGED),  # No policy held the first key.
        ([node(A), node(), node(B)], A, faults.KEY_CHANGED),
        ([node(B, A)], None, faults.KEY_CHANGED),
        ([node(A), node(B, A), node(A)], A, None),
        ([node(A), node(B, A, accepted=f" {B}\n")], B, None),
        ([node(A), node(A, accepted=B)], A, None),  # Accepted ahead of the change.
        ([node(A), node(C, A, accepted=B)], A, faults.KEY_CHANGED),
        ([node(B, A, accepted=B), node(A, accepted=B)], B, faults.KEY_CHANGED),  # The old disk is back.
        ([node(A, accepted=B)], None, faults.KEY_CHANGED),
        ([node(A), node(B, uid="2")], B, None),
        ([node(OWN.public_key)], None, faults.KEY_UNUSABLE),
    ],
)
def test_whose_key_is_believed(readings, key, reason):
    assert after(*readings) == (key, reason)


@pytest.mark.parametrize(
    "text", [A, f"1 {A}", f"{numbers_for('far')[0]} {A[:-2]}", "x " * 1000, "\x00 \ud800"]
)
def test_an_unreadable_annotation_gives_no_access_and_is_not_quoted(text):
    ring = Keyring({}, {})
    assert after(node(A), Node("far", "1", wireguard=text), ring=ring) == (None, faults.KEY_UNUSABLE)
    assert A[:20] not in str(ring.faults["far"])


def test_a_changed_key_cannot_move_the_number():
    ring = Keyring({}, {})
    after(node(A), node(B, A, choice=1), ring=ring)
    assert ring.believed["far"].number == numbers_for("far")[0]


def test_a_rendezvous_can_let_a_caller_in_and_no_more():
    ring, word = Keyring({}, {}), Identity("far", numbers_for("far")[0], B)
    ring.introduce(word)
    ring.introduce(Identity("other", OWN.number, C))
    ring.introduce(Identity("a\nname", numbers_for("a\nname")[0], C))
    ring.settle(set(), OWN)
    assert ring.believed == {"far": word}
    ring.settle({"far"}, OWN)
    assert not ring.believed and ring.faults["far"].reason == faults.KEY_NOT_LOOKED_UP
    assert after(node(A), ring=ring) == (A, None)
    ring.observe("far", None)
    ring.introduce(word)
    ring.settle(set(), OWN)
    assert not ring.believed


def test_callers_and_former_peers_are_bounded(monkeypatch):
    monkeypatch.setattr(keyring, "MAX_CALLERS", 3)
    monkeypatch.setattr(keyring, "MAX_IDLE_PINS", 2)
    ring = Keyring({}, {})
    for name in "abcdef":
        ring.introduce(Identity(f"caller-{name}", numbers_for(f"caller-{name}")[0], made_up_key(name * 2)))
        ring.observe(name, node(made_up_key(name), name=name))
        ring.settle({name}, OWN)
    assert len(ring.callers) == 3 and list(ring.pins) == ["d", "e", "f"]


def test_two_nodes_with_one_number_part():
    first, last = twins()
    holder, rival = node(A, name=first), node(B, name=last)
    assert number_for(Node(first), [rival]) == numbers_for(first)[1]  # A newcomer gives way.
    assert number_for(holder, [rival]) == numbers_for(first)[0]
    assert number_for(rival, [holder]) == numbers_for(last)[1]
    ring = Keyring({}, {})
    for each in (rival, holder):
        ring.observe(each.name, each)
        ring.settle({first, last}, OWN)
    assert list(ring.believed) == [last] and last in ring.faults[first].cause
    ring.observe(last, node(B, name=last, choice=1))
    ring.settle({first, last}, OWN)
    assert len(ring.believed) == 2 and not ring.faults


@given(st.lists(st.sets(st.sampled_from("abcdefghijklmnop"), min_size=1)))
def test_each_wanted_node_is_in_one_of_a_few_selectors(history):
    batches = ()
    for wanted in history:
        batches = batches_for(wanted, batches)
        assert len(batches) <= MAX_BATCHES and batches_for(wanted, batches) == batches
        assert sum(len(each.nodes) for each in batches) <= 2 * len(wanted) + 4
        for name in wanted:
            (batch,) = (each for each in batches if each.covers(name))
            assert set(numbers_for(name)) <= set(map(int, re.findall(r"\d+", batch.selector)))


def test_a_newcomer_costs_no_list_of_the_others_and_a_crowd_is_one_watch():
    (first,) = batches_for({"a", "b"}, ())
    assert batches_for({"a", "c"}, (first,))[0] == first
    many = {f"n{count}" for count in range(MAX_NAMED)}
    assert len(batches_for(many, ())[0].selector) < 7500
    assert batches_for(many | {"a"}, ()) == batches_for(many, EVERYONE) == EVERYONE
