"""Where kube-proxy has a gap, or no such feature."""

import os
import select
import shutil
import socket

import pytest

from edgeproxy.cluster import names
from edgeproxy.lab import objects
from edgeproxy.lab.traffic import REFUSED, SILENT, ask
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.services.scenarios import ETP, EVERY, EXTERNAL, ITP
from tests.lab.services.world import BRIEF, PATIENT, reaches, start_ready


def stops_reaching(flow, server):
    def undelivered():
        before = server.seen["udp"]
        return flow.ask(BRIEF).server in (SILENT, REFUSED) and server.seen["udp"] == before

    wait_for(undelivered, "delivery to stop")


def test_stale_udp_flows_are_cleared(world, backend):
    service, server = world.service("remote1"), world.hosts["remote1"].server
    world.start(backend)
    with service.flow(world.pod) as flow, service.flow(world.outsider, "node", family=6) as outside:

        def both_reach(name):
            wait_equal(lambda: {flow.ask(BRIEF).server, outside.ask(BRIEF).server}, {name})

        both_reach("remote1")
        service.back("")  # kubernetes/kubernetes#139628
        stops_reaching(flow, server)
        stops_reaching(outside, server)
        service.back("remote1")
        both_reach("remote1")
        world.source.delete(service.manifest)  # kubernetes/kubernetes#141371
        stops_reaching(flow, server)
        stops_reaching(outside, server)
        service.change()  # projectcalico/calico#9967
        both_reach("remote1")
        service.back("local1 remote1")
        service.change(scope="node,cluster")  # A nearer tier takes the flow back.
        both_reach("local1")
        service.change(scope="group:elsewhere")  # The endpoint still serves, but has left the scope.
        stops_reaching(flow, world.hosts["local1"].server)


def test_a_connection_begun_before_its_service_completes(world, backend):
    """kubernetes/kubernetes#48719"""
    world.service("remote1")
    world.start(backend)
    with world.pod.socket(socket.AF_INET, socket.SOCK_STREAM) as early:
        early.setblocking(False)
        early.connect_ex(("10.96.1.2", 80))
        assert world.service("remote1").ip == "10.96.1.2"
        assert select.select([], [early], [], 20)[1]
        assert early.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == 0


def test_every_quick_connect_is_refused_at_once(world, backend):
    service = world.service("")
    world.start(backend)
    world.node.sysctl({"net.ipv4.icmp_ratelimit": 1000})
    assert {ask(world.pod, service.ip, 80, timeout=0.9).server for _ in range(50)} == {REFUSED}


# Loaded into the agent. While the file `hold` exists, a sweep stops at its first stale flow and says so.
HOLDING_SWEEPS = """
import pathlib, time
from edgeproxy.dataplane.stale_flows import Sweep

here, is_stale = pathlib.Path(__file__).parent, Sweep.is_stale

def held(sweep, flow):
    while (stale := is_stale(sweep, flow)) and (here / "hold").exists():
        (here / "held").touch()
        time.sleep(0.02)
    return stale

Sweep.is_stale = held
"""


def test_a_rule_update_does_not_wait_for_a_sweep(world, tmp_path):
    """kubernetes/kubernetes#135323"""
    busy, other = world.service("remote1"), world.service("remote1")
    (tmp_path / "sitecustomize.py").write_text(HOLDING_SWEEPS)
    world.start("nftables", env={"PYTHONPATH": str(tmp_path)})
    with busy.flow(world.pod) as flow:
        assert flow.ask(PATIENT).server == "remote1"
        (tmp_path / "hold").touch()
        busy.back("remote2")
        wait_for((tmp_path / "held").exists, "the sweep to reach the stale flow")
        other.back("remote2")
        other.reaches(world.pod, "remote2")
        assert flow.ask(PATIENT).server == "remote1", "the sweep is still under way"
        (tmp_path / "hold").unlink()
        wait_equal(lambda: flow.ask(BRIEF).server, "remote2")


@pytest.fixture
def refusing_tool(world):
    """An iptables-restore that fails while its input has the text that the file `refuse` holds."""
    folder = world.lab.folder / "bin"
    folder.mkdir()
    refuse, tool = folder / "refuse", folder / "iptables-nft-restore"
    refuse.touch()
    tool.write_text(
        f"#!/bin/sh\ninput=$(cat)\n"
        f'printf %s "$input" | grep -qFf {refuse} && echo refused by the test >&2 && exit 1\n'
        f'printf \'%s\\n\' "$input" | {shutil.which(tool.name)} "$@"\n'
    )
    tool.chmod(0o755)
    return refuse, {"PATH": f"{folder}:{os.environ['PATH']}"}


