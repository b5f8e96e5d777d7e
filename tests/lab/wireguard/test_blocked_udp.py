"""A shop that blocks UDP, and what the operator is told of it and of other faults."""

import re
import socket
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from edgeproxy.lab.traffic import Flow
from edgeproxy.lab.waiting import wait_equal, wait_for
from edgeproxy.site.wireguard.faults import KEY_CHANGED, KEY_MISSING
from edgeproxy.site.wireguard.key_files import private_key_path
from edgeproxy.site.wireguard.tls.server import Limits
from tests.lab.admin.operating import command, metric, report
from tests.lab.site.group import reaches, site_of, wait_until_ready
from tests.lab.wireguard.keys import identity_of, keyed_node
from tests.lab.wireguard.world import PORT

# Only for the API server's connections, which would hang on a narrow uplink that sends no ICMP.
_CLAMP = """table inet clamp { chain forward { type filter hook forward priority 0;
    iifname cloud tcp flags syn tcp option maxseg size set 1200;
    oifname cloud tcp flags syn tcp option maxseg size set 1200; }; }"""
_SHUT = (
    f"table inet shut {{ chain forward {{ type filter hook forward priority 0; th dport {PORT} drop; }}; }}"
)


def doctor(node, check):
    """What that check finds wrong, as the text of each finding."""
    findings = report(node, "doctor")["findings"]
    faults = (each for each in findings if each["check"] == check and each["result"] != "ok")
    return [f"{each['result']}: {each['message']} {each['remedy']}" for each in faults]


def path_of(node):
    return site_of(node).wireguard.rendezvous[0].path


@pytest.fixture(scope="class")
def sites(shared_world):
    world = shared_world
    shop, factory = (world.behind_nat(name, random_ports=True) for name in ("shop", "factory"))
    shop.site.block("udp")
    shop.site.narrow_uplink(1300, icmp=False)
    factory.site.narrow_uplink(1400, icmp=False)
    world.lab.router.nft(_CLAMP)
    nodes = {"cloud": world.cloud, "shop": shop, "factory": factory}
    pods = {name: node.pod(f"web@{name}") for name, node in nodes.items()}
    services = {name: world.service(pod) for name, pod in pods.items()}
    kiosk = world.behind_nat("kiosk")  # It has no agent.
    services["kiosk"] = world.service(kiosk.pod("web@kiosk"))
    world.start(*nodes.values())
    return SimpleNamespace(world=world, pods=pods, services=services, kiosk=kiosk, **nodes)


