"""Stale flows among very many others. perf/ has how long that takes."""

import socket
import tracemalloc

import pytest

from edgeproxy.dataplane import conntrack
from edgeproxy.dataplane.marks import DEFAULT_MARKS
from edgeproxy.dataplane.model import ANY_LOCAL, Balance, Frontend, Masquerade, Target, Vip
from edgeproxy.dataplane.stale_flows import Sweep
from edgeproxy.lab.network import Lab
from edgeproxy.lab.waiting import wait_equal
from tests.lab.services.flows import MANY, flows_to, start_flows, tracked
from tests.lab.services.world import BRIEF, PATIENT

pytestmark = pytest.mark.xdist_group("sweeps")

ELSEWHERE = "192.0.2.1"
VIPS, ENDPOINTS = {4: "10.96.0.9", 6: "fd96::9"}, {4: "10.244.9.9", 6: "fd44:9::9"}


@pytest.fixture(scope="module")
def crowded():
    """A node with no agent, and with flows of every shape that no sweep here concerns."""
    with Lab() as lab:
        node = lab.site("shop").node("here")
        node.nft(f"""table inet test {{
            chain raw {{
                type filter hook output priority raw
                th sport 2001 ct zone set 7; th sport 2002 ct original zone set 8
            }}
            chain nat {{
                type nat hook output priority -100
                ip daddr {VIPS[4]} dnat to {ENDPOINTS[4]}; ip6 daddr {VIPS[6]} dnat to {ENDPOINTS[6]}
            }}
        }}""")
        node.sysctl({"net.netfilter.nf_conntrack_udp_timeout": 3600})
        start_flows(node, ELSEWHERE, 53)
        start_flows(node, ELSEWHERE, 443, 100, socket.SOCK_STREAM)
        for protocol in (socket.IPPROTO_ICMP, 253):  # Their tuples have no ports.
            with node.socket(socket.AF_INET, socket.SOCK_RAW, protocol) as raw:
                raw.sendto(bytes.fromhex("0800f7ff00000000"), (ELSEWHERE, 0))
        yield node


def sweep(node, leading_to, *vips):
    action = Balance((Target(leading_to, vips[0].port),), Masquerade.NEVER)
    frontends = {vip: Frontend(vip, ("default", "svc"), "", action) for vip in vips}
    with node.entered():
        return conntrack.delete_stale(Sweep(frontends, VIPS.values()), DEFAULT_MARKS)


def spy(monkeypatch, name):
    """Count what one of the module's generators yields."""
    count, real = [0], getattr(conntrack, name)

    def counting(*arguments):
        for each in real(*arguments):
            count[0] += 1
            yield each

    monkeypatch.setattr(conntrack, name, counting)
    return count


@pytest.mark.parametrize("kernel_filters", [True, False], ids=["filtered", "as before Linux 5.8"])
@pytest.mark.parametrize("family", [4, 6])
@pytest.mark.parametrize(
    ("protocol", "port", "more_ports", "node_port"),
    [("udp", 53, 0, False), ("udp", 5000, 20, False), ("udp", 30053, 0, True), ("tcp", 443, 0, False)],
)
def test_only_the_stale_flows_go_and_no_other_is_decoded(
    crowded, monkeypatch, kernel_filters, family, protocol, port, more_ports, node_port
):
    if not kernel_filters:
        monkeypatch.setattr(conntrack, "_filter", lambda *_: {})
    address = ANY_LOCAL if node_port else VIPS[family]
    vips = [Vip(family, address, protocol, port + more) for more in range(1 + more_ports)]
    start_flows(
        crowded, VIPS[family], port, 200, socket.SOCK_DGRAM if protocol == "udp" else socket.SOCK_STREAM
    )
    decoded = spy(monkeypatch, "_entries_for")
    assert sweep(crowded, ENDPOINTS[family], *vips) == 0
    assert decoded == [200]
    assert sweep(crowded, ELSEWHERE, *vips) == 200
    assert flows_to(crowded, VIPS[family]) == 0
    assert tracked(crowded) > MANY


@pytest.mark.parametrize(
    ("protocol", "address", "ports"),
    [
        ("tcp", ANY_LOCAL, range(50, 70)),
        ("udp", ANY_LOCAL, [80, 443]),
        ("udp", VIPS[4], [53]),
        ("udp", VIPS[4], range(50, 70)),
    ],
)
def test_the_kernel_leaves_out_other_protocols_ports_and_addresses(
    crowded, monkeypatch, protocol, address, ports
):
    read = spy(monkeypatch, "dump")
    sweep(crowded, ENDPOINTS[4], *(Vip(4, address, protocol, port) for port in ports))
    assert read[0] <= (100 if protocol == "tcp" else 0)


def test_memory_does_not_grow_with_the_flows(crowded):
    start_flows(crowded, VIPS[4], 53, 3000)
    tracemalloc.start()
    try:
        assert sweep(crowded, ELSEWHERE, Vip(4, VIPS[4], "udp", 53)) == 3000
        assert tracemalloc.get_traced_memory()[1] < 256 << 10
    finally:
        tracemalloc.stop()


def test_a_flow_moves_when_a_tcp_service_comes_beside_many_udp_flows(world):
    service = world.service("remote1")
    world.start("nftables")
    world.node.sysctl({"net.netfilter.nf_conntrack_udp_timeout": 3600})
    start_flows(world.pod, ELSEWHERE, 80)
    with service.flow(world.pod) as flow:
        assert flow.ask(PATIENT).server == "remote1"
        world.service("local1", type="ClusterIP", ports=[{"name": "tcp", "protocol": "TCP", "port": 80}])
        service.back("remote2")
        wait_equal(lambda: flow.ask(BRIEF).server, "remote2", 10)
    assert flows_to(world.node, ELSEWHERE) == MANY