def test_a_failed_commit_is_retried_with_its_cleanup(world, refusing_tool):
    """kubernetes/kubernetes#112604"""
    refuse, env = refusing_tool
    service = world.service("remote1")
    agent = world.start("iptables", env=env)
    with service.flow(world.pod) as flow:
        assert flow.ask(PATIENT).server == "remote1"
        refuse.write_text("COMMIT")
        service.back("remote2")
        wait_for(lambda: "refused by the test" in agent.output(), "the failure to be reported")
        assert flow.ask(PATIENT).server == "remote1"
        refuse.write_text("")
        wait_equal(lambda: flow.ask(BRIEF).server, "remote2")


def test_a_service_that_cannot_be_programmed_spoils_only_itself(world, refusing_tool):
    """cloudnativelabs/kube-router#1917"""
    refuse, env = refusing_tool
    services = [world.service(pod) for pod in ("remote1", "local1", "remote1", "remote1")]
    refuse.write_text(f"{world.hosts['local1'].ip4}:8080")
    agent = world.start("iptables", env=env)
    assert f"Service default/{services[1].name}: the kernel refuses its rules" in agent.output()
    services[2].back("remote2")
    services[2].reaches(world.pod, "remote2")
    services[1].back("local2")
    services[1].reaches(world.pod, "local2")
    wait_for(lambda: "ServiceSkipped is resolved" in agent.output(), "the problem to clear")


def test_a_claimed_address_goes_to_a_cluster_ip_and_then_to_the_oldest(world, backend):
    owner, young, old = world.service("local1"), world.service("remote1"), world.service("remote2")
    for service, year in ((young, 2025), (old, 2020)):
        service.change(externalIPs=["198.51.100.77", owner.ip])
        service.manifest["metadata"]["creationTimestamp"] = f"{year}-01-01T00:00:00Z"
        world.source.apply(service.manifest)
    agent = world.start(backend)
    owner.reaches(world.pod, "local1")
    reaches(world.pod, "198.51.100.77", "remote2")
    assert (
        f"Service default/{young.name}: 198.51.100.77:80/tcp belongs to Service default/{old.name}"
        in agent.output()
    )
    world.source.delete(old.manifest)
    reaches(world.pod, "198.51.100.77", "remote1")


@pytest.mark.parametrize("mode", ["skip-labelled", "only-labelled"])
def test_services_of_other_proxies_are_left_alone(world, mode):
    label = {names.EDGEMESH_PROXY_NAME: ""}
    plain, labelled = world.service("remote1"), world.service("remote1", labels=label)
    discarded = world.service(
        "remote1",
        labels=label if mode == "only-labelled" else {},
        annotations={names.OPENYURT_DISCARD: "true"},
    )
    world.start("nftables", "--edgemesh-filter", mode)
    ours, theirs = (plain, labelled) if mode == "skip-labelled" else (labelled, plain)
    ours.reaches(world.pod, "remote1")
    theirs.reaches(world.pod, "silent")
    discarded.reaches(world.pod, "silent")


def test_the_nodes_way_to_the_cloud_is_never_captured(world, backend):
    """openyurtio/openyurt#447"""
    far = world.lab.site("cloud").node("far-node")
    world.hosts["far"] = far.pod("far")
    world.source.apply(objects.node(far))
    services = [world.service("far", scope=scope) for scope in ("group", "cluster")]
    balancer = world.lab.cloud
    world.lab.router.ip(
        *(f"route add {cidr} via 172.30.0.2" for cidr in ("203.0.113.0/24", "198.51.100.0/24"))
    )
    balancer.ip(*(f"route add local {cidr} dev lo" for cidr in ("203.0.113.0/24", "198.51.100.0/24")))
    world.lab.servers.start(balancer, "real-balancer", 80)
    world.start(backend)
    for service, for_pods in zip(services, ("refused", "far"), strict=True):
        for kind in ("balancer", "external"):
            service.reaches(world.node, "real-balancer", kind)
            service.reaches(world.pod, for_pods, kind)
        service.back("far remote1")
        wait_for(
            lambda s=service: ask(world.node, *s.vip("balancer")).server == "remote1",
            "the group's own endpoint",
        )


