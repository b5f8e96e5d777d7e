"""Services between a cloud and shops behind NAT, with whole agents and a real API server."""

import os
import re
import signal
from contextlib import suppress
from itertools import permutations, product
from pathlib import Path

import pytest

from edgeproxy.dataplane.conntrack import far_hops_in_use
from edgeproxy.dataplane.marks import DEFAULT_MARKS
from edgeproxy.dataplane.model import FAR_LINK, HOP_LINK, WIREGUARD_LINK
from edgeproxy.lab import cni, objects
from edgeproxy.lab.network import CLOUD_ADDRESS, POD_PORT
from edgeproxy.lab.traffic import REFUSED, Flow, ask, who_answers
from edgeproxy.lab.waiting import wait_equal, wait_for
from edgeproxy.site.tunnel.entries import FIRST_TABLE
from edgeproxy.site.wireguard.identity import Identity, numbers_for
from edgeproxy.site.wireguard.reach import as_member
from tests.lab.admin.operating import report
from tests.lab.admin.test_doctor import dockers_firewall, faults
from tests.lab.restarts.steady import Steady
from tests.lab.site.group import links_of, reaches, start_confined, status_of, wait_until_ready
from tests.lab.untidy import policy_routing as other
from tests.lab.untidy.firewalls import FIREWALLS
from tests.lab.untidy.hop_scenario import STRICT, ask_plain_udp_server
from tests.lab.wireguard.shops import (
    Shops,
    bulk_service,
    converses,
    echoes,
    on_host,
    plaintext_at,
    watch_for_plaintext,
)
from tests.lab.wireguard.world import PORT, World

LONG = pytest.mark.long


def identity(node):
    return Identity(node.name, numbers_for(node.name)[0], "")


def far_address(node, family):
    return as_member(identity(node)).identity.tunnel_address(family)


def hop_table(node, to):
    """The routing table that leads to that node, or None."""
    routes = node.run("ip", "route", "show", "table", "all", "proto", "93").splitlines()
    return next((each.split()[6] for each in routes if f"via {far_address(to, 4)} " in each), None)


def wireguard_go_of(agent):
    """Its process id, or None."""
    for listing in Path(f"/proc/{agent.pid}/task").glob("*/children"):
        for child in listing.read_text().split():
            if Path(f"/proc/{child}/comm").read_text().strip() == "wireguard-go":
                return int(child)
    return None


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    return False


def all_state_of(node):
    listings = "ip -br link; ip rule; ip -6 rule; ip route show table all; ip -6 route show table all"
    tools = "nft list ruleset; iptables-legacy-save; ip6tables-legacy-save; conntrack -L"
    return node.run("sh", "-c", f"{listings}; {tools}")


def traces_of_wireguard(node):
    words = (WIREGUARD_LINK, f"{FAR_LINK} ", "FAR-", "far-", identity(node).end, "254.0.0.0", "248.0.0.0")
    words += (far_address(node, 4), far_address(node, 6))
    # WireGuard's own flows are left to time out.
    lines = [line for line in all_state_of(node).splitlines() if "=248." not in line]
    return [line for line in lines if any(word in line for word in words) and not line.endswith("RETURN")]


@pytest.fixture(scope="class")
def started(shared_world):
    shops = Shops(shared_world)
    shared_world.start()
    shops.wait_until_served()
    return shops


@pytest.fixture
def shops(started):
    yield started
    assert started.plaintext() == {}


