"""The same Services and the same packets, under each back end and under real kube-proxy."""

import json
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from edgeproxy.lab import objects
from edgeproxy.lab.manifest_folder import ManifestFolder
from edgeproxy.lab.network import Lab
from edgeproxy.lab.pace import scaled
from edgeproxy.lab.traffic import REFUSED, SILENT, Flow, ask, who_answers
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.services import packets
from tests.lab.services.scenarios import ETP, EVERY, ITP, SCENARIOS
from tests.lab.services.world import BACKENDS, BRIEF, PATIENT, World, reaches
from tests.vm import guest

PROXIES = [
    pytest.param(name, marks=pytest.mark.xdist_group(f"parity-{name}")) for name in (*BACKENDS, "kube-proxy")
]
STICKY = {"sessionAffinity": "ClientIP"}


@pytest.fixture(scope="module", params=PROXIES)
def world(request):
    api = None
    if request.param == "kube-proxy" or not guest.inside():  # An emulated API server takes minutes to start.
        api = request.getfixturevalue("shared_control_plane")
        api.reset()
    with Lab(api and api.netns) as lab:
        made = World(lab, api or ManifestFolder(lab.folder / "manifests"))
        made.prepared = {name: made.service(each.endpoints, **each.spec) for name, each in SCENARIOS.items()}
        made.start(request.param)
        for family in (4, 6):
            made.prepared["masquerade"].reaches(made.pod, "remote1", family=family)
        yield made


def observe(client, vip, protocol, expected):
    """Who answers, and the source addresses that they see."""
    replies = set()
    for attempt in range(200):
        replies.add(ask(client, *vip, protocol, BRIEF if expected == {SILENT} else PATIENT))
        servers = {reply.server for reply in replies}
        if servers & {SILENT, REFUSED} or (attempt >= 16 and servers >= expected):
            break
    return servers, {reply.client for reply in replies}


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(world, name):
    def check(expectation, client, kind, protocol, family):
        answers, _, source = expectation.partition(": ")[2].partition(", ")
        host, expected = world.hosts[client], set(answers.split())
        servers, sources = observe(host, world.prepared[name].vip(kind, family), protocol, expected)
        seen = (
            "kept"
            if sources == {host.address(family)}
            else "mixed"
            if host.address(family) in sources
            else "masked"
        )
        if servers != expected or source not in ("", seen):
            return (
                f"{client} > {kind} {protocol} IPv{family}: {sorted(servers)}, {seen}; wanted {expectation}"
            )
        return None

    cases = []
    for expectation in SCENARIOS[name].expectations:
        clients, vips = (part.split() for part in expectation.partition(":")[0].split(">"))
        cases += product([expectation], clients, vips, ("tcp", "udp"), (4, 6))
    # Silence takes time to see, and so do kube-proxy's refusals, so those rows wait side by side.
    with ThreadPoolExecutor(16 if any(case[0].endswith((SILENT, REFUSED)) for case in cases) else 1) as pool:
        assert list(filter(None, pool.map(lambda case: check(*case), cases))) == []


def test_an_undefined_port_of_a_cluster_ip_is_refused(world):
    for client, family in product((world.pod, world.node), (4, 6)):
        assert (
            ask(client, world.prepared["masquerade"].addresses["cluster"][family], 81, timeout=PATIENT).server
            == REFUSED
        )


@pytest.mark.parametrize("protocol", ["tcp", "udp"])
def test_large_requests(world, protocol):
    for family in (4, 6):
        with world.prepared["masquerade"].flow(world.pod, "node", protocol, family) as flow:
            assert flow.ask(PATIENT, size=30_000).server == "remote1"


def test_one_number_with_two_protocols_is_two_frontends(world):
    service = world.service("")
    tcp, udp = objects.ports(8080)
    for pod, port in (("remote1", tcp), ("remote2", udp)):
        world.source.apply(
            objects.endpoint_slice(service.name, [world.hosts[pod]], name=pod, slice_ports=[port])
        )
    for kind in EVERY.split():
        service.reaches(world.pod, "remote1", kind, "tcp")
        service.reaches(world.pod, "remote2", kind, "udp")


def test_types_and_ports_change(world):
    service = world.service("remote1", type="ClusterIP")
    service.reaches(world.pod, "remote1")
    service.change(type="NodePort")
    service.reaches(world.outsider, "remote1", "node")
    service.change(type="LoadBalancer")
    service.reaches(world.outsider, "remote1", "balancer")
    service.change(type="ClusterIP", ports=objects.ports(81))
    reaches(world.pod, service.ip, "remote1", port=81)
    service.reaches(world.pod, "refused")
    service.reaches(world.outsider, "refused", "node")
    service.change(type="ExternalName")
    wait_for(lambda: ask(world.pod, service.ip, 81, timeout=BRIEF).server != "remote1", "the ClusterIP to go")
    service.change(type="NodePort", ports=objects.ports(80, nodePort=service.node_port))
    service.reaches(world.outsider, "remote1", "node")


