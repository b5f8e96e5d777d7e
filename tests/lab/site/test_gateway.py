"""A floating address on the group's LAN, with the real keepalived."""

import itertools
import os
import re
import signal
import threading

import pytest

from edgeproxy.lab import objects
from edgeproxy.lab.network import Lab
from edgeproxy.lab.traffic import Flow, ask
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.site.gateways import gateway, holders, keepaliveds, one_holder
from tests.lab.site.group import Group, cut, peer_of, problems_of, reaches, site_of, unplugged

pytestmark = pytest.mark.xdist_group("site-gateway")

FLAGS = ("--gateway-cidr", "192.168.1.0/24,fd00:1::/64")


@pytest.fixture(scope="module")
def lan():
    """Two groups on one LAN."""
    with Lab() as lab:
        park = Group(lab, "park", "a b c", *FLAGS)
        park.other = Group(lab, "yard", "y z", *FLAGS, source=park.source, site=park.site)
        park.pods = [node.pod(f"pod-{node.name}") for node in park.nodes]
        park.till = park.site.outsider("till")
        park.numbers = itertools.count(100)
        park.site.cut_uplink()
        park.start()
        park.other.start()
        park.wait_until_acquainted()
        yield park


@pytest.fixture
def park(lan):
    lan.address, lan.made = f"192.168.1.{next(lan.numbers)}", []
    yield lan
    lan.source.delete(*lan.made)
    for node in lan.nodes:
        lan.label(node)


def refusal(node, service):
    return problems_of(node, "GatewayRefused").get(f"Service default/{service.name}", "")


def test_each_group_has_its_own_gateway_and_keepalived_runs_only_then(park):
    """kubeedge/edgemesh#428 and #359: two groups, one LAN, one port."""
    yard, six = park.other, "fd00:1::100"
    agents = [*park.agents.values(), *yard.agents.values()]
    wait_for(lambda: not any(map(keepaliveds, agents)), "no keepalived")
    yard_pod = yard.nodes[0].pod("pod-y")
    # Both IPv4 addresses and the IPv6 one are elected side by side.
    text = f"park={park.address}, park={six}, yard=192.168.1.150, elsewhere=192.168.1.151"
    service = gateway(park, text, *park.pods, yard_pod, scope="group")
    for address, protocol in itertools.product((park.address, six), ("tcp", "udp")):
        reaches(park.till, address, *park.pods, protocol=protocol)
    reaches(park.till, "192.168.1.150", yard_pod)
    reaches(park.pods[0], park.address, *park.pods)
    reaches(park.pods[0], "192.168.1.150", yard_pod)
    assert len(holders(park.nodes, park.address)) == len(holders(yard.nodes, "192.168.1.150")) == 1
    assert not holders(park.nodes + yard.nodes, "192.168.1.151")

    park.source.delete(park.made.pop())
    wait_for(lambda: not any(map(keepaliveds, agents)), "keepalived to stop")
    assert not holders(park.nodes, park.address) + holders(park.nodes, six)
    assert not refusal(park.nodes[0], service)


def test_another_member_answers_when_the_preferred_holder_dies(park):
    (a, b, c), six = park.nodes, "fd00:1::101"
    park.label(a, gateway="true")
    park.label(b, gateway="false")
    gateway(park, f"*={park.address}, *={six}, yard=192.168.1.152", park.pods[2])
    for address in (park.address, six):
        wait_equal(lambda: holders(park.nodes, address), [a])  # noqa: B023
        reaches(park.till, address, park.pods[2])
    # It is leased, so that a holder whose agent dies does not keep it beside the next one.
    assert "valid_lft forever" not in a.run("ip", "-o", "address", "show", "to", park.address)
    with unplugged(a):
        for address in (park.address, six):
            reaches(park.till, address, park.pods[2], seconds=15)  # Before its neighbour cache would expire.
        holder = one_holder([b, c], park.address)
        assert re.search(
            rf"{park.address} +\w+ +{holder.name} ", b.run("edgeproxy", "status", "--state-dir", b.state_dir)
        )
    wait_equal(lambda: holders(park.nodes, park.address), [a])
    park.wait_until_acquainted()


def test_the_address_outlasts_a_handover_and_keepaliveds_death(park):
    gateway(park, f"park={park.address}", *park.pods)
    holder = one_holder(park.nodes, park.address)
    watchers = [node.start("monitor", "ip", "-4", "monitor", "address") for node in park.nodes]
    with Flow(park.till, park.address, 80) as connection:
        backend = connection.ask(5).server
        old, successor = park.agents[holder], threading.Thread(target=park.start, args=[holder])
        successor.start()
        while successor.is_alive():
            assert ask(park.till, park.address, 80, timeout=5).server.startswith("pod-")
            successor.join(0.02)
        old.kill()  # With its keepalived, and sooner than a kubelet would.
        # The successor renews the address only once its own keepalived has won.
        own = watchers[park.nodes.index(holder)]
        renewals = own.output().count(park.address)
        wait_for(lambda: own.output().count(park.address) >= renewals + 2, "the successor to renew it")
        assert connection.ask(5).server == backend
    assert "Deleted" not in own.output()
    assert [watcher for watcher in watchers if park.address in watcher.output()] == [own]
    for watcher in watchers:
        watcher.kill()

    (first,) = keepaliveds(park.agents[holder])
    os.kill(first, signal.SIGKILL)
    wait_for(lambda: set(keepaliveds(park.agents[holder])) - {first}, "a new keepalived")
    wait_for(lambda: len(holders(park.nodes, park.address)) == 1, "one holder")
    reaches(park.till, park.address, *park.pods)


