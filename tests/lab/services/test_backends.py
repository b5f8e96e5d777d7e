"""Choosing, changing and removing a back end, and sharing the node with kube-proxy."""

import re
import socket
import struct

import pytest

from edgeproxy.dataplane.backend import BackendError
from edgeproxy.dataplane.nftables.library import Nft
from edgeproxy.lab import objects
from edgeproxy.lab.lookups import lookup
from edgeproxy.lab.network import Lab
from edgeproxy.lab.traffic import REFUSED, who_answers
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.services.world import BACKENDS, World, nft_rules, reaches


def rules_of(node):
    """Every back end's rules, less what iptables itself leaves: its built-in chains."""
    saved = "".join(
        node.run(f"{family}tables-{flavour}-save")
        for family in ("ip", "ip6")
        for flavour in ("nft", "legacy")
    )
    tables = re.findall(r"table \S+ (?!nat|filter|raw|mangle)\S+", node.run("nft", "list", "tables"))
    return tables + re.findall(r"^-A .*|^:\S+ - ", saved, re.MULTILINE)


def test_changing_back_end_and_cleanup_leave_only_what_was_there(world):
    node, service = world.node, world.service("remote1", sessionAffinity="ClientIP")
    node.nft("add table inet firewall")
    for tool in ("iptables-nft", "iptables-legacy"):
        node.run(tool, "-t", "nat", "-A", "PREROUTING", "-d", "192.0.2.1", "-j", "ACCEPT")
    node.state_dir.mkdir()
    (node.state_dir / "notes").touch()
    before = rules_of(node), node.run("ip", "-brief", "address")

    for backend in (*BACKENDS, "nftables"):
        agent = world.start(backend)
        service.reaches(world.pod, "remote1")
        traces = {
            "nftables": "edgeproxy" in node.run("nft", "list", "tables"),
            "iptables": "EDGEPROXY" in node.run("iptables-nft-save") + node.run("ip6tables-nft-save"),
            "iptables-legacy": "EDGEPROXY"
            in node.run("iptables-legacy-save") + node.run("ip6tables-legacy-save"),
        }
        assert [name for name, found in traces.items() if found] == [backend]
        assert "stop it first" in node.attempt("edgeproxy", "cleanup", "--state-dir", node.state_dir).stderr
        assert agent.stop() == 0

    assert "removed link edgeproxy0" in node.run("edgeproxy", "cleanup", "--state-dir", node.state_dir)
    assert (rules_of(node), node.run("ip", "-brief", "address")) == before
    assert [path.name for path in node.state_dir.iterdir()] == ["notes"]
    assert node.run("edgeproxy", "cleanup", "--state-dir", node.state_dir) == "nothing to remove\n"


def test_no_proxy_gives_up_the_services_of_an_earlier_run(world):
    service = world.service("remote1")
    world.start("nftables").stop()
    world.start("nftables", "--no-proxy")
    service.reaches(world.pod, "silent")


def test_auto_falls_back_and_says_why(world):
    service = world.service("remote1")
    agent = world.start("auto")
    assert "back end: nftables, the best that this host supports" in agent.output()
    agent.stop()
    (world.lab.folder / "libnftables.so.1").write_text("not a library")
    broken = {"LD_LIBRARY_PATH": str(world.lab.folder)}
    agent = world.start("auto", env=broken)
    assert re.search(r"back end: iptables, .*nftables: libnftables.so.1 is missing", agent.output())
    service.back("remote2")
    service.reaches(world.pod, "remote2")
    refused = world.node.start_agent(*world.source.agent_flags, "--backend", "nftables", env=broken)
    assert refused.popen.wait(30) == 1
    assert refused.output().splitlines()[-1].endswith("is missing: install the package nftables")


