"""DNS with the kernel's part in it, on each back end: addresses, conntrack, and who may ask."""

import socket
from contextlib import closing

import dns.message
import pytest

from edgeproxy.lab import objects
from edgeproxy.lab.network import CLOUD_ADDRESS
from edgeproxy.lab.traffic import ask as call
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.dns.kernel import may_rewrite_packets
from tests.lab.dns.upstream import Upstream, ask, family_of
from tests.quick.dns.cluster import SVC

DNS, DNS6, KUBE_DNS, KUBE_DNS6 = "169.254.96.16", "fd00:96::16", "10.96.0.10", "fd96::a"
WEB, OURS, CENTRAL = f"web.{SVC}", ["10.96.0.20"], ["203.0.113.1"]

pytestmark = pytest.mark.usefixtures("no_kernel_dns")
each_backend = pytest.mark.parametrize("backend", ["nftables", "iptables", "iptables-legacy"])


class World:
    """A node with a client, and a stand-in for the cluster's CoreDNS pod that gives an answer of its own."""

    def __init__(self, lab, manifests):
        self.lab, self.manifests = lab, manifests
        self.site = lab.site("shop")
        self.node = self.site.node("a1")
        self.pod, coredns = self.node.pod("client"), self.node.pod("coredns")
        self.central = Upstream(coredns, coredns.ip4, records={(WEB, "A"): CENTRAL})
        metrics = {"name": "metrics", "protocol": "TCP"}
        self.kube_dns = objects.service(
            *("kube-dns", KUBE_DNS, KUBE_DNS6),
            namespace="kube-system",
            ports=[*objects.ports(53), metrics | {"port": 9153}],
        )
        slice_ports = [*objects.ports(53), metrics | {"port": 8080}]
        manifests.apply(
            *(
                objects.node(self.node, "shop"),
                objects.namespace("default"),
                objects.namespace("kube-system"),
            ),
            *(objects.service("web", *OURS), self.kube_dns),
            objects.endpoint_slice("kube-dns", [coredns], namespace="kube-system", slice_ports=slice_ports),
        )

    def start(self, *flags):
        agent = self.node.start_agent(*self.manifests.agent_flags, *flags)
        wait_for(lambda: "ready:" in agent.output() or not agent.running, "the agent", 60)
        assert agent.running
        return agent

    def wait_for_answer(self, address, expected):
        wait_equal(lambda: ask(self.pod, address, WEB, timeout=0.3), expected)

    def tracked(self):
        lines = (self.node.run("conntrack", "-L", "-f", family) for family in ("ipv4", "ipv6"))
        probe = f"src={self.node.pod_prefixes[0]}1 dst="  # The agent also probes the pod of kube-dns.
        return [line for line in "".join(lines).splitlines() if "port=53 " in line and probe not in line]


@pytest.fixture
def world(lab, manifests):
    made = World(lab, manifests)
    with closing(made.central):
        yield made


def ask_in_pairs(host, address, pairs):
    """As glibc does: A and AAAA at once, from one new socket. Conntrack is known to lose one of them."""
    for _ in range(pairs):
        with host.socket(family_of(address), socket.SOCK_DGRAM) as sock:
            sock.settimeout(10)
            sock.connect((address, 53))
            for query_id, rtype in enumerate(("A", "AAAA")):
                sock.send(dns.message.make_query(WEB, rtype, id=query_id).to_wire())
            assert {sock.recv(512)[1], sock.recv(512)[1]} == {0, 1}


