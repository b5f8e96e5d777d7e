"""Packets and queries for each tier, each dialect and each kind of change, on a real API server."""

import itertools
import random
import re
from contextlib import contextmanager

import pytest

from edgeproxy.cluster import names
from edgeproxy.lab import objects
from edgeproxy.lab.lookups import lookup
from edgeproxy.lab.network import Lab
from edgeproxy.lab.traffic import ask
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.restarts.steady import Steady
from tests.lab.services.world import BRIEF, nft_rules, reaches, start_ready

pytestmark = pytest.mark.xdist_group("scopes")

# Each node has one pod of its own name. The agent is on `here`.
NODES = {
    "here": ("shop", {"rack": "1", "city": "oslo"}),
    "mate": ("shop", {"rack": "2"}),
    "depot": ("depot", {"city": "oslo"}),
    "cloud": ("", {"rack": "1"}),
}
EVERYONE = " ".join(NODES)
KUBEEDGE = {names.KUBEEDGE_TOPOLOGY: "range-nodegroup"}


class Cluster:
    def __init__(self, lab, api):
        self.api, site = api, lab.site("lan")
        self.nodes = {name: site.node(name) for name in NODES}
        self.pods = {name: node.pod(f"{name}-pod") for name, node in self.nodes.items()}
        self.node, self.client = self.nodes["here"], self.nodes["here"].pod("client")
        self._numbers = itertools.count(1)
        for name in NODES:
            self.label(name)
        self.agent = start_ready(self.node, *api.agent_flags)

    def label(self, name, group=None, **labels):
        usual_group, usual_labels = NODES[name]
        self.api.apply(
            objects.node(self.nodes[name], usual_group if group is None else group, usual_labels | labels)
        )

    def pair(self, pods=EVERYONE, **options):
        return Pair(self, next(self._numbers), pods, **options)

    @contextmanager
    def agent_with(self, *flags):
        self.agent.stop()
        self.agent = start_ready(self.node, *self.api.agent_flags, *flags)
        yield
        self.agent.stop()
        self.agent = start_ready(self.node, *self.api.agent_flags)


class Pair:
    """A ClusterIP Service and a headless one, with the same scope and endpoints."""

    def __init__(self, cluster, number, pods, **options):
        self.cluster, self.ip = cluster, f"10.96.3.{number}"
        self.names = {f"web{number}": self.ip, f"peers{number}": "None"}
        self.back(pods)
        self.change(**options)

    def change(self, **options):
        self.cluster.api.apply(*(objects.service(name, ip, **options) for name, ip in self.names.items()))

    def back(self, pods, **options):
        endpoints = [self.cluster.pods[name] for name in pods.split()] if isinstance(pods, str) else pods
        self.cluster.api.apply(*(objects.endpoint_slice(name, endpoints, **options) for name in self.names))

    def leads_to(self, expected):
        cluster, (web, peers) = self.cluster, self.names
        addresses = " ".join(sorted(cluster.pods[name].ip4 for name in expected.split()))
        wait_equal(lambda: lookup(cluster.client, peers), addresses or "NXDOMAIN")
        answers = " ".join(f"{name}-pod" for name in expected.split()) or "refused"
        for client, protocol in ((cluster.client, "tcp"), (cluster.client, "udp"), (cluster.node, "tcp")):
            reaches(client, self.ip, answers, protocol=protocol)
        assert lookup(cluster.client, web) == self.ip


@pytest.fixture(scope="module")
def shared_cluster(shared_control_plane):
    shared_control_plane.reset()
    with Lab(shared_control_plane.netns) as lab:
        yield Cluster(lab, shared_control_plane)


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    for name in NODES:
        shared_cluster.label(name)
    shared_cluster.api.apply(objects.namespace("default"))


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ({}, "here mate"),
        ({names.SCOPE: "node"}, "here"),
        ({names.SCOPE: " Group "}, "here mate"),
        ({names.SCOPE: "group:depot"}, "depot"),
        ({names.SCOPE: "group:nowhere"}, ""),
        ({names.SCOPE: "label:rack"}, "here cloud"),
        ({names.SCOPE: "label:unset, label:city"}, "here depot"),
        ({names.SCOPE: "cluster"} | KUBEEDGE, EVERYONE),
        ({names.SCOPE: "clutser"}, "here mate"),
        (KUBEEDGE, "here mate"),
        ({names.OPENYURT_TOPOLOGY: "openyurt.io/nodepool"}, "here mate"),
        ({names.OPENYURT_TOPOLOGY: "kubernetes.io/hostname"}, "here"),
        ({names.SUPEREDGE_TOPOLOGY: '["rack", "city"]'}, "here depot cloud"),
        ({names.TOPOLOGY_MODE: "Auto"}, EVERYONE),
    ],
    ids=str,
)
def test_annotations(cluster, annotations, expected):
    cluster.pair(annotations=annotations).leads_to(expected)


def test_tiers_fall_back_and_come_back(cluster):
    pair = cluster.pair(scope="node,group,cluster")
    for pods, expected in (
        (EVERYONE, "here"),
        ("mate depot", "mate"),
        ("depot cloud", "depot cloud"),
        ("", ""),
        (EVERYONE, "here"),
    ):
        pair.back(pods)
        pair.leads_to(expected)


def test_a_change_of_annotation_or_namespace_alone_takes_effect(cluster):
    """openyurtio/openyurt#871"""
    pair = cluster.pair()
    cluster.api.apply(objects.namespace("default", "group:depot"))
    pair.leads_to("depot")
    pair.change(scope="node")
    pair.leads_to("here")
    pair.change()
    cluster.api.apply(objects.namespace("default"))
    pair.leads_to("here mate")


