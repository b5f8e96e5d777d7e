"""The paths between sites, with whole agents, wireguard-go and real NATs."""

import os
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack

import pytest

from edgeproxy.dataplane.model import WIREGUARD_LINK
from edgeproxy.lab.nat import NatSite
from edgeproxy.lab.network import Lab, Site
from edgeproxy.lab.pace import scaled
from edgeproxy.lab.waiting import wait_equal, wait_for
from edgeproxy.site.wireguard.paths.messages import PROBE_MAGIC
from tests.lab.loss import lossy
from tests.lab.site.group import problems_of, wait_until_ready
from tests.lab.wireguard.sites import (
    Sites,
    captured,
    frozen,
    is_forwarded,
    path_of,
    wireguard_go_of,
    wireguard_of,
)
from tests.lab.wireguard.world import PORT


@pytest.fixture(scope="class")
def sites():
    """`a` and `b` keep ports, behind routers with no firewall of their own. `c` has random ports."""
    with Lab() as lab:
        sites = Sites(lab)
        sites.a, sites.b = (sites.behind_nat(name, accepts_input=True) for name in "ab")
        sites.c = sites.behind_nat("c", random_ports=True)
        sites.c.sysctl({"net.ipv4.icmp_echo_ignore_all": 1})
        sites.serve(sites.cloud, sites.b)
        sites.start()
        sites.wait_until_introduced()
        yield sites


def needs_wireguard_go(node):
    if wireguard_of(node).device == "kernel":
        pytest.skip("this kernel has WireGuard, so no agent runs wireguard-go")


