"""Whoever got answers from kube-proxy and CoreDNS on an untidy node gets the same from the agent."""

import dns.exception
import dns.flags
import pytest

from edgeproxy.lab import objects
from edgeproxy.lab.network import CLUSTER_CIDRS
from edgeproxy.lab.traffic import ask
from edgeproxy.lab.waiting import wait_equal
from tests.lab.dns.kernel import may_rewrite_packets
from tests.lab.dns.upstream import query
from tests.lab.services.world import BACKENDS, start_ready
from tests.lab.untidy import links, plugins
from tests.lab.untidy.firewalls import FIREWALLS
from tests.quick.dns.cluster import SVC, summary

KUBE_DNS, WEB = ("10.96.0.10", "fd96::a"), ("10.96.0.20", "fd96::14")
COREFILE = ".:53 {{\n kubernetes cluster.local {{\n kubeconfig {} lab\n }}\n}}\n"


class Shop:
    """The node under test, a neighbour that runs CoreDNS and a web server, and a laptop."""

    def __init__(self, lab, api):
        self.api, site = api, lab.site("shop")
        self.node, neighbour = site.node("here"), site.node("there")
        self.clients = [self.node, self.node.pod("pod"), laptop := site.outsider("laptop")]
        laptop.ip(f"route add 10.96.0.0/12 via {self.node.ip4}", f"route add fd96::/108 via {self.node.ip6}")
        coredns, web = neighbour.pod("coredns"), neighbour.pod("web")
        (corefile := lab.folder / "Corefile").write_text(COREFILE.format(api.kubeconfig))
        api.apply(objects.node(self.node), objects.node(neighbour), objects.service("web", *WEB))
        api.apply(objects.service("kube-dns", *KUBE_DNS, namespace="kube-system", ports=objects.ports(53)))
        for family in (4, 6):
            api.apply(
                objects.endpoint_slice("web", [web], family),
                objects.endpoint_slice("kube-dns", [coredns], family, "kube-system", "", objects.ports(53)),
            )
        coredns.start("coredns", "coredns", "-conf", corefile)

    def answers(self, client):
        """Who answers its queries, if they are answered rightly and its Services work."""
        servers = set()
        for dns_address, web_address in zip(KUBE_DNS, WEB, strict=True):
            for protocol in ("udp", "tcp"):
                try:
                    reply = query(client, dns_address, f"web.{SVC}", tcp=protocol == "tcp", timeout=1)
                except (OSError, EOFError, dns.exception.Timeout) as error:
                    return f"{dns_address} {protocol}: {error!r}"
                if (got := (summary(reply), ask(client, web_address, 80, protocol).server)) != (
                    [WEB[0]],
                    "web",
                ):
                    return f"{web_address} {protocol}: {got}"
                servers.add("agent" if reply.flags & dns.flags.RA else "coredns")  # CoreDNS leaves RA clear.
        return " and ".join(sorted(servers))

    def expect(self, by_client):
        wait_equal(lambda: {each.name: self.answers(each) for each in self.clients}, by_client, 30)

    def compare(self, answered_here, backends=BACKENDS[:2], **by_backend):
        """`answered_here` names the clients that the agent answers itself."""
        from_coredns = dict.fromkeys((each.name for each in self.clients), "coredns")
        kube_proxy = self.api.start_kube_proxy(self.node)
        self.expect(from_coredns)
        kube_proxy.kill()
        self.node.nft("delete table ip kube-proxy; delete table ip6 kube-proxy")
        for backend in backends:
            flags = ("--backend", backend, "--cluster-cidr", ",".join(CLUSTER_CIDRS))
            agent = start_ready(self.node, *self.api.agent_flags, *flags)
            self.expect(from_coredns | dict.fromkeys(answered_here, by_backend.get(backend, "agent")))
            agent.kill()


@pytest.fixture
def shop(lab, api):
    return Shop(lab, api)


def test_pods_of_each_plugin(shop):
    shop.clients += [plugins.attach(shop.node, way) for way in ("bridge", "ptp", "macvlan", "host-device")]
    shop.compare(("here", "pod", "bridge", "ptp"), BACKENDS)


@pytest.mark.parametrize("way", [each for each in plugins.WAYS if each.values[0] in ("ipvlan", "vlan")])
def test_pods_on_links_that_some_kernels_lack(shop, way):
    shop.clients.append(plugins.attach(shop.node, way))
    shop.compare(("here", "pod"))


@pytest.mark.parametrize("shape", links.SHAPES)
def test_each_shape_of_the_node(shop, shape):
    links.reshape(shop.node, shape)
    if shape == "bridge":
        links.filter_only_the_pod_bridge(shop.node)
        shop.clients.append(plugins.attach(shop.node, "lan-bridge"))
    shop.compare(("here", "pod"))


@pytest.mark.parametrize("firewall", FIREWALLS)
def test_a_firewall_that_keeps_pods_from_the_node(shop, firewall):
    shop.clients.append(plugins.attach(shop.node, "ptp"))
    FIREWALLS[firewall](shop.node).let_pods_be_routed()
    if firewall == "ufw":  # On the iptables back end, our own ACCEPT is in its table.
        nftables, iptables = "coredns", "agent"
    else:  # It admits translated flows, as TCP's are where no port can be rewritten.
        iptables = "agent and coredns"
        nftables = "coredns" if may_rewrite_packets(shop.node) else iptables
    shop.compare(("here", "pod", "ptp"), nftables=nftables, iptables=iptables)
