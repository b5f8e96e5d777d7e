"""Hops between nodes: where pods are unrouted, and around a broken link."""

import os
import socket
import struct
import threading
from contextlib import ExitStack

import pytest

from edgeproxy.cluster import names
from edgeproxy.dataplane.model import HOP_LINK, HOP_PORT
from edgeproxy.lab import objects
from edgeproxy.lab.network import Lab
from edgeproxy.lab.traffic import Flow, ask, who_answers
from edgeproxy.lab.waiting import wait_equal, wait_for
from edgeproxy.site.tunnel import usage
from edgeproxy.site.tunnel.layout import RELAY_LINK
from tests.lab.site.group import (
    Group,
    cut,
    drop_input,
    links_of,
    peer_of,
    reaches,
    site_of,
    status_of,
    unplugged,
)

pytestmark = pytest.mark.xdist_group("site-paths")


def make_group(lab, nodes, routed):
    group = Group(lab, "shop", nodes, routed=routed)
    for node in group.nodes:
        node.sysctl({"net.ipv4.conf.all.rp_filter": 1, "net.ipv4.conf.default.rp_filter": 1})
    group.pods = [node.pod(f"pod-{node.name}") for node in group.nodes]
    group.site.cut_uplink()
    group.start()
    group.wait_until_acquainted()
    return group


@pytest.fixture(scope="module")
def unrouted():
    """Every node's pod has the same address."""
    with Lab() as lab:
        yield make_group(lab, "a b c", routed=False)


def echoes(client, address, server, size=4 << 20):
    """Whether a large transfer gets there and back whole."""
    payload, family = os.urandom(size), socket.AF_INET6 if ":" in address else socket.AF_INET
    with (
        server.socket(family, socket.SOCK_STREAM) as listener,
        client.socket(family, socket.SOCK_STREAM) as sock,
    ):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("", 9000))
        listener.listen()
        listener.settimeout(20)

        def echo():
            with listener.accept()[0] as connection, connection.makefile("rb") as stream:
                connection.sendall(stream.read(size))

        thread = threading.Thread(target=echo, daemon=True)
        thread.start()
        sock.settimeout(20)
        sock.connect((address, 9000))
        sock.sendall(payload)
        with sock.makefile("rb") as stream:
            received = stream.read()
        thread.join()
    return received == payload


def bulk_service(group, pod):
    """Port 80 as usual, and port 9000 for `echoes`."""
    bulk = [{"name": "bulk", "protocol": "TCP", "port": 9000}]
    service = group.service(ports=objects.ports(80) + bulk, annotations={names.PROBE: "false"})
    for family in (4, 6):
        ports = objects.ports(8080) + bulk
        group.source.apply(objects.endpoint_slice(service.name, [pod], family, slice_ports=ports))
    return service


def received(node, link):
    return links_of(node).get(link, {"stats64": {"rx": {"packets": 0}}})["stats64"]["rx"]["packets"]


def test_pods_with_one_address_reach_one_another(unrouted):
    pods = unrouted.pods
    assert len({pod.ip4 for pod in pods}) == 1
    service = unrouted.service(*pods)
    for client in (*pods, *unrouted.nodes):
        for address, protocol in (
            (service.ip4, "tcp"),
            (service.ip4, "udp"),
            (service.ip6, "tcp"),
            (service.ip6, "udp"),
        ):
            reaches(client, address, *pods, protocol=protocol)


def test_affinity_and_node_ports_tell_such_pods_apart(unrouted):
    outsider = unrouted.site.outsider("till")
    sticky = unrouted.service(*unrouted.pods, sessionAffinity="ClientIP")
    unrouted.service(*unrouted.pods, type="NodePort", ports=objects.ports(80, nodePort=30080))
    for node, pod in zip(unrouted.nodes, unrouted.pods, strict=True):
        reaches(outsider, node.ip4, *unrouted.pods, port=30080)
        assert len(answered := who_answers(pod, sticky.ip4, 80, timeout=5)) == 1
        assert answered < {each.name for each in unrouted.pods}


def test_large_transfers_fit_the_tunnel(unrouted):
    for client, server in zip(unrouted.pods, unrouted.pods[1:] + unrouted.pods[:1], strict=True):
        service = bulk_service(unrouted, server)
        for address in (service.ip4, service.ip6):
            reaches(client, address, server)
            assert echoes(client, address, server)
            for size in (1440, 9000):  # The first may be lost, as the sender learns the path's MTU.
                with Flow(client, address, 80, "udp") as flow:
                    wait_equal(lambda: flow.ask(0.1, size).server, server.name)  # noqa: B023