@pytest.mark.xdist_group("three-sites")
class TestThreeSites:
    def test_the_server_sees_the_clients_node(self, shops):
        for (client, address, *rest), server in shops.ways():
            node = getattr(client, "node", client)
            assert ask(client, address, *rest, timeout=5) == (
                server,
                far_address(node, 6 if ":" in address else 4),
            )

    def test_a_connection_outlives_the_last_service_on_its_node(self, shops):
        """It comes early, while only one Service has an endpoint there."""
        client, service = shops.pods[shops.a], shops.services[shops.b]
        with Flow(client, service.ip4, 80) as flow:
            assert flow.ask(5).server == "pod-b"
            service.back(client)
            reaches(client, service.ip4, client)
            assert flow.ask(5).server == "pod-b"
            with shops.a.entered():
                assert int(hop_table(shops.a, shops.b)) - FIRST_TABLE in far_hops_in_use(DEFAULT_MARKS)
        service.back(shops.pods[shops.b])
        shops.wait_until_served()

    def test_scopes_affinity_and_policies_hold(self, shops):
        world, client, pods = shops.world, shops.pods[shops.a], list(shops.pods.values())
        cloud, _, b = pods
        everywhere = world.service(*pods, scope="cluster")
        sticky = world.service(cloud, b, sessionAffinity="ClientIP")
        group_only = world.service(cloud, b, scope="group")
        node_only = world.service(cloud, b, internalTrafficPolicy="Local")
        outside = world.service(b, type="NodePort", ports=objects.ports(80, nodePort=30080))
        tiers = world.service(*pods, scope="group,group:cloud,cluster")
        reaches(client, tiers.ip4, client)
        reaches(client, everywhere.ip6, *pods)
        assert who_answers(client, sticky.ip4, 80, timeout=5) in ({cloud.name}, {b.name})
        assert ask(client, group_only.ip4, 80, timeout=5).server == REFUSED
        assert not ask(client, node_only.ip4, 80, timeout=0.1).client
        assert ask(shops.a.site.outsider("till"), shops.a.ip4, 30080, timeout=5).server == b.name
        world.source.delete(outside.manifest)

        with Flow(client, tiers.ip4, 80, "udp") as flow:
            for left in ((cloud, b), (b,), (client, b)):
                tiers.back(*left)
                wait_equal(lambda: flow.ask(0.3).server, left[0].name)

    def test_a_server_on_a_nodes_own_network_is_reached_even_from_the_same_address(self, shops):
        assert shops.a.ip4 == shops.b.ip4
        for here, there in ((shops.a, shops.b), (shops.b, shops.a), (shops.a, shops.cloud)):
            service = on_host(shops.world, there, 5140)
            for client, address in product((here, shops.pods[here]), (service.ip4, service.ip6)):
                wait_for(lambda: ask_plain_udp_server(client, address, there, 5140), "a reply")  # noqa: B023
            server = there.serve(5140)
            for address in (service.ip4, service.ip6):
                converses((shops.pods[here], address, 5140, "tcp"), there.name)
            shops.lab.servers.stop(server)

    def test_a_peer_reaches_nothing_but_endpoints(self, shops):
        """The peer is one of the lab's nodes, with routes of its own into its hop."""
        for peer, node in ((shops.a, shops.cloud), (shops.cloud, shops.a), (shops.cloud, shops.b)):
            printer, pod = node.site.outsider(f"printer-{node.name}"), shops.pods[node]
            unlisted, headless = node.pod(f"unlisted-{node.name}"), node.pod(f"headless-{node.name}")
            shops.world.source.apply(
                objects.service(headless.name, "None"), objects.endpoint_slice(headless.name, [headless])
            )
            servers = [host.serve(2222) for host in (printer, node, pod)] + [unlisted.server, headless.server]
            table = hop_table(peer, node)
            for family in (4, 6):
                source = far_address(peer, family)
                rule = f"from {source} table {table} priority 30"
                peer.ip(f"address add {source} dev lo {'nodad' * (family == 6)}")
                peer.run("ip", f"-{family}", "rule", "add", *rule.split())
                closed = [(host.address(family), 2222) for host in (printer, node, pod)]
                closed += [(each.address(family), POD_PORT) for each in (unlisted, headless)]
                closed += [(far_address(node, family), 2222)]
                for (address, port), protocol in product(closed, ("tcp", "udp")):
                    with Flow(peer, address, port, protocol, source) as flow:
                        flow.ask(0.001)
                with Flow(peer, pod.address(family), POD_PORT, "tcp", source) as flow:
                    assert flow.ask(10) == (pod.name, source)
                peer.run("ip", f"-{family}", "rule", "delete", *rule.split())
                peer.ip(f"address delete {source}/{32 if family == 4 else 128} dev lo")
            for protocol in ("tcp", "udp"):
                ask(peer, identity(node).end, 2222, protocol, 0.001)
            converses((peer, shops.services[node].ip4, 80, "udp"), pod.name)  # It follows them all.
            assert [each.name for each in servers if each.seen] == []

    def test_a_pod_cannot_send_into_wireguard(self, shops):
        for node in (shops.a, shops.b, shops.cloud):
            to = shops.a if node is shops.cloud else shops.cloud
            counting = f"oifname {WIREGUARD_LINK} udp dport 2222 counter"
            node.nft(
                f"table ip seen {{ chain out {{ type filter hook postrouting priority 0; {counting}; }}; }}"
            )
            for client, count in ((shops.pods[node], 0), (node, 1)):
                ask(client, identity(to).end, 2222, "udp", 0.01)
                assert f"packets {count} " in node.run("nft", "list", "table", "ip", "seen")
            node.nft("delete table ip seen")

    @pytest.mark.long
    def test_large_transfers_cross_a_narrow_uplink_that_drops_fragments(self, shops):
        shops.a.site.narrow_uplink(1400, icmp=False)
        bulk = {node: bulk_service(shops.world, shops.pods[node]) for node in (shops.a, shops.b)}
        last = shops.world.service(shops.pods[shops.b])
        for here, there in ((shops.a, shops.b), (shops.b, shops.a), (shops.cloud, shops.a)):
            client, server, service = shops.pods[here], shops.pods[there], bulk[there]
            reaches(client, last.ip6, "pod-b")
            for address in (service.ip4, service.ip6):
                assert echoes(client, address, server, seconds=60)
            for address in (shops.services[there].ip4, shops.services[there].ip6):
                with Flow(client, address, 80, "udp") as flow:
                    wait_equal(lambda: flow.ask(0.3, 4000).server, server.name)
        shops.a.site.widen_uplink()

    def test_drift_is_repaired_and_nothing_leaks_meanwhile(self, shops):
        ways = [way for way, _ in shops.ways() if way[3] == "udp"]
        for damage in (f"link delete {FAR_LINK}", "rule flush protocol 93"):
            flows = [Flow(*way) for way in ways]
            assert all(flow.ask(5).client for flow in flows)
            for node in shops.nodes:
                node.ip(damage)
                for flow in flows:
                    flow.ask(0.001)
            for flow in flows:
                flow.socket.close()
            shops.wait_until_served()

    def test_nothing_leaks_while_wireguard_is_dead(self, shops):
        flows = [Flow(*way) for way, _ in shops.ways(shops.a, shops.cloud)]
        assert all(flow.ask(5).client for flow in flows)
        agent = shops.world.agents[shops.a]
        os.kill(agent.pid, signal.SIGSTOP)
        try:
            shops.a.ip(f"link delete {WIREGUARD_LINK}", "route flush proto 94")
            for flow in flows + [Flow(*way) for way, _ in shops.ways(shops.a, shops.cloud)]:
                with flow:
                    assert not flow.ask(0.005).client
        finally:
            os.kill(agent.pid, signal.SIGCONT)
        shops.wait_until_served()

    def test_an_endpoint_whose_node_has_no_key_is_refused_and_widens_no_scope(self, shops):
        world = shops.world
        keyless = world.node(world.public, "keyless")
        world.source.apply(objects.node(keyless, "depot"))
        service = world.service(keyless.pod("pod-keyless"), shops.pods[shops.b], scope="group:depot,cluster")
        control = world.service(shops.pods[shops.b])
        for client in (shops.pods[shops.a], shops.pods[shops.cloud]):
            reaches(client, control.ip4, "pod-b")
            reaches(client, service.ip4, REFUSED)

    def test_the_switch_would_see_plaintext(self, started):
        ask(started.pods[started.a], started.a.site.prefixes[0] + "1", POD_PORT, "udp", 0.01)
        assert started.plaintext() == {"a": 1}
        started.a.site.router.nft("delete table bridge clear")
        watch_for_plaintext(started.a.site)

    @pytest.mark.parametrize("name", ["a", *(pytest.param(each, marks=LONG) for each in ("b", "cloud"))])
    def test_a_rolling_upgrade_keeps_connections(self, shops, name):
        world, node = shops.world, getattr(shops, name)
        ways = [way for way, _ in shops.ways() if way[0] in shops.pods.values() and way[3] == "tcp"]
        flows = [Flow(*way) for way in ways]
        servers = [flow.ask(5).server for flow in flows]
        old = world.agents[node]
        device = wireguard_go_of(old)
        with Steady(*(lambda way=way: ask(*way, timeout=30).server for way in ways[::3])) as steady:
            world.start(node)
            old.stop()
            if device:  # It ends with the old pod.
                os.kill(device, signal.SIGKILL)
            assert [flow.ask(30).server for flow in flows] == servers
            steady.go_on()
        assert steady.seen() == [{server} for server in servers[::3]]
        for flow in flows:
            flow.socket.close()

    def test_all_works_after_a_reboot_that_renumbers_pods_with_the_api_server_gone(self, shops):
        world = shops.world
        gone = f"chain forward {{ type filter hook forward priority 0; ip daddr {CLOUD_ADDRESS} drop; }}"
        shops.lab.router.nft(f"table ip no-api {{ {gone}; }}")
        for node in shops.nodes:
            world.agents[node].stop()
            node.reboot()
            node.sysctl(STRICT)
            cni.start_pod(node, f"newcomer-{node.name}", 2)  # It takes the address that the cluster lists.
            shops.pods[node] = cni.start_pod(node, f"pod-{node.name}", 3)
        try:
            for node in shops.nodes:
                flags = (*world.source.agent_flags, *world.flags, "--cni-results", cni.folder_of(node))
                world.agents[node] = start_confined(node, world.backends[node], *flags)
            wait_until_ready(*world.agents.values())
            shops.wait_until_served()
        finally:
            shops.lab.router.nft("delete table ip no-api")

    def test_cleanup_and_turning_it_off_leave_nothing(self, started):
        world, a, b = started.world, started.a, started.b
        assert traces_of_wireguard(a) and traces_of_wireguard(b)
        devices = [wireguard_go_of(world.agents[node]) for node in (a, b)]
        flags = (*world.source.agent_flags, "--pod-network", "unrouted")
        wait_until_ready(start_confined(a, world.backends[a], *flags))
        for node in (a, b):
            world.agents[node].stop()
        b.run("edgeproxy", "cleanup", "--state-dir", b.state_dir)
        for node in (a, b):
            wait_equal(lambda: traces_of_wireguard(node), [])  # noqa: B023
        wait_equal(lambda: [pid for pid in devices if pid and is_running(pid)], [])


