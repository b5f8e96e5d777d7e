"""Restarts, kills, replicas and switches."""

import copy
import signal

import pytest

from tests.lab.hub.cloud import NAMESPACE, until, until_equal
from tests.lab.hub.sliced import per_group, written
from tests.lab.hub.test_applications import Team, every_kind
from tests.lab.hub.test_gateway_addresses import given
from tests.lab.hub.test_node_groups import labelled
from tests.quick.hub.samples import application, gateway, node, node_group, workload

pytestmark = pytest.mark.xdist_group("hub")

LEASE = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases/edgeproxy-hub"


def logs(hub, text, times=1):
    until(lambda: hub.output().count(text) >= times, f"{text!r} in the log")


def test_a_quiet_cluster_causes_no_writes_even_after_a_restart(cloud, namespace):
    def passes_of_every_controller(number):
        """Objects that come later are served later, so once these are done, so are all the others."""
        marker, app = f"marker-{number}", application(name=f"marker-{number}", namespace=namespace, groups=[])
        for each in (node_group(marker), app, gateway(marker, "*=203.0.113.1")):
            cloud.put(each)
        until(lambda: cloud.status(node_group(marker)) and cloud.status(app), "statuses")
        until(lambda: given(cloud, gateway(marker))[1], "a gateway's status")

    groups = (
        node_group("a", "192.0.2.1", nodes=["n1", "gone"], topologyEnabled=True),
        node_group("b", nodes=["n2"]),
    )
    for each in (node("n1"), node("n2"), *groups, gateway("first"), gateway("starved")):
        cloud.put(each)
    labels = [{"labelSelector": {"matchExpressions": [{"key": "city", "operator": "DoesNotExist"}]}}]
    team = Team(cloud, namespace)
    team.deploy(
        *every_kind(), {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "bad"}}, labels=labels
    )
    until(
        lambda: all(cloud.get(gateway(name))["status"].get("conditions") for name in ("first", "starved")),
        "conditions",
    )
    passes_of_every_controller(0)
    assert cloud.hub.stop() == 0
    before = len(cloud.hub_writes())
    logs(cloud.start_hub(), "controller has started", 4)
    heartbeat = {"type": "Ready", "status": "True", "lastHeartbeatTime": "2030-01-01T00:00:00Z"}
    cloud.patch(node("n1"), {"status": {"conditions": [heartbeat]}}, "/status")
    passes_of_every_controller(1)
    until(lambda: len(cloud.hub_writes()) >= before + 3, "the audit log")
    assert [each for each in cloud.hub_writes()[before:] if "marker-1" not in each[1]] == []


def test_one_replica_leads_and_a_kill_at_work_loses_nothing(cloud, namespace):
    assert cloud.hub.stop() == 0
    assert cloud.find(LEASE)["spec"]["holderIdentity"] == ""
    names = [f"g{number}" for number in range(30)]
    for name in names:
        cloud.put(node(name))
        cloud.put(node_group(name, "192.0.2.0/24", nodes=[name]))
    services = [gateway(f"web-{number}") for number in range(4)]
    for each in (*services, application(workload(), groups=names, namespace=namespace)):
        cloud.put(each)
    first = cloud.start_hub("--lease-seconds=4")
    until(lambda: "created /apis/apps" in first.output(), "the first Deployment")
    first.kill()
    early = {each["metadata"]["name"]: given(cloud, each)[0] for each in services}
    cloud.delete(node_group("g0"))

    replicas = [cloud.start_hub("--lease-seconds=4"), cloud.start_hub("--lease-seconds=4")]
    until_equal(lambda: labelled(cloud), {name: name for name in names} | {"g0": None})
    until_equal(lambda: Team(cloud, namespace).names(), {f"deployments/web-{name}" for name in names})
    until_equal(lambda: len({address for each in services for address in given(cloud, each)[1]}), 4 * 29)
    for name, text in early.items():
        assert not text or text.split(", ")[1:] == given(cloud, gateway(name))[0].split(", ")
    holder = cloud.find(LEASE)["spec"]["holderIdentity"]
    leader, standby = sorted(replicas, key=lambda each: f"leading, as {holder}" not in each.output())
    logs(standby, f"standing by: {holder}")

    leader.popen.send_signal(signal.SIGSTOP)  # As in a frozen VM: it wakes to find another leader.
    cloud.put(node_group("g0", nodes=["g0"]))
    until_equal(lambda: labelled(cloud)["g0"], "g0")
    leader.popen.send_signal(signal.SIGCONT)
    logs(leader, "no longer leading")
    assert (leader.stop(), standby.stop()) == (0, 0)


