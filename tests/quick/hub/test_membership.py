"""Which group a node gets, and the steps that take it there."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeproxy.hub.plan.membership import Membership
from tests.quick.hub.samples import GROUP, merged, node, node_group

ZONE = "topology.kubernetes.io/zone"


def aged(*groups):
    return [merged(each, {"metadata": {"creationTimestamp": f"200{age}"}}) for age, each in enumerate(groups)]


def settle(groups, subject):
    """The node once the hub has nothing left to do, and whether its old group's pods were evicted."""
    evicted = False
    for _ in range(3):
        if not (change := Membership(groups, [subject]).change_for(subject)):
            return subject, evicted
        evicted |= change.evict_first
        subject = merged(subject, {"metadata": change.metadata})
    raise AssertionError(f"it never settles: {subject}")


def claimed(label, claim):
    return node("n", annotations={"edgeproxy.io/claimed-by": claim}, **({"group": label} if label else {}))


BOTH = node_group("z", nodes=["n"]), node_group("a", nodes=["n"])


@pytest.mark.parametrize(
    ("groups", "subject", "label", "evicted"),
    [
        pytest.param([node_group("a")], node("n"), None, False, id="no selector selects nothing"),
        pytest.param([node_group("a", matchLabels={})], node("n"), "a", False, id="an empty one selects all"),
        pytest.param(
            [node_group("a", matchLabels={"x": "1", "y": "1"})],
            node("n", x="1"),
            None,
            False,
            id="all labels",
        ),
        pytest.param(BOTH, node("n"), "z", False, id="the oldest wins"),
        pytest.param(BOTH, node("n", group="a"), "a", False, id="the holder beats the oldest"),
        pytest.param(BOTH, claimed("z", "a"), "a", False, id="an edited label does not move it"),
        pytest.param(BOTH[:1], claimed("a", "a"), "z", True, id="it moves when its group goes"),
        pytest.param(BOTH[:1], claimed("z", "a"), "z", True, id="a move that a kill cut short"),
        pytest.param([], claimed("a", "a"), None, True, id="deletion frees it"),
        pytest.param([], node("n", group="a"), "a", False, id="a label by hand stays"),
        pytest.param(
            [node_group("a")], node("n", group="a"), None, False, id="unless that group does not want it"
        ),
        pytest.param(
            [node_group("a", matchLabels={"x": "a b"})],
            claimed("a", "a"),
            "a",
            False,
            id="a typo keeps members",
        ),
        pytest.param(
            [node_group("a", matchLabels={GROUP: "b"})], node("n", group="b"), "b", False, id="no poaching"
        ),
    ],
)
def test_the_label(groups, subject, label, evicted):
    settled, was_evicted = settle(aged(*groups), subject)
    assert (settled["metadata"]["labels"].get(GROUP), was_evicted) == (label, evicted)


LABELS = st.dictionaries(st.sampled_from(["x", ZONE, GROUP]), st.sampled_from("abc"))
SPECS = st.fixed_dictionaries(
    {}, optional={"nodes": st.just(["n"]), "matchLabels": LABELS, "topologyEnabled": st.booleans()}
)


@given(LABELS, st.lists(st.dictionaries(st.sampled_from("abc"), SPECS), max_size=4))
def test_any_history_settles_and_gives_the_node_its_own_labels_back(labels, history):
    subject = node("n", **labels)
    for specs in (*history, {}):
        subject, _ = settle(aged(*(node_group(name, **spec) for name, spec in specs.items())), subject)
    assert subject["metadata"]["annotations"] == {}
    assert subject["metadata"]["labels"] in (labels, merged(labels, {GROUP: None}))


def test_a_refused_label_is_in_the_status():
    status = Membership([node_group("a", nodes=["n"])], [node("n")]).status("a", {"n": "denied by policy"})
    assert (status["phase"], status["ready"], status["message"]) == (
        "Processing",
        "0/0",
        "node n: denied by policy",
    )
    assert status["nodeStatuses"][0]["selectionStatus"] == "Failed"
