"""What the hub gives each group, read back as an agent reads it."""

import json
import random
from collections import Counter
from pathlib import Path

import pytest
from msgspec import structs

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
from edgeproxy.dataplane.planner import Planner
from edgeproxy.dns import message as m
from edgeproxy.dns.services import label_of, members_named, service_answer
from edgeproxy.hub.plan import group_slices
from edgeproxy.hub.plan.group_slices import Fleet, Plan
from edgeproxy.hub.plan.sample import SAMPLE
from edgeproxy.runtime.config import Config
from edgeproxy.runtime.context import State
from edgeproxy.scope.choice import is_draining
from edgeproxy.scope.coverage import shortfall
from edgeproxy.scope.policy import Policy
from edgeproxy.scope.tiers import CLUSTER, GROUP, NODE, Place, parse_tiers
from edgeproxy.sources.group_slices import GROUP_SLICES, encode
from tests.quick.dataplane.test_frontends import planned

TIERS = ("node", "group", "group:g1", "group:nobody", "label:rack", "label:region", "cluster")
OTHER_SCOPES = (
    {},
    {names.SCOPE: "bad!"},
    {names.KUBEEDGE_TOPOLOGY: "range-nodegroup"},
    {names.OPENYURT_TOPOLOGY: "openyurt.io/nodepool"},
    {names.OPENYURT_TOPOLOGY: "kubernetes.io/hostname"},
    {names.SUPEREDGE_TOPOLOGY: '["rack", "region"]'},
)
HTTP, LOG = SlicePort("http", "TCP", 8080), SlicePort("log", "UDP", 514)
KEY, NAMESPACE = ("ns", "web"), Namespace("ns")


def shares(service, namespace, slices, fleet):
    return Plan(service, namespace, fleet).follow(slices)


def encoded(plan):
    return {group: encode(*share) for group, share in plan.items()}


def decoded(content):
    metadata = {"namespace": "ns", "name": "web-g", "labels": {names.FOR_SERVICE: "web"}}
    metadata["annotations"] = {names.GROUP_ENDPOINTS: content}
    return GROUP_SLICES.decode(json.dumps({"metadata": metadata}).encode())


def random_cluster(draw):
    groups = ["", *(f"g{number}" for number in range(draw.randint(1, 6)))]
    nodes = []
    for number in range(draw.randint(2, 12)):
        labels = {key: draw.choice("12") for key in ("rack", "region", names.ZONE) if draw.random() < 0.6}
        nodes.append(
            Node(f"n{number}", labels=labels | {draw.choice(names.GROUP_LABELS): draw.choice(groups)})
        )

    def scope():
        return ",".join(draw.sample(TIERS, draw.randint(1, 3)))

    headless = draw.random() < 0.4
    service = Service(
        *KEY,
        uid="uid",
        cluster_ips=() if headless else ("10.96.0.1", "fd96::1"),
        headless=headless,
        ports=(ServicePort("http", "TCP", 80, 30080), ServicePort("log", "UDP", 514)),
        external_ips=() if headless else ("192.0.2.1",),
        internal_local=draw.random() < 0.1,
        external_local=draw.random() < 0.3,
        publish_not_ready=draw.random() < 0.1,
        traffic_distribution=draw.choice(("", "", "", "PreferClose")),
        annotations={names.SCOPE: scope()} if draw.random() < 0.6 else draw.choice(OTHER_SCOPES),
    )
    slices, readiness, hinted = [], draw.choice((0.1, 0.5, 0.9)), draw.random() < 0.1
    for index in range(draw.randint(0, 4)):
        family = draw.choice((4, 4, 6))
        endpoints = (
            Endpoint(
                f"10.244.{index}.{number}" if family == 4 else f"fd44:{index + 1}::{number}",
                draw.choice(["", "unknown", *(each.name for each in nodes)]),
                *(
                    (True, True, False)
                    if draw.random() < readiness
                    else (False, *draw.choices((True, False), k=2))
                ),
                hostname=draw.choice(("", f"db-{index}-{number}")),
                pod=draw.choice(("", f"pod-{number}")),
                zone_hints=(draw.choice("12"),) * hinted,
            )
            for number in range(1, draw.randint(1, 12))
        )
        ports = draw.choice(((HTTP, LOG), (HTTP, LOG), (HTTP,), (structs.replace(HTTP, port=9090),)))
        slices.append(
            EndpointSlice("ns", f"s{index}", "", "web", family, ports, tuple(endpoints), draw.choice(groups))
        )
    namespace = Namespace("ns", scope=draw.choice((None, None, scope())))
    return Policy(parse_tiers(draw.choice(("group,cluster", scope())))), nodes, namespace, service, slices