def test_probes_follow_the_hop_to_the_right_pod(unrouted):
    pods = [node.pod(f"twin-{node.name}", 50) for node in unrouted.nodes]
    unrouted.lab.servers.stop(pods[1].server)
    service = unrouted.service(*pods)
    for client in unrouted.pods:
        reaches(client, service.ip4, pods[0], pods[2])
        reaches(client, service.ip6, pods[0], pods[2])


def test_a_hop_accepts_only_the_clusters_nodes(unrouted):
    """A frame that is taken from a node is not taken from another host, nor from a pod behind a node."""
    stranger = unrouted.site.outsider("stranger")
    frame = (
        struct.pack("!II", 0x08 << 24, 2 << 8) + bytes.fromhex("020000000001 020000000002 88b5") + bytes(46)
    )
    for index, node in enumerate(unrouted.nodes):
        member, pod = unrouted.nodes[index - 1], unrouted.pods[index - 1]
        rule = f"iifname cni0 udp dport {HOP_PORT} masquerade"
        member.nft(f"table ip cni {{ chain out {{ type nat hook postrouting priority 100; {rule}; }}; }}")
        before = received(node, RELAY_LINK)
        for sender, count in ((stranger, 10), (pod, 10), (member, 1)):
            with sender.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
                for _ in range(count):
                    sock.sendto(frame, (node.ip4, HOP_PORT))
        wait_for(lambda: received(node, RELAY_LINK) > before, "the member's frame")  # noqa: B023
        assert received(node, RELAY_LINK) == before + 1


def test_unrouted_flows_move_to_a_relay_and_back_unbroken(unrouted):
    (a, b, c), (pod_a, pod_b, _) = unrouted.nodes, unrouted.pods
    to_a, to_b = unrouted.service(pod_a), bulk_service(unrouted, pod_b)
    reaches(pod_a, to_b.ip4, pod_b)
    reaches(pod_b, to_a.ip4, pod_a)
    with Flow(pod_a, to_b.ip4, 80) as connection, Flow(pod_b, to_a.ip6, 80, "udp") as fixed_port:
        assert (connection.ask(5).server, fixed_port.ask(5).server) == ("pod-b", "pod-a")
        c.run("conntrack", "-F")
        with cut(a, b):
            wait_equal(lambda: fixed_port.ask(0.2).server, "pod-a")  # kubeedge/edgemesh#507
            assert connection.ask(20).server == "pod-b"
            assert echoes(pod_a, to_b.ip4, pod_b)
            wait_equal(lambda: (peer_of(a, b).health, peer_of(a, b).relay), ("alive", "c"))
            assert not c.run("conntrack", "-L", "-p", "tcp", "--dport", "9000")
        for one, other in ((a, b), (b, a)):
            wait_equal(lambda: peer_of(one, other).path, "tunnel")  # noqa: B023
        with unplugged(c):
            wait_equal(lambda: fixed_port.ask(0.2).server, "pod-a")
            assert connection.ask(20).server == "pod-b"
    unrouted.wait_until_acquainted()


@pytest.mark.parametrize(
    "damage",
    [
        f"ip link delete {HOP_LINK}",
        f"ip link set {HOP_LINK} down mtu 1000",
        f"ip address flush dev {HOP_LINK}",
        f"ip neigh flush dev {HOP_LINK} nud permanent",
        "ip rule flush priority 41; ip -6 route flush table all proto 93",
        f"tc qdisc delete dev {RELAY_LINK} ingress",
        f"echo 1 > /proc/sys/net/ipv4/conf/{HOP_LINK}/rp_filter",
        f"bridge fdb show dev {HOP_LINK} | while read mac _; do bridge fdb delete $mac dev {HOP_LINK}; done",
    ],
)
def test_the_tunnel_is_restored_after_drift(unrouted, damage):
    node = unrouted.nodes[0]
    listing = f"""
        ip rule; ip -6 rule; ip route show table all proto 93; ip -6 route show table all proto 93
        ip neigh show nud permanent; bridge fdb | grep dst; ip -br address show {HOP_LINK}
        ip link show {HOP_LINK} | grep -o 'mtu [0-9]*'
        tc filter show dev {RELAY_LINK} ingress | grep -o Redirect
        cat /proc/sys/net/ipv4/conf/{HOP_LINK}/rp_filter
    """

    def state():
        return sorted(node.attempt("sh", "-c", listing).stdout.splitlines())

    whole = state()
    node.run("sh", "-ec", damage)
    wait_equal(state, whole)
    reaches(unrouted.pods[0], unrouted.service(unrouted.pods[1]).ip4, unrouted.pods[1])


