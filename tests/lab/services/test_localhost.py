"""NodePorts on 127.0.0.1."""

import json
import socket
from itertools import product

from edgeproxy.lab.traffic import SILENT, ask
from edgeproxy.lab.waiting import wait_for
from tests.lab.services.scenarios import ETP
from tests.lab.services.world import BRIEF, World, reaches

FLAG = "--localhost-node-ports"


def loopback_links(node):
    names = (link["ifname"] for link in json.loads(node.run("ip", "-j", "link")))
    return [name for name in names if name.startswith("edgeproxy-lo")]


def reaches_loopback(client, router, node, port):
    """Whether a datagram that a neighbour addresses to 127.0.0.1 arrives there."""
    with node.socket(socket.AF_INET, socket.SOCK_DGRAM) as private:
        private.bind(("127.0.0.1", port))
        private.settimeout(BRIEF)
        client.sysctl({"net.ipv4.conf.all.route_localnet": 1})
        client.ip("address flush dev lo", f"route replace 127.0.0.1 via {router}")
        with client.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
            sender.sendto(b"hello", ("127.0.0.1", port))
        try:
            return bool(private.recv(16))
        except TimeoutError:
            return False


def test_kube_proxy_serves_them_in_iptables_mode(lab, api):
    world = World(lab, api)
    services = {"remote1": world.service("remote1"), "remote2": world.service("remote2", **ETP)}
    api.start_kube_proxy(world.node, "iptables", "--iptables-min-sync-period=0s")
    for (server, service), protocol in product(services.items(), ("tcp", "udp")):
        reaches(world.node, "127.0.0.1", server, service.node_port, protocol)


def test_they_serve_the_node_and_open_nothing(world, backend):
    node = world.node
    node.sysctl({"net.ipv4.conf.all.rp_filter": 1})
    node.run("iptables", "-P", "FORWARD", "DROP")
    services = {name: world.service(name) for name in ("local1", "remote1", "node")}
    services |= {"remote2": world.service("remote2", **ETP), "refused": world.service("")}
    port = services["local1"].node_port
    agent = world.start(backend, FLAG)
    for (server, service), protocol in product(services.items(), ("tcp", "udp")):
        reaches(node, "127.0.0.1", server, service.node_port, protocol)
    node.serve(7000, "private")
    assert ask(node, "127.0.0.1", 7000, timeout=5) == ("private", "127.0.0.1")

    def open_to_neighbours():
        ways = ((world.outsider, node.ip4), (world.pod, f"{node.pod_prefixes[0]}1"))
        return [reaches_loopback(client, router, node, 7001) for client, router in ways]

    assert open_to_neighbours() == [False, False]
    assert ask(world.outsider, "127.0.0.1", port, timeout=BRIEF).server == SILENT
    node.ip("link delete edgeproxy-lo0")
    wait_for(lambda: loopback_links(node), "the links to return")
    reaches(node, "127.0.0.1", "local1", port)

    agent.stop()
    reaches(node, "127.0.0.1", "local1", port)
    node.run("sh", "-ec", "nft flush ruleset; iptables-legacy -t nat -F")
    assert open_to_neighbours() == [False, False]
    node.run("edgeproxy", "cleanup", "--state-dir", node.state_dir)
    assert not loopback_links(node)
    # This is what kube-proxy sets, and what its flushed rules leave open.
    node.sysctl({"net.ipv4.conf.all.route_localnet": 1})
    assert open_to_neighbours() == [True, True]


def test_they_are_off_by_default_and_go_with_the_flag(world):
    service = world.service("remote1")
    agent = world.start("nftables", FLAG)
    reaches(world.node, "127.0.0.1", "remote1", service.node_port)
    agent.stop()
    world.start("nftables")
    reaches(world.node, "127.0.0.1", "refused", service.node_port)
    wait_for(lambda: not loopback_links(world.node), "the links to go")