@pytest.mark.xdist_group("one-rendezvous")
class TestOneRendezvous:
    def test_the_first_connection_is_prompt_and_survives_the_change_to_a_direct_path(self, sites):
        a, b = sites.a, sites.b
        assert (path_of(a, b).path, path_of(a, b).rendezvous) == ("relayed", "cloud")
        with sites.flow(a, b) as flow:
            assert sites.answers(flow, b) < scaled(1)
            sites.wait_for_path(a, b, flow, "direct", "punched")
            assert path_of(a, b).endpoint == f"{b.site.public_address()}:{PORT}"
            with captured(sites.cloud) as packets:
                sites.answers(flow, b, size=3000)
        assert not any(map(is_forwarded, packets))

    def test_random_ports_reach_the_rendezvous_directly_and_others_through_it(self, sites):
        b, c, cloud = sites.b, sites.c, sites.cloud
        with sites.flow(c, cloud) as near, sites.flow(c, b) as far:
            assert max(sites.answers(near, cloud), sites.answers(far, b)) < scaled(1)
            sites.wait_for_path(c, b, far, "relayed", "punch-failed")
        assert path_of(c, cloud).path == "direct"

    def test_the_rendezvous_sees_only_ciphertext(self, sites):
        with (
            captured(sites.cloud) as between,
            captured(sites.b) as there,
            sites.flow(sites.c, sites.b) as flow,
        ):
            sites.answers(flow, sites.b)
        assert any(b"pod-b" in packet for packet in there)
        assert any(map(is_forwarded, between)) and not any(b"pod-b" in packet for packet in between)

    def test_traffic_needs_no_agent(self, sites):
        with frozen(*sites.agents.values()):
            for client in (sites.a, sites.c):
                with sites.flow(client, sites.b) as flow:
                    sites.answers(flow, sites.b, size=200_000)

    def test_a_node_has_only_the_peers_that_it_calls_or_that_call_it(self, sites):
        peers = {node.name: {peer.name for peer in wireguard_of(node).peers} for node in sites.agents}
        assert peers == {
            "cloud": {*"abc"},
            "a": {"b", "cloud"},
            "b": {"a", "c", "cloud"},
            "c": {"b", "cloud"},
        }

    def test_what_a_stranger_sends_to_the_port_changes_nothing(self, sites):
        cloud = sites.cloud
        with sites.lab.router.socket(socket.AF_INET, socket.SOCK_DGRAM) as stranger:
            for start in (b"\1\0\0\0", b"\4\0\0\0", PROBE_MAGIC + b"\1", PROBE_MAGIC + b"\2"):
                for size in (21, 32, 148, 1400) * 50:
                    stranger.sendto(start + os.urandom(size - len(start)), (cloud.ip4, PORT))
            with sites.flow(sites.c, sites.b) as flow:
                sites.answers(flow, sites.b)
            with pytest.raises(BlockingIOError):
                stranger.recv(1, socket.MSG_DONTWAIT)

    def test_connections_survive_the_death_of_each_wireguard_go(self, sites):
        needs_wireguard_go(sites.b)
        with sites.flow(sites.a, sites.b) as direct, sites.flow(sites.c, sites.b) as relayed:
            for node in (sites.cloud, sites.b, sites.c):
                os.kill(old := wireguard_go_of(node), signal.SIGKILL)
                wait_for(lambda: wireguard_go_of(node) not in (old, None), "another wireguard-go")  # noqa: B023
                for flow in (direct, relayed):
                    sites.answers(flow, sites.b, 20)

    def test_a_new_agent_goes_on_with_the_old_ones_wireguard_go_until_that_pod_ends(self, sites):
        needs_wireguard_go(sites.b)
        b, old_agent, old = sites.b, sites.agents[sites.b], wireguard_go_of(sites.b)
        with sites.flow(sites.c, b) as flow:
            sites.answers(flow, b)
            sites.start(b)
            sites.answers(flow, b)
            assert wireguard_go_of(b) == old
            old_agent.kill()
            wait_for(lambda: wireguard_go_of(b) not in (old, None), "another wireguard-go")
            sites.answers(flow, b, 20)

    @pytest.mark.long
    @pytest.mark.parametrize("damage", [f"link delete {WIREGUARD_LINK}", f"link set {WIREGUARD_LINK} down"])
    def test_a_damaged_link_is_mended(self, sites, damage):
        with sites.flow(sites.c, sites.b) as flow:
            sites.answers(flow, sites.b)
            sites.c.ip(damage)
            print("mended", round(sites.answers(flow, sites.b, 30), 1))
        wait_for(lambda: not path_of(sites.c, sites.b).in_use, "the path to be idle", 40)
        with sites.flow(sites.c, sites.b) as flow:
            wait_for(lambda: sites.answers(flow, sites.b) and path_of(sites.c, sites.b).in_use, "its use")

    @pytest.mark.long
    def test_a_path_rests_on_the_rendezvous_when_idle_so_that_a_forgetful_nat_costs_nothing(self, sites):
        a, b = sites.a, sites.b
        with sites.flow(a, b) as flow:
            sites.wait_for_path(a, b, flow, "direct", "punched")
            wait_equal(lambda: {path_of(a, b).reason, path_of(b, a).reason}, {"idle"}, 30)
            for one, other in ((a, b), (b, a)):
                one.site.router.run("conntrack", "-D", "--orig-dst", other.site.public_address())
            assert sites.answers(flow, b) < scaled(1)

    @pytest.mark.long
    def test_a_path_becomes_direct_under_load_both_ways(self, sites):
        a, b, stop = sites.a, sites.b, threading.Event()
        wait_equal(lambda: {path_of(a, b).reason, path_of(b, a).reason}, {"idle"}, 40)

        def load():
            with sites.flow(a, b) as flow:
                sites.answers(flow, b)
                while not stop.is_set():
                    flow.socket.sendall(b"\n" * 2000)
                    flow.socket.recv(1 << 20)

        (thread := threading.Thread(target=load)).start()
        try:
            wait_equal(lambda: {path_of(a, b).reason, path_of(b, a).reason}, {"punched"})
            time.sleep(4)  # Past the time for which relayed packets are dropped, and the next reading.
            with captured(sites.cloud) as packets:
                time.sleep(0.5)
        finally:
            stop.set()
            thread.join()
        assert not any(map(is_forwarded, packets))

    @pytest.mark.long
    @pytest.mark.parametrize(
        ("client", "uplink", "mtu"), [("a", 1400, 1312), ("c", 1400, 1248), ("c", 1280, 1136)]
    )
    def test_full_size_echoes_find_an_uplink_that_silently_drops_large_packets(
        self, sites, client, uplink, mtu
    ):
        client = getattr(sites, client)
        with sites.flow(client, sites.b) as flow:
            sites.answers(flow, sites.b)
            client.site.narrow_uplink(uplink, icmp=False)
            print("narrow", round(sites.answers(flow, sites.b, 30, size=500_000), 1))
            wait_equal(
                lambda: sites.answers(flow, sites.b, 30, size=5000) and path_of(client, sites.b).mtu, mtu
            )

    @pytest.mark.long
    def test_a_lossy_link_breaks_no_path(self, sites):
        with lossy(sites.b, 10), sites.flow(sites.c, sites.b) as flow:
            until = time.monotonic() + 20
            while time.monotonic() < until:
                sites.answers(flow, sites.b, 20)
                assert wireguard_of(sites.b).rendezvous[0].path == "udp"