@each_backend
def test_pods_and_the_node_are_answered_untracked_and_the_lan_is_sent_on(world, backend):
    node, pod, outsider = world.node, world.pod, world.site.outsider("laptop")
    addresses = (DNS, KUBE_DNS, DNS6, KUBE_DNS6)
    world.start("--backend", backend, *(f"--dns-address={each}" for each in addresses[::2]))
    for address in addresses:
        world.wait_for_answer(address, OURS)
    assert call(pod, KUBE_DNS, 9153, timeout=10).server == "coredns"
    node.run("conntrack", "-F")
    for address in addresses:
        ask_in_pairs(pod, address, 50)
        for host in (pod, node):
            assert ask(host, address, WEB) == ask(host, address, WEB, tcp=True) == OURS
    # Rules that cannot rewrite a port must translate TCP's.
    tcp_too = backend == "nftables" and may_rewrite_packets(node)
    assert [line for line in world.tracked() if tcp_too or line.startswith("udp")] == []

    # A pod is told by its link: this one's address is in no podCIDR.
    pod.ip(
        "address add 172.20.0.2/32 dev eth0", f"route add {DNS} via {node.pod_prefixes[0]}1 src 172.20.0.2"
    )
    node.ip("route add 172.20.0.2 dev cni0")
    assert ask(pod, DNS, WEB) == OURS

    node.serve(5300)
    for address in addresses:
        outsider.ip(f"route add {address} via {node.address(6 if ':' in address else 4)}")
        if address in (DNS, DNS6):  # The way is open, so it is the rule that keeps the queries out.
            assert call(outsider, address, 5300, timeout=10).server == "a1"
        for tcp in (False, True):
            if address == KUBE_DNS:
                assert ask(outsider, address, WEB, tcp=tcp) == CENTRAL
            else:
                assert ask(outsider, address, WEB, tcp=tcp, timeout=0.15) == "silence"
    assert ask(outsider, node.ip4, WEB, timeout=0.15) == "silence"


@each_backend
def test_dns_conntrack_suits_a_policy_that_admits_only_replies(world, backend):
    world.node.nft(
        "table inet replies-only { chain to-pods { type filter hook output priority 0;"
        " oifname cni0 meta l4proto { tcp, udp } ct state != established drop; }; }"
    )
    world.start("--backend", backend, "--dns-conntrack")
    for address in (DNS, KUBE_DNS):
        world.wait_for_answer(address, OURS)
        assert ask(world.pod, address, WEB, tcp=True) == OURS
    assert world.tracked()
    outsider = world.site.outsider("laptop")
    outsider.ip(f"route add {DNS} via {world.node.ip4}")
    assert ask(outsider, DNS, WEB, timeout=0.3) == "silence"


@each_backend
def test_kube_dns_is_left_alone_then_taken_over_then_given_back(world, backend):
    def steady_client():
        """One socket throughout, as a long-lived resolver has. Its flow must move with the address."""
        query = dns.message.make_query(WEB, "A")
        try:
            sock.send(query.to_wire())
            while not query.is_response(reply := dns.message.from_wire(sock.recv(512))):
                pass
        except OSError:
            return None
        return [record.address for rrset in reply.answer for record in rrset]

    with world.pod.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        sock.settimeout(0.3)
        sock.connect((KUBE_DNS, 53))
        for flags, expected in (["--no-kube-dns-takeover"], CENTRAL), ([], OURS), (["--no-dns"], CENTRAL):
            agent = world.start("--backend", backend, *flags)
            wait_equal(steady_client, expected)
            wait_equal(lambda: ask(world.pod, KUBE_DNS, WEB, tcp=True, timeout=1), expected)
            if "--no-dns" not in flags:
                assert ask(world.pod, DNS, WEB) == OURS
            agent.kill()


def test_the_takeover_follows_the_service_and_changes_show_at_once(world):
    world.start()
    world.wait_for_answer(KUBE_DNS, OURS)
    assert ask(world.pod, DNS, f"new.{SVC}") == "NXDOMAIN"
    moved = objects.service("kube-dns", "10.96.0.11", namespace="kube-system", ports=objects.ports(53))
    world.manifests.apply(moved, objects.service("new", "10.96.0.30"))
    world.wait_for_answer("10.96.0.11", OURS)
    wait_equal(lambda: ask(world.pod, DNS, f"new.{SVC}"), ["10.96.0.30"], seconds=10)
    world.manifests.delete(moved)
    wait_for(
        lambda: "10.96.0.1" not in world.node.run("ip", "route", "show", "table", "all"),
        "the addresses to go",
    )


def test_with_the_api_out_of_reach_services_fail_and_outside_names_work(lab):
    node = lab.site("shop").node("a1")
    pod = node.pod("client")
    with closing(Upstream(lab.cloud, CLOUD_ADDRESS, records={("example.com", "A"): ["192.0.2.1"]})):
        node.start_agent("--api-server", f"http://{CLOUD_ADDRESS}:1", "--upstream", CLOUD_ADDRESS)
        wait_equal(lambda: ask(pod, DNS, "example.com", timeout=0.3), ["192.0.2.1"], 60)
        assert ask(pod, DNS, WEB) == ask(pod, DNS, "20.0.96.10.in-addr.arpa", "PTR") == "SERVFAIL"
