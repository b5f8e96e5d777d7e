"""Hops beside other programs' marks, routing rules, firewalls and links, under a strict rp_filter."""

import socket
from itertools import product

import pytest

from edgeproxy.dataplane.model import HOP_LINK
from edgeproxy.lab import objects
from edgeproxy.lab.network import Lab
from edgeproxy.lab.traffic import Flow, ask
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.site.gateways import gateway
from tests.lab.site.group import cut, links_of, problems_of, reaches
from tests.lab.untidy import policy_routing as other
from tests.lab.untidy.detection import detected
from tests.lab.untidy.firewalls import FIREWALLS
from tests.lab.untidy.hop_scenario import Ring, ask_plain_udp_server
from tests.lab.untidy.links import SHAPES, reshape
from tests.lab.untidy.plugins import attach, kernel_has

pytestmark = pytest.mark.xdist_group("untidy-hops")


@pytest.fixture(scope="module")
def ring():
    with Lab() as lab:
        made = Ring(lab, "--gateway-cidr", "192.168.1.0/24,fd00:1::/64")
        made.before = {node: detected(node) for node in made.nodes}
        made.till.serve()
        made.gateway = gateway(made, "shop=192.168.1.100, shop=fd00:1::100", *made.pods, port=81)
        made.start()
        made.wait_until_hops_work()
        yield made


def own_priorities(node):
    lines = (node.run("ip", "rule") + node.run("ip", "-6", "rule")).splitlines()
    return {int(line.partition(":")[0]) for line in lines if "proto 93" in line}


def test_nobody_takes_an_address_of_ours_for_the_nodes(ring):
    for node in ring.nodes:
        assert HOP_LINK in links_of(node)
        assert detected(node) == ring.before[node]


@pytest.mark.parametrize("program", other.PROGRAMS)
def test_hops_dns_and_the_gateway_work_when_another_program_starts(ring, program):
    with other.running(ring.nodes, other.PROGRAMS[program]):
        ring.wait_until_hops_work()
        for pod, service in zip(ring.pods, ring.services, strict=True):
            assert service.resolve(pod) == {service.ip4}
        for address in ("192.168.1.100", "fd00:1::100"):
            reaches(ring.till, address, *ring.pods, port=81)
    for node in ring.nodes:
        wait_equal(lambda: min(own_priorities(node)), 40)  # noqa: B023


def test_a_vpn_keeps_its_own_order_and_its_traffic(ring):
    """Also when it lands ahead of Cilium's rules, and restarts more often than there are priorities."""
    node = ring.nodes[0]
    with other.cilium(node), other.wg_quick(node):
        ring.wait_until_hops_work()
        with cut(*ring.nodes[:2]):
            ring.wait_until_hops_work()
    for _ in range(8):
        with other.wg_quick(node):
            reaches(ring.pods[0], ring.services[0].ip4, ring.servers[0])
            for far, near in (("203.0.113.1", ring.till.ip4), ("2001:db8::1", ring.till.ip6)):
                assert " dev wg" in node.run("ip", "route", "get", far)
                assert " dev eth0 " in node.run("ip", "route", "get", near)


def test_packets_with_other_programs_marks_go_their_way(ring):
    """The source port shows that nothing was masqueraded."""
    for node, (name, mark), family in product(ring.nodes, other.MARKS.items(), (4, 6)):
        domain = socket.AF_INET6 if family == 6 else socket.AF_INET
        with (
            ring.till.socket(domain, socket.SOCK_DGRAM) as far,
            node.socket(domain, socket.SOCK_DGRAM) as near,
        ):
            far.bind(("", 0))
            far.settimeout(10)
            near.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark.to_bytes(4, "little"))
            near.connect((ring.till.address(family), far.getsockname()[1]))
            near.send(b"?")
            assert far.recvfrom(1)[1] == near.getsockname(), (node.name, name)