def test_with_a_local_policy_the_address_follows_the_endpoint(park):
    (a, b, c), (_, pod_b, pod_c) = park.nodes, park.pods
    park.label(a, gateway="true")
    service = gateway(park, f"park={park.address}", pod_b, externalTrafficPolicy="Local")
    wait_equal(lambda: ask(park.till, park.address, 80, timeout=0.3), ("pod-b", park.till.ip4))
    assert holders(park.nodes, park.address) == [b]
    assert [each.state for each in site_of(a).gateways] == ["ineligible"]
    service.back(pod_c)
    reaches(park.till, park.address, pod_c)
    assert holders(park.nodes, park.address) == [c]
    service.back(pod_c, ready=False)
    wait_equal(lambda: holders(park.nodes, park.address), [])


def test_members_that_cannot_hear_each_other_do_not_both_hold_it(park):
    a, b, _ = park.nodes
    park.label(a, gateway="true")
    gateway(park, f"park={park.address}", park.pods[1])
    wait_equal(lambda: holders(park.nodes, park.address), [a])
    with cut(a, b):
        wait_equal(lambda: [each.state for each in site_of(b).gateways], ["ineligible"])
        assert peer_of(b, a).path == "relay"
        assert holders(park.nodes, park.address) == [a]
        reaches(park.till, park.address, park.pods[1])


def test_services_share_an_address_and_the_older_wins_a_clash(park):
    text, (pod_a, pod_b, pod_c) = f"park={park.address}", park.pods
    younger = gateway(park, text, pod_a, created="2026-03-01T00:00:00Z")
    reaches(park.till, park.address, pod_a)
    older = gateway(park, text, pod_b, created="2026-02-01T00:00:00Z")
    gateway(park, text, pod_c, port=443)
    reaches(park.till, park.address, pod_b)
    reaches(park.till, park.address, pod_c, port=443)
    assert f"port 80 of {park.address} belongs to the older Service default/{older.name}" in refusal(
        park.nodes[0], younger
    )


def test_no_service_takes_an_address_that_is_not_its_own(park):
    a, b, _ = park.nodes
    printer = park.site.outsider("printer")
    printer.serve(80)
    causes = {
        "192.168.1.1": "default router",
        b.ip4: "the address of Node b",
        "192.168.1.255": "one end of the subnet",
        "10.1.2.3": "outside the agent's --gateway-cidr",
        "192.168.1.77 } include /etc/*": "is not an IP address",
        printer.ip4: "not a member",
        printer.ip6: "not a member",
    }
    services = {text: gateway(park, f"park={text}", park.pods[0]) for text in causes}
    gateway(park, f"park={park.address}", park.pods[0])
    reaches(park.till, park.address, park.pods[0])
    for text, cause in causes.items():
        wait_for(lambda: cause in refusal(a, services[text]), f"{text} to be refused")  # noqa: B023
    for address in (printer.ip4, printer.ip6):
        assert not holders(park.nodes, address)
        assert ask(park.pods[1], address, 80, timeout=5).server == "printer"

    # A host that was off when the address was taken gets it back.
    printer.ip(f"address add {park.address}/24 dev eth0")
    wait_equal(lambda: holders(park.nodes, park.address), [], 30)


def test_a_lone_node_holds_the_address_with_no_election_until_cleanup(lab):
    kiosk = Group(lab, "kiosk", "k", *FLAGS)
    (node,), kiosk.made = kiosk.nodes, []
    pod, till = node.pod("pod"), kiosk.site.outsider("till")
    gateway(kiosk, "*=192.168.1.100", pod)
    kiosk.start()
    reaches(till, "192.168.1.100", pod)
    assert not keepaliveds(kiosk.agents[node])
    kiosk.agents[node].stop()
    assert "valid_lft forever" in node.run("ip", "-o", "address", "show", "to", "192.168.1.100")
    assert "gateway address 192.168.1.100" in node.run("edgeproxy", "cleanup", "--state-dir", node.state_dir)
    assert not holders([node], "192.168.1.100")


def test_no_node_port_is_served_on_a_gateway_address(park):
    """There it would pass the source ranges by."""
    addresses, pod = (park.address, "fd00:1::102"), park.pods[0]
    ranges = {"loadBalancerSourceRanges": ["10.9.0.0/16", "fd09::/64"]}
    text = ",".join(f"park={address}" for address in addresses)
    gateway(park, text, pod, ports=objects.ports(80, nodePort=30080), **ranges)
    local = {"type": "NodePort", "externalTrafficPolicy": "Local", "ports": objects.ports(80, nodePort=30081)}
    park.made.append(park.service(*park.pods, **local).manifest)
    for node, its_pod in zip(park.nodes, park.pods, strict=True):  # Each has another back end.
        park.label(node, gateway="true")
        for address, own in zip(addresses, (node.ip4, node.ip6), strict=True):
            wait_equal(lambda: holders(park.nodes, address), [node])  # noqa: B023
            reaches(park.till, own, pod, port=30080)
            reaches(park.till, own, its_pod, port=30081)
            assert ask(park.till, address, 80, timeout=0.2).server == "silent"
            for client, port in itertools.product((park.till, its_pod), (30080, 30081)):
                assert ask(client, address, port, timeout=0.2).server in ("refused", "silent")
        park.label(node)
