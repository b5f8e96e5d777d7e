"""Drift, the rollout order, and an application's status."""

import pytest

from edgeproxy.hub.plan.application import Placement, Rollout
from edgeproxy.hub.plan.changes import patch_for
from edgeproxy.hub.plan.rendering import render
from tests.quick.hub.samples import application, config_map, merged, node, replicas_status, stored, workload

NOWHERE = Placement([], {"a", "b", "c"}, [])


def made(app, **statuses):
    """Those of the application's objects that `statuses` names, with `_` for `-`, as if written."""
    return {
        each.id: stored(each.body) | {"status": statuses[name]}
        for each in render(stored(app)).objects
        if (name := each.id[1].replace("-", "_")) in statuses
    }


def rollout(app, live):
    return Rollout(stored(app), render(stored(app)), live)


def written(app, live):
    return [desired.id[1] for desired, _ in rollout(app, live).writes()]


def in_pod(**container):
    return {"spec": {"template": {"spec": {"containers": [{"name": "web", "image": "web:1", **container}]}}}}


@pytest.mark.parametrize(
    ("template", "live", "drifted"),
    [
        ({}, in_pod(imagePullPolicy="Always", resources={}), False),
        (
            {},
            {"spec": {"replicas": 5, "template": {"metadata": {"annotations": {"restartedAt": "now"}}}}},
            False,
        ),
        ({"stdin": False, "args": []}, in_pod(), False),
        (
            {"resources": {"limits": {"cpu": 0.5, "memory": "2048Ki"}}},
            in_pod(resources={"limits": {"cpu": "500m", "memory": "2Mi"}}),
            False,
        ),
        ({"resources": {"limits": {"memory": "2M"}}}, in_pod(resources={"limits": {"memory": "2Mi"}}), True),
        ({"env": [{"name": "N", "value": "1000"}]}, in_pod(env=[{"name": "N", "value": "1k"}]), True),
        ({"args": ["a"]}, in_pod(args=["a", "b"]), True),
        ({}, in_pod(env=[{"name": "ADDED"}]), True),
        ({}, {"spec": {"template": {"spec": {"nodeSelector": {"added": "1"}}}}}, True),
        ({}, {"metadata": {"annotations": {"edgeproxy.io/applied": "{not json"}}}, True),
    ],
)
def test_drift(template, live, drifted):
    (desired,) = render(stored(application(workload(**template), groups=["a"]))).objects
    patch = patch_for(merged(desired.body, live), desired.body)
    assert bool(patch) == drifted
    assert merged(merged(desired.body, live), patch or {}) == (
        desired.body if drifted else merged(desired.body, live)
    )


def ready(count, **more):
    return replicas_status(1, count, **more)


@pytest.mark.parametrize(
    ("order", "statuses", "expected"),
    [
        (None, {}, ["web-a", "web-b", "web-c"]),
        ("b", {}, ["web-b"]),
        ("b", {"web_b": ready(1, total=2)}, []),
        ("b", {"web_b": ready(2)}, ["web-a", "web-c"]),
        ("b = 1, c", {"web_b": ready(1, total=2)}, ["web-c"]),
        ("b=0, c", {}, ["web-b", "web-c"]),
        ("b=3", {"web_b": ready(2)}, []),
        ("a + b", {"web_a": ready(2)}, ["web-b"]),
        ("a, b", {"web_a": ready(0, total=2), "web_b": ready(2)}, []),
        ("a", {"web_a": replicas_status(0, 2)}, []),
    ],
)
def test_the_order(order, statuses, expected):
    app = application(workload(replicas=2), groups="abc", order=order)
    assert written(app, made(app, **statuses)) == expected


@pytest.mark.parametrize("order", ["a=x", "a,,b", "a, a", "z", "a=-1"])
def test_an_unreadable_order_holds_every_target(order):
    app = application(workload(), config_map(), order=order)
    assert written(app, {}) == ["settings"]
    assert (
        rollout(app, {})
        .status(NOWHERE)["message"]
        .startswith("metadata.annotations[edgeproxy.io/rollout-order]: ")
    )