def test_a_service_that_takes_no_hop_is_not_taken_for_one_by_its_marks(ring):
    for node, pod in zip(ring.nodes, ring.pods, strict=True):
        port = 30180 + ring.nodes.index(node)
        ring.service(pod, type="NodePort", ports=objects.ports(80, nodePort=port))
        for address in (node.ip4, node.ip6):  # The families are written one after the other.
            reaches(ring.till, address, pod, port=port)
        for mark in (0x1BD10, 0x1E00, 0x1000):
            marking = f"th dport {port} ct mark set {mark} meta mark set {mark}"
            with other.nftables(node, ("prerouting", -160, f"meta l4proto {{ tcp, udp }} {marking}")):
                for address in (node.ip4, node.ip6):
                    assert ask(ring.till, address, port, timeout=5).server == pod.name


def test_a_hop_leaves_the_other_bits_of_both_marks_alone(ring):
    bits = 0xA5A5A000
    setting = f"meta l4proto {{ tcp, udp }} th dport 80 meta mark set meta mark | {bits}"
    setting += f"; ct state new ct mark set ct mark | {bits}"
    flows = f"oifname {HOP_LINK} ct status dnat meta l4proto {{ tcp, udp }} ct original proto-dst 80"
    checks = f"{flows} meta mark == {bits} ct mark & {bits} == {bits} accept; {flows} drop"
    chains = (("prerouting", -160, setting), ("output", -160, setting), ("postrouting", 1000, checks))
    with other.running(ring.nodes, lambda node: other.nftables(node, *chains)):
        ring.wait_until_hops_work()


@pytest.mark.parametrize("way_out", ["table main", "table 99"])
def test_a_packet_that_misses_its_hop_is_dropped(ring, way_out):
    """A rule that leaves no room ahead of it leads to the local pod with that address, or to the node."""
    for node in ring.nodes:
        node.ip(*(f"route replace local {each} dev lo table 99" for each in ("0.0.0.0/0", "::/0")))
    impostors = [node.serve() for node in ring.nodes]
    flows = [(Flow(*way), server) for way, server in ring.ways() if way[3] == "udp"]
    assert [flow.ask(5).server for flow, _ in flows] == [server for _, server in flows]
    servers = impostors + [pod.server for pod in ring.pods]
    before = [server.seen.total() for server in servers]
    with other.running(
        ring.nodes, lambda node: other.rules(node, f"priority 1 fwmark 0x1000/0x1000 {way_out}")
    ):
        for flow in [flow for flow, _ in flows] + [Flow(*way) for way, _ in ring.ways()]:
            with flow:
                assert not flow.ask(0.01).client
        for node in ring.nodes:
            wait_for(
                lambda: "priority 1," in problems_of(node, "RuleAhead").get("IPv6 routing rules", ""),  # noqa: B023
                "a report",
            )
        assert [server.seen.total() for server in servers] == before
    for each in impostors:
        ring.lab.servers.stop(each)
    ring.wait_until_hops_work()
    wait_equal(lambda: problems_of(ring.nodes[0], "RuleAhead"), {})


def test_udp_reaches_a_server_on_another_nodes_own_network(ring):
    ports = [{"name": "udp", "protocol": "UDP", "port": 5140}]
    for pod, server in zip(ring.pods, ring.servers, strict=True):
        service = ring.service(ports=ports)
        for family in (4, 6):
            endpoint = {"addresses": [server.node.address(family)], "nodeName": server.node.name}
            ring.source.apply(objects.endpoint_slice(service.name, [endpoint], family, slice_ports=ports))
        for client, address in product((pod, pod.node), (service.ip4, service.ip6)):
            wait_for(lambda: ask_plain_udp_server(client, address, server.node, 5140), "a reply")  # noqa: B023
    # As when a lease is renewed: the kernel drops the routes that have the address as their source.
    node = server.node
    node.ip(f"address delete {node.ip4}/24 dev eth0", f"address add {node.ip4}/24 dev eth0")
    node.ip("route replace default via 192.168.1.1")
    wait_for(lambda: ask_plain_udp_server(pod, service.ip4, node, 5140), "a reply")


