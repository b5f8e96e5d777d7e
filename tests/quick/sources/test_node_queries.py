"""The selectors must find every Node that a tier admits."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeproxy.cluster.records import Node
from edgeproxy.scope.policy import Policy
from edgeproxy.scope.tiers import CLUSTER, GROUP, UNGROUPED, Place, Reach, Tier, admits, group_of
from edgeproxy.sources.api.node_queries import MAX_SELECTORS, queries_for, queries_for_changes
from edgeproxy.sources.api.query import Query
from edgeproxy.sources.decode import NODES

POLICY = Policy(group_labels=("first", "second"))
LABELS = st.dictionaries(st.sampled_from(["first", "second", "rack"]), st.sampled_from(["", "a", "b"]))
TIERS = [
    GROUP,
    Tier(Reach.GROUP, ("a",)),
    Tier(Reach.GROUP, ("b",)),
    Tier(Reach.LABEL, ("rack", "first")),
    UNGROUPED,
]


def matches(selector, labels):
    def holds(term):
        if found := re.fullmatch(r"(\w+) (in|notin) \((.*)\)", term):
            return (labels.get(found[1]) in found[3].split(",")) == (found[2] == "in")
        key, _, value = term.partition("=")
        return term[1:] not in labels if term.startswith("!") else labels.get(key) == value

    return all(map(holds, re.findall(r"(?:[^,(]|\(.*?\))+", selector)))


@given(LABELS, st.lists(LABELS, min_size=8, max_size=8), st.sets(st.sampled_from(TIERS)))
def test_every_admitted_node_is_selected_and_the_group_with_addresses(own, others, tiers):
    here = Place("here", group_of(own, POLICY.group_labels), own)
    tiers = tiers - {UNGROUPED} if here.group else tiers  # Only a Node in no group is given that tier.
    queries = queries_for(Node("here", labels=own), tiers, POLICY, everyone=False)
    for labels in others:
        there = Place("there", group_of(labels, POLICY.group_labels), labels)
        selecting = [query for query in queries if matches(query.labels, labels)]
        assert selecting or not any(admits(tier, here, there) for tier in tiers)
        assert any(not query.metadata_only for query in selecting) or not admits(GROUP, here, there)


def test_a_cluster_without_groups_watches_no_other_node():
    assert queries_for(Node("here"), [GROUP, CLUSTER], POLICY, everyone=False) == []


def test_too_many_selectors_become_one_watch():
    labels = {f"key{count}": "x" for count in range(MAX_SELECTORS + 1)}
    (query,) = queries_for(
        Node("here", labels=labels), [Tier(Reach.LABEL, tuple(labels))], POLICY, everyone=False
    )
    assert query.metadata_only and not query.labels


@pytest.mark.parametrize(
    ("labels", "left"),
    [
        ("site in (a,b),older notin (a,b)", "site notin (a,b)"),
        ("example.com/aisle=7", "example.com/aisle notin (7)"),
        ("site=", "site notin ()"),
        ("!site,!older", "site"),
        ("", None),
    ],
)
def test_the_lists_that_show_who_has_joined_or_left(labels, left):
    members = [Node("a1", labels={"kubernetes.io/hostname": "host-1"}), Node("bare")]
    queries = queries_for_changes(Query(NODES, labels, "metadata.name!=here"), members)
    assert [(each.labels, each.fields) for each in queries] == [
        (labels, "metadata.name!=here,metadata.name!=a1,metadata.name!=bare"),
        *([(f"kubernetes.io/hostname in (host-1),{left}", "metadata.name!=here")] if left else []),
    ]
