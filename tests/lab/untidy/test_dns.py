"""The kube-dns takeover beside firewalls, other DNS servers and a LAN. A stand-in plays CoreDNS."""

import re
import socket
import struct
import sys
from contextlib import ExitStack, closing

import dns.message
import pytest

from edgeproxy.lab import objects
from edgeproxy.lab.traffic import ask as call
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab import release
from tests.lab.admin.operating import command, report
from tests.lab.dns.kernel import may_rewrite_packets
from tests.lab.dns.upstream import Upstream, ask
from tests.lab.restarts.steady import Steady
from tests.lab.services.world import BACKENDS, start_ready
from tests.lab.untidy import links, plugins
from tests.lab.untidy.detection import detected
from tests.lab.untidy.firewalls import FIREWALLS
from tests.quick.dns.cluster import SVC

DNS, KUBE_DNS, KUBE_DNS6, WEB_IP = "169.254.96.16", "10.96.0.10", "fd96::a", "10.96.0.20"
WEB, OURS, CENTRAL, DNSMASQ = f"web.{SVC}", [WEB_IP], ["203.0.113.1"], ["203.0.113.2"]
CHART_CAPABILITIES = "-all,+net_admin,+net_bind_service,+net_raw"

pytestmark = pytest.mark.usefixtures("no_kernel_dns")


class Shop:
    def __init__(self, lab, manifests, stack):
        self.lab, self.manifests, self.site = lab, manifests, lab.site("shop")
        self.node, neighbour = self.site.node("a1"), self.site.node("a2")
        self.pod, self.coredns = self.node.pod("client"), neighbour.pod("coredns")
        manifests.apply(
            *(objects.node(self.node), objects.node(neighbour), objects.namespace("kube-system")),
            objects.service("web", WEB_IP),
            objects.endpoint_slice("web", [self.coredns]),
            objects.service(
                "kube-dns", KUBE_DNS, KUBE_DNS6, namespace="kube-system", ports=objects.ports(53)
            ),
        )
        for family in (4, 6):
            address = self.coredns.address(family)
            stack.enter_context(closing(Upstream(self.coredns, address, records={(WEB, "A"): CENTRAL})))
            manifests.apply(
                objects.endpoint_slice(
                    "kube-dns", [self.coredns], family, "kube-system", "", objects.ports(53)
                )
            )

    def start(self, backend="nftables", *flags, **options):
        return start_ready(self.node, *self.manifests.agent_flags, "--backend", backend, *flags, **options)

    def start_confined(self, capabilities, *flags):
        """As in a pod: with these capabilities alone, and /proc/sys read-only."""
        script = 'mount --bind -o ro /proc/sys /proc/sys && exec setpriv --bounding-set="$0" "$@"'
        agent = self.node.start(
            *("agent", "unshare", "--mount", "sh", "-c", script, capabilities),
            *(sys.executable, "-m", "edgeproxy", "run", "--node-name=a1", "--state-dir", self.node.state_dir),
            *(*self.manifests.agent_flags, "--resolv-conf", self.lab.folder / "resolv.conf"),
            f"--cni-results={self.lab.folder / 'cni'}",
            *flags,
        )
        wait_for(lambda: "ready:" in agent.output() or not agent.running, "the agent", 60)
        return agent

    def errors(self):
        findings = report(self.node, "doctor")["findings"]
        return {each["check"]: each for each in findings if each["result"] == "error"}

    def start_dnsmasq(self, *flags):
        server = self.node.start(
            *("dnsmasq", "dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts"),
            *(f"--address=/#/{DNSMASQ[0]}", *flags),
        )
        wait_for(lambda: "started" in server.output() or not server.running, "dnsmasq")
        assert server.running, server.output()
        return server


@pytest.fixture
def shop(lab, manifests):
    with ExitStack() as stack:
        yield Shop(lab, manifests, stack)


def answers(client, *addresses, timeout=10):
    """The one answer that it gets at each address, over UDP and TCP. Else all of them."""
    addresses = addresses or (KUBE_DNS, KUBE_DNS6)
    got = [ask(client, each, WEB, tcp=tcp, timeout=timeout) for each in addresses for tcp in (False, True)]
    return got[0] if got == got[:1] * len(got) else got


def wait_answers(client, expected, *addresses):
    wait_equal(lambda: answers(client, *addresses, timeout=0.2), expected)


def remedy(finding):
    return re.search("`(.*)`", finding["remedy"])[1]