def test_a_change_of_labels_alone_takes_effect(cluster):
    """openyurtio/openyurt#2612"""
    pair, kubeedge = cluster.pair(scope="group"), cluster.pair(annotations=KUBEEDGE)
    openyurt = cluster.pair(annotations={names.OPENYURT_TOPOLOGY: "kubernetes.io/zone"})
    cluster.label("depot", "shop")
    pair.leads_to("here mate depot")
    cluster.label("mate", "", **{"apps.openyurt.io/nodepool": "yurt"})
    pair.leads_to("here depot")
    cluster.label("here", "yurt")
    pair.leads_to("here mate")
    cluster.label("here", "")
    pair.leads_to("")
    kubeedge.leads_to("here cloud")
    openyurt.leads_to("here")


def test_this_node_keeps_its_group_when_its_object_goes(cluster):
    pair = cluster.pair()
    pair.leads_to("here mate")
    cluster.api.delete(objects.node("here"))
    pair.back("mate depot")
    pair.leads_to("mate")


def test_endpoints_without_a_node(cluster):
    """kubeedge/kubeedge#7007"""
    pair, camera = cluster.pair(scope="group"), [{"addresses": [cluster.pods["cloud"].ip4]}]
    pair.back(camera)
    pair.leads_to("")
    pair.back(camera, labels={names.SLICE_GROUP: "shop"})
    pair.leads_to("cloud")


def test_no_order_of_arrival_leaks(cluster):
    """kubeedge/kubeedge#6088 and #7223"""
    stranger = objects.endpoint(cluster.pods["depot"])
    for number, order in enumerate(itertools.permutations(range(3))):
        ip, name = f"10.96.4.{number + 1}", f"late{number}"
        parts = (
            objects.service(name, ip, annotations=KUBEEDGE),
            objects.endpoint_slice(name, [stranger | {"nodeName": name}, cluster.pods["mate"]]),
            objects.node(name, "depot"),
        )
        with Steady(lambda ip=ip: ask(cluster.client, ip, 80, "udp", 0.01).server) as traffic:
            for index in order:
                cluster.api.apply(parts[index])
            reaches(cluster.client, ip, "mate-pod")
        assert "depot-pod" not in traffic.seen()[0]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("--group-label", "pool", "--group-label", "city"), "here depot"),
        (("--default-scope", "cluster"), EVERYONE),
        (("--node-local-only",), "here"),
    ],
    ids=str,
)
def test_flags(cluster, flags, expected):
    pair = cluster.pair()
    with cluster.agent_with(*flags):
        pair.leads_to(expected)


def test_the_kernel_after_any_events_equals_a_fresh_start(cluster):
    chance, last = random.Random(7), cluster.pair("mate")
    pairs, logged = [cluster.pair() for _ in range(4)], len(cluster.agent.output())
    for _ in range(120):
        pair = chance.choice(pairs)
        match chance.randrange(4):
            case 0:
                pair.back(" ".join(chance.sample(list(NODES), chance.randrange(5))))
            case 1:
                policy = chance.choice(["Local", "Cluster"])
                pair.change(
                    scope=chance.choice([None, "node", "group", "label:city", "cluster"]),
                    internalTrafficPolicy=policy,
                )
            case 2:
                cluster.label(chance.choice(list(NODES)), chance.choice(["shop", "depot", ""]))
            case 3:
                cluster.api.apply(objects.namespace("default", chance.choice([None, "node,group"])))
    last.change(scope="cluster")
    last.back("depot")
    last.leads_to("depot")
    reference = cluster.nodes["cloud"]  # The same node name, on a kernel that has never had a rule.
    fresh = start_ready(reference, *cluster.api.agent_flags, "--node-name", "here")
    wait_equal(lambda: nft_rules(cluster.node), nft_rules(reference))
    assert not re.search("was refused|restoring them", cluster.agent.output()[logged:]), (
        "a rewrite makes the two equal, whatever the updates did"
    )
    fresh.stop()
    reference.run("edgeproxy", "cleanup", "--state-dir", reference.state_dir)


def test_slices_from_the_real_controller(cluster):
    api = cluster.api
    controllers = api.start_controller_manager("endpointslice")

    def pod(name, ready):
        address = cluster.pods[name].ip4
        return {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": f"{name}-pod", "labels": {"app": "real"}},
            "spec": {
                "nodeName": name,
                "terminationGracePeriodSeconds": 0,
                "containers": [{"name": "app", "image": "none"}],
            },
            "status": {
                "phase": "Running",
                "podIPs": [{"ip": address}],
                "podIP": address,
                "conditions": [{"type": "Ready", "status": str(ready)}],
            },
        }

    try:
        api.apply(*(pod(name, True) for name in NODES))
        api.apply(
            objects.service(
                "real", "10.96.5.1", selector={"app": "real"}, ports=objects.ports(80, targetPort=8080)
            )
        )
        wait_for(lambda: ask(cluster.client, "10.96.5.1", 80, timeout=BRIEF).client, "the controller", 60)
        reaches(cluster.client, "10.96.5.1", "here-pod mate-pod")
        api.delete(pod("here", True))
        api.request(
            "PATCH",
            "/api/v1/namespaces/default/pods/mate-pod/status",
            {"status": pod("mate", False)["status"]},
        )
        reaches(cluster.client, "10.96.5.1", "depot-pod cloud-pod")
    finally:
        controllers.kill()
        api.request("DELETE", "/api/v1/namespaces/default/pods")
