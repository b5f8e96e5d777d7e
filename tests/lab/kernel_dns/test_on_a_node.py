"""The whole agent with its program, and real pods. A frozen or dead agent shows who gave an answer."""

import json
import os
import signal
import socket
import time
from contextlib import ExitStack, closing, contextmanager

import pytest

from edgeproxy.lab import objects
from edgeproxy.lab.netns import Process
from edgeproxy.lab.network import CLOUD_ADDRESS, POD_PORT, Host
from edgeproxy.lab.traffic import ask as call
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab import release
from tests.lab.admin.operating import command, metric, report
from tests.lab.dns.upstream import Upstream, ask
from tests.lab.kernel_dns.privilege import needs_root
from tests.lab.restarts.steady import Steady
from tests.lab.untidy import plugins
from tests.lab.untidy.test_dns import CENTRAL, CHART_CAPABILITIES, DNS, KUBE_DNS, KUBE_DNS6, OURS, WEB, Shop
from tests.quick.dns.cluster import SVC

DNS6 = "fd00:96::16"
UNTOUCHED = ("qdisc noqueue", "")


@pytest.fixture
def shop(lab, manifests, bare_links):
    with ExitStack() as stack:
        yield Shop(lab, manifests, stack)


def tc_of(node, link):
    """The link's last qdisc, and its ingress filters."""
    qdisc = node.run("tc", "qdisc", "show", "dev", link).splitlines()[-1]
    filters = node.run("tc", "filter", "show", "dev", link, "ingress")
    return " ".join(qdisc.split()[:2]), filters.replace("parent ffff: ", "")  # It is not always shown.


def wait_for_filter(node, link, other_than=""):
    return wait_for(
        lambda: (found := tc_of(node, link)[1]) != other_than and "edgeproxy-dns" in found and found,
        f"the filter on {link}",
    )