class Agent:
    def __init__(self, name, policy, *records):
        self.context = State(Config(name, Path("/nowhere"), policy=policy))
        for record in records:
            self.context.store.put(record)
        for kind in KINDS:
            self.context.store.mark_listed(kind)
        self.context.view.refresh()
        self.scoped = self.context.view.services[KEY]

    def endpoints(self):
        return {
            (pool.tier, pool.family, pool.ports, each)
            for pool in self.scoped.pools
            for each in pool.endpoints
        }

    def behaviour(self):
        """Every frontend of the packet path, and every answer of DNS."""
        own = ("web", "ns", "svc")
        questions = [(own, 0, m.A), (own, 0, m.AAAA), (own, 0, m.SRV), (("_http", "_tcp", *own), 2, m.SRV)]
        answers = [service_answer(self.scoped, *question) for question in questions]
        labels = {label_of(each) for *_, each in self.endpoints()}
        return (
            planned(Planner(self.context, lambda: None)),
            [answer and Counter(answer.records) for answer in answers],
            {label: {each for _, each in members_named(self.scoped, label)} for label in labels},
        )


@pytest.mark.parametrize("seed", range(4))
def test_every_node_does_with_its_group_slice_what_it_does_with_the_originals(seed):
    draw, outcomes = random.Random(seed), Counter()
    for _ in range(60):
        policy, nodes, namespace, service, slices = random_cluster(draw)
        fleet = Fleet({node.name: node.labels for node in nodes}, policy)
        plan = shares(service, namespace, slices, fleet)
        for place in fleet.places.values():
            (found,) = decoded(encode(*plan[place.group])).records
            before = Agent(place.node, policy, *nodes, namespace, service, *slices)
            tiers = before.scoped.scope.tiers
            assert (
                not shortfall(found.coverage, "uid", tiers, place, fleet.names[place.group])
                or not found.parts
            )
            if found.parts is None:
                assert CLUSTER in tiers
                outcomes["originals"] += 1
                continue
            after = Agent(place.node, policy, *nodes, namespace, service, *found.parts)
            assert after.endpoints() <= before.endpoints()
            left_out = before.endpoints() - after.endpoints()
            outcomes["sampled" if left_out else "exact"] += 1
            for tier, *shape, endpoint in left_out:
                assert tier > 0 and tiers[tier] == CLUSTER
                kept = [each for *of, each in after.endpoints() if of == [tier, *shape]]
                assert not endpoint.ready or sum(each.ready for each in kept) >= SAMPLE
                assert not is_draining(endpoint) or any(each.ready or is_draining(each) for each in kept)
            # So the same tier wins for each port. But for what the sample leaves out, nothing differs at all.
            gone = {each for *_, each in left_out}
            thinned = [
                structs.replace(owner, endpoints=tuple(each for each in owner.endpoints if each not in gone))
                for owner in slices
            ]
            assert (
                after.behaviour()
                == Agent(place.node, policy, *nodes, namespace, service, *thinned).behaviour()
            )
            assert after.scoped.winning_tier() == before.scoped.winning_tier()
            assert after.scoped.has_group_endpoint == before.scoped.has_group_endpoint
    assert min(outcomes[each] for each in ("originals", "sampled", "exact")) > 10


@pytest.mark.parametrize("seed", range(2))
def test_any_changes_give_the_slices_of_a_fresh_start(seed):
    draw = random.Random(seed)
    for _ in range(30):
        policy, nodes, namespace, service, slices = random_cluster(draw)
        fleet = Fleet({node.name: node.labels for node in nodes}, policy)
        plan, held, present = Plan(service, namespace, fleet), {}, {}
        for owner in draw.choices(slices, k=25) if slices else ():
            before = present.get(name := draw.choice((owner.name, owner.name + "-copy")), owner)
            flipped = set(draw.sample(owner.endpoints, min(len(owner.endpoints), draw.choice((1, 1, 9)))))
            present[name] = structs.replace(
                owner, name=name, endpoints=tuple(flipped ^ set(before.endpoints))
            )
            if draw.random() < 0.2:
                del present[name]
            held |= plan.follow(present.values())
            assert encoded(held) == encoded(shares(service, namespace, [*present.values()][::-1], fleet))