def test_a_balancer_without_node_ports(world):
    service = world.service("remote1", allocateLoadBalancerNodePorts=False, ports=objects.ports(80))
    service.reaches(world.outsider, "remote1", "balancer")
    service.reaches(world.outsider, "refused", "node")


def test_two_balancer_addresses_under_a_range_that_covers_the_node(world):
    """kubernetes/kubernetes#109826"""
    addresses = ("203.0.113.251", "203.0.113.252")
    status = {"loadBalancer": {"ingress": [{"ip": address} for address in addresses]}}
    world.node.ip(*(f"address add {address}/32 dev lo" for address in addresses))
    world.service("remote1", source_ranges=[f"{world.node.ip4}/32"], status=status)
    for address in addresses:
        reaches(world.node, address, "remote1")
    reaches(world.outsider, addresses[1], "silent")


@pytest.mark.parametrize("family", [4, 6])
def test_affinity_spans_frontends_and_follows_eligibility(world, family):
    pods = {"local1", "remote1", "remote2"}
    service = world.service(" ".join(pods))
    service.reaches(world.pod, " ".join(pods), family=family)

    def answers():
        return set().union(
            *(who_answers(world.pod, *service.vip(kind, family), tries=10) for kind in EVERY.split())
        )

    def one_of(allowed):
        return wait_for(lambda: len(seen := answers()) == 1 and seen <= allowed and seen, f"one of {allowed}")

    service.change(**STICKY)
    first = one_of(pods)
    service.back(" ".join(pods - first))
    second = one_of(pods - first)
    service.back(" ".join(pods))
    settled = world.service("local2")
    settled.reaches(world.pod, "local2", family=family)
    assert answers() == second, "an endpoint that returns must not win its clients back"
    service.change(sessionAffinity="None")
    service.reaches(world.pod, " ".join(pods), family=family)


def test_affinity_ends_after_its_timeout(world):
    seconds = round(scaled(1))  # A round of questions must fit in it.
    timeout = {"clientIP": {"timeoutSeconds": seconds}}
    service = world.service("local1 local2 remote1 remote2", **STICKY, sessionAffinityConfig=timeout)
    wait_for(lambda: ask(world.pod, service.ip, 80, timeout=BRIEF).client, "the Service")
    sources = [f"{world.pod.prefixes[0]}{number}" for number in range(100, 116)]
    world.pod.ip(*(f"address add {source}/24 dev eth0" for source in sources))

    def choices():
        flows = [Flow(world.pod, service.ip, 80, source=source) for source in sources]
        return [flow.__enter__().ask(PATIENT).server for flow in flows], [
            flow.socket.close() for flow in flows
        ]

    before = wait_for(lambda: (seen := choices()) == choices() and seen, "every client to stick")
    wait_for(lambda: choices() != before, "a client to be moved", every=seconds + 0.3)


def test_affinity_holds_under_a_local_policy(world):
    """kubernetes/kubernetes#55519"""
    service = world.service("local1 local2 remote1", **STICKY, **ETP)
    wait_for(lambda: ask(world.outsider, *service.vip("node"), timeout=BRIEF).client, "the Service")
    assert who_answers(world.outsider, *service.vip("node"), timeout=PATIENT) in ({"local1"}, {"local2"})


def test_the_health_check_port_counts_ready_local_endpoints(world):
    service = world.service("local1 local2 remote1", **ETP)

    def health():
        url = f"http://{world.node.ip4}:{service.health_port}/anything"
        done = world.outsider.attempt(
            "curl", "-sm5", "-w", "\n%{http_code} %header{x-load-balancing-endpoint-weight}", url
        )
        body, _, status = done.stdout.rpartition("\n")
        return json.loads(body or "null"), status

    def body(count):
        return {
            "service": {"namespace": "default", "name": service.name},
            "localEndpoints": count,
            "serviceProxyHealthy": True,
        }

    wait_equal(health, (body(2), "200 2"))
    service.back("local1:draining remote1")
    wait_equal(health, (body(0), "503 0"))
    service.reaches(world.outsider, "local1", "balancer")
    service.change(externalTrafficPolicy="Cluster")
    wait_equal(health, (None, "000 "))
    service.reaches(world.outsider, "remote1", "node")


def test_the_proxy_says_that_it_is_healthy(world):
    for path in ("healthz", "livez"):
        assert json.loads(world.outsider.run("curl", "-fsm5", f"http://{world.node.ip4}:10256/{path}"))[
            "healthy"
        ]