def test_a_controller_that_is_off_touches_nothing_and_needs_no_rights(cloud, namespace):
    assert cloud.hub.stop() == 0
    group, app, service = (
        node_group("a", "192.0.2.1", nodes=["n1"]),
        application(namespace=namespace),
        gateway("web"),
    )
    is_done = {
        "nodeGroups": lambda: cloud.status(group),
        "edgeApplications": lambda: cloud.status(app),
        "gatewayAddresses": lambda: given(cloud, service)[1],
        "groupSlices": lambda: written(cloud),
    }
    for each in (node("n1"), group, app, service, per_group("till")):
        cloud.put(each)
    try:
        for index, (name, done) in enumerate(is_done.items()):
            cloud.install_chart(*(f"hub.controllers.{other}=false" for other in is_done if other != name))
            hub = cloud.start_hub()
            until(done, name)
            assert hub.stop() == 0
            assert hub.output().count("controller has started") == 1
            assert [bool(each()) for each in is_done.values()] == [other <= index for other in range(4)]
    finally:
        cloud.install_chart()


def test_the_hub_outlasts_its_api_server(cloud):
    hub = cloud.hub
    cloud.put(node("n1"))
    cloud.put(node_group("a", nodes=["n1"]))
    until_equal(lambda: labelled(cloud), {"n1": "a"})
    cloud.apiserver.kill()
    logs(hub, "no answer from")
    cloud.start_apiserver()
    cloud.delete(node_group("a"))
    cloud.put(node("n2"))
    cloud.put(node_group("b", nodes=["n2"]))
    until_equal(lambda: labelled(cloud), {"n1": None, "n2": "b"})
    assert (hub.stop(), "Traceback" in hub.output()) == (0, False)
    cloud.start_hub()  # With a clean log: an API server that is starting refuses even rightful requests.


def test_a_crd_without_our_status_fields_causes_no_repeated_writes(cloud):
    """KubeEdge's own CRDs are such."""
    crd = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/nodegroups.apps.kubeedge.io"
    versions = cloud.find(crd)["spec"]["versions"]
    narrow = copy.deepcopy(versions)
    status = narrow[0]["schema"]["openAPIV3Schema"]["properties"]["status"]
    status["properties"] = {"nodeStatuses": status["properties"]["nodeStatuses"]}

    def prunes():
        patch = {"status": {"message": "probe"}}
        return "message" not in cloud.patch(node_group("probe"), patch, "/status?dryRun=All").get(
            "status", {}
        )

    cloud.put(node_group("probe"))
    cloud.request("PATCH", crd, {"spec": {"versions": narrow}})
    try:
        until(prunes, "the narrow CRD")
        for name in ("first", "second", "third"):
            cloud.put(node_group(name, nodes=["gone"]))
            until(lambda name=name: cloud.get(node_group(name)).get("status"), "a status")
        assert cloud.get(node_group("first"))["status"].keys() == {"nodeStatuses"}
        writes = [each for each in cloud.hub_writes() if "/nodegroups/first/" in each[1]]
        assert len(writes) == len(cloud.events(node_group("first"))) == 1
    finally:
        cloud.request("PATCH", crd, {"spec": {"versions": versions}})
        until(lambda: not prunes(), "our CRD")