def test_all_encrypts_inside_a_routed_group_with_the_uplink_down(lab, api):
    world = World(lab, api, mode="all", routed=True)
    one = world.behind_nat("shop", "nftables")
    other_node = world.node(one.site, "shop-2", "iptables")
    pods = [node.pod(f"pod-{node.name}") for node in (one, other_node)]
    services = [world.service(pod, scope="group") for pod in pods]
    watch_for_plaintext(one.site)
    world.start(one, other_node)  # The rendezvous never runs.
    for pod, service, server in zip(pods, services[::-1], pods[::-1], strict=True):
        for address, protocol in product((service.ip4, service.ip6), ("tcp", "udp")):
            converses((pod, address, 80, protocol), server.name)
    pods[1].lab.servers.stop(pods[1].server)
    wait_equal(lambda: status_of(one).site.dead_ports, 2)  # Probes take the encrypted hop too.
    assert plaintext_at(one.site) == 0
    assert HOP_LINK not in links_of(one)


@pytest.mark.long
@pytest.mark.parametrize("routed", [True, False])
def test_a_group_keeps_its_own_paths_beside_the_encrypted_ones(lab, api, routed):
    world = World(lab, api, family=6, routed=routed)
    one = world.behind_nat("shop", random_ports=True)
    nodes = [world.cloud, one, world.node(one.site, "shop-2")]
    pods = [node.pod(f"pod-{node.name}") for node in nodes]
    services = [world.service(pod) for pod in pods]
    world.start()
    for (client, _), (server, service) in permutations(zip(pods, services, strict=True), 2):
        for (family, address), protocol in product(((4, service.ip4), (6, service.ip6)), ("tcp", "udp")):
            converses((client, address, 80, protocol), server.name)
            source = ask(client, address, 80, protocol, 5).client
            assert (source == far_address(client.node, family)) == (client.node.site is not server.node.site)
    for groups in (("shop", "depot"), ("", ""), ("", "shop")):  # Nodes in no group count as one.
        api.apply(*map(objects.node, nodes[1:], groups))
        for (client, _), (server, service) in permutations(zip(pods[1:], services[1:], strict=True), 2):

            def seen(client=client, service=service):
                reply = ask(client, service.ip4, 80, timeout=0.3)
                return reply.server, reply.client == far_address(client.node, 4)

            wait_equal(seen, (server.name, groups[0] != groups[1]), 40)