def test_one_pods_change_is_worked_out_for_a_few_groups_only():
    plan, endpoints = Plan(Service(*KEY), NAMESPACE, shops(100)), [pod(n, f"n{n}") for n in range(100)]
    counts = []
    for seventh in (
        endpoints[7],
        structs.replace(endpoints[7], ready=False, terminating=True),
        pod(999, "n7"),
    ):
        endpoints[7] = seventh
        counts.append(len(plan.follow([EndpointSlice("ns", "s", "", "web", 4, (HTTP,), tuple(endpoints))])))
    assert counts[0] == 101 and max(counts[1:]) <= 2 + SAMPLE


def shops(count):
    return Fleet({f"n{number}": {names.KUBEEDGE_GROUP: f"g{number}"} for number in range(count)}, Policy())


def plan_for(fleet, endpoints, scope="group,cluster"):
    service = Service(*KEY, annotations={names.SCOPE: scope})
    return shares(
        service, NAMESPACE, [EndpointSlice("ns", "s", "", "web", 4, (HTTP,), tuple(endpoints))], fleet
    )


def pod(number, node):
    return Endpoint(f"10.{number // 250}.0.{number % 250 + 1}", node)


def test_a_sites_change_reaches_only_the_few_groups_that_fall_back_on_it():
    fleet, endpoints = shops(100), [pod(number, f"n{number // 2}") for number in range(200)]
    before = plan_for(fleet, endpoints)
    assert {len(before[f"g{number}"].entries) for number in range(100)} == {2 + SAMPLE}
    for site in range(0, 100, 9):
        others = [each for each in endpoints if each.node != f"n{site}"]
        for changed in (others, [*others, pod(999, f"n{site}")]):
            after = plan_for(fleet, changed)
            assert sum(after[group] != before[group] for group in before) == 1 + SAMPLE


def test_groups_spread_over_the_pods_of_the_one_site_that_has_any():
    plan = plan_for(shops(300), [pod(number, "n0") for number in range(20)])
    users = Counter(each for number in range(1, 300) for _, each in plan[f"g{number}"].entries)
    assert len(users) == 20 and max(users.values()) < 3 * (299 * SAMPLE / 20)


def test_what_would_be_too_large_is_left_to_the_originals(monkeypatch):
    fleet, crowd = shops(3), [pod(number, "n0") for number in range(group_slices.MAX_ENDPOINTS + 1)]
    assert [group for group, share in plan_for(fleet, crowd, "group").items() if share.why_whole] == ["g0"]
    monkeypatch.setattr(group_slices, "MAX_TOTAL", 39)
    assert not any(share.why_whole for share in plan_for(fleet, crowd[:9], "group:g0").values())
    assert all(share.why_whole for share in plan_for(fleet, crowd[:10], "group:g0").values())


@pytest.mark.parametrize(
    ("uid", "scope", "here", "peers", "cause"),
    [
        ("", "label:rack,cluster", Place("n0", "g0", {"rack": "1"}), (), ""),
        ("", "node", Place("n0", "g0"), (), ""),
        ("new", "label:rack,cluster", Place("n0", "g0"), (), "earlier Service"),
        ("", "group,cluster", Place("n0", "g0"), (), "is for the scope 'label:rack,cluster'"),
        ("", "label:rack,cluster", Place("n1", "g0"), (), "the Node n1"),
        ("", "label:rack,cluster", Place("n0", "g0"), ("n7",), "the Node n7"),
        ("", "label:rack,cluster", Place("n0", "g0", {"rack": "2"}), (), "label rack=2"),
    ],
)
def test_a_slice_says_whom_it_covers(uid, scope, here, peers, cause):
    fleet = Fleet({"n0": {names.KUBEEDGE_GROUP: "g0", "rack": "1"}}, Policy((NODE, GROUP)))
    found = shortfall(
        plan_for(fleet, [], "label:rack,cluster")["g0"].coverage, uid, parse_tiers(scope), here, peers
    )
    assert cause in found and bool(cause) == bool(found)


@pytest.mark.parametrize(
    "content", ["", "[]", '{"covers": 1}', "[" * 5000, '{"slices": []}', "{}," * 300_000], ids=len
)
def test_an_unreadable_slice_sends_its_group_to_the_originals(content):
    item = decoded(content)
    assert (
        item.records[0].parts is None and f"annotation {names.GROUP_ENDPOINTS} cannot be read" in item.fault
    )


def test_a_bad_address_spoils_only_itself():
    content = encode(*plan_for(shops(1), [Endpoint("10.0.0.1; drop", "n0"), pod(1, "n0")])["g0"])
    item = decoded(content)
    assert item.records[0].parts[0].endpoints == (pod(1, "n0"),) and "10.0.0.1; drop" in item.fault
