"""NodeGroups on a real API server."""

import pytest

from tests.lab.hub.cloud import until, until_equal
from tests.quick.hub.samples import GROUP, node, node_group

pytestmark = pytest.mark.xdist_group("hub")

ZONE = "topology.kubernetes.io/zone"


def labelled(cloud, key=GROUP):
    nodes = cloud.request("GET", "/api/v1/nodes")["items"]
    return {each["metadata"]["name"]: each["metadata"].get("labels", {}).get(key) for each in nodes}


def test_labels_and_status_follow_the_groups(cloud):
    a, b = (
        node_group("a", nodes=["n1"], matchLabels={"park": "a"}),
        node_group("b", nodes=["n2", "n3", "gone"]),
    )
    for each in (node("n1"), node("n2", "False", park="a"), node("n3"), node("n4", group="by-hand"), a):
        cloud.put(each)
    until_equal(lambda: labelled(cloud), {"n1": "a", "n2": "a", "n3": None, "n4": "by-hand"})
    cloud.put(b)
    assert [tuple(each.values()) for each in until(lambda: cloud.status(b), "a status")["nodeStatuses"]] == [
        ("gone", "Unknown", "Failed", "there is no such node"),
        ("n2", "NotReady", "Failed", "it belongs to group a"),
        ("n3", "Ready", "Succeeded"),
    ]
    assert labelled(cloud) == {"n1": "a", "n2": "a", "n3": "b", "n4": "by-hand"}
    assert cloud.events(b) == [
        ("NodeInOtherGroup", "spec.nodes[0]: node n2 belongs to group a"),
        ("UnknownNode", "spec.nodes[2]: there is no node gone"),
    ]
    assert (cloud.status(a)["ready"], cloud.status(a)["message"]) == ("1/2", "not ready: n2")

    cloud.patch(node("n2"), {"status": node("n2")["status"]}, "/status")
    until_equal(lambda: cloud.status(a)["phase"], "Available")
    assert [row[:3] for row in cloud.table("ng")] == [
        ["NAME", "READY", "STATUS"],
        ["a", "2/2", "Available"],
        ["b", "1/1", "Processing"],
    ]

    for name, value in (("n1", None), ("n2", "b"), ("n3", "nonsense")):
        cloud.patch(node(name), {"metadata": {"labels": {GROUP: value}}})
    until_equal(lambda: labelled(cloud), {"n1": "a", "n2": "a", "n3": "b", "n4": "by-hand"})

    cloud.delete(a)
    until_equal(lambda: labelled(cloud), {"n1": None, "n2": "b", "n3": "b", "n4": "by-hand"})
    until_equal(lambda: cloud.get(node("n1"))["metadata"].get("annotations"), None)


def test_a_zone_is_set_and_given_back(cloud):
    group = node_group("a", matchLabels={}, topologyEnabled=True)
    for each in (node("n1", **{ZONE: "west"}), node("n2"), group):
        cloud.put(each)
    until_equal(lambda: labelled(cloud, ZONE), {"n1": "a", "n2": "a"})
    cloud.delete(group)
    until_equal(lambda: labelled(cloud, ZONE), {"n1": "west", "n2": None})


def test_a_node_that_moves_loses_only_its_old_groups_pods(cloud, namespace):
    def pods():
        found = cloud.request("GET", f"/api/v1/namespaces/{namespace}/pods")["items"]
        return {each["metadata"]["name"] for each in found if "deletionTimestamp" not in each["metadata"]}

    for each in (node("n1"), node("n2"), node_group("a", nodes=["n1", "n2"]), node_group("b", nodes=["n1"])):
        cloud.put(each)
    until_equal(lambda: labelled(cloud), {"n1": "a", "n2": "a"})
    for name, host, group in (
        ("old", "n1", "a"),
        ("new", "n1", "b"),
        ("plain", "n1", None),
        ("stays", "n2", "a"),
    ):
        metadata = {
            "name": name,
            "namespace": namespace,
            "labels": {"edgeproxy.io/target-group": group} if group else {},
        }
        spec = {"nodeName": host, "containers": [{"name": "web", "image": "web"}]}
        cloud.put({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    cloud.put(node_group("a", nodes=["n2"]))
    until_equal(lambda: cloud.get(node("n1"))["metadata"]["annotations"], {"edgeproxy.io/claimed-by": "b"})
    assert pods() == {"new", "plain", "stays"}


def test_a_bad_group_holds_up_no_other(cloud):
    bad, good = node_group("x" * 64, "192.0.2.9-192.0.2.1", nodes=["n1"]), node_group("good", nodes=["n1"])
    for each in (node("n1"), bad, good):
        cloud.put(each)
    until_equal(lambda: cloud.status(good).get("phase"), "Available")
    messages = [each["message"] for each in until(lambda: cloud.status(bad), "a status")["problems"]]
    assert [each.split(":")[0] for each in messages] == [
        "metadata.name",
        "metadata.annotations[edgeproxy.io/gateway-pool]",
    ]
    assert {message for _, message in cloud.events(bad)} == set(messages)


def test_a_group_that_kubeedge_once_ran_can_be_deleted(cloud):
    group = node_group("a", nodes=["n1"])
    group["metadata"]["finalizers"] = ["apps.kubeedge.io/nodegroup-controller"]
    cloud.put(node("n1", group="a"))
    cloud.put(group)
    cloud.delete(group)
    until_equal(lambda: cloud.get(group), None)
    assert labelled(cloud) == {"n1": None}
