"""Gateway addresses on a real API server."""

import pytest

from tests.lab.hub.cloud import NAMESPACE, until, until_equal
from tests.quick.hub.samples import application, gateway, node_group

pytestmark = pytest.mark.xdist_group("hub")

ADDRESSES = "edgeproxy.io/gateway-addresses"


def given(cloud, service):
    """The annotation that agents read, and the status."""
    live = cloud.get(service) or {"metadata": {}, "status": {"loadBalancer": {}}}
    ingress = live["status"]["loadBalancer"].get("ingress", [])
    assert all(each["ipMode"] == "Proxy" for each in ingress)
    return live["metadata"].get("annotations", {}).get(ADDRESSES), [each["ip"] for each in ingress]


def test_addresses_are_given_kept_and_freed(cloud):
    manual, first, second = gateway("manual", "*=192.0.2.10"), gateway("first"), gateway("second")
    cloud.put(manual)
    until_equal(lambda: given(cloud, manual), ("*=192.0.2.10", ["192.0.2.10"]))
    for each in (
        node_group("a", "192.0.2.10-192.0.2.12"),
        node_group("b", "198.51.100.1"),
        node_group("c"),
        first,
    ):
        cloud.put(each)
    both = ("a=192.0.2.11, b=198.51.100.1", ["192.0.2.11", "198.51.100.1"])
    until_equal(lambda: given(cloud, first), both)
    cloud.put(second)
    until_equal(lambda: given(cloud, second), ("a=192.0.2.12", ["192.0.2.12"]))
    (condition,) = cloud.get(second)["status"]["conditions"]
    assert (condition["status"], condition["reason"]) == ("False", "PoolExhausted")
    assert "gateway-pool of b has no free address" in condition["message"]
    assert cloud.events(second) == [("PoolExhausted", condition["message"])]

    cloud.patch(first, {"metadata": {"annotations": {ADDRESSES: None}}})
    until_equal(lambda: given(cloud, first), both)

    assert cloud.hub.stop() == 0
    cloud.delete(first)
    cloud.start_hub()
    until_equal(
        lambda: given(cloud, second), ("a=192.0.2.12, b=198.51.100.1", ["192.0.2.12", "198.51.100.1"])
    )
    assert cloud.get(second)["status"]["conditions"][0]["status"] == "True"

    cloud.patch(second, {"spec": {"type": "ClusterIP", "loadBalancerClass": None}})
    until_equal(lambda: given(cloud, second), (None, []))
    until_equal(lambda: cloud.get(second)["status"], {"loadBalancer": {}})


def test_an_applications_gateway_keeps_its_address_through_an_update(cloud, namespace):
    service = gateway("web", "")
    service["metadata"]["namespace"] = namespace
    cloud.put(node_group("a", "192.0.2.16/30"))
    cloud.put(application(service, namespace=namespace))
    until_equal(lambda: given(cloud, service), ("a=192.0.2.17", ["192.0.2.17"]))
    service["spec"]["sessionAffinity"] = "ClientIP"
    cloud.put(application(service, namespace=namespace))
    until(lambda: cloud.get(service)["spec"]["sessionAffinity"] == "ClientIP", "the update")
    assert given(cloud, service) == ("a=192.0.2.17", ["192.0.2.17"])


def test_cleanup_clears_only_our_statuses_and_only_once_no_hub_runs(cloud):
    def clean():
        return cloud.netns.attempt(
            "edgeproxy", "hub", "--cleanup", f"--kubeconfig={cloud.kubeconfig}", *lease
        )

    lease = (f"--lease-namespace={NAMESPACE}", "--lease-seconds=2")
    manual, allocated, foreign = gateway("manual", "*=192.0.2.10"), gateway("allocated"), gateway("foreign")
    foreign["spec"]["loadBalancerClass"] = "example.com/other"
    for each in (node_group("a", "192.0.2.11"), manual, allocated, foreign):
        cloud.put(each)
    theirs = {"loadBalancer": {"ingress": [{"ip": "192.0.2.99", "ipMode": "VIP"}]}}
    cloud.patch(foreign, {"status": theirs}, "/status")
    until_equal(lambda: given(cloud, allocated), ("a=192.0.2.11", ["192.0.2.11"]))
    refused = clean()
    assert refused.returncode == 1 and "stop it first" in refused.stderr
    assert given(cloud, manual) == ("*=192.0.2.10", ["192.0.2.10"])

    assert cloud.hub.stop() == 0
    assert clean().returncode == 0
    statuses = [cloud.get(each)["status"] for each in (manual, allocated, foreign)]
    assert statuses == [{"loadBalancer": {}}, {"loadBalancer": {}}, theirs]
    cloud.start_hub()
    until_equal(lambda: given(cloud, allocated), ("a=192.0.2.11", ["192.0.2.11"]))
