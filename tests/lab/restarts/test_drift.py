"""Someone else changes what the agent made. The time limits are the documented ones."""

import re

import pytest

from edgeproxy.lab.lookups import lookup
from edgeproxy.lab.traffic import ask
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.services.world import BRIEF, reaches


def test_nftables_is_restored(world):
    """kubernetes/kubernetes#129128"""
    node, service = world.node, world.service("remote1")
    agent = world.start("nftables")
    wrong = world.hosts["remote2"].ip4

    def edit_element():
        listing = node.run("nft", "list", "table", "ip", "edgeproxy")
        target = f"ip edgeproxy {re.search(rf'{service.ip} . tcp . 80 : goto ([^, ]+)', listing)[1].strip()}"
        key = f"{service.ip} . tcp . 80 . ed9e:0"
        return f"delete element {target} {{ {key} }}; add element {target} {{ {key} : {wrong} . 8080 }}"

    for count, damage in enumerate(
        (
            lambda: "flush ruleset",
            edit_element,
            lambda: "insert rule ip edgeproxy prerouting drop",
            lambda: "add table ip edgeproxy { flags dormant; }",
            lambda: "flush table ip edgeproxy-node",
        )
    ):
        node.nft(damage())
        wait_for(
            lambda n=count: agent.output().count("changed our IPv4 rules") > n, "the change to be noticed", 2
        )
        wait_equal(lambda: ask(world.pod, service.ip, 80, timeout=BRIEF).server, "remote1", 2)
        wait_for(lambda: "notrack" in node.run("nft", "list", "ruleset"), "the DNS rules", 2)
    service.reaches(world.pod, "remote1", family=6)

    node.nft("add table ip other")
    service.back("remote2")
    service.reaches(world.pod, "remote2")
    assert agent.output().count("changed our IPv4 rules") == 5, (
        "neither our writes nor other tables are drift"
    )


@pytest.mark.parametrize(
    ("flavour", "damage"), [("nft", "flush"), ("nft", "edit"), ("legacy", "flush"), ("legacy", "edit")]
)
def test_iptables_is_restored(world, flavour, damage):
    node, service = world.node, world.service("remote1")
    tool = f"iptables-{flavour}"
    agent = world.start(tool.removesuffix("-nft"))
    if damage == "edit":
        saved = node.run(f"{tool}-save", "-t", "nat")
        node.run(
            f"{tool}-restore", stdin=saved.replace(world.hosts["remote1"].ip4, world.hosts["remote2"].ip4)
        )
    else:
        for table in ("nat", "filter", "raw"):
            node.run(tool, "-t", table, "-F")
            node.run(tool, "-t", table, "-X")
    wait_equal(lambda: ask(world.pod, service.ip, 80, timeout=BRIEF).server, "remote1", 10)
    wait_for(lambda: "notrack" in node.run(f"{tool}-save"), "the DNS rules")
    assert agent.output().count("changed our") == 1


def test_the_dns_address_is_restored(world):
    service = world.service("remote1")
    world.start("nftables")
    for damage in ("address flush dev edgeproxy0", "link delete edgeproxy0"):
        world.node.ip(damage)
        wait_for(lambda: "169.254.96.16" in world.node.run("ip", "address"), "the address", 2)
        wait_equal(lambda: lookup(world.pod, service.name), service.ip)


def test_a_new_address_of_the_node_is_followed_in_place(world, backend):
    node, service = world.node, world.service("remote1")
    agent = world.start(backend)
    node.ip(
        f"address delete {node.ip4}/24 dev eth0",
        "address add 192.168.1.99/24 dev eth0",
        "route replace default via 192.168.1.1",
    )
    node.ip(f"route replace {world.neighbour.pod_cidrs[0]} via {world.neighbour.ip4}")
    reaches(world.outsider, "192.168.1.99", "remote1", port=service.node_port)
    assert ask(world.outsider, "192.168.1.99", service.node_port).client == "192.168.1.99"
    assert lookup(world.pod, service.name) == service.ip
    assert agent.running
