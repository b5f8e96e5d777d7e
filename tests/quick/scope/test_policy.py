"""Where a scope comes from."""

import pytest

from edgeproxy.cluster import names
from edgeproxy.cluster.records import Namespace, Service
from edgeproxy.scope.policy import Policy, scope_of
from edgeproxy.scope.tiers import ScopeError, format_tiers, group_of, parse_tiers

KUBEEDGE, OPENYURT, SUPEREDGE = names.KUBEEDGE_TOPOLOGY, names.OPENYURT_TOPOLOGY, names.SUPEREDGE_TOPOLOGY


def scope(annotations=None, namespace=None, in_group=True, policy=None, name="web", **fields):
    service = Service("default", name, annotations=annotations or {}, **fields)
    return scope_of(service, Namespace("default", scope=namespace), policy or Policy(), in_group)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" Node ,GROUP,  cluster", "node,group,cluster"),
        ("Group:Park-A, LABEL:example.com/Rack", "group:Park-A,label:example.com/Rack"),
        ("node,node", "node"),
    ],
)
def test_reading(text, expected):
    assert format_tiers(parse_tiers(text)) == expected


@pytest.mark.parametrize(
    "text", ["", "node,", "zone", "group:", "label", "node:x", "group:a b", "ungrouped", "node," * 20]
)
def test_unreadable(text):
    with pytest.raises(ScopeError):
        parse_tiers(text)


@pytest.mark.parametrize(
    ("given", "tiers", "warnings"),
    [
        ({}, "group,cluster", 0),
        (
            {"annotations": {names.SCOPE: "node", KUBEEDGE: "range-nodegroup"}, "namespace": "cluster"},
            "node",
            0,
        ),
        ({"annotations": {names.SCOPE: "clutser"}}, "group", 1),
        ({"annotations": {names.SCOPE: "cluster"}, "policy": Policy(node_local_only=True)}, "node", 0),
        ({"annotations": {KUBEEDGE: "range-nodegroup"}, "namespace": "node"}, "group", 0),
        ({"annotations": {KUBEEDGE: "range-nodegroup"}, "in_group": False}, "ungrouped", 0),
        ({"annotations": {KUBEEDGE: "range-node"}, "namespace": "node"}, "node", 1),
        ({"annotations": {OPENYURT: "kubernetes.io/zone"}}, "group", 0),
        ({"annotations": {OPENYURT: "openyurt.io/nodepool"}, "in_group": False}, "node", 0),
        ({"annotations": {OPENYURT: "kubernetes.io/hostname"}}, "node", 0),
        ({"annotations": {OPENYURT: "*", SUPEREDGE: '["a","b"]'}}, "label:a|b", 1),
        ({"annotations": {SUPEREDGE: "[]"}}, "group,cluster", 1),
        ({"annotations": {SUPEREDGE: "[" * 10_000}}, "group,cluster", 1),
        ({"namespace": "node,cluster"}, "node,cluster", 0),
        ({"namespace": "nod"}, "group", 1),
        ({"traffic_distribution": "PreferClose"}, "cluster", 0),
        ({"traffic_distribution": "PreferClose", "namespace": "group"}, "group", 0),
        (
            {"traffic_distribution": "PreferClose", "annotations": {names.SCOPE: "node,cluster"}},
            "node,cluster",
            0,
        ),
        ({"annotations": {names.TOPOLOGY_MODE: "Auto"}}, "cluster", 0),
        ({"annotations": {names.TOPOLOGY_MODE: "Disabled"}}, "group,cluster", 0),
        ({"headless": True, "publish_not_ready": True}, "cluster", 0),
        ({"headless": True}, "group,cluster", 0),
        ({"name": "kubernetes", "namespace": "node", "policy": Policy(node_local_only=True)}, "cluster", 0),
    ],
    ids=lambda value: str(value)[:80],
)
def test_first_match(given, tiers, warnings):
    found = scope(**given)
    assert (format_tiers(found.tiers), len(found.warnings)) == (tiers, warnings)


def test_the_group_is_the_first_label_that_the_node_has():
    kubeedge, pool, desired = names.GROUP_LABELS
    assert group_of({desired: "c", pool: "b"}, names.GROUP_LABELS) == "b"
    assert group_of({kubeedge: "", desired: "c"}, names.GROUP_LABELS) == "c"
    assert group_of({kubeedge: "a"}, ("pool",)) == ""