@pytest.mark.parametrize("evidence", ["the kubelet's hint", "the firewall alone"])
def test_auto_takes_the_iptables_that_the_host_uses(world, evidence):
    node, service = world.node, world.service("remote1")
    (world.lab.folder / "libnftables.so.1").write_text("not a library")
    broken = {"LD_LIBRARY_PATH": str(world.lab.folder)}
    world.start("iptables").stop()  # Our own rules in the other flavour are no evidence.
    for chain in ("INPUT", "FORWARD"):
        node.run("iptables-legacy", "-P", chain, "DROP")
    if evidence == "the kubelet's hint":
        node.run("iptables-legacy", "-t", "mangle", "-N", "KUBE-IPTABLES-HINT")
        for number in range(5):
            node.run("iptables-nft", "-A", "OUTPUT", "-d", f"192.0.2.{number}", "-j", "DROP")
    assert "back end: iptables-legacy," in world.start("auto", env=broken).output()
    wait_equal(lambda: lookup(world.pod, service.name, timeout=1), service.ip)
    service.reaches(world.outsider, "remote1", "node")
    assert "EDGEPROXY" not in node.run("iptables-nft-save")


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("ip daddr @nowhere drop", "No such file or directory"),
        ("meta mark 1 frobnicate", "syntax error"),
        ("ct state new masquerade", "Operation not supported"),  # Only the kernel can tell.
    ],
)
def test_an_nftables_error_names_the_statement_at_fault(lab, statement, cause):
    script = f"""
        table ip test {{
            chain input {{
                type filter hook input priority 0;
                meta mark 2 accept
                {statement}
                meta mark 3 accept
            }}
        }}
    """
    with lab.cloud.entered(), pytest.raises(BackendError, match=f"{cause}.*, in: {statement}$"):
        Nft().change("ip test", script)
    assert lab.cloud.run("nft", "list", "ruleset") == ""


def test_an_error_among_many_elements_is_short_and_names_the_element(lab):
    addresses = [f"10.0.0.{number}" for number in range(256)]
    script = f"add set ip test s {{ typeof ip saddr; }}\nadd element ip test s {{ {','.join(addresses)} }}"
    with lab.cloud.entered(), pytest.raises(BackendError) as raised:
        (nft := Nft()).change("ip test", script)
        nft.change("ip test", script.replace("add element", "delete element").replace(".200,", ".200/31,"))
    assert re.search(r"in: delete element ip test s .{0,100} \.\.\. 10.0.0.200/31$", str(raised.value))


def test_a_set_from_a_newer_nft_does_no_harm(world):
    """kubernetes/kubernetes#136786"""
    service = world.service("remote1")
    agent = world.start("nftables")
    world.node.nft("add table ip other")
    add_set_as_nft_1_1_3(world.node)
    for endpoints in ("remote2", "remote1 remote2"):
        service.back(endpoints)
        service.reaches(world.pod, endpoints)
    assert agent.stop() == 0
    world.start("nftables").stop()
    assert "table ip edgeproxy" in world.node.run("edgeproxy", "cleanup", "--state-dir", world.node.state_dir)


def add_set_as_nft_1_1_3(node):
    """What it sends for `add set ip other s { type ifname; }`. The last attribute crashes older versions."""

    def message(kind, flags, attributes=()):
        body = struct.pack("!BBH", socket.AF_INET, 0, 10)
        for number, value in attributes:
            body += struct.pack("=HH", 4 + len(value), number) + value + bytes(-len(value) % 4)
        return struct.pack("=IHHII", 16 + len(body), kind, flags, 0, 0) + body

    user_data = bytes.fromhex("00040100000003080004040000000100")
    attributes = (
        (1, b"other\0"),
        (2, b"s\0"),
        (4, (41).to_bytes(4)),
        (5, (16).to_bytes(4)),
        (10, bytes(4)),
        (13, user_data),
    )
    with node.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12) as netlink:
        netlink.send(message(16, 1) + message(10 << 8 | 9, 0x405, attributes) + message(17, 1))
        assert netlink.recv(4096)[16:20] == bytes(4)


