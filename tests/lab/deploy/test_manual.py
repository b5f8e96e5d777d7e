"""The install and migration pages, followed word for word."""

import sys

import pytest

from edgeproxy.lab import objects
from edgeproxy.lab.traffic import ask, who_answers
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.admin.operating import get, resolve
from tests.lab.deploy import edgemesh
from tests.lab.deploy.manual import ROOT
from tests.lab.deploy.shop import KUBE_DNS, WEB, WEB_NAME, workload


def complaints(doctors_report):
    return {line.split()[1] for line in doctors_report.splitlines() if line.startswith(("warning", "error"))}


@pytest.mark.parametrize("mode", ["iptables", "nftables"])
def test_from_kube_proxy_and_back_with_nothing_lost(shop, mode):
    page, follow = "migrate-kube-proxy.md", shop.reader.follow
    shop.start_kube_proxy_and_coredns(mode)
    with shop.losing_nothing():
        report = follow(page, "1. Start edgeproxy beside kube-proxy")
        assert complaints(report) == {"agent", "kube-proxy", "group"}
        follow("install.md", "Put nodes in groups")
        wait_equal(lambda: who_answers(shop.client, WEB, 80), {"near"})
        follow(page, "2. Keep kube-proxy off those nodes")
        wait_for(
            lambda: get(shop.node, "/readyz")[0] == get(shop.node, "/metrics", 10249)[0] == 200, "the ports"
        )
        assert complaints(follow(page, "3. Remove kube-proxy's rules")) == set()
        follow(page, "4. Stop CoreDNS")
        assert resolve(shop.client, "example.com", KUBE_DNS) == ["192.0.2.1"]
        assert shop.traces()

        follow(page, "The way back")
        follow("install.md", "Uninstall")
    assert shop.traces() == [] and list(shop.kubelet.pods) == ["kube-proxy"]
    assert who_answers(shop.client, WEB, 80) == {"near", "far"}
    assert resolve(shop.client, WEB_NAME, KUBE_DNS) == [WEB]


def test_on_a_node_with_no_proxy_and_no_dns_without_helm(shop):
    shop.reader.follow("install.md", "Without Helm")
    shop.wait_served()
    pod = shop.kubelet.pods["edgeproxy"]
    for _ in range(2):
        wait_for(lambda: pod.probe("livenessProbe"), "the agent to show that it lives", every=0.3)
    shop.api.apply(objects.namespace("careless", scope="gruop"))
    events = "/api/v1/namespaces/default/events?fieldSelector=involvedObject.name=careless"
    wait_for(lambda: shop.api.find(events)["items"], "the role to allow an Event", every=0.2)
    shop.reader.follow("install.md", "Uninstall without Helm")
    assert shop.traces() == [] and list(shop.node.state_dir.glob("*.s*")) == []


def test_beside_kube_proxy_only_scoped_services_change(shop):
    shop.start_kube_proxy_and_coredns("iptables")
    shop.reader.follow("install.md", "Put nodes in groups")
    shop.reader.type(
        "helm install edgeproxy daemonset/chart -n kube-system --set apiServers={$API_SERVER}"
        " --values daemonset/values/beside-kube-proxy.yaml"
    )
    shop.reader.sync()
    assert complaints(shop.kubelet.pods["edgeproxy"].exec("edgeproxy", "doctor").stdout) == set()
    assert who_answers(shop.client, WEB, 80) == {"near", "far"}
    shop.api.apply(objects.service("web", WEB, scope="group"))
    wait_equal(lambda: who_answers(shop.client, WEB, 80), {"near"})


def test_from_edgemesh_and_back(shop):
    """MetaServer is left out: the agent reads the API server itself."""
    page, follow = "migrate-edgemesh.md", shop.reader.follow
    shop.node.run("sh", "-ec", edgemesh.LEFTOVERS)
    shop.api.apply(
        objects.namespace("kubeedge"),
        objects.node(shop.node, "shop", {"node-role.kubernetes.io/edge": "", "kubernetes.io/os": "linux"}),
        workload("DaemonSet", "kubeedge", "edgemesh-agent", [sys.executable, "-c", edgemesh.AGENT]),
    )
    follow(page, "1. Install edgeproxy on no node yet")
    wait_equal(lambda: ask(shop.client, WEB, 80).server, "edgemesh")
    shop.reader.type(
        "helm upgrade edgeproxy daemonset/chart -n kube-system --reuse-values"
        " --set platform=kubernetes,apiServers={$API_SERVER}"
    )
    follow(page, "2. Move a site")
    shop.wait_served("169.254.96.16")
    report = follow(page, "3. Remove what EdgeMesh left")
    assert complaints(report) == {"edgemesh"}
    assert shop.kubelet.pods["edgeproxy"].exec("sh", "-ec", report.split("`")[1]).returncode == 0
    shop.wait_served("169.254.96.16")

    follow("install.md", "Uninstall")
    assert shop.traces() == []
    shop.node.run("sh", "-ec", edgemesh.LEFTOVERS)
    follow(page, "The way back")
    wait_equal(lambda: ask(shop.client, WEB, 80).server, "edgemesh")


def test_the_api_server_accepts_each_platforms_values(shop):
    files = sorted((ROOT / "daemonset/values").glob("*.yaml"))
    assert [
        each.name for each in files if f"`{each.name}`" not in (ROOT / "docs/install.md").read_text()
    ] == []
    for each in files:
        needs_address = "apiServers: [http" not in each.read_text()
        printed = shop.reader.type(
            f"helm template edgeproxy daemonset/chart -n kube-system --values {each} --set hub.enabled=true"
            f" {'--set apiServers={$API_SERVER}' * needs_address} | kubectl create --dry-run=server -f -"
        )
        assert "daemonset.apps/edgeproxy created" in printed