def outage(sites, client, server):
    """Seconds until a new connection works. An open one waits for TCP's next try, which doubles."""
    began = time.monotonic()

    def works():
        with sites.flow(client, server) as flow:
            return flow.ask(0.3).server == sites.pods[server].name

    wait_for(works, "a connection", 20, 0.1)
    return time.monotonic() - began


@pytest.mark.long
@pytest.mark.parametrize("family", [4, 6])
def test_each_fault_costs_under_20_s_and_no_connection(lab, family):
    sites = Sites(lab, rendezvous="cloud other", family=family)
    a, b, c = sites.behind_nat("a"), sites.behind_nat("b"), sites.behind_nat("c", random_ports=True)
    sites.serve(b)
    sites.start()
    sites.wait_until_introduced()

    def relay():
        name = wait_for(lambda: path_of(c, b).rendezvous, "an echo to come back")
        return next(each for each in sites.rendezvous if each.name == name)

    def all_on_udp():
        links = (link for node in (a, b, c) for link in wireguard_of(node).rendezvous)
        return {link.path for link in links} == {"udp"}

    with sites.flow(a, b) as direct, sites.flow(c, b) as relayed:

        def survives(fault):
            seconds = [outage(sites, client, b) for client in (c, a)]
            print(f"IPv{family}, {fault}: {sum(seconds):.1f} s")
            assert sum(seconds) < scaled(20)
            for flow in (direct, relayed):
                sites.answers(flow, b)

        wait_for(all_on_udp, "every path to a rendezvous")
        sites.answers(relayed, b)
        sites.wait_for_path(a, b, direct, "direct", "punched")
        b.site.change_address()
        survives("the server's NAT has a new address")
        sites.wait_for_path(a, b, direct, "direct", "punched")
        (lost := relay()).unplug()
        survives("one of two rendezvous is lost")
        left = relay()
        assert left is not lost
        sites.agents[left].kill()
        sites.start(left)
        survives("the only rendezvous restarts")
        c.site.change_address()
        survives("the client's NAT has a new address")
        lost.replug()
        wait_for(all_on_udp, "the lost rendezvous to be used again", 30)


@pytest.mark.long
def test_random_ports_reach_a_public_node_directly_and_two_nodes_share_a_nat(lab):
    sites = Sites(lab)
    server = sites.node(Site(lab, "colo", ("198.51.100.", "2001:db8:ffff::")), "server")
    hard, first = sites.behind_nat("hard", random_ports=True), sites.behind_nat("first")
    second, far = sites.node(first.site, "second"), sites.behind_nat("far")
    sites.serve(server, far)
    sites.start()
    sites.wait_until_introduced()
    for client, other in ((hard, server), (first, far), (second, far)):
        with sites.flow(client, other) as flow:
            sites.wait_for_path(client, other, flow, "direct", "punched")