def test_hops_outlast_a_handover_and_a_change_of_address(unrouted):
    (a, b, _), (pod_a, pod_b, _) = unrouted.nodes, unrouted.pods
    service = unrouted.service(pod_b)
    reaches(pod_a, service.ip4, pod_b)
    with Flow(pod_a, service.ip4, 80) as connection:
        assert connection.ask(5).server == "pod-b"
        old, successor = unrouted.agents[a], threading.Thread(target=unrouted.start, args=[a])
        successor.start()
        while successor.is_alive():
            assert ask(pod_a, service.ip4, 80, timeout=5).server == "pod-b"
            successor.join(0.02)
        old.kill()
        assert connection.ask(5).server == "pod-b"

        index, earlier, b.ip4 = links_of(b)[HOP_LINK]["ifindex"], b.ip4, "192.168.1.99"
        b.ip(f"address delete {earlier}/24 dev eth0", f"address add {b.ip4}/24 dev eth0")
        b.ip("route add default via 192.168.1.1")
        unrouted.label(b)
        assert connection.ask(30).server == "pod-b"
        assert links_of(b)[HOP_LINK]["ifindex"] == index


def test_routed_traffic_takes_the_preferred_relay_then_the_next_and_goes_back(lab):
    shop = make_group(lab, "a b c d", routed=True)
    (a, b, c, d), (pod_a, pod_b, pod_c, _) = shop.nodes, shop.pods
    shop.label(d, relay="true")
    to_a, to_b, both = shop.service(pod_a), bulk_service(shop, pod_b), shop.service(pod_b, pod_c)
    reaches(pod_a, both.ip4, pod_b, pod_c)
    with ExitStack() as stack:
        fixed_port = stack.enter_context(Flow(pod_a, to_b.ip4, 80, "udp"))
        assert fixed_port.ask(5) == ("pod-b", pod_a.ip4)
        with cut(a, b):
            wait_equal(lambda: fixed_port.ask(0.2).server, "pod-b")  # kubeedge/edgemesh#507
            wait_equal(lambda: (peer_of(a, b).relay, peer_of(b, a).relay), ("d", "d"))
            reaches(pod_a, both.ip4, pod_b, pod_c)
            reaches(pod_b, to_a.ip6, pod_a)
            assert echoes(pod_a, to_b.ip6, pod_b)
            assert received(d, RELAY_LINK)
            connection = stack.enter_context(Flow(pod_b, to_a.ip4, 80))
            assert connection.ask(5).server == "pod-a"

            d.unplug()
            wait_equal(lambda: (peer_of(a, b).relay, peer_of(b, a).relay), ("c", "c"))
            assert connection.ask(20).server == "pod-a"
            shop.agents.pop(c).kill()  # The kernel relays, not the agent.
            old = shop.agents[a]
            shop.start(a)
            old.kill()
            assert who_answers(pod_a, to_b.ip4, 80, timeout=5) == {"pod-b"}
        wait_equal(lambda: ask(pod_a, to_b.ip4, 80), ("pod-b", pod_a.ip4))
        wait_equal(lambda: peer_of(b, a).path, "direct")
        server, client = connection.ask(20)
        assert server == "pod-a"
        for node, keeps_tunnel in ((a, True), (b, True), (c, False)):  # Only the ends know of the flow.
            with node.entered():
                assert usage.tracks_flows([client]) == keeps_tunnel
                assert usage.frames_received()

    done = c.run("edgeproxy", "cleanup", "--state-dir", c.state_dir)
    assert HOP_LINK in done
    assert not [name for name in links_of(c) if name.startswith("edgeproxy")]
    assert "fwmark" not in c.run("ip", "rule") + c.run("ip", "-6", "rule")


def test_hops_reach_other_groups_over_ipv6_through_a_router(lab, manifests):
    groups = [Group(lab, name, f"{name}-1", source=manifests, routed=False) for name in ("shop", "depot")]
    pods = [group.nodes[0].pod(group.name) for group in groups]
    for group in groups:
        manifest = objects.node(group.nodes[0], group.name)
        del manifest["status"]["addresses"][0]
        manifests.apply(manifest)
        drop_input(group.nodes[0], f"meta nfproto ipv4 udp dport {HOP_PORT}")
    service = bulk_service(groups[0], pods[1])
    for group in groups:
        group.start()
    for address in (service.ip4, service.ip6):
        reaches(pods[0], address, pods[1])
        assert echoes(pods[0], address, pods[1])
    assert not site_of(groups[0].nodes[0]).peers
    assert not status_of(groups[0].nodes[0]).problems
