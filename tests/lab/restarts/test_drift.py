"""Someone else changes what the agent made. The time limits are the documented ones."""

import re

import pytest

from edgeproxy.dataplane.iptables.backend import IptablesBackend
from edgeproxy.dataplane.marks import DEFAULT_MARKS
from edgeproxy.dataplane.model import (
    Balance,
    DnsListener,
    DnsRules,
    Frontend,
    HostRules,
    Masquerade,
    Target,
    Verdict,
    Vip,
)
from edgeproxy.lab.lookups import lookup
from edgeproxy.lab.traffic import ask
from edgeproxy.lab.waiting import wait_equal, wait_for
from edgeproxy.scope.findings import FarRules, HopRules, Opening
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


def write_every_kind_of_rule(backend, family):
    net = "10.1.0." if family == 4 else "fd01::"
    balance = Balance(
        (Target(f"{net}1", 1, local=True), Target(f"{net}2", 65535, hop=1)), Masquerade.UNLESS_POD, 9
    )
    vips = [
        Vip(family, address, protocol, port)
        for address in ("", f"{net}160", f"{net}255")
        for protocol, port in (("tcp", 1), ("udp", 65535))
    ]
    sources = ("10.1.0.0/24", "10.2.0.7/32") if family == 4 else ("fd01::7/128", "::ffff:a01:0/120")
    frontends = [
        Frontend(vip, ("a", "b"), "", balance, Verdict.DROP, sources, is_gateway=bool(vip.address))
        for vip in vips
    ]
    backend.rewrite(frontends, ["0.0.0.0/0" if family == 4 else "::/0"])
    listeners = tuple(
        DnsListener(Vip(family, f"{net}5{tracked:d}", "udp", 53), 253, tracked, False, ("cni0",))
        for tracked in (True, False)
    )
    openings = (Opening("tcp", f"{net}7", 80, f"{net}8"), Opening("udp", f"{net}8", 80, only_members=True))
    members = ("254.0.0.2", "fd65:6467:6570:1::2")
    far = FarRules(
        ("254.0.0.1", "fd65:6467:6570:1::1"), openings, (479,), (4795,), True, members, ((2, 1198),)
    )
    hops = HopRules(("240.0.0.1", "fd65:6467:6570::1"), (f"{net}9",), (1, 2), far)
    backend.write_host_rules(HostRules(DnsRules(listeners, ("eth*",)), (31000,), True, hops))


@pytest.mark.parametrize("family", [4, 6])
@pytest.mark.parametrize("flavour", ["nft", "legacy"])
def test_iptables_raises_no_false_alarm_and_tells_a_change_from_a_newcomer(lab, flavour, family):
    backend = IptablesBackend(family, flavour, DEFAULT_MARKS)
    tool, ours = f"ip{'6' * (family == 6)}tables-{flavour}", f"our IPv{family} rules"
    for other, drift in (
        ("mangle -A OUTPUT -j ACCEPT", ""),
        (
            "mangle -A OUTPUT -j MARK --set-mark 1",
            f"another program's rule in mangle OUTPUT has come behind {ours}",
        ),
        (
            "nat -I POSTROUTING -j MASQUERADE",
            f"another program's rule in nat POSTROUTING has come ahead of {ours}",
        ),
        ("nat -D OUTPUT -j EDGEPROXY-SERVICES", f"someone else changed {ours}, in nat OUTPUT"),
        ("nat -F EDGEPROXY-PORT", f"someone else changed {ours}, in nat EDGEPROXY-PORT"),
    ):
        with lab.cloud.entered():
            write_every_kind_of_rule(backend, family)
            assert backend.drifted() == ""
            lab.cloud.run(tool, "--wait", "-t", *other.split())
            assert backend.drifted() == drift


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