@pytest.mark.parametrize("backend", BACKENDS)
def test_dnsmasq_on_all_addresses_before_and_after_the_agent(shop, backend):
    laptop = shop.site.outsider("laptop")

    def both_serve():
        assert answers(shop.pod, KUBE_DNS, KUBE_DNS6, DNS) == answers(shop.node) == OURS
        assert answers(laptop, shop.node.ip4, shop.node.ip6) == answers(shop.node, "127.0.0.1") == DNSMASQ

    dnsmasq = shop.start_dnsmasq()
    shop.start(backend)
    both_serve()
    dnsmasq.kill()
    dnsmasq = shop.start_dnsmasq()
    both_serve()
    assert not shop.errors()

    # Now it binds each address by itself, ours among them.
    dnsmasq.kill()
    shop.start_dnsmasq("--bind-interfaces")
    assert not shop.errors()
    wait_answers(shop.pod, OURS, KUBE_DNS, KUBE_DNS6, DNS)
    both_serve()


@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_a_server_that_shares_no_port_may_start_second_after_a_restart(shop, backend):
    """As docker-proxy binds for Pi-hole: one socket for both families, without SO_REUSEADDR."""

    def hold_port_53(stack):
        for kind in (socket.SOCK_DGRAM, socket.SOCK_STREAM):
            stack.enter_context(shop.node.socket(socket.AF_INET6, kind)).bind(("::", 53))

    with ExitStack() as stack:
        hold_port_53(stack)
        agent = shop.start(backend)
        assert [ask(shop.pod, each, WEB) for each in (KUBE_DNS, KUBE_DNS6, DNS)] == [OURS] * 3
    agent.kill()
    shop.start(backend)
    with ExitStack() as stack:
        hold_port_53(stack)
        assert answers(shop.pod, KUBE_DNS, KUBE_DNS6, DNS) == OURS


@pytest.mark.parametrize("firewall", FIREWALLS)
def test_a_firewall_comes_later_and_the_doctors_rules_open_it(shop, firewall):
    shop.start_confined(CHART_CAPABILITIES)
    assert answers(shop.pod) == OURS
    wall = FIREWALLS[firewall](shop.node)
    wait_for(lambda: "DnsBlocked" in str(report(shop.node, "status")["problems"]), "the next check", every=1)
    errors = shop.errors()
    assert command(shop.node, "doctor").returncode == 1
    if firewall == "ufw":  # firewalld forwards every translated flow.
        wall.run(remedy(errors.pop("service-path")))
    assert errors.keys() == {"dns-path"}
    assert (call(shop.pod, WEB_IP, 80).server, answers(shop.pod)) == ("coredns", CENTRAL)

    wall.run(remedy(errors["dns-path"]))
    assert not shop.errors()
    wait_answers(shop.pod, OURS, KUBE_DNS, KUBE_DNS6, DNS)


@pytest.mark.parametrize("flags", [(), ("--dns-conntrack",)])
def test_each_link_is_judged_by_itself_and_no_query_is_lost_at_the_start(shop, flags):
    routed = plugins.attach(shop.node, "ptp")
    shop.node.nft(
        "table inet wall { chain inbound { type filter hook input priority 0; policy drop;"
        " ct state established accept; meta l4proto ipv6-icmp accept; iifname { lo, cni0 } accept; }; }"
    )
    for _ in range(1 if flags else 2):  # The second finds the first's rules.
        agent = shop.start("nftables", *flags)
        assert (answers(shop.pod), answers(routed)) == (OURS, CENTRAL)
        assert not shop.errors()  # A single pod's link may be shut on purpose.
        agent.kill()


def test_a_firewall_that_drops_only_the_replies(shop):
    shop.manifests.apply(objects.node(shop.node) | {"spec": {}})  # With no pod range, as under some plugins.
    shop.node.nft(
        "table inet wall { chain outbound { type filter hook output priority 0;"
        " oifname cni0 meta l4proto { tcp, udp } ct state != established drop; }; }"
    )
    shop.start()
    assert answers(shop.pod) == answers(shop.node) == CENTRAL
    shop.node.run("sh", "-ec", remedy(shop.errors()["dns-path"]))
    assert not shop.errors()
    wait_answers(shop.pod, OURS)


def test_a_path_that_cannot_be_checked_is_taken_and_reported(shop):
    shop.start_confined("-all,+net_admin,+net_bind_service")
    assert answers(shop.pod) == OURS
    assert "DnsPathUnchecked" in str(report(shop.node, "status")["problems"])


@pytest.mark.parametrize("flags", ["nftables", "iptables", "nftables --dns-conntrack"])
def test_the_takeover_passes_from_the_last_release_and_on_with_no_query_lost(shop, flags):
    untouched = detected(shop.node)
    old = shop.start(*flags.split(), env=release.environment(shop.lab))
    wait_answers(shop.pod, OURS)
    with Steady(lambda: str(answers(shop.pod)), lambda: str(answers(shop.node))) as traffic:
        for _ in range(2):
            new = shop.start(*flags.split())
            old.stop()
            traffic.go_on()
            old = new
    assert traffic.seen() == [{str(OURS)}] * 2
    assert detected(shop.node) == untouched


