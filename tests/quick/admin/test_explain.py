"""The words that `explain` and `services` give to the view's decision."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

from edgeproxy.admin.findings import bearing_on
from edgeproxy.admin.reporter import Reporter
from edgeproxy.cluster import names
from edgeproxy.cluster.records import Namespace, Service, ServicePort
from edgeproxy.runtime.config import Config
from edgeproxy.runtime.context import State
from edgeproxy.runtime.errors import FatalError
from edgeproxy.scope.dns_addresses import KUBE_DNS
from edgeproxy.scope.findings import GONE, Corrections, Listing, MemberState, Origin, ProbeResults, Publisher
from tests.quick.admin.scenery import GROUPS, WEB, cluster, on
from tests.quick.scope import found

LISTED = Listing("default", "web-1", "10.244.1.2")
DOUBT = "may have rebooted, and has not said where its pods are"
UNREADY = {"ready": False, "serving": False}
DRAINING = {"ready": False, "terminating": True}
HEADLESS = {"headless": True, "cluster_ips": ()}
READY = (True, "ready")


def explain(context):
    context.view.refresh()
    return Reporter(context).explain(WEB)


def verdicts(context):
    return {each.node or "": (each.kept, each.reason) for each in explain(context).endpoints}


@pytest.mark.parametrize(
    ("endpoints", "settings", "state", "expected"),
    [
        ([on("a2"), on("b1")], {}, "first-tier", {"a2": READY, "b1": (False, "the tier group wins")}),
        ([on("a2", **UNREADY), on("b1")], {}, "fallback", {"a2": (False, "not ready"), "b1": READY}),
        ([on("b1")], {"scope": "group"}, "out-of-scope", {"b1": (False, "outside the scope")}),
        ([on("b1")], {"node": "cloud"}, "first-tier", {"b1": READY}),
        ([on("a2", **UNREADY)], {}, "no-endpoints", {"a2": (False, "not ready")}),
        ([], {"type": "ExternalName", "cluster_ips": (), "external_name": "a.example"}, "external-name", {}),
        (
            [on("")],
            {"scope": "group"},
            "out-of-scope",
            {"": (False, "outside the scope: it has no nodeName, and its slice no group")},
        ),
        (
            [on("a2", **DRAINING), on("b1")],
            {},
            "fallback",
            {"a2": (False, "terminating, and others are ready"), "b1": READY},
        ),
        ([on("a2", **DRAINING)], {}, "first-tier", {"a2": (True, "terminating, but none is ready")}),
        (
            [on("a2", **DRAINING)],
            HEADLESS,
            "first-tier",
            {"a2": (False, "terminating, so DNS leaves it out")},
        ),
        (
            [on("a1"), on("a2")],
            {"internal_local": True},
            "first-tier",
            {"a1": READY, "a2": (False, "internalTrafficPolicy is Local")},
        ),
        (
            [on("a1"), on("b1")],
            {"internal_local": True, "scope": "group:factory,node"},
            "first-tier",
            {
                "a1": (True, "on this node, and a traffic policy is Local"),
                "b1": (False, "internalTrafficPolicy is Local"),
            },
        ),
        (
            [on("a1", node_hints=("a1",)), on("a2", node_hints=("a2",))],
            {},
            "first-tier",
            {"a1": READY, "a2": (False, "its topology hints are for elsewhere")},
        ),
        (
            [on("a2")],
            {"slice_port": "web"},
            "first-tier",
            {"a2": (False, "its slice has no port with the name and protocol of one of the Service's")},
        ),
        (
            [on("a2")],
            {"cluster_ips": ("fd96::20",)},
            "first-tier",
            {"a2": (False, "the Service has no IPv4 address")},
        ),
        (
            [on("a2", "172.17.0.2"), on("b1", "172.17.0.2")],
            {},
            "first-tier",
            {"a2": READY, "b1": (False, "the tier group wins")},
        ),
    ],
)
def test_each_endpoint_gets_its_reason(endpoints, settings, state, expected):
    context = cluster(*endpoints, **settings)
    assert verdicts(context) == expected
    assert explain(context).service.state == state


def test_probes_and_corrections_are_named():
    context = cluster(on("a1", pod="web-1"), on("a2"), on("b1"), scope="group")
    view = context.view
    found.dead_nodes(view, frozenset({"a2"}))
    view.findings.set_pod_addresses({("default", "web-1"): ("10.244.0.9",)})
    assert verdicts(context)["a1"] == (True, "ready; renumbered from 10.244.0.2")
    assert verdicts(context)["a2"] == (False, "its node does not answer probes")
    found.probe_results(view, WEB, ProbeResults({("a1", "10.244.0.9"): frozenset({8080})}))
    assert verdicts(context)["a2"] == (True, "ready; it looks dead, but so does every other")

    context = cluster(on("a2", **UNREADY))
    found.probe_results(context.view, WEB, ProbeResults(vouched=frozenset({("a2", "10.244.1.2")})))
    assert verdicts(context) == {"a2": (True, "ready; the cluster calls it unready, but it answers probes")}


@pytest.mark.parametrize(
    ("corrections", "reason", "finding"),
    [
        (Corrections({LISTED: "10.244.1.9"}), "ready; renumbered from 10.244.1.2", "is at 10.244.1.9"),
        (Corrections({LISTED: GONE}), "its pod is gone", "is gone from 10.244.1.2"),
        (Corrections({LISTED: GONE}, doubted=True), f"its node {DOUBT}", DOUBT),
    ],
)
def test_a_members_word_is_named(corrections, reason, finding):
    context = cluster(on("a2", pod="web-1"), scope="group")
    context.findings.set_corrections({"a2": (corrections, Origin.MEMBER)})
    kept = reason.startswith("ready")
    assert verdicts(context) == {"a2": (kept, reason)}
    report = explain(context)
    assert report.service.state == ("first-tier" if kept else "no-endpoints")
    assert [(each.finding, each.origin) for each in report.findings] == [(finding, "the agent on that node")]


def test_each_finding_that_bears_on_the_service_comes_with_its_origin_and_age():
    context = cluster(on("a1", pod="web-1"), on("a2"), on("b1"), scope="group")
    clock = [100]
    context.view.findings = publisher = Publisher(lambda: clock[0])
    states = {"a2": MemberState("alive", relay="a3"), "a3": MemberState("dead")}
    relayed = {name: (state, Origin.EARLIER_AGENT) for name, state in states.items()}
    publisher.set_members(relayed)
    publisher.set_pod_addresses({("default", "web-1"): ("10.244.0.9",), ("default", "db"): ("10.244.0.3",)})
    clock[0] = 130
    publisher.set_members(relayed)  # Stated again, it is no younger.
    publisher.update_probes({WEB: ProbeResults({("a2", "10.244.1.2"): frozenset({8080})})}, Origin.PROBES)
    publisher.set_gateways({WEB: ("192.168.1.100",)}, Origin.LAN)
    assert [astuple(each) for each in bearing_on(context.view, WEB, 140)] == [
        ("Node a2", "reached through a3", "an earlier agent on this node", 40),
        ("Pod web-1", "is at 10.244.0.9", "the network plugin's result files", 40),
        ("10.244.1.2 on a2", "TCP port 8080 does not answer", "this node's probes", 10),
        ("192.168.1.100", "served as a gateway address", "ARP and neighbour discovery on the LAN", 10),
    ]
    assert {each.node: each.path for each in explain(context).endpoints} == {
        "a1": None,
        "a2": "relay:a3",
        "b1": None,
    }


@given(
    states=st.lists(
        st.tuples(st.sampled_from([*GROUPS, ""]), st.sampled_from([{}, UNREADY, DRAINING])), max_size=6
    ),
    scope=st.sampled_from([None, "node", "group", "node,group,cluster", "group:factory,group"]),
    dead=st.frozensets(st.sampled_from(list(GROUPS))),
    internal_local=st.booleans(),
)
def test_the_kept_endpoints_are_exactly_the_targets_of_the_rules(states, scope, dead, internal_local):
    endpoints = [on(node, f"10.0.0.{number}", **state) for number, (node, state) in enumerate(states)]
    context = cluster(*endpoints, scope=scope, internal_local=internal_local)
    found.dead_nodes(context.view, dead)
    report = explain(context)
    (route,) = report.routes
    assert {f"{each.address}:8080" for each in report.endpoints if each.kept} == set(route.targets)
    assert (report.service.kept, report.service.total) == (len(route.targets), len(endpoints))


def test_origin_warnings_and_dns():
    report = explain(cluster(on("a2"), on("b1"), scope="gruop", **HEADLESS))
    assert report.scope_origin == "Service annotation edgeproxy.io/scope (unreadable)"
    assert "'gruop'" in report.warnings[0]
    assert (report.dns, report.routes, report.service.left_alone) == (["A 10.244.1.2"], [], None)


async def test_a_service_of_another_proxy_is_listed_as_left_alone():
    (summary,) = (await Reporter(cluster(on("a2"), labels={names.PROXY_NAME: "other"})).services()).services
    assert names.PROXY_NAME in summary.left_alone


def test_kube_dns_without_pods_is_not_called_broken():
    context = cluster()
    context.store.put(Namespace("kube-system"))
    context.store.put(Service(*KUBE_DNS, cluster_ips=("10.96.0.10",), ports=(ServicePort("dns", "UDP", 53),)))
    context.view.refresh()
    report = Reporter(context).explain(KUBE_DNS)
    assert (report.service.state, [route.action for route in report.routes]) == ("taken-over", ["answer"])


def test_a_missing_service_says_what_is_missing():
    context = cluster()
    context.store.put(Service("new", "db"))
    context.view.refresh()
    for key, message in {
        ("shop", "web"): "no Service shop/web: did you mean default/web",
        ("new", "db"): "waits for its Namespace",
    }.items():
        with pytest.raises(FatalError, match=message):
            Reporter(context).explain(key)
    with pytest.raises(FatalError, match="no cluster state yet"):
        Reporter(State(Config("a1"))).explain(WEB)