def test_a_small_workload_needs_only_its_own_replicas():
    app = application(workload(replicas=3), workload("db", "StatefulSet", 1), order="a=2")
    assert written(app, made(app, web_a=ready(2, total=3), db_a=ready(0, total=1))) == []
    assert written(app, made(app, web_a=ready(2, total=3), db_a=ready(1))) == ["web-b", "db-b"]


def test_a_label_target_can_be_ranked():
    app = application(workload(), groups=["a"], labels=[{}], order="targetNodeLabels[0], a")
    assert [name[:7] for name in written(app, {})] == ["web-ls-"]


def test_drift_is_repaired_even_behind_the_order():
    app = application(workload(replicas=2), order="a")
    live = {key: merged(each, {"spec": {"replicas": 5}}) for key, each in made(app, web_b=ready(2)).items()}
    assert written(app, live) == ["web-a", "web-b"]


def test_nothing_is_removed_while_the_spec_has_a_fault():
    live = made(application(workload()), web_a={}, web_b={})
    assert [name for _, name in rollout(application(workload(), groups=["a"]), live).dropped()] == ["web-b"]
    assert rollout(application(workload(), groups=["a", "b "]), live).dropped() == []


def test_status_names_the_groups_that_a_label_target_leaves_unserved():
    selector = {"matchExpressions": [{"key": "city", "operator": "NotIn", "values": ["oslo"]}]}
    app = application(workload(replicas=1), groups=["d"], labels=[{"labelSelector": selector}])
    by_group, by_labels = render(stored(app)).objects
    live = {each.id: stored(each.body) | {"status": ready(1)} for each in (by_group, by_labels)}
    nodes = [
        *(node(f"{name}1", group=name) for name in "abcd"),
        node("e1", group="e", city="oslo"),
        node("loose"),
    ]

    def pod(host, status="True", **metadata):
        metadata = {"labels": by_labels.body["spec"]["template"]["metadata"]["labels"], **metadata}
        return merged(node("pod", status), {"metadata": metadata, "spec": {"nodeName": host}})

    pods = [
        pod("a1"),
        pod("b1", "False"),
        pod("c1", deletionTimestamp="now"),
        pod("c1", labels={"app": "other"}),
    ]
    status = rollout(app, live).status(Placement(nodes, set("abcde"), pods))
    assert (status["phase"], status["message"]) == ("Available", "no ready replica in b, c")


def test_status_names_a_target_without_nodes():
    app = application(workload(), groups=["a", "typo"], labels=[{}])
    assert rollout(app, {}).status(NOWHERE)["message"] == "no node is in typo, targetNodeLabels[0]"


@pytest.mark.parametrize(
    ("kind", "unfinished", "finished"),
    [
        (("batch/v1", "Job"), {"active": 1}, {"conditions": [{"type": "Complete", "status": "True"}]}),
        (("v1", "PersistentVolumeClaim"), {"phase": "Pending"}, {"phase": "Bound"}),
        (
            ("apps/v1", "DaemonSet"),
            {
                "observedGeneration": 1,
                "desiredNumberScheduled": 2,
                "numberReady": 2,
                "updatedNumberScheduled": 1,
            },
            {
                "observedGeneration": 1,
                "desiredNumberScheduled": 2,
                "numberReady": 2,
                "updatedNumberScheduled": 2,
            },
        ),
    ],
)
def test_when_a_shared_object_is_available(kind, unfinished, finished):
    app = application({"apiVersion": kind[0], "kind": kind[1], "metadata": {"name": "once"}})
    phases = [rollout(app, made(app, once=each)).status(NOWHERE)["phase"] for each in (unfinished, finished)]
    assert phases == ["Processing", "Available"]