# What an administrator writes. ufw needs nothing for the links, since the agent opens iptables' own policies.
_OPENINGS = {
    "ufw": f"ufw allow {PORT}",
    "firewalld": f"firewall-cmd --add-port={PORT}/udp --add-port={PORT}/tcp;"
    f" firewall-cmd --zone=trusted --add-interface={FAR_LINK} --add-interface={WIREGUARD_LINK}",
}


@pytest.mark.long
@pytest.mark.parametrize("name", FIREWALLS)
def test_services_pass_a_firewall(world, name):
    shops = Shops(world)
    for node in shops.nodes:
        firewall = FIREWALLS[name](node, enabled=False)
        if name == "firewalld" and world.backends[node] != "nftables":
            firewall.run("sed -i 's/^IPv6_rpfilter=.*/IPv6_rpfilter=no/' /etc/firewalld/firewalld.conf")
        firewall.enable()
        if name == "firewalld" or node is shops.cloud:
            firewall.run(_OPENINGS[name])
    world.start()
    shops.wait_until_served()
    assert shops.plaintext() == {}


@pytest.mark.long
def test_services_pass_other_programs_marks_and_rules(world):
    shops = Shops(world)
    world.start()
    shops.wait_until_served()
    for node in shops.nodes:  # The lab's VPNs lead nowhere, so WireGuard's own packets go around them.
        public = "198.18.0.0/16" if node is shops.cloud else "203.0.113.0/24"
        node.ip(
            f"route add {public} via {node.prefixes[0]}1", f"rule add to {public} table main priority 100"
        )
    for program in other.PROGRAMS.values():
        with other.running(shops.nodes, program):
            shops.wait_until_served(seconds=10)
    assert shops.plaintext() == {}