@pytest.mark.parametrize(
    ("client", "kind", "spec", "family"),
    [
        ("pod", "cluster", {}, 4),
        ("node", "cluster", {}, 6),
        ("outsider", "node", {}, 4),
        ("outsider", "balancer", {}, 6),
        ("pod", "cluster", ITP, 4),
    ],
)
def test_a_udp_flow_follows_its_server(world, client, kind, spec, family):
    service = world.service("local1", **spec)
    service.reaches(world.pod, "local1", family=family)
    with service.flow(world.hosts[client], kind, family=family) as flow:
        assert flow.ask(PATIENT).server == "local1"
        service.back("local2")
        wait_equal(lambda: flow.ask(BRIEF).server, "local2")


def test_a_udp_flow_that_began_too_early_is_served(world):
    """kubernetes/kubernetes#48370"""
    service = world.service("remote1:unready")
    service.reaches(world.pod, "refused")
    with service.flow(world.pod) as flow:
        assert flow.ask(PATIENT).server == REFUSED
        service.back("remote1")
        wait_equal(lambda: flow.ask(BRIEF).server, "remote1")


def test_a_udp_flow_is_served_once_the_node_has_a_local_endpoint(world):
    """kubernetes/kubernetes#113250"""
    service = world.service("remote1", **ETP)
    service.reaches(world.pod, "remote1")
    with service.flow(world.outsider, "balancer") as flow:
        assert flow.ask(BRIEF).server == SILENT
        service.back("local1")
        wait_equal(lambda: flow.ask(BRIEF).server, "local1")


def test_connections_outlive_their_endpoint(world):
    """cilium/cilium#42170 and projectcalico/felix#3015. A UDP flow stays with one that still serves."""
    service = world.service("local1", **ETP)
    service.reaches(world.pod, "local1")
    with (
        service.flow(world.pod, protocol="tcp") as inside,
        service.flow(world.outsider, "balancer", "tcp") as outside,
        service.flow(world.pod) as datagrams,
    ):
        assert {flow.ask(PATIENT).server for flow in (inside, outside, datagrams)} == {"local1"}
        service.back("local1:draining local2")
        service.reaches(world.pod, "local2")
        assert datagrams.ask(PATIENT).server == "local1"
        service.back("local1:unready local2")
        wait_equal(lambda: datagrams.ask(BRIEF).server, "local2")
        service.back("")
        service.reaches(world.pod, "refused")
        assert {flow.ask(PATIENT).server for flow in (inside, outside)} == {"local1"}


def test_sctp_is_translated(world):
    """Not every kernel has SCTP sockets, so this sends a first packet only. tests/vm does the rest."""
    service, server = world.service("remote1"), world.hosts["remote1"]
    sctp = {"name": "sctp", "protocol": "SCTP"}
    world.source.apply(
        objects.endpoint_slice(service.name, [server], name="sctp", slice_ports=[sctp | {"port": 9999}])
    )
    service.change(ports=[sctp | {"port": 80, "nodePort": service.node_port}, objects.ports(81)[0]])
    reaches(world.pod, service.ip, "remote1", port=81)
    with (
        world.pod.socket(socket.AF_INET, socket.SOCK_RAW, packets.SCTP) as sender,
        server.socket(socket.AF_INET, socket.SOCK_RAW, packets.SCTP) as receiver,
    ):
        for number, (kind, source) in enumerate((("cluster", world.pod.ip4), ("node", world.node.ip4))):
            address, port = service.vip(kind)
            sender.sendto(packets.sctp_init(5000 + number, port), (address, 0))
            assert (
                packets.next_packet(receiver, lambda data: data[2:4] == struct.pack("!H", 9999))[0] == source
            )


def test_a_reply_outside_the_window_does_not_kill_the_connection(world):
    """kubernetes/kubernetes#117924"""
    server = world.hosts["remote1"]
    world.node.run("conntrack", "--flush")  # Beside an old flow from the same port, NAT would change ours.
    with (
        server.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP) as raw,
        world.prepared["masquerade"].flow(world.pod, protocol="tcp") as flow,
    ):
        assert flow.ask(PATIENT).server == "remote1"
        client = flow.socket.getsockname()
        _, seen = packets.next_packet(
            raw, lambda data: data[:2] == struct.pack("!H", client[1]) and data[13] & 8
        )
        sequence, acknowledged = struct.unpack("!II", seen[4:12])
        stale = packets.tcp_segment(
            (server.ip4, 8080), client, (acknowledged - 10**6) % 2**32, sequence, b"boom"
        )
        raw.sendto(stale, (client[0], 0))
        assert [flow.ask(PATIENT).server for _ in range(3)] == ["remote1"] * 3


def test_unrelated_asymmetric_traffic_passes(world):
    """kubernetes/kubernetes#94861: the node sees only the replies."""
    server = world.hosts["remote2"]
    world.neighbour.ip(f"route add {world.outsider.ip4} via {world.node.ip4}")
    world.outsider.ip(f"route add {server.ip4} via {world.neighbour.ip4}")
    try:
        assert ask(world.outsider, server.ip4, 8080, timeout=PATIENT).server == "remote2"
    finally:
        world.neighbour.ip(f"route delete {world.outsider.ip4}")
