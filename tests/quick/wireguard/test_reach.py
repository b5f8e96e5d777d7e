"""Whom a node calls through WireGuard, what its flows then reach, and what peers may reach on it."""

from collections import Counter

import pytest

from edgeproxy.cluster import names
from edgeproxy.cluster.records import (
    KINDS,
    Endpoint,
    EndpointSlice,
    Namespace,
    Node,
    Service,
    ServicePort,
    SlicePort,
)
from edgeproxy.dataplane.frontends import frontends_for, setup_of
from edgeproxy.dataplane.model import Target, Verdict
from edgeproxy.runtime.config import Config
from edgeproxy.runtime.context import State
from edgeproxy.scope.findings import Hops, Opening, Origin
from edgeproxy.site.wireguard import reach
from edgeproxy.site.wireguard.identity import Identity
from edgeproxy.site.wireguard.reach import IN_RESERVE, IN_USE

KEY = ("default", "web")
FLEET = [Endpoint("172.17.0.2", f"far-{number}") for number in range(1000)]
OWN_ADDRESS = "192.168.0.11"


def node(name, group=""):
    return Node(name, labels={names.KUBEEDGE_GROUP: group} if group else {}, addresses=(OWN_ADDRESS,))


class Cluster(State):
    def __init__(self, name="here"):
        super().__init__(Config(name))
        for record in (
            node(name, "shop"),
            node("mate", "shop"),
            node("cloud", "cloud"),
            Namespace("default"),
        ):
            self.store.put(record)
        for kind in KINDS:
            self.store.mark_listed(kind)
        self.callees = reach.Callees(name)
        self.callees.set_near({name, "mate"})

    def serve(self, endpoints, scope="group,cluster", cluster_ips=("10.96.0.2",), **settings):
        ports, annotations = (ServicePort("", "TCP", 80),), {names.SCOPE: scope}
        self.store.put(
            Service(*KEY, cluster_ips=cluster_ips, ports=ports, annotations=annotations, **settings)
        )
        for number in range(11):
            some = tuple(endpoints[number * 100 : number * 100 + 100])
            ports = (SlicePort("", "TCP", 8080),)
            self.store.put(EndpointSlice("default", str(number), service="web", ports=ports, endpoints=some))
        self.view.refresh()
        self.callees.follow(KEY, self.view.services[KEY])
        return self.callees.names()

    def action(self, **hops):
        addresses = {name: (f"254.0.0.{hop}", "") for name, hop in hops.items()}
        self.findings.set_hops(Hops(hops, None, addresses, frozenset({"here", "mate"})), Origin.CONFIG)
        action = frontends_for(self.view.services[KEY], setup_of(self.config, self.view))[0].action
        return getattr(action, "targets", action)


def test_the_peers_do_not_grow_with_the_fleet():
    cluster, mate = Cluster(), Endpoint("10.0.0.2", "mate")
    reserve = cluster.serve([mate, *FLEET])
    in_use = cluster.serve(FLEET)
    assert (len(reserve), len(in_use)) == (IN_RESERVE, IN_USE) and reserve < in_use
    assert cluster.serve([each for each in FLEET if each.node in in_use or each.node > "far-5"]) == in_use
    assert cluster.serve([mate, *FLEET], scope="group") == set()
    assert cluster.serve(FLEET, internal_local=True) == set()
    assert cluster.serve(FLEET, internal_local=True, type="NodePort") == in_use
    assert cluster.callees.follow(KEY, None) and not cluster.callees.names()


def test_the_fleet_spreads_its_calls():
    calls = Counter(name for number in range(100) for name in Cluster(f"shop-{number}").serve(FLEET[:64]))
    assert len(calls) == 64 and 30 < min(calls.values()) <= max(calls.values()) < 70


def test_ready_endpoints_come_first_and_starting_ones_fill_the_rest():
    starting = [Endpoint(each.address, each.node, ready=False, serving=False) for each in FLEET[5:]]
    called = Cluster().serve([*FLEET[:5], *starting])
    assert len(called) == IN_USE and called >= {each.node for each in FLEET[:5]}


@pytest.mark.parametrize(
    ("own", "mode", "expected"),
    [
        ("a", "between-groups", {"a", "b"}),
        ("d", "between-groups", {"d", "e"}),
        ("a", "all", set()),
        ("unknown", "between-groups", set()),
    ],
)
def test_who_needs_no_encryption(own, mode, expected):
    nodes = {name: node(name, group) for name, group in zip("abcde", ("x", "x", "y", "", ""), strict=True)}
    assert reach.in_clear(nodes.get(own), nodes.values(), mode, names.GROUP_LABELS) == expected


def test_a_far_endpoint_needs_its_hop_even_where_pods_are_routed():
    cluster = Cluster()
    places = ("mate", "cloud", "unknown", "")
    cluster.serve([Endpoint(f"10.0.0.{n}", name) for n, name in enumerate(places)], scope="cluster")
    assert [each.address for each in cluster.action()] == ["10.0.0.0", "10.0.0.3"]
    assert Target("10.0.0.1", 8080, 7) in cluster.action(cloud=7)


def test_a_missing_key_widens_no_scope():
    cluster = Cluster()
    cluster.serve([Endpoint("10.0.0.1", "cloud"), Endpoint("10.0.0.2", "depot")], scope="group:cloud,cluster")
    assert cluster.action(depot=3) is Verdict.REFUSE
    assert cluster.action(depot=3, cloud=4) == (Target("10.0.0.1", 8080, 4),)


def test_a_far_node_with_this_ones_address_is_called_at_its_address_on_the_hop():
    cluster = Cluster()
    cluster.serve([Endpoint(OWN_ADDRESS, "cloud"), Endpoint(OWN_ADDRESS, "here")], scope="cluster")
    assert set(cluster.action(cloud=4)) == {Target("254.0.0.4", 8080, 4), Target(OWN_ADDRESS, 8080, 0, True)}


def test_only_this_nodes_endpoints_are_open_at_their_present_addresses():
    cluster = Cluster()
    endpoints = [
        Endpoint("10.0.0.1", "here", ready=False, serving=False),
        Endpoint("10.0.0.2", "here", pod="moved"),
        Endpoint("10.0.0.3", "here", pod="not-started"),
        Endpoint(OWN_ADDRESS, "here"),
        Endpoint("10.0.0.4", "mate"),
        Endpoint("192.168.0.200"),
    ]
    cluster.findings.set_pod_addresses({("default", "moved"): ("10.0.0.9",), ("default", "x"): ("10.0.0.3",)})
    cluster.serve(endpoints)
    own = reach.as_member(Identity("here", 5, "")).identity
    assert reach.openings(cluster.store, cluster.findings.latest, own) == [
        Opening("tcp", "10.0.0.1", 8080),
        Opening("tcp", "10.0.0.2", 8080, leads_to="10.0.0.9"),
        Opening("tcp", "10.0.0.9", 8080, only_members=True),
        Opening("tcp", OWN_ADDRESS, 8080),
        Opening("tcp", "254.0.0.5", 8080, leads_to=OWN_ADDRESS),
    ]
    cluster.serve(endpoints, cluster_ips=(), headless=True)
    assert reach.openings(cluster.store, cluster.findings.latest, own) == []
