"""The view, kept up event by event."""

from hypothesis import given, settings

from edgeproxy.cluster import names
from edgeproxy.cluster.records import KINDS, Endpoint, EndpointSlice, Namespace, Node, Service, SlicePort
from edgeproxy.cluster.store import Store
from edgeproxy.scope.findings import ProbeResults, Publisher
from edgeproxy.scope.policy import Policy
from edgeproxy.scope.view import View
from tests.quick.scope import found
from tests.quick.scope.events import events, play


def view_of(*records, kinds=KINDS):
    view = View(Store("here"), Policy(), Publisher(lambda: 0))
    for kind in kinds:
        for record in records:
            if isinstance(record, kind):
                view.store.put(record)
        view.store.mark_listed(kind)
    view.refresh()
    return view


def may_use(store, word, owner, endpoint):
    """The documented table of tiers, written again without the code under test."""
    ours, theirs = (getattr(store.node(name), "labels", None) for name in ("here", endpoint.node))
    our_group = (ours or {}).get(names.KUBEEDGE_GROUP)
    their_group = (theirs or {}).get(names.KUBEEDGE_GROUP) if endpoint.node else owner.group
    return {
        "cluster": True,
        "node": endpoint.node == "here",
        "group": our_group and our_group == their_group,
        "group:b": their_group == "b",
        "label:rack": ours and theirs and "rack" in ours and ours["rack"] == theirs.get("rack"),
        "ungrouped": endpoint.node == "here" or (None not in (ours, theirs) and not their_group),
    }[word]


@settings(max_examples=200)
@given(events)
def test_any_events_give_the_view_of_a_fresh_start_and_no_leak(sequence):
    view = view_of(Namespace("ns1"))
    store, told = view.store, {}
    view.observers.append(lambda old, new: told.update({(new or old).service.key: new}))
    for verb, record, limit in sequence:
        play(store, verb, record)
        if view.refresh(limit):
            continue
        assert (
            view.services
            == view_of(*(each for kind in KINDS for each in store.table(kind).values())).services
        )
        assert view.services == {key: scoped for key, scoped in told.items() if scoped}
        for key, scoped in view.services.items():
            allowed = {
                endpoint
                for owner in store.slices.values()
                for endpoint in owner.endpoints
                if owner.service_key == key
                and any(may_use(store, str(tier), owner, endpoint) for tier in scoped.scope.tiers)
            }
            assert {endpoint for pool in scoped.pools for endpoint in pool.endpoints} == allowed


def cluster(*endpoints, scope="node,group,cluster"):
    ports = (SlicePort("http", "TCP", 80), SlicePort("metrics", "TCP", 90))
    return view_of(
        Namespace("ns"),
        *(
            Node(name, labels={names.KUBEEDGE_GROUP: group})
            for name, group in (("here", "a"), ("mate", "a"), ("far", "b"))
        ),
        Service("ns", "web", annotations={names.SCOPE: scope}),
        EndpointSlice("ns", "web-1", service="web", ports=ports, endpoints=endpoints),
    )


def winners(view):
    view.refresh()
    return {endpoint.node for pool in view.services["ns", "web"].winners() for endpoint in pool.endpoints}


def on(node, **conditions):
    return Endpoint("10.0.0.1", node, **conditions)


def test_a_ready_endpoint_anywhere_beats_a_terminating_one_nearby():
    draining = {"ready": False, "terminating": True}
    assert winners(cluster(on("here", **draining), on("far"))) == {"far"}
    assert winners(cluster(on("mate", **draining), on("far", **draining))) == {"mate"}
    assert winners(cluster(on("here", ready=False))) == set()


def test_a_dead_tier_yields_but_health_never_widens_or_empties_a_scope():
    view, narrow = cluster(on("mate"), on("far")), cluster(on("mate"), on("far"), scope="group")
    for each in (view, narrow):
        found.dead_nodes(each, frozenset({"mate"}))
    assert (winners(view), winners(narrow)) == ({"far"}, {"mate"})


def test_one_dead_port_does_not_kill_the_endpoint():
    view = cluster(on("mate"), on("far"))
    found.probe_results(view, ("ns", "web"), ProbeResults({("mate", "10.0.0.1"): frozenset({90})}))
    assert winners(view) == {"mate"}
    found.probe_results(view, ("ns", "web"), ProbeResults({("mate", "10.0.0.1"): frozenset({80, 90})}))
    assert winners(view) == {"far"}


def test_an_address_that_another_pod_has_taken_is_not_used():
    view = cluster(on("here", pod="late"), on("far"))
    view.findings.set_pod_addresses({("ns", "stranger"): ("10.0.0.1",)})
    assert winners(view) == {"far"}
    view.findings.set_pod_addresses({("ns", "stranger"): ("10.0.0.1",), ("ns", "late"): ("10.0.0.2",)})
    assert winners(view) == {"here"}


def test_nothing_shows_until_every_kind_is_listed_and_the_namespace_is_known():
    assert not view_of(
        Namespace("ns"), Service("ns", "web"), kinds=(Namespace, Service, EndpointSlice)
    ).services
    view = view_of(Service("ns", "web"))
    assert view.complete
    assert not view.services
    view.store.put(Namespace("ns"))
    view.refresh()
    assert list(view.services) == [("ns", "web")]


def test_a_relabelled_node_or_namespace_recomputes_only_what_it_touches():
    view = cluster(on("mate"))
    for record in (
        Namespace("other"),
        Service("other", "quiet"),
        EndpointSlice("other", "q", service="quiet", endpoints=(on("far"),)),
    ):
        view.store.put(record)
    view.refresh()
    for change in (Node("mate"), Namespace("ns", scope="node")):
        quiet = view.services["other", "quiet"]
        view.store.put(change)
        assert not view.settled
        view.refresh()
        assert view.services["other", "quiet"] is quiet


def test_a_deletion_of_an_older_object_of_that_name_is_ignored():
    store = view_of(Service("ns", "web", uid="new")).store
    store.delete(Service, ("ns", "web"), "old")
    assert store.services
    store.delete(Service, ("ns", "web"), "new")
    assert not store.services
