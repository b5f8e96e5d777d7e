"""The commands and the metrics, against one running agent."""

import re
import subprocess
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from edgeproxy.admin import local_socket
from edgeproxy.lab import objects
from edgeproxy.lab.manifest_folder import ManifestFolder
from edgeproxy.lab.network import Lab
from edgeproxy.lab.traffic import who_answers
from edgeproxy.lab.waiting import wait_equal
from tests.lab.admin.operating import command, get, metric, report, resolve, wait_ready
from tests.lab.dns.upstream import Upstream

pytestmark = pytest.mark.xdist_group("admin-reports")

ROOT = Path(__file__).parents[3]
GATEWAY = {
    "type": "LoadBalancer",
    "loadBalancerClass": "edgeproxy.io/gateway",
    "annotations": {"edgeproxy.io/gateway-addresses": "shop=192.168.1.100"},
}


@pytest.fixture(scope="module")
def shop():
    with Lab() as lab, closing(Upstream(lab.router, "172.30.0.1")):
        site = lab.site("shop")
        a1, a2, b1 = site.node("a1"), site.node("a2"), lab.site("factory").node("b1")
        client, near, far = a1.pod("client"), a2.pod("near"), b1.pod("far")
        manifests = ManifestFolder(lab.folder / "manifests")
        manifests.apply(
            *(objects.node(node, node.site.name) for node in lab.nodes),
            objects.service("web", "10.96.0.20", **GATEWAY),
            objects.endpoint_slice("web", [near, far]),
            objects.service("backup", "10.96.0.21", scope="group,cluster"),
            objects.endpoint_slice("backup", [far]),
            objects.service("plc", "10.96.0.22", scope="gruop"),
            objects.endpoint_slice("plc", [far]),
        )
        flags = (*manifests.agent_flags, "--upstream=172.30.0.1", "--gateway-cidr=192.168.1.96/28")
        agent = a1.start_agent(*flags)
        wait_ready(a1)
        wait_equal(lambda: metric(a1, "gateway", state="holding", holder="a1"), 1, seconds=60)
        wait_equal(lambda: metric(a1, "peers", health="alive"), 1)
        yield SimpleNamespace(lab=lab, node=a1, peer=a2, client=client, manifests=manifests, agent=agent)


def rows(text):
    return [re.split(r"\s{2,}", line.strip()) for line in text.splitlines()]


def test_status(shop):
    status = report(shop.node, "status")
    assert (status["node"], status["group"], status["ready"], status["backend"]) == (
        "a1",
        "shop",
        True,
        "nftables",
    )
    assert status["source"]["connected"] and status["objects"]["Service"] == 3
    assert [(each["reason"], each["subject"]) for each in status["problems"]] == [
        ("UnreadableScope", "Service default/plc")
    ]
    printed = rows(command(shop.node, "status").stdout)
    assert ["Services:", "first-tier 1, fallback 1, out-of-scope 1"] in printed
    assert ["a2", shop.peer.ip4, "alive", "direct", "silent"] in printed
    assert ["192.168.1.100", "holding", "a1", "default/web", "-"] in printed


def test_services(shop):
    assert rows(command(shop.node, "services").stdout) == [
        ["NAMESPACE", "NAME", "SCOPE", "TIER", "ENDPOINTS", "STATE"],
        ["default", "backup", "group,cluster", "cluster", "1/1", "fallback"],
        ["default", "plc", "group", "-", "0/1", "out-of-scope"],
        ["default", "web", "group,cluster", "group", "1/2", "first-tier"],
    ]
    assert report(shop.node, "services", "-n", "other")["services"] == []


def test_explain_says_where_the_packets_go(shop):
    web = report(shop.node, "explain", "default/web")
    assert {each["pod"] for each in web["endpoints"] if each["kept"]} == who_answers(
        shop.client, "10.96.0.20", 80
    )
    assert (web["kernel_agrees"], web["dns"], web["scope_origin"]) == (
        True,
        ["A 10.96.0.20"],
        "--default-scope",
    )
    assert [each["holder"] for each in web["gateways"]] == ["a1"]
    printed = rows(command(shop.node, "explain", "web").stdout)
    assert ["10.244.2.2", "near", "a2", "shop", "group", "direct", "yes", "ready"] in printed
    assert ["10.244.3.2", "far", "b1", "factory", "cluster", "-", "no", "the tier group wins"] in printed
    assert ["192.168.1.100:80/tcp", "all", "to 10.244.2.2:8080"] in printed
    missing = command(shop.node, "explain", "shop/web")
    assert missing.returncode == 1 and "did you mean default/web" in missing.stderr


def test_without_an_agent_the_answer_is_the_same(shop):
    laptop = ("services", *shop.manifests.agent_flags, "--node-name")
    assert report(shop.lab.nodes[2], *laptop, "a1") == report(shop.node, "services")
    assert {each["state"] for each in report(shop.node, *laptop, "b1")["services"]} == {"first-tier"}
    assert "did you mean b1?" in command(shop.node, *laptop, "b11").stderr


def test_metrics(shop):
    status, text = get(shop.node, "/metrics", 10249)
    lint = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert (status, lint.returncode) == (200, 0), lint.stderr
    assert metric(shop.node, "services", state="out-of-scope") == 1
    assert metric(shop.node, "service_degraded", name="default/backup", state="fallback") == 1
    assert metric(shop.node, "problems", reason="UnreadableScope") == 1
    assert metric(shop.node, "peer_paths", path="direct") == 1
    assert metric(shop.node, "sync_duration_seconds_count") >= 1
    before = metric(shop.node, "dns_queries_total", protocol="udp")
    assert resolve(shop.client, "web.default.svc.cluster.local") == ["10.96.0.20"]
    assert metric(shop.node, "dns_queries_total", protocol="udp") == before + 1
    assert get(shop.node, "/proxyMode", 10249) == (200, "nftables")


def test_the_reference_and_the_alerts_name_the_metrics_that_exist(shop):
    served = dict(re.findall(r"^# TYPE edgeproxy_(\w+) (\w+)", get(shop.node, "/metrics", 10249)[1], re.M))
    section = (ROOT / "docs/reference.md").read_text().partition("## Metrics")[2]
    assert (
        dict(re.findall(r"^\| `(?!hub_|wireguard_)(\w+)[^|]*` \| (gauge|counter|histogram) ", section, re.M))
        == served
    )
    assert set(
        re.findall(r"edgeproxy_(?!wireguard_)(\w+)", (ROOT / "daemonset/chart/alerts.yaml").read_text())
    ) <= set(served)


def test_the_agent_takes_its_socket_back_from_a_standby_that_has_stopped_listening(shop):
    local_socket.listen(shop.node.state_dir).close()
    wait_equal(lambda: command(shop.node, "status").returncode, 0, seconds=20)


def test_all_is_well_means_a_quiet_log(shop):
    warnings = [line for line in shop.agent.output().splitlines() if " info " not in line]
    assert [line for line in warnings if "default/plc" not in line and "sysctls" not in line] == []
