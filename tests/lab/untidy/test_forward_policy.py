"""A host whose iptables drop what they do not accept, as Docker leaves them."""

from itertools import product

import pytest

from edgeproxy.lab.traffic import ask
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.services.scenarios import ETP, EXTERNAL
from tests.lab.services.world import BRIEF, World


def in_both_families(node, flavour, *rules):
    for program, rule in product(("iptables", "ip6tables"), rules):
        node.run(f"{program}-{flavour}", *rule.split())


def ours(node, flavour):
    return [line for line in node.run(f"iptables-{flavour}", "-S").splitlines() if "EDGEPROXY." in line]


def check_from_outside(world, service, server):
    for kind, protocol, family in product(EXTERNAL.split(), ("tcp", "udp"), (4, 6)):
        vip = service.vip(kind, family)
        wait_equal(lambda: ask(world.outsider, *vip, protocol, BRIEF).server, server)  # noqa: B023


def test_kube_proxy_passes_a_policy_of_drop(lab, api):
    """In iptables mode, its default. What it lets pass is the least that the agent must."""
    world = World(lab, api)
    in_both_families(world.node, "nft", "-P FORWARD DROP", "-A FORWARD -j REJECT")
    service = world.service("remote1")
    api.start_kube_proxy(world.node, "iptables", "--iptables-min-sync-period=0s")
    check_from_outside(world, service, "remote1")


@pytest.mark.parametrize(
    ("backend", "flavour"), [("nftables", "nft"), ("nftables", "legacy"), ("iptables", "legacy")]
)
def test_service_traffic_passes_and_nothing_else_does(lab, manifests, backend, flavour):
    world = World(lab, manifests)
    node, outsider, pod = world.node, world.outsider, world.hosts["local2"]
    spread, local = world.service("remote1"), world.service("local1 remote1", **ETP)
    banned = world.service("local2")
    # Another program's translation, and the host's own ban.
    node.run(
        f"iptables-{flavour}", *f"-t nat -A PREROUTING -p tcp --dport 999 -j DNAT --to {pod.ip4}:8080".split()
    )
    assert ask(outsider, node.ip4, 999, timeout=5).server == "local2"
    in_both_families(node, flavour, "-P FORWARD DROP")
    node.run(f"iptables-{flavour}", *f"-A FORWARD -d {pod.ip4} -p udp -j DROP".split())
    agent = world.start(backend)

    assert ask(outsider, *spread.vip("node"), timeout=5).server == "remote1", "as soon as it is ready"
    check_from_outside(world, spread, "remote1")
    check_from_outside(world, local, "local1")
    assert ask(outsider, *local.vip("node"), timeout=5).client == outsider.ip4
    check_from_outside(world, world.service("local1", **ETP), "local1")
    banned.reaches(outsider, "silent", "node", "udp")
    for port, address in ((999, node.ip4), (8080, pod.ip4)):
        assert ask(outsider, address, port, timeout=BRIEF).server == "silent"

    agent.stop()
    check_from_outside(world, spread, "remote1")
    assert "EDGEPROXY." in node.run("edgeproxy", "cleanup", "--state-dir", node.state_dir)
    assert not ours(node, flavour)
    assert "-P FORWARD DROP" in node.run(f"iptables-{flavour}", "-S")


def test_a_firewall_that_comes_later_is_followed(lab, manifests):
    """In both flavours at once, so each must be opened."""
    world, flavours = World(lab, manifests), ("nft", "legacy")
    node, spread, local = world.node, world.service("remote1"), world.service("local1", **ETP)
    world.start("nftables")
    for flavour in flavours:
        assert not node.run(f"iptables-{flavour}-save"), "a host with no iptables rules gets none"
    for flavour in flavours:
        node.run(f"iptables-{flavour}", "-P", "INPUT", "DROP")
        in_both_families(node, flavour, "-P FORWARD DROP")
    check_from_outside(world, spread, "remote1")
    assert "localEndpoints" in world.outsider.run("curl", "-sm5", f"http://{node.ip4}:{local.health_port}")
    # A reload, to rules that end as those of Red Hat's iptables-services do.
    for flavour in flavours:
        in_both_families(node, flavour, "-F", "-P FORWARD ACCEPT", "-P INPUT ACCEPT", "-A FORWARD -j REJECT")
    check_from_outside(world, local, "local1")
    for flavour in flavours:
        in_both_families(node, flavour, "-D FORWARD -j REJECT")
    wait_for(lambda: not any(ours(node, flavour) for flavour in flavours), "our chains to go")