@pytest.mark.xdist_group("blocked-udp")
class TestBlockedUdp:
    @pytest.mark.parametrize("way", ["shop cloud", "cloud shop", "shop factory", "factory shop"])
    def test_services_work_over_tls(self, sites, way):
        client, server = way.split()
        service = sites.services[server]
        for address, protocol in ((service.ip4, "tcp"), (service.ip6, "udp")):
            reaches(sites.pods[client], address, sites.pods[server], protocol=protocol)

    def test_a_large_transfer_crosses_a_narrow_uplink_that_sends_no_icmp(self, sites):
        with Flow(sites.pods["shop"], sites.services["cloud"].ip4, 80) as flow:
            assert flow.ask(20, size=2_000_000).server == "web@cloud"

    def test_status_explain_the_metrics_and_doctor_say_so(self, sites):
        wait_for(lambda: site_of(sites.shop).wireguard.rendezvous[0].udp_blocked, "a second try of UDP")
        assert re.search(rf"cloud +{sites.cloud.ip4}:{PORT} +tls .*UDP", command(sites.shop, "status").stdout)
        explained = command(sites.shop, "explain", sites.services["factory"].name).stdout
        assert "wireguard:relayed" in explained and re.search(r"\n  factory +relayed +cloud .*\w", explained)
        assert metric(sites.shop, "wireguard_rendezvous", path="tls", reason="udp-blocked") == 1
        assert metric(sites.shop, "wireguard_peer", name="factory", path="relayed", rendezvous="cloud") == 1
        assert metric(sites.cloud, "wireguard_tls_connections", kind="node") == 1
        (found,) = doctor(sites.shop, "wireguard-ports")
        assert re.match(rf"warning: UDP port {PORT} .* is blocked.* Allow UDP to port {PORT}", found)

    def test_a_node_gets_in_past_more_strangers_than_there_are_places(self, sites):
        crowd, many = sites.world.public.outsider("crowd"), Limits().silent + 50
        with Flow(sites.pods["shop"], sites.services["cloud"].ip4, 80) as flow, ExitStack() as stack:
            before = flow.ask(5)
            for _ in range(many):
                stranger = stack.enter_context(crowd.socket(socket.AF_INET, socket.SOCK_STREAM))
                stranger.connect((sites.cloud.ip4, PORT))
            wait_for(lambda: site_of(sites.cloud).wireguard.tls_server.turned_away >= 50, "a full server")
            assert site_of(sites.cloud).wireguard.tls_server.strangers <= Limits().silent
            sites.shop.site.change_address()
            assert flow.ask(20) == before

    def test_doctor_names_a_narrow_path(self, sites):
        def found():
            with Flow(sites.pods["factory"], sites.services["shop"].ip4, 80) as flow:
                flow.ask(1, size=5000)
            return any(each.mtu for each in site_of(sites.factory).wireguard.peers)

        wait_for(found, "the path's MTU", 30, every=0.2)
        (found,) = doctor(sites.factory, "wireguard-mtu")
        assert re.match(r"warning: Full-size packets are lost.* \(1\d\d\d bytes\).*tracepath", found)

    def test_doctor_names_a_missing_key_and_then_a_changed_one(self, sites):
        def fault():
            peers = site_of(sites.shop).wireguard.peers
            return next((each.key_fault for each in peers if each.name == "kiosk"), None)

        world, kiosk, service = sites.world, sites.kiosk, sites.services["kiosk"]
        wait_equal(fault, KEY_MISSING)
        assert re.search(
            r"kiosk +none .*no WireGuard key", command(sites.shop, "explain", service.name).stdout
        )
        (found,) = doctor(sites.shop, "wireguard-keys")
        assert re.match(
            r"warning: Node kiosk has published no WireGuard key.*\. See that .*--wireguard", found
        )

        world.source.apply(keyed_node(kiosk, "kiosk"))
        wait_equal(fault, "")
        private_key_path(kiosk.state_dir, "kiosk").unlink()
        world.source.apply(keyed_node(kiosk, "kiosk"))
        wait_equal(fault, KEY_CHANGED)
        (found,) = doctor(sites.shop, "wireguard-keys")
        assert "has changed" in found and f"accepted-key={identity_of(kiosk).public_key}" in found

    @pytest.mark.skipif(Path("/sys/module/wireguard").exists(), reason="the kernel's WireGuard needs no tun")
    def test_doctor_names_a_missing_tun_device(self, sites):
        world, bare = sites.world, sites.world.behind_nat("bare")
        hidden = (
            "unshare",
            "--mount",
            "sh",
            "-ec",
            'mount -t tmpfs none /dev/net; exec edgeproxy "$@"',
            "sh",
        )
        wait_until_ready(bare.start_agent(*world.source.agent_flags, *world.flags, program=hidden))
        wait_for(lambda: site_of(bare).wireguard.device_fault, "the fault")
        (found,) = doctor(bare, "wireguard-device")
        assert re.match(r"error: .*/dev/net/tun.*\. [A-Z].*tun", found)
        assert metric(bare, "wireguard_device", kind="none") == 1

    @pytest.mark.long
    def test_doctor_names_a_port_that_is_blocked_on_both_and_udp_is_used_again_once_open(self, sites):
        sites.shop.site.router.nft(_SHUT)
        wait_equal(lambda: site_of(sites.shop).wireguard.rendezvous[0].fault, "silent", 60)
        (found,) = doctor(sites.shop, "wireguard-ports")
        assert re.match(rf"error: .* UDP port {PORT}, and its TCP port does not.* allow UDP and TCP", found)
        assert metric(sites.shop, "wireguard_rendezvous", path="none", reason="silent") == 1

        sites.shop.site.router.nft("delete table inet shut")
        sites.shop.site.widen_uplink()
        with Flow(sites.pods["shop"], sites.services["cloud"].ip4, 80) as flow:
            assert (before := flow.ask(60)).server == "web@cloud"
            sites.shop.site.block()
            wait_equal(lambda: path_of(sites.shop), "udp", 120)
            assert flow.ask(5) == before
        assert doctor(sites.shop, "wireguard-ports") == []