@pytest.mark.long
def test_a_node_that_no_service_needs_keeps_its_hop_only_for_its_flows(world):
    shops = Shops(world)
    world.start()
    client, service = shops.pods[shops.a], shops.services[shops.b]
    converses((client, service.ip6, 80, "tcp"), "pod-b")
    with Flow(client, service.ip6, 80) as flow:
        assert flow.ask(5).server == "pod-b" and hop_table(shops.a, shops.cloud)
        for node in (shops.b, shops.cloud):
            shops.services[node].back()
        # The flows are looked at once a minute, and the second node may just miss the first look.
        wait_for(lambda: not hop_table(shops.a, shops.cloud), "the unused hop to go", 150, every=1)
        assert flow.ask(5).server == "pod-b"


@pytest.mark.long
def test_the_doctors_remedies_let_services_through_dockers_firewall(world):
    shops = Shops(world)
    world.start()
    for node, program in zip(shops.nodes, ("iptables-nft", "iptables-nft", "iptables-legacy"), strict=True):
        dockers_firewall(program, shops.pods[node])
        found = [each for each in faults(report(node, "doctor")) if each["check"] == "docker"]
        assert FAR_LINK in found[0]["remedy"]
        node.run("sh", "-ec", re.search("`(.*)`", found[0]["remedy"])[1])
    shops.wait_until_served()
