"""Group slices, with the real API server, slice controller, kube-proxy and CoreDNS."""

import sys

import pytest
from msgspec import structs

from edgeproxy.cluster import names
from edgeproxy.lab import objects
from edgeproxy.lab.network import CLOUD_ADDRESS, POD_PORT, Lab
from edgeproxy.lab.traffic import who_answers
from tests.lab import release
from tests.lab.control_plane import path_of
from tests.lab.dns.test_against_coredns import COREFILE
from tests.lab.hub.cloud import NAMESPACE, until, until_equal
from tests.lab.hub.sliced import LABEL, SLICES, per_group, set_label, written
from tests.lab.sources.running import QUICK, RunningFeed, source_of
from tests.lab.sources.test_whole_agent import lookup, wait_answer, wait_cached

pytestmark = pytest.mark.xdist_group("hub")

WEB = "10.96.0.20"
GROUPS = {"a1": "a", "a2": "a", "b1": "b", "lone": "", **{f"far{n}": f"Site_{n}." + "x" for n in range(6)}}
PODS = {node: f"10.244.{number}.1" for number, node in enumerate(GROUPS)}


def run_pod(cloud, node, address):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"web-{node}", "labels": {"app": "web"}}}
    pod["spec"] = {"nodeName": node, "containers": [{"name": "web", "image": "web"}]}
    status = {
        "podIP": address,
        "podIPs": [{"ip": address}],
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    cloud.put(pod)
    cloud.patch(pod, {"status": status}, "/status")


def addresses(*nodes):
    return {PODS[each] for each in nodes}


def held(feed):
    return {each.address for owner in feed.store.slices_of(("default", "web")) for each in owner.endpoints}


@pytest.fixture
def slice_controller(cloud):
    controller = cloud.start_controller_manager("endpointslice", "--max-endpoints-per-slice=2")
    yield
    controller.kill()
    cloud.request("DELETE", "/api/v1/namespaces/default/pods?gracePeriodSeconds=0")


@pytest.fixture(autouse=True)
def no_slices_left(cloud):
    yield
    ours = f"labelSelector={names.SERVICE_NAME}!=kubernetes,!{names.FOR_GROUP}"
    cloud.request("DELETE", f"/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?{ours}")


def test_labels_moves_and_a_hub_that_comes_and_goes_never_blank_or_leak(cloud, slice_controller, tmp_path):
    ports = [{"name": "http", "port": 80, "targetPort": POD_PORT}]
    web = objects.service("web", selector={"app": "web"}, ports=ports, scope="group,cluster")
    for node, group in GROUPS.items():  # Groups by labels alone, and one of them by OpenYurt's.
        cloud.put(objects.node(node, labels={names.GROUP_LABELS[node == "b1"]: group}))
        run_pod(cloud, node, PODS[node])
    cloud.put(web)
    everyone, quick = set(PODS.values()), structs.replace(QUICK, hub_patience=0.3)
    feeds = [
        RunningFeed(cloud.netns, source_of(cloud), tmp_path / n, n, timings=quick) for n in ("a1", "lone")
    ]
    a1, lone = feeds

    def reads(count, *reasons):
        a1.wait(lambda: (len(held(a1)), a1.reasons()) == (count, set(reasons)), f"{count} endpoints")
        a1.wait_connected()

    try:
        for feed in feeds:
            feed.wait(lambda feed=feed: held(feed) == everyone, "the controller", 60)
            feed.wait_connected().views["web"].clear()
        set_label(cloud, web, True)
        reads(2 + 3)
        until_equal(lambda: set(written(cloud)), set(GROUPS.values()))
        assert written(cloud)[""] is None

        cloud.put(objects.node("a1", "b"))
        a1.wait_endpoints("web", addresses("a1", "b1"))
        reads(2 + 3)
        assert cloud.hub.stop() == 0
        cloud.put(objects.node("a1", "a"))
        a1.wait_endpoints("web", addresses("a1", "a2"))
        reads(len(everyone), "NoGroupSlice")
        cloud.start_hub()
        reads(2 + 3)

        for on in (False, True, False, True):
            set_label(cloud, web, on)
            reads(2 + 3 if on else len(everyone))
        assert lone.views["web"] in ([], [everyone])
        cloud.patch(
            web,
            {"metadata": {"annotations": {names.SCOPE: None, names.KUBEEDGE_TOPOLOGY: "range-nodegroup"}}},
        )
        lone.wait(lambda: held(lone) == addresses("lone"), "the slice of the nodes in no group")
        reads(2)
        run_pod(cloud, "a2", "10.244.99.1")
        a1.wait_endpoints("web", {PODS["a1"], "10.244.99.1"})
        at_home, away = addresses("a1", "a2"), addresses("a1", "b1")
        assert a1.views["web"][:-1] in ([away, at_home], [at_home, away, at_home])
        assert lone.views["web"] in ([addresses("lone")], [everyone, addresses("lone")])
        set_label(cloud, web, False)
        until_equal(lambda: written(cloud), {})
    finally:
        for feed in feeds:
            feed.stop()


def test_edits_are_undone_and_cleanup_removes_the_slices(cloud):
    cloud.put(objects.node("a1", "a"))
    cloud.put(per_group("web", scope="group"))
    cloud.put(objects.endpoint_slice("web", [{"addresses": ["10.244.0.1"], "nodeName": "a1"}]))
    wanted = {"a": {"10.244.0.1"}, "": set()}
    until_equal(lambda: written(cloud), wanted)
    (ours,) = cloud.request("GET", f"{SLICES}?labelSelector={names.FOR_GROUP}=a")["items"]
    assert ours["metadata"]["ownerReferences"][0]["uid"] == cloud.get(per_group("web"))["metadata"]["uid"]
    path = path_of(ours | {"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice"})
    for method, body in (
        ("PATCH", {"metadata": {"annotations": {names.GROUP_ENDPOINTS: "{}"}}}),
        ("PATCH", {"metadata": {"labels": {names.FOR_GROUP: None}}}),
        ("DELETE", None),
    ):
        cloud.request(method, path, body)
        until_equal(lambda: written(cloud), wanted)
    assert cloud.hub.stop() == 0
    flags = (
        "--cleanup",
        f"--kubeconfig={cloud.kubeconfig}",
        f"--lease-namespace={NAMESPACE}",
        "--lease-seconds=2",
    )
    cloud.netns.run(sys.executable, "-m", "edgeproxy", "hub", *flags)
    assert written(cloud) == {}


def test_packets_and_names_are_as_before_for_every_reader_and_after_an_offline_reboot(cloud):
    with Lab(cloud.netns) as lab:
        shop, plant = lab.site("shop"), lab.site("plant")
        ours, old, stock = shop.node("ours"), shop.node("old"), plant.node("stock")
        near, far = old.pod("near"), stock.pod("far")
        clients = {node: node.pod(f"client-{node.name}", 9) for node in (ours, old, stock)}
        cloud.apply(*(objects.node(node, node.site.name) for node in clients))
        cloud.apply(per_group("web", WEB), per_group("db", "None", scope="group"))
        named = objects.endpoint(near) | {"hostname": "db-0"}
        cloud.apply(objects.endpoint_slice("web", [near, far], labels=LABEL))
        cloud.apply(objects.endpoint_slice("db", [named, far], labels=LABEL))
        until_equal(lambda: (written(cloud, "db").get("shop"), len(written(cloud, "web"))), ({near.ip4}, 3))
        (corefile := lab.folder / "Corefile").write_text(
            COREFILE.format(kubeconfig=cloud.kubeconfig, upstream=CLOUD_ADDRESS)
        )
        stock.start("coredns", "coredns", "-conf", corefile)
        kube_proxy = cloud.start_kube_proxy(stock)
        released = old.start_agent(*cloud.agent_flags, env=release.environment(lab))
        agent = ours.start_agent(*cloud.agent_flags)

        def check(node):
            wait_answer(clients[node], WEB, "near")
            assert who_answers(clients[node], WEB, 80) == {"near"}
            until_equal(lambda: lookup(clients[node], "db"), {near.ip4})
            assert lookup(clients[node], "db-0.db") == {near.ip4}

        check(ours)
        check(old)
        until_equal(lambda: who_answers(clients[stock], WEB, 80), {"near", "far"})
        # A copy of this address in a slice without a Service's name would make the lookup time out.
        reverse = "dig", "+short", "+tries=1", "+time=1", "@127.0.0.1", "-x", near.ip4
        until(lambda: "db-0.db.default.svc.cluster.local." in stock.attempt(*reverse).stdout, "CoreDNS")
        assert "web-shop" not in kube_proxy.output() + released.output()
        assert "NoGroupSlice" not in agent.output() and "every site's" not in agent.output()

        selector = f"{names.FOR_GROUP}=shop"
        for each in cloud.request("GET", f"{SLICES}?labelSelector={selector}")["items"]:
            wait_cached(ours, f"{each['metadata']['name']}:0")
        shop.cut_uplink()
        ours.reboot()
        clients[ours] = ours.pod("client", 9)
        ours.start_agent(*cloud.agent_flags)
        check(ours)
        cloud.apply(objects.endpoint_slice("web", [far], labels=LABEL))
        shop.restore_uplink()
        wait_answer(clients[ours], WEB, "far")


@pytest.mark.long
def test_a_pod_that_is_replaced_while_the_hub_is_down_is_found_by_the_probes(cloud):
    with Lab(cloud.netns) as lab:
        node = lab.site("shop").node("ours")
        client, old, new = (node.pod(name) for name in ("client", "old", "new"))
        cloud.apply(objects.node(node, "shop"), per_group("web", WEB, scope="group"))
        cloud.apply(objects.endpoint_slice("web", [old], labels=LABEL))
        until_equal(lambda: written(cloud).get("shop"), {old.ip4})
        agent = node.start_agent(*cloud.agent_flags)
        wait_answer(client, WEB, "old")
        assert cloud.hub.stop() == 0
        cloud.apply(objects.endpoint_slice("web", [new], labels=LABEL))
        old.delete()
        wait_answer(client, WEB, "new", 60)
        assert "its group slice is out of date" in agent.output()
        cloud.start_hub()
        until(lambda: "NoGroupSlice is resolved" in agent.output(), "the group slice")
        assert who_answers(client, WEB, 80) == {"new"}
