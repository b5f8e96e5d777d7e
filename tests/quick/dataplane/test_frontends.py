"""From Services to frontends, and from frontends to iptables chains."""

import pytest
from hypothesis import given

from edgeproxy.cluster.records import KINDS, Endpoint, Namespace, Service, ServicePort, SlicePort
from edgeproxy.dataplane.frontends import NodeSetup, frontends_for
from edgeproxy.dataplane.iptables.tree import Tree
from edgeproxy.dataplane.marks import DEFAULT_MARKS
from edgeproxy.dataplane.model import Balance, Frontend, Masquerade, Target, Verdict, Vip
from edgeproxy.dataplane.planner import Planner
from edgeproxy.dataplane.stale_flows import Flow, Sweep
from edgeproxy.dataplane.targets import Locality
from edgeproxy.host.facts import HostFacts, Link
from edgeproxy.runtime.config import Config
from edgeproxy.runtime.context import State
from edgeproxy.scope.choice import Pool, ScopedService
from edgeproxy.scope.policy import Scope
from edgeproxy.scope.tiers import CLUSTER
from tests.quick.scope.events import events, play


def planned(planner):
    planner.follow_setup()
    list(planner.plan())
    return planner.take_changes()[4]


@given(events)
def test_any_events_give_the_frontends_and_chains_of_a_fresh_start(sequence):
    context = State(Config("here"))
    context.store.put(Namespace("ns1"))
    for kind in KINDS:
        context.store.mark_listed(kind)
    planner, tree, frontends = Planner(context, lambda: None), Tree(4, (), DEFAULT_MARKS), {}
    kernel = tree.all_chains()
    for verb, record, _ in sequence:
        play(context.store, verb, record)
        context.view.refresh()
        changes = planned(planner)
        written, deleted = tree.apply([(frontends.get(vip), new) for vip, new in changes.items()])
        frontends = {vip: each for vip, each in (frontends | changes).items() if each}
        kernel = {name: rules for name, rules in (kernel | written).items() if name not in deleted}
    assert frontends == planned(Planner(context, lambda: None))
    fresh = Tree(4, (), DEFAULT_MARKS)
    fresh.apply((None, each) for each in frontends.values())
    assert kernel == fresh.all_chains()


def test_an_iptables_lookup_is_no_walk_over_all_services():
    tree = Tree(4, (), DEFAULT_MARKS)
    vips = [Vip(4, f"10.96.{number // 256}.{number % 256}", "tcp", 80) for number in range(5000)]
    vips += [Vip(4, "", "tcp", port) for port in range(30000, 32768)]
    tree.apply(
        (None, Frontend(vip, ("ns", "a"), "", Verdict.REFUSE, is_cluster_ip=bool(vip.address)))
        for vip in vips
    )
    assert max(map(len, tree.all_chains().values())) <= 40


def frontends(*endpoints, locality=None, **fields):
    service = Service("ns", "web", cluster_ips=("10.96.0.1",), ports=(ServicePort("", "TCP", 80),), **fields)
    pools = tuple(Pool(0, 4, (SlicePort("", "TCP", 8080),), (each,)) for each in endpoints)
    return frontends_for(
        ScopedService(service, Scope((CLUSTER,), ""), pools), NodeSetup(locality or Locality("here"))
    )


def test_of_two_copies_of_an_endpoint_the_one_that_is_not_terminating_counts():
    """kubernetes/kubernetes#135266"""
    old, new = Endpoint("10.0.0.1", "here", ready=False, terminating=True), Endpoint("10.0.0.1", "there")
    for order in ((old, new), (new, old)):
        assert frontends(*order)[0].action.targets == (Target("10.0.0.1", 8080),)
        assert frontends(*order, internal_local=True)[0].action is Verdict.DROP


def test_unrouted_endpoints_are_told_apart_by_node_and_need_a_hop():
    same_address = [Endpoint("172.17.0.2", node) for node in ("here", "mate", "unknown")]
    targets = frontends(*same_address, locality=Locality("here", hops={"mate": 7}, unrouted=True))[
        0
    ].action.targets
    assert targets == (Target("172.17.0.2", 8080, 0, local=True), Target("172.17.0.2", 8080, 7))


@pytest.mark.parametrize(
    ("ranges", "allowed"),
    [
        (("10.0.0.0/8", "10.1.0.0/16", "fd00::/8"), ("10.0.0.0/8",)),
        (("10.0.0.0/8", "0.0.0.0/0"), None),
        (("fd00::/8",), None),
    ],
)
def test_source_ranges(ranges, allowed):
    cluster_ip, balancer = frontends(load_balancer_ips=("192.0.2.1", "127.0.0.1"), source_ranges=ranges)
    assert (cluster_ip.allowed_sources, balancer.allowed_sources) == (None, allowed)


@pytest.mark.parametrize(
    ("asked", "protocol", "goes_to", "replied", "stale"),
    [
        ("192.168.1.1", "udp", "10.0.0.1", True, False),
        ("192.168.1.1", "udp", "10.0.0.2", True, True),
        ("192.0.2.9", "udp", "10.0.0.2", True, False),  # Another host's port of the same number.
        ("192.168.1.1", "tcp", "10.0.0.2", True, False),
        ("192.168.1.1", "tcp", "192.168.1.1", False, True),
    ],
)
def test_stale_flows_at_a_node_port(asked, protocol, goes_to, replied, stale):
    vip = Vip(4, "", protocol, 30080)
    frontend = Frontend(vip, ("ns", "web"), "", Balance((Target("10.0.0.1", 30080),), Masquerade.ALWAYS))
    flow = Flow(vip._replace(address=asked), goes_to, 30080, 0, replied)
    assert Sweep({vip: frontend}, {"192.168.1.1"}).is_stale(flow) == stale


def test_outside_links():
    links = (
        Link("lo", 1),
        Link("eth0", 2),
        Link("cni0", 3, "bridge"),
        Link("veth1", 4, "veth", master=3),
        Link("cali1", 5, "veth"),
        Link("br-lan", 6, "bridge"),
        Link("eth1", 7, master=6),
        Link("flannel.1", 8, "vxlan"),
        Link("uplink", 9, "veth", default_routers=("192.0.2.1",)),
        Link("lan", 10, "veth", addresses=("192.168.1.1",)),
        Link('odd";drop', 11),
    )
    outside = ("br-lan", "eth0", "eth1", "flannel.1", "lan", "odd*", "uplink")
    assert HostFacts(links).outside_links(["192.168.1.1"]) == outside