def test_the_nodes_own_icmp_errors_reach_the_client_and_take_no_hop(ring):
    """They belong to the hop's flow, and the far node may have a pod with the client's address."""
    for pod, service in zip(ring.pods, ring.services, strict=True):
        for address, level, path_mtu in (
            (service.ip4, socket.IPPROTO_IP, 14),
            (service.ip6, socket.IPPROTO_IPV6, 24),
        ):
            with Flow(pod, address, 80, "udp") as flow:
                assert flow.ask(5).client
                flow.ask(0.1, 1440)
                wait_equal(lambda: flow.socket.getsockopt(level, path_mtu), 1450)  # noqa: B023


def test_hops_work_with_no_route_that_covers_the_far_pod(ring):
    """As when the default route goes with the uplink."""
    far = ring.nodes[1]
    far.ip("address add 172.18.0.1/24 dev cni0")
    stranger = far.pod("stranger")
    stranger.ip("address add 172.18.0.2/24 dev eth0")
    service = ring.service()
    ring.source.apply(
        objects.endpoint_slice(service.name, [{"addresses": ["172.18.0.2"], "nodeName": far.name}])
    )
    for client in (ring.pods[0], ring.pods[2]):
        client.node.ip("route delete default")
        reaches(client, service.ip4, stranger)
        client.node.ip("route add default via 192.168.1.1")


def test_hops_work_when_the_others_were_there_first(lab):
    ring = Ring(lab)
    with other.running(ring.nodes, other.wg_quick, other.cilium, other.docker):
        ring.start()
        ring.wait_until_hops_work()


@pytest.mark.parametrize("shape", SHAPES)
def test_hops_work_on_each_shape_of_link(lab, shape):
    ring = Ring(lab)
    for node in ring.nodes:
        reshape(node, shape)
    before = [detected(node) for node in ring.nodes]
    ring.start()
    ring.wait_until_hops_work()
    assert [detected(node) for node in ring.nodes] == before


# What an administrator writes for hops. The link's name is all that the rules know of the tunnel.
_OPENINGS = {
    "ufw": f"ufw allow 4793:4794/udp; ufw route allow in on {HOP_LINK}; ufw route allow out on {HOP_LINK}",
    "firewalld": "firewall-cmd --add-port=4793-4794/udp;"
    f" firewall-cmd --zone=trusted --add-interface={HOP_LINK}",
}


@pytest.mark.parametrize("name", FIREWALLS)
def test_hops_pass_a_firewall_that_names_their_link(lab, name):
    ring = Ring(lab)
    for node in ring.nodes:
        firewall = FIREWALLS[name](node, enabled=False)
        if name == "firewalld" and node.backend != "nftables":
            firewall.run("sed -i 's/^IPv6_rpfilter=.*/IPv6_rpfilter=no/' /etc/firewalld/firewalld.conf")
        firewall.enable()
        firewall.run(_OPENINGS[name])
    ring.start()
    ring.wait_until_hops_work()


def test_hops_join_pods_that_are_attached_in_each_way(ring):
    """Each is the client of one hop, and the server at the end of another."""
    ways = [way for way in ("bridge", "ptp", "macvlan", "host-device", "ipvlan", "vlan") if kernel_has(way)]
    nodes = ring.nodes[:2]
    pods = {node: [attach(node, way, f"{way}-{node.name}") for way in ways] for node in nodes}
    pairs = [pair for one, other in (nodes, nodes[::-1]) for pair in zip(pods[one], pods[other], strict=True)]
    for (client, server), service in [(pair, ring.service(pair[1])) for pair in pairs]:
        for address, protocol in product((service.ip4, service.ip6), ("tcp", "udp")):
            wait_equal(lambda: ask(client, address, 80, protocol, 0.4).server, server.name)  # noqa: B023
            assert ask(client, address, 80, protocol, 5).client.startswith(("24", "fd65:"))
