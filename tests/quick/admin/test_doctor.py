"""Judgements that the lab cannot stage, or that must stay silent. tests/lab/admin has the rest."""

import pytest
from msgspec import structs

from edgeproxy.admin.doctor.checks import CHECKS, diagnose
from edgeproxy.admin.doctor.evidence import (
    AgentEvidence,
    ClusterEvidence,
    Firewall,
    HostEvidence,
    ProcessEvidence,
)
from edgeproxy.admin.reporter import Reporter
from edgeproxy.dataplane.pod_path.samples import LostPath
from edgeproxy.dataplane.pod_path.trial import BlockedDns, Trial
from edgeproxy.runtime.config import Config, DnsConfig, ProxyConfig
from edgeproxy.runtime.problems import Problem
from edgeproxy.site.status import PeerStatus
from tests.quick.admin.scenery import cluster, on

FORWARDING = {"net.ipv4.ip_forward": 1}
HOST = HostEvidence(FORWARDING, routes=("10.96.0.0/12",), firewall=Firewall())
CLUSTER = ClusterEvidence(True, "shop", False, ("169.254.96.16", "10.96.0.10"), {}, "10.96.0.1")
AGENT = AgentEvidence(
    True, Config("a1"), ProcessEvidence(nameservers=("192.0.2.53",)), CLUSTER, paths=Trial()
)
REPEATED = {"cluster": structs.replace(CLUSTER, repeated={"172.17.0.2": ("a1", "a2")})}
PEER = PeerStatus("a2", "192.168.1.12", "alive", "direct")
OURSELVES = ("169.254.96.16", 53)


def config(**fields):
    return {"config": Config("a1", **fields)}


def rules(*lines):
    return {"firewall": Firewall(iptables={"iptables-legacy": "\n".join(("", *lines, ""))})}


def problem(reason, subject="it"):
    return {"problems": (Problem(reason, subject, "a cause"),)}


def on_a_bridge(all_filtered, *filtered):
    sysctls = FORWARDING | {"net.bridge.bridge-nf-call-iptables": all_filtered}
    return {
        "sysctls": sysctls,
        "pod_bridges": ("cni0",),
        "lan_bridges": ("br0",),
        "filtered_bridges": filtered,
    }


def lost(local):
    return {"paths": Trial(lost_services=(LostPath(("cni0",), ("10.96.0.20:80/tcp",), 4, local),))}


KUBE_PROXY = rules("-A KUBE-SERVICES -j KUBE-NODEPORTS")
DOCKER = rules("-A DOCKER ! -i docker0 -o docker0 -j DROP")
SERVICES_ACCEPTED = rules(":FORWARD DROP [0:0]", "-A FORWARD -m conntrack --ctstate SNAT,DNAT -j ACCEPT")
UNROUTED = config(proxy=ProxyConfig(pod_network="unrouted"))