def test_node_local_only_serves_no_other_host(world, backend):
    service = world.service("local1 remote1", scope="cluster")
    world.start(backend, "--node-local-only")
    for kind in EVERY.split():
        service.reaches(world.pod, "local1", kind)
    for kind in EXTERNAL.split():
        service.reaches(world.outsider, "refused" if kind == "node" else "silent", kind)


def test_policies_hints_and_affinity_work_inside_the_scope(world, backend):
    far = world.lab.site("factory").node("far-node")
    world.hosts["far"] = far.pod("far")
    world.source.apply(objects.node(far, "factory"))
    draining = world.service("remote1:draining far", scope="group")
    hinted = world.service("remote1@zone=z2 far@zone=z1", scope="group")
    local = world.service("remote1 far", scope="group", **ITP, **ETP)
    empty = world.service("far", scope="group", **ITP, **ETP)
    any_tier = world.service("local1 far", scope="group:factory,node", **ITP)
    sticky = world.service("far", sessionAffinity="ClientIP")
    world.start(backend)
    draining.reaches(world.pod, "remote1")
    hinted.reaches(world.pod, "remote1")
    local.reaches(world.pod, "silent")
    local.reaches(world.pod, "remote1", "balancer")
    empty.reaches(world.pod, "refused")
    empty.reaches(world.outsider, "refused", "node")
    any_tier.reaches(world.pod, "local1")
    any_tier.reaches(world.pod, "far", "node")
    sticky.reaches(world.pod, "far")
    sticky.back("far remote1")
    sticky.reaches(world.pod, "remote1")


def test_a_tunnels_outer_packet_is_not_masqueraded(world, backend):
    """kubernetes/kubernetes#88986"""
    for own, other, number in ((world.node, world.neighbour, 1), (world.neighbour, world.node, 2)):
        own.ip(
            f"link add overlay up type vxlan id 1 dstport 8472 srcport 4000 4001 remote {other.ip4}",
            f"address add 10.250.0.{number}/24 dev overlay",
            f"route replace {other.pod_cidrs[0]} via 10.250.0.{3 - number}",
        )
    world.neighbour.nft(
        "table ip test { chain input { type filter hook input priority 0;"
        " udp dport 8472 udp sport != 4000-4001 drop; }; }"
    )
    service = world.service("remote1")
    world.start(backend)
    assert ask(world.outsider, *service.vip("node"), timeout=0.9) == ("remote1", "10.250.0.1")


def test_it_starts_with_no_pod_link_a_bound_port_and_foreign_rules(lab, manifests, backend):
    """kubernetes/kubernetes#134024, kubeedge/edgemesh#388 and #426"""
    site = lab.site("shop")
    node, server, outsider = site.node("bare"), site.node("other").pod("server"), site.outsider("outsider")
    node.ip("link delete cni0")
    node.serve(30080, "squatter")
    node.run("iptables", "-t", "nat", "-N", "KUBE-SERVICES")
    node.run("iptables", "-t", "nat", "-A", "PREROUTING", "-j", "KUBE-SERVICES")
    web = objects.service("web", "10.96.0.20", type="NodePort", ports=objects.ports(80, nodePort=30080))
    manifests.apply(objects.node(node), web, objects.endpoint_slice("web", [server]))
    start_ready(node, *manifests.agent_flags, "--backend", backend)
    reaches(outsider, node.ip4, "server", port=30080)


def test_iptables_lets_service_traffic_past_a_forward_policy_of_drop(world):
    service = world.service("remote1")
    world.node.run("iptables", "-P", "FORWARD", "DROP")
    world.start("iptables")
    service.reaches(world.outsider, "remote1", "node")


def test_conntrack_settings_are_made_or_named(world):
    agent = world.start("nftables")
    assert world.node.run("cat", "/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_close_wait") == "3600\n"
    agent.stop()
    world.node.sysctl({"net.netfilter.nf_conntrack_tcp_timeout_close_wait": 60})
    read_only = 'mount -o bind,ro /proc/sys /proc/sys && exec "$@"'
    confined = world.node.start(
        "confined", "unshare", "--mount", "sh", "-c", read_only, "sh", *agent.popen.args, "--no-dns"
    )
    wait_for(lambda: "ready:" in confined.output(), "the agent to go on")
    assert "net.netfilter.nf_conntrack_tcp_timeout_close_wait=3600" in confined.output()
