"""Hops beside the last release, and across the handover from it."""

import threading
from contextlib import ExitStack

from edgeproxy.lab.traffic import Flow
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab import release
from tests.lab.restarts.steady import Steady
from tests.lab.site.group import Group, cut, peer_of, site_of
from tests.lab.untidy.detection import detected, real_kubernetes
from tests.lab.untidy.hop_scenario import Ring


def table_of(node):
    """Its first line, which has the kernel's number for it."""
    return node.run("nft", "--handle", "list", "table", "ip", "edgeproxy-node").partition("\n")[0]


def test_kubernetes_own_code_takes_the_releases_address_for_the_nodes_and_not_ours(lab):
    """On a node with no default route of its own for IPv6, which `--node-ip ::` asks for."""
    shop = Group(lab, "shop", "a b", routed=False)
    node = shop.nodes[0]
    shop.service()
    node.ip("route delete default via fd00:1::1")
    shop.start(node, env=release.environment(lab))
    assert wait_for(lambda: detected(node)["kubelet", 6], "the tunnel") == real_kubernetes(node, 6)
    shop.start(node)
    wait_equal(lambda: detected(node)["kubelet", 6], None)
    assert real_kubernetes(node, 6) == detected(node)["kubelet", 4] == node.ip4


def test_a_busy_flow_loses_no_datagram_to_the_upgrade(lab):
    ring = Ring(lab)
    ring.start(env=release.environment(lab))
    ring.wait_until_hops_work()
    for pod, service, server in zip(ring.pods, ring.services, ring.servers, strict=True):
        old = ring.agents[pod.node]
        with Flow(pod, service.ip4, 80, "udp") as flow, Steady(lambda: flow.ask(5).server) as traffic:
            ring.start(pod.node)
            old.stop()
            traffic.go_on()
        assert traffic.seen() == [{server.name}]


def test_open_flows_outlast_the_upgrade_of_each_node_and_its_undoing(lab):
    ring = Ring(lab)
    untouched = [detected(node) for node in ring.nodes]
    ring.start(env=release.environment(lab))
    ring.wait_until_hops_work()
    assert detected(ring.nodes[0]) != untouched[0]
    with ExitStack() as stack:
        flows = {stack.enter_context(Flow(*way)): server for way, server in ring.ways()}

        def ask_all():
            for flow, server in flows.items():
                assert flow.ask(10).server == server, flow.socket

        def replace(node, env=None):
            old, successor = (
                ring.agents[node],
                threading.Thread(target=ring.start, args=[node], kwargs={"env": env}),
            )
            successor.start()
            while successor.is_alive():
                ask_all()
                successor.join(0.01)
            old.stop()
            ask_all()

        ask_all()
        table = table_of(ring.nodes[0])
        replace(ring.nodes[0])
        assert table_of(ring.nodes[0]) == table, "the table was made anew, which leaves a gap"
        ring.wait_until_hops_work()
        with cut(*ring.nodes[:2]):  # The release relays, and is at the far end.
            wait_equal(
                lambda: [peer_of(*pair).relay for pair in (ring.nodes[:2], ring.nodes[1::-1])], ["c", "c"]
            )
            ring.wait_until_hops_work()
        with cut(*ring.nodes[1:]):  # We relay between two agents of the release.
            wait_equal(
                lambda: [peer_of(*pair).relay for pair in (ring.nodes[1:], ring.nodes[:0:-1])], ["a", "a"]
            )
            ring.wait_until_hops_work()
        for node in ring.nodes[1:]:
            replace(node)
        wait_equal(lambda: [detected(node) for node in ring.nodes], untouched)
        ask_all()
        ring.wait_until_hops_work()
        assert not [node.name for node in ring.nodes if site_of(node).dead_ports]

        for node in ring.nodes:
            old = ring.agents[node]
            ring.start(node, env=release.environment(lab))
            old.stop()
        ring.wait_until_hops_work()
        ask_all()