@pytest.mark.long
def test_a_rendezvous_by_host_name_is_found_late_after_a_move_and_with_no_name_server(lab):
    sites = Sites(lab)
    cloud, a = sites.cloud, sites.node(NatSite(lab, "a"), "a")
    sites.serve(cloud)
    sites.start(cloud)
    (hosts := lab.folder / "hosts").write_text("")
    (resolver := lab.folder / "no-server.conf").write_text("nameserver 127.0.0.1\n")
    mounts = f'mount --bind {hosts} /etc/hosts; mount --bind {resolver} /etc/resolv.conf; exec "$@"'
    program = ("unshare", "--mount", "sh", "-ec", mounts, "sh", sys.executable, "-m", "edgeproxy")
    flags = (*sites.source.agent_flags, *sites.flags[:-1], f"cloud=vpn.example:{PORT}")

    def is_reached_at(address):
        wait_equal(lambda: wireguard_of(a).rendezvous[0].address, f"{address}:{PORT}", 30)
        outage(sites, a, cloud)

    wait_until_ready(a.start_agent(*flags, program=program))
    wait_equal(lambda: wireguard_of(a).rendezvous[0].fault, "unresolved")
    hosts.write_text(f"{cloud.ip4} vpn.example\n")
    is_reached_at(cloud.ip4)

    hosts.write_text("203.0.113.99 vpn.example\n")
    cloud.ip("address add 203.0.113.99/24 dev eth0")
    lab.router.nft(
        f"table ip moved {{ chain f {{ type filter hook forward priority 0; ip daddr {cloud.ip4} drop; }}; }}"
    )
    is_reached_at("203.0.113.99")

    hosts.write_text("")
    a.site.block("udp", "tcp")
    a.reboot()
    sites.pods[a] = a.pod("pod-a")
    wait_until_ready(a.start_agent(*flags, program=program))
    wait_equal(lambda: wireguard_of(a).rendezvous[0].fault, "silent", 30)
    a.site.block()
    is_reached_at("203.0.113.99")


@pytest.mark.long
def test_a_port_that_is_taken_is_reported_and_used_once_free(lab):
    sites = Sites(lab)
    a = sites.behind_nat("a")
    with a.socket(socket.AF_INET, socket.SOCK_DGRAM) as other:
        other.bind(("", PORT))
        sites.start()
        (message,) = wait_for(lambda: problems_of(a, "WireGuardPortTaken"), "the problem").values()
        assert f"UDP port {PORT}" in message
    sites.wait_until_introduced(a)
    assert not problems_of(a, "WireGuardPortTaken")


@pytest.mark.long
@pytest.mark.timeout(600)
def test_what_an_idle_node_costs_in_a_day():
    """All that crosses the uplink, both ways, over two of WireGuard's rekeyings."""
    seconds, nodes = 246, {}
    with ExitStack() as stack:
        for family in (4, 6):
            sites = Sites(stack.enter_context(Lab()), family=family)
            nodes |= {(family, way): sites.behind_nat(way) for way in ("udp", "tls")}
            nodes[family, "tls"].site.block("udp")
            sites.serve(*sites.backends)
            sites.start()
            sites.wait_until_introduced()
        time.sleep(130)  # Until the tries of UDP have become rare.
        before = {key: node.site.uplink_bytes() for key, node in nodes.items()}
        time.sleep(seconds)
        daily = {
            key: (node.site.uplink_bytes() - before[key]) * 86400 / seconds / 1e6
            for key, node in nodes.items()
        }
        print(daily)
        assert all(wireguard_of(node).rendezvous[0].path == way for (_, way), node in nodes.items())
        assert 1 < daily.pop((6, "tls")) < 5.6  # It sometimes misses the target, as docs/performance.md says.
        assert all(1 < each < 5 for each in daily.values()), daily
