"""The image, run with the manifests' own arguments, capabilities, mounts and ServiceAccount."""

import json

import pytest

from edgeproxy.lab import objects
from edgeproxy.lab.traffic import ask, who_answers
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.admin.operating import metric, resolve
from tests.lab.deploy.shop import KUBE_DNS, WEB

GATEWAY = "192.168.1.100"


def report(shop, *command):
    done = shop.kubelet.pods["edgeproxy"].exec("edgeproxy", *command, "-ojson")
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def install(shop, settings):
    chart = "edgeproxy daemonset/chart -n kube-system --set apiServers={$API_SERVER}"
    shop.reader.type(f"helm install {chart} --set '{settings}'")
    shop.reader.sync()


def test_the_plain_manifest_serves_and_cleans_up(shop):
    shop.reader.follow("install.md", "Without Helm")
    shop.wait_served()
    pod = shop.kubelet.pods["edgeproxy"]
    assert who_answers(shop.client, WEB, 80) == who_answers(shop.client, WEB, 80, "udp") == {"near"}
    assert resolve(shop.client, "example.com") == ["192.0.2.1"]
    assert "CapEff:\t0000000000003400" in pod.exec("cat", "/proc/1/status").stdout
    assert pod.exec("touch", "/tmp/file").returncode != 0
    wait_for(lambda: pod.probe("livenessProbe"), "the agent to show that it lives")
    assert report(shop, "explain", "web")["kernel_agrees"]
    assert [each for each in report(shop, "doctor")["findings"] if each["result"] != "ok"] == []
    assert metric(shop.node, "ready") == 1
    assert "only for the agent's owner" in pod.exec("edgeproxy", "status", user=1000).stderr
    assert pod.exec("python3", "-c", "import edgeproxy.hub.kube.client").returncode == 0

    shop.reader.follow("install.md", "Uninstall without Helm")
    assert pod.process.popen.returncode == 0 and shop.traces() == []


def test_an_upgrade_between_containers_loses_nothing(shop):
    shop.reader.follow("install.md", "Install the chart")
    shop.wait_served()
    old = shop.kubelet.pods["edgeproxy"]
    with shop.losing_nothing():
        shop.reader.follow("install.md", "Upgrade")
    assert "handed over" in old.process.output() and not old.process.running
    assert report(shop, "status")["ready"]


@pytest.mark.parametrize("backend", ["iptables", "iptables-legacy"])
def test_both_flavours_of_iptables(shop, backend):
    install(shop, f"proxy.backend={backend}")
    shop.wait_served(KUBE_DNS)
    status = report(shop, "status")
    assert (status["backend"], status["problems"]) == (backend, [])
    shop.reader.follow("install.md", "Uninstall")
    assert shop.traces() == []


def test_keepalived_and_the_tunnel_work_in_the_confined_pod(shop):
    install(shop, "proxy.gatewayCIDRs={192.168.1.96/28},proxy.podNetwork=unrouted")
    annotations = {"edgeproxy.io/gateway-addresses": f"shop={GATEWAY}"}
    shop.api.apply(
        objects.service(
            "door", annotations=annotations, type="LoadBalancer", loadBalancerClass="edgeproxy.io/gateway"
        ),
        objects.endpoint_slice("door", [shop.client]),
    )
    till = shop.node.site.outsider("till")
    wait_equal(lambda: ask(till, GATEWAY, 80).server, "client", seconds=60)
    assert report(shop, "status")["problems"] == []
    shop.reader.follow("install.md", "Uninstall")
    assert shop.traces() == [] and GATEWAY not in shop.node.run("ip", "address")