def test_the_rule_set_does_not_grow_with_the_services(world):
    def add(count):
        return [
            world.service("local1 remote1", sessionAffinity=affinity)
            for affinity in ("None", "ClientIP") * count
        ]

    def size():
        return [
            len(world.node.run("nft", "--terse", "list", "table", ip, "edgeproxy").splitlines())
            for ip in ("ip", "ip6")
        ]

    add(1)
    agent = world.start("nftables")
    few = size()
    add(20)[-2].reaches(world.pod, "local1 remote1", family=6)
    assert size() == few
    assert "someone else" not in agent.output()


def test_the_drawn_slot_does_not_reach_the_nodes_queues(world):
    service = world.service("remote1 remote2")
    world.start("nftables")
    world.node.nft(
        "table inet test { chain last { type filter hook postrouting priority 500;"
        " ct status dnat meta priority != none drop; }; }"
    )
    for client in (world.node, world.pod):
        for family in (4, 6):
            service.reaches(client, "remote1 remote2", protocol="udp", family=family)


def test_an_iptables_update_leaves_other_chains_alone(world):
    quiet, busy = world.service("remote1"), world.service("remote1")
    world.start("iptables")
    quiet.reaches(world.pod, "remote1")

    def counted():
        saved = world.node.run("iptables-save", "--counters", "-t", "nat")
        return re.findall(
            rf"^\[[1-9].* -d {quiet.ip}/32 .*|^\[[1-9].*DNAT .*{world.hosts['remote1'].ip4}.*",
            saved,
            re.MULTILINE,
        )

    before = counted()
    busy.back("remote2")
    busy.reaches(world.pod, "remote2")
    assert len(before) == 2
    assert counted() == before, "writing a rule again would have zeroed its counters"


def test_a_change_outside_the_scope_writes_nothing(world):
    far = world.lab.site("factory").node("far")
    world.hosts |= {name: far.pod(name) for name in ("far1", "far2")}
    world.source.apply(objects.node(far, "factory"))
    service, marker = world.service("remote1 far1"), world.service("remote1")
    world.start("nftables")
    before = nft_rules(world.node)
    monitor = world.node.start("monitor", "stdbuf", "-oL", "nft", "monitor")
    wait_for(
        lambda: world.node.nft("add table ip probe; delete table ip probe") or monitor.output(), "nft monitor"
    )
    service.back("remote1 far2")
    marker.back("remote2")
    wait_for(lambda: marker.ip in monitor.output(), "the later change")
    assert service.ip not in monitor.output()
    assert nft_rules(world.node) != before


@pytest.mark.parametrize(
    ("backend", "mode"), [("nftables", "iptables"), ("nftables", "nftables"), ("iptables", "iptables")]
)
def test_beside_kube_proxy(api, backend, mode):
    with Lab(api.netns) as lab:
        world = World(lab, api, "shop")
        plain, scoped = world.service("local1 remote1"), world.service("local1 remote1", scope="node")
        empty = world.service("remote1", scope="group:elsewhere")
        by_namespace = [
            objects.namespace("team", "node"),
            objects.service("web", "10.96.2.1", namespace="team"),
            objects.endpoint_slice("web", [world.hosts["local1"], world.hosts["remote1"]], namespace="team"),
        ]
        api.apply(*by_namespace)
        ports = ("--health-address", "0.0.0.0:10356", "--metrics-address", "127.0.0.1:10349")
        world.start(backend, "--manage", "scoped", "--default-scope", "node", *ports)
        plain.reaches(world.pod, "silent")
        kube_proxy = api.start_kube_proxy(world.node, mode)  # It puts its own chains first.
        plain.reaches(world.pod, "local1 remote1")
        for kind in ("cluster", "node"):
            scoped.reaches(world.pod, "local1", kind)
            empty.reaches(world.pod, "refused", kind)
        assert who_answers(world.node, empty.ip, 80, "udp") == {REFUSED}
        reaches(world.pod, "10.96.2.1", "local1")
        scoped.change(scope=None)
        scoped.reaches(world.pod, "local1 remote1")
        assert kube_proxy.running