@pytest.mark.parametrize(
    ("host", "agent", "expected"),
    [
        ({}, {}, {}),
        ({}, {"cluster": structs.replace(CLUSTER, has_ipv6_pods=True)}, {"forwarding": "error"}),
        ({"pod_bridges": ("cni0",)}, {}, {"bridge-netfilter": "error"}),
        (on_a_bridge(1), {}, {"bridge-netfilter": "warning"}),
        (on_a_bridge(0, ("cni0", "iptables")), {}, {}),
        (
            {
                "sysctls": FORWARDING
                | {"net.netfilter.nf_conntrack_count": 9, "net.netfilter.nf_conntrack_max": 10}
            },
            {},
            {"conntrack": "warning"},
        ),
        (KUBE_PROXY, {}, {"kube-proxy": "warning"}),
        (DOCKER | {"pod_bridges": ("docker0",)}, UNROUTED, {"docker": "error", "bridge-netfilter": "error"}),
        (DOCKER | {"pod_bridges": ("cni0",)}, UNROUTED, {"bridge-netfilter": "error"}),
        (DOCKER | {"pod_bridges": ("docker0",)}, {}, {"bridge-netfilter": "error"}),
        (SERVICES_ACCEPTED, {}, {}),
        (SERVICES_ACCEPTED | {"links": ("edgeproxy-hop",)}, {}, {"forward-policy": "warning"}),
        ({"links": ("kube-ipvs0",)}, {}, {"kube-proxy": "warning"}),
        (KUBE_PROXY, config(proxy=ProxyConfig(manage="scoped")), {}),
        (
            {"firewall": Firewall(nft_failed=True)},
            {},
            dict.fromkeys(("forward-policy", "kube-proxy"), "skipped"),
        ),
        ({"firewall": None}, {}, dict.fromkeys(("forward-policy", "kube-proxy", "edgemesh"), "skipped")),
        ({}, {"process": ProcessEvidence(nameservers=("10.96.0.10",))}, {"resolver": "error"}),
        ({}, {"process": ProcessEvidence(nameservers=("10.96.0.10", "192.0.2.53"))}, {"resolver": "warning"}),
        ({}, {"process": ProcessEvidence()}, {"resolver": "warning"}),
        ({}, config(dns=DnsConfig(stub_domains={"corp": (OURSELVES,)})), {"resolver": "error"}),
        ({}, config(dns=DnsConfig(upstreams=(("169.254.96.16", 5353),))), {}),
        ({}, config(dns=DnsConfig(enabled=False, upstreams=(OURSELVES,))), {}),
        ({}, {"process": ProcessEvidence((), False, ("192.0.2.53",))}, {"permissions": "error"}),
        ({}, {"cluster": structs.replace(CLUSTER, node_found=False, group="")}, {"group": "error"}),
        ({}, REPEATED, {"pod-addresses": "error"}),
        ({}, REPEATED | UNROUTED, {}),
        ({"unmet_sysctls": {"net.netfilter.nf_conntrack_max": 131072}}, {}, {"conntrack": "warning"}),
        ({}, problem("PortTaken"), {"agent": "warning", "ports": "warning"}),
        ({}, problem("DnsPortUnavailable"), {"agent": "error", "ports": "error"}),
        ({}, problem("RulesFailed"), {"agent": "error"}),
        ({}, problem("AddressFailed", "DNS addresses"), {"agent": "error"}),
        ({}, problem("TunnelFailed"), {"agent": "warning"}),
        ({}, problem("TunnelFailed") | UNROUTED, {"agent": "error"}),
        ({}, {"cluster": None}, {"agent": "error", "group": "skipped", "pod-addresses": "skipped"}),
        ({}, lost(local=True), {"service-path": "error"}),
        (rules(":KUBE-POD-FW-A - [0:0]"), lost(local=True), {"service-path": "warning"}),
        (rules(":KUBE-POD-FW-A - [0:0]"), lost(local=False), {"service-path": "error"}),
        ({}, {"paths": Trial((BlockedDns("cni0", "10.96.0.10", "udp", 53),))}, {"dns-path": "error"}),
        ({}, {"paths": None}, {"service-path": "skipped", "dns-path": "skipped"}),
        (rules(":INPUT DROP [0:0]"), {"peers": (PEER,)}, {"member-port": "warning"}),
        (rules(":INPUT DROP [0:0]"), {"peers": (PEER, structs.replace(PEER, asks=True))}, {}),
        (rules(":INPUT DROP [0:0]"), {"peers": (structs.replace(PEER, health="dead"),)}, {}),
        ({}, {"peers": (PEER,)}, {}),
        (rules(":INPUT DROP [0:0]"), {"paths": None}, {"service-path": "skipped", "dns-path": "warning"}),
    ],
)
def test_findings(host, agent, expected):
    findings = diagnose(structs.replace(HOST, **host), structs.replace(AGENT, **agent))
    faults = [each for each in findings if each.result != "ok"]
    assert {each.check: each.result for each in faults} == expected
    assert all(each.message and each.remedy for each in faults)
    assert {each.check for each in findings} == set(CHECKS)


async def test_an_address_that_moved_to_another_node_is_no_repeat():
    leaving = on("a1", "10.0.0.1", ready=False, terminating=True)
    context = cluster(leaving, on("a2", "10.0.0.1"), on("a1", "10.0.0.2"), on("b1", "10.0.0.2"))
    assert (await Reporter(context).cluster_evidence()).repeated == {"10.0.0.2": ("a1", "b1")}