def test_the_first_pod_comes_after_the_agent_and_the_rules_are_flushed(shop):
    shop.pod.delete()
    shop.start()
    assert answers(shop.node) == OURS
    wait_answers(pod := plugins.attach(shop.node, "ptp"), OURS)
    shop.node.run("sh", "-ec", "nft flush ruleset; ip link delete edgeproxy0")
    wait_answers(pod, OURS, KUBE_DNS, KUBE_DNS6, DNS)
    assert "table arp edgeproxy" in shop.node.run("nft", "list", "tables")


def arp_senders(sniffer):
    """The sender addresses of the ARP packets that have come."""
    senders = set()
    sniffer.setblocking(False)
    with pytest.raises(BlockingIOError):
        while True:
            senders.add(socket.inet_ntoa(sniffer.recv(64)[14:18]))
    return senders


@pytest.mark.parametrize("backend", [*BACKENDS, "arptables"])
def test_the_lan_is_sent_on_and_never_hears_of_the_address(shop, backend):
    node, laptop = shop.node, shop.site.outsider("laptop")
    second_lan, till = links.Lan(shop.lab, 9), shop.site.outsider("till")
    second_lan.plug(node, "lan2", 1)
    second_lan.plug(till, "eth1", 2)
    seen_by_plugins = detected(node)
    if backend == "arptables":  # As on a kernel without nftables: the table cannot be written.
        owner = node.start(
            "nft", "sh", "-c", "(echo 'add table arp edgeproxy { flags owner; }'; sleep 600) | nft -i"
        )
        wait_for(lambda: "edgeproxy" in node.run("nft", "list", "tables") or not owner.running, "the table")
    agent = shop.start("iptables-legacy" if backend == "arptables" else backend)
    assert detected(node) == seen_by_plugins

    with laptop.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(0x806)) as sniffer:
        for client, routers in ((laptop, (node.ip4, node.ip6)), (till, second_lan.addresses(1))):
            client.ip(*(f"route add {to} via {routers[':' in to]}" for to in (KUBE_DNS, KUBE_DNS6, DNS)))
            assert answers(client) == CENTRAL
            assert answers(client, DNS, timeout=0.1) == "silence"
            with client.socket(socket.AF_INET, socket.SOCK_STREAM) as direct, pytest.raises(TimeoutError):
                direct.settimeout(0.1)
                direct.connect((DNS, 253))
        node.ip(f"neigh flush to {laptop.ip4}")  # So that the node must ask for it, with a reply in hand.
        assert ask(laptop, KUBE_DNS, WEB) == CENTRAL

        laptop.ip(*(f"route replace {each} dev eth0" for each in (KUBE_DNS, KUBE_DNS6)), "neigh flush all")
        assert answers(laptop, timeout=0.1) == "silence"
        senders = arp_senders(sniffer)
        assert node.ip4 in senders and (KUBE_DNS not in senders or not may_rewrite_packets(node))
        assert not re.search("96[.:].* lladdr", laptop.run("ip", "neigh"))

    assert answers(shop.pod) == OURS
    agent.kill()
    assert "dns-path" in shop.errors()
    if backend == "arptables":
        owner.kill()
    assert "arp" in command(node, "cleanup").stdout
    assert "edgeproxy" not in node.run("nft", "list", "tables") + node.run(
        "ip", "route", "show", "table", "all"
    )


def test_with_no_pods_behind_kube_dns_the_lan_still_gets_no_answer(shop):
    shop.manifests.delete(*(objects.endpoint_slice("kube-dns", [], each, "kube-system") for each in (4, 6)))
    laptop = shop.site.outsider("laptop")
    laptop.ip(f"route add {KUBE_DNS} via {shop.node.ip4}", f"route add {KUBE_DNS6} via {shop.node.ip6}")
    for flags in ((), ("--no-proxy",)):
        agent = shop.start("nftables", *flags)
        assert (answers(shop.pod), answers(laptop, timeout=0.1)) == (OURS, "silence")
        agent.kill()


def test_a_query_without_a_checksum_is_answered(shop):
    """Small embedded stacks send those. Rewriting the port must not turn the zero into a wrong sum."""
    shop.start()
    question = dns.message.make_query(WEB, "A").to_wire()
    with (
        shop.pod.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_UDP) as raw,
        shop.pod.socket(socket.AF_INET, socket.SOCK_DGRAM) as client,
    ):
        client.bind(("", 4000))
        client.settimeout(10)
        raw.sendto(struct.pack("!4H", 4000, 53, 8 + len(question), 0) + question, (KUBE_DNS, 0))
        assert client.recvfrom(512)[1] == (KUBE_DNS, 53)