@contextmanager
def frozen(agent):
    os.kill(agent.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(agent.pid, signal.SIGCONT)


def from_kernel(agent, pod, address, name=WEB):
    with frozen(agent):
        return ask(pod, address, name, timeout=0.2)


@needs_root
def test_pods_are_answered_with_the_charts_capabilities_and_then_with_no_agent(shop):
    node, pod, routed = shop.node, shop.pod, plugins.attach(shop.node, "ptp")
    shop.manifests.apply(
        objects.service("db", "None"),
        objects.endpoint_slice(
            "db", [{"addresses": [f"10.1.0.{n}"], "hostname": f"db-{n}"} for n in range(3)]
        ),
    )
    # Checksums are really made and checked only where offloading is off. One pod sends whole ones. Behind
    # the other is a guest, whose replies have their checksums completed on the way to it.
    routed.run("ethtool", "--offload", "eth0", "tx", "off", "rx", "off")
    pod.sysctl({"net.ipv4.ip_forward": 1, "net.ipv6.conf.all.forwarding": 1})
    pod.ip(
        "link add inner up type bridge",
        "address add 172.20.0.1/24 dev inner",
        "address add fd20::1/64 dev inner nodad",
    )
    guest = Host(shop.lab, "guest", pod, "inner", ("172.20.0.", "fd20::"), 2)
    pod.run("ethtool", "--offload", guest.port, "tx", "off")
    guest.run("ethtool", "--offload", "eth0", "rx", "off")
    with closing(Upstream(shop.lab.cloud, CLOUD_ADDRESS, records={("example.com", "A"): ["192.0.2.1"]})):
        flags = (f"--upstream={CLOUD_ADDRESS}", f"--dns-address={DNS}", f"--dns-address={DNS6}")
        agent = shop.start_confined(f"{CHART_CAPABILITIES},+bpf", "--dns-kernel=on", *flags)
        wait_equal(lambda: report(node, "status")["dns_kernel"]["links"], 2)
        assert ask(pod, DNS, "example.com") == ask(pod, DNS, "example.com") == ["192.0.2.1"]

    assert ask(pod, DNS, f"new.{SVC}") == "NXDOMAIN"
    shop.manifests.apply(objects.service("new", "10.96.0.30"))
    wait_equal(lambda: ask(pod, DNS, f"new.{SVC}", tcp=True), ["10.96.0.30"])
    counters = (("dns_kernel_answers_total", {}), ("dns_queries_total", {"protocol": "udp"}))
    before = [metric(node, name, **labels) for name, labels in counters]
    assert ask(pod, DNS, f"new.{SVC}") == ["10.96.0.30"]
    assert [metric(node, name, **labels) - 1 for name, labels in counters] == before
    assert "DNS, from the kernel" in command(node, "explain", "web").stdout
    assert call(pod, OURS[0], 80).server == "coredns"

    agent.kill()
    expected = {
        WEB.upper(): OURS,
        f"db.{SVC}": ["10.1.0.0", "10.1.0.1", "10.1.0.2"],
        f"db-1.db.{SVC}": ["10.1.0.1"],
        f"example.com.{SVC}": "NXDOMAIN",
        "example.com": ["192.0.2.1"],
    }
    for client in (pod, routed, guest):
        for address in (DNS, DNS6, KUBE_DNS, KUBE_DNS6):
            assert {name: ask(client, address, name) for name in expected} == expected
    outsider = shop.site.outsider("laptop")
    outsider.ip(f"route add {DNS} via {node.ip4}", f"route add {KUBE_DNS} via {node.ip4}")
    assert [ask(outsider, each, WEB, timeout=0.3) for each in (DNS, KUBE_DNS)] == ["silence", CENTRAL]

    assert f"tc filter edgeproxy-dns on {pod.port}" in command(node, "cleanup").stdout
    assert tc_of(node, pod.port) == UNTOUCHED


@needs_root
def test_it_follows_pods_firewalls_and_drift_and_leaves_other_filters_alone(shop):
    node, pod = shop.node, shop.pod
    node.run("tc", "qdisc", "add", "dev", pod.port, "ingress")
    theirs = f"tc filter add dev {pod.port} parent ffff: protocol ip u32 match ip sport 4000 0xffff"
    node.run(*theirs.split(), "action", "mirred", "egress", "redirect", "dev", "lo")
    before = tc_of(node, pod.port)
    agent = shop.start()
    wait_for_filter(node, pod.port)
    assert from_kernel(agent, pod, DNS) == OURS
    with pod.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock, pytest.raises(TimeoutError):
        sock.bind(("", 4000))
        sock.settimeout(0.2)
        sock.sendto(b"\0\0\1\0\0\1" + bytes(6) + b"\1x\7cluster\5local\0\0\1\0\1", (DNS, 53))
        sock.recv(512)

    made_at, late = time.monotonic(), node.pod("late")
    assert ask(late, DNS, WEB) == OURS
    node.run("tc", "filter", "delete", "dev", pod.port, "parent", "ffff:", "priority", str(0xED9E))
    for each in (late, pod):
        wait_for_filter(node, each.port)
        assert time.monotonic() - made_at > 2  # The plugin `bandwidth` fails on a link that has a qdisc.
        assert from_kernel(agent, each, KUBE_DNS) == OURS
    late.delete()

    node.nft("table inet firewall { chain in { type filter hook input priority 0; iifname cni0 drop; }; }")
    command(node, "doctor")  # It checks the paths at once.
    wait_equal(lambda: [ask(pod, each, WEB, timeout=0.2) for each in (DNS, KUBE_DNS)], ["silence", CENTRAL])
    wait_equal(lambda: tc_of(node, pod.port), before)
    node.nft("delete table inet firewall")
    command(node, "doctor")
    wait_for_filter(node, pod.port)

    # With a cable in it, the bridge is a LAN's.
    node.ip("tuntap add cable mode tap", "link set cable master cni0 up")
    wait_equal(lambda: tc_of(node, pod.port), before)
    wait_equal(lambda: ask(pod, DNS, WEB, timeout=0.2), "silence")


@needs_root
def test_no_query_is_lost_in_a_crash_a_restart_or_an_upgrade(shop):
    agent = shop.start()
    seen = wait_for_filter(shop.node, shop.pod.port)
    with Steady(lambda: json.dumps(ask(shop.pod, KUBE_DNS, WEB))) as steady:
        for end in (Process.kill, Process.stop, lambda _: None):
            end(agent)
            steady.go_on()
            agent = shop.start()
            seen = wait_for_filter(shop.node, shop.pod.port, other_than=seen)
            assert seen.count("edgeproxy-dns") == 1
            steady.go_on()
    assert steady.seen() == [{json.dumps(OURS)}]
    assert from_kernel(agent, shop.pod, KUBE_DNS) == OURS


@needs_root
def test_an_upgrade_from_the_release_adds_no_qdisc_to_a_link_that_is_in_use(shop):
    node, busy, idle = shop.node, shop.pod, shop.node.pod("idle")
    shop.start("nftables", env=release.environment(shop.lab))
    with Steady(lambda: call(node, busy.ip4, POD_PORT, "udp", timeout=5).server) as steady:
        agent = shop.start()
        wait_for_filter(node, idle.port)
        assert tc_of(node, busy.port) == UNTOUCHED
        assert ask(busy, DNS, WEB) == OURS
    assert steady.seen() == [{busy.name}]
    wait_for_filter(node, busy.port)
    assert from_kernel(agent, busy, DNS) == OURS


@needs_root
@pytest.mark.parametrize(("backend", "crash"), [("nftables", True), ("iptables", False)])
def test_after_a_rollback_the_answers_are_the_released_agents(shop, backend, crash):
    """On iptables that agent inherits the very socket on which ours listened."""
    agent = shop.start(backend)
    wait_for_filter(shop.node, shop.pod.port)
    if crash:
        agent.kill()
    released = shop.start(backend, env=release.environment(shop.lab))
    shop.manifests.apply(objects.service("web", "10.96.0.21"), objects.service("new", "10.96.0.30"))
    wait_equal(lambda: ask(shop.pod, DNS, f"new.{SVC}", tcp=True, timeout=1), ["10.96.0.30"])
    for address in (DNS, KUBE_DNS):
        assert ask(shop.pod, address, f"new.{SVC}") == ["10.96.0.30"]
        wait_equal(lambda: ask(shop.pod, address, WEB), ["10.96.0.21"])  # noqa: B023
    agent.kill()
    released.kill()
    assert ask(shop.pod, DNS, WEB, timeout=0.2) == "silence"


@needs_root
def test_it_is_in_place_once_the_agent_is_ready_and_the_released_cleanup_silences_it(shop):
    shop.start().kill()
    assert "edgeproxy-dns" in tc_of(shop.node, shop.pod.port)[1]
    settings = (f"{name}={value}" for name, value in release.environment(shop.lab).items())
    shop.node.run("env", *settings, "edgeproxy", "cleanup", "--state-dir", shop.node.state_dir)
    assert ask(shop.pod, KUBE_DNS, WEB, timeout=0.2) == "silence"


@needs_root
@pytest.mark.parametrize("flag", ["--dns-kernel off", "--no-dns", "--dns-conntrack"])
def test_a_flag_removes_the_last_agents_filter(shop, flag):
    agent = shop.start()
    wait_for_filter(shop.node, shop.pod.port)
    agent.kill()
    shop.start("nftables", *flag.split())
    wait_equal(lambda: tc_of(shop.node, shop.pod.port), UNTOUCHED)
    assert f"off: {flag}" in command(shop.node, "status").stdout


def test_without_the_capability_auto_says_why_once_and_on_exits(shop):
    cause = "the agent lacks the capability BPF"
    agent = shop.start_confined(CHART_CAPABILITIES)
    wait_equal(lambda: report(shop.node, "status")["dns_kernel"]["why_off"], cause)
    refused = shop.start_confined(CHART_CAPABILITIES, "--dns-kernel=on")
    assert refused.popen.wait() and cause in refused.output()
    assert ask(shop.pod, DNS, WEB) == OURS
    assert agent.output().count(cause) == 1 and "handed over" not in agent.output()
