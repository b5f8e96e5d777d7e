"""Whom the agents believe on UDP 4794, and what becomes of a tunnel that nobody uses."""

import socket

from edgeproxy.cluster import names
from edgeproxy.cluster.records import Node
from edgeproxy.dataplane.model import HOP_LINK
from edgeproxy.lab.waiting import wait_equal, wait_for
from edgeproxy.site.ip import MAX_TTL, MEMBER_PORT
from edgeproxy.site.members import roster_of
from edgeproxy.site.peers.messages import Kind, Message
from tests.lab.site.group import Group, links_of, site_of


def members_of(group):
    nodes = [
        Node(each.name, labels={names.KUBEEDGE_GROUP: "g"}, addresses=(each.ip4,)) for each in group.nodes
    ]
    return [roster_of(each, nodes, names.GROUP_LABELS, False).own for each in nodes]


def send(sender, port, message):
    """To the member after the one at the sender's address, `a`."""
    with sender.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        sock.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, MAX_TTL)
        sock.bind(("", port))
        to = message.target if message.relay.name == "a" else message.relay
        sock.sendto(message.encode(), (to.address, MEMBER_PORT))


def test_neither_a_pod_nor_one_message_builds_a_tunnel_and_an_unused_one_goes(lab):
    shop = Group(lab, "shop", "a b c")
    (a, b, c), (member_a, member_b, member_c) = shop.nodes, members_of(shop)
    pod = a.pod("pod")
    a.nft("table ip cni { chain out { type nat hook postrouting priority 100; iifname cni0 masquerade; }; }")
    shop.start(b, c)
    shop.wait_until_acquainted()
    via_c, via_a = (member_a, member_c, member_b), (member_c, member_a, member_b)

    def with_tunnels():
        return [node.name for node in (b, c) if HOP_LINK in links_of(node)]

    def next_tick():
        sent = site_of(b).probes_sent
        wait_for(lambda: site_of(b).probes_sent > sent, "a tick")

    for kind in (Kind.ASK, Kind.USE):
        for port in (MEMBER_PORT, 5000):
            for members in (via_c, via_a):
                send(pod, port, Message(kind, *members))
        next_tick()
    assert f"dst={a.ip4} sport={MEMBER_PORT} dport={MEMBER_PORT}" in a.run("conntrack", "-L", "-s", pod.ip4)
    send(a, 0, Message(Kind.USE, *via_c))
    next_tick()
    assert not with_tunnels()

    send(a, 0, Message(Kind.ASK, *via_c))
    next_tick()
    send(a, 0, Message(Kind.USE, *via_c))
    wait_equal(with_tunnels, ["b", "c"])
    wait_equal(with_tunnels, [], 30)
    for node in (b, c):
        wait_for(lambda: "fwmark" not in node.run("ip", "rule"), "the rules to go")  # noqa: B023
    wait_for(lambda: "-HOP-" not in b.run("iptables-save"), "the hops' chains to go", every=0.2)
