"""Only the Nodes that scopes need are watched, and no change of them leaks."""

import time

from edgeproxy.cluster import names
from edgeproxy.lab import objects
from edgeproxy.runtime.config import ProxyConfig, WireGuardConfig
from tests.lab.sources.examples import slice_on
from tests.lab.sources.relay import Relay
from tests.lab.sources.running import source_of

NEAR, FAR, LONE = "10.244.1.1", "10.244.2.1", "10.244.3.1"
UNROUTED = ProxyConfig(pod_network="unrouted")


def node(name, group="", labels=None):
    status = {"addresses": [{"type": "InternalIP", "address": f"192.168.1.{len(name)}"}]}
    return objects.node(name, group, labels) | {"status": status}


def three_sites(api, group="shop"):
    api.apply(node("here", group, {"rack": "1"}), node("near", "shop"), node("far", "plant", {"rack": "1"}))
    api.apply(node("lone"), slice_on("web", near=NEAR, far=FAR, lone=LONE))


def test_only_the_group_is_known_and_relabelled_nodes_come_and_go(api, start_feed):
    three_sites(api)
    api.apply(objects.service("web"))
    feed = start_feed(api.netns, source_of(api)).wait_connected()
    assert feed.node_names() == {"here", "near"}
    assert feed.store.node("near").addresses == ("192.168.1.4",)
    api.apply(node("lone", labels={"apps.openyurt.io/nodepool": "shop"}))
    feed.wait_endpoints("web", {NEAR, LONE})
    api.apply(node("near", "plant"))
    feed.wait_endpoints("web", {LONE})
    assert feed.views["web"] == [{NEAR}, {NEAR, LONE}, {LONE}]
    assert not feed.reasons()


def test_this_node_moves_to_another_group_with_no_moment_of_fallback(api, start_feed):
    three_sites(api)
    api.apply(objects.service("web"))
    feed = start_feed(api.netns, source_of(api)).wait_connected()
    api.apply(node("here", "plant"))
    feed.wait(lambda: feed.node_names() == {"here", "far"}, "the old group to be dropped")
    feed.wait_endpoints("web", {FAR})
    assert all(seen in ({NEAR}, {FAR}) for seen in feed.views["web"])
    feed.wait_connected()


def test_a_scope_waits_for_the_nodes_that_it_names_and_releases_them_after(api, start_feed):
    three_sites(api)
    feed = start_feed(api.netns, source_of(api)).wait_connected()
    for scope in ("group:plant,cluster", "label:rack,cluster"):
        feed.views.clear()
        service = objects.service("web", scope=scope)
        api.apply(service)
        feed.wait_endpoints("web", {FAR})
        assert feed.views["web"] == [{FAR}]
        assert feed.store.node("far").addresses == ()  # Its metadata was enough.
        api.delete(service)
        feed.wait(lambda: feed.node_names() == {"here", "near"}, "the watch to end")


def test_a_namespace_scope_is_served_from_the_first_view(api, start_feed):
    three_sites(api)
    api.apply(objects.service("web"), objects.namespace("default", "group:plant,cluster"))
    feed = start_feed(api.netns, source_of(api))
    feed.wait_endpoints("web", {FAR})
    assert feed.views["web"] == [{FAR}]


def test_kubeedge_topology_on_a_node_in_no_group_finds_the_other_such_nodes(api, start_feed):
    three_sites(api, group="")
    api.apply(objects.service("web", annotations={names.KUBEEDGE_TOPOLOGY: "range-nodegroup"}))
    feed = start_feed(api.netns, source_of(api))
    feed.wait_endpoints("web", {LONE})
    api.apply(node("far", labels={names.KUBEEDGE_GROUP: ""}))
    feed.wait_endpoints("web", {LONE, FAR})


def test_an_unrouted_pod_network_needs_every_address_and_no_more(api, relay, start_feed):
    three_sites(api)
    api.apply(objects.service("web", scope="group:plant"))
    feed = start_feed(api.netns, relay.source, proxy=UNROUTED).wait_connected()
    assert feed.node_names() == {"here", "near", "far", "lone"}
    assert all(each.addresses for each in feed.store.nodes.values())
    assert feed.views["web"] == [{FAR}]
    before = relay.received["nodes"]
    for _ in range(20):
        report_status(api, "lone")
    api.delete(node("near"))
    feed.wait(lambda: "near" not in feed.node_names(), "the event that follows them")
    assert relay.received["nodes"] - before < 22 * 600 + 4000  # The first rows come with their columns.
    report_status(api, "lone", addresses=[{"type": "InternalIP", "address": "192.168.1.50"}])
    feed.wait(lambda: feed.store.node("lone").addresses == ("192.168.1.50",), "its new address")


def test_unrouted_nodes_that_are_known_only_by_address_do_not_pass_for_ungrouped(api, start_feed):
    three_sites(api, group="")
    feed = start_feed(api.netns, source_of(api), proxy=UNROUTED).wait_connected()
    api.apply(objects.service("web", annotations={names.KUBEEDGE_TOPOLOGY: "range-nodegroup"}))
    feed.wait_endpoints("web", {LONE})
    assert feed.views["web"] == [{LONE}]


def test_under_wireguard_an_unrouted_node_knows_only_its_group(api, start_feed):
    three_sites(api)
    wireguard = WireGuardConfig("between-groups")
    feed = start_feed(api.netns, source_of(api), proxy=UNROUTED, wireguard=wireguard).wait_connected()
    assert feed.node_names() == {"here", "near"}
    api.apply(node("here"))  # Nodes in no group count as one.
    feed.wait(lambda: feed.node_names() == {"here", "lone"}, "the other ungrouped Node")
    assert feed.store.node("lone").addresses


def test_this_node_keeps_its_group_when_it_vanishes(api, start_feed):
    three_sites(api)
    api.apply(objects.service("web"))
    feed = start_feed(api.netns, source_of(api)).wait_connected()
    api.delete(node("here"))
    feed.wait_problem("NodeNotFound")
    api.apply(node("lone", "shop"))
    feed.wait_endpoints("web", {NEAR, LONE})


def report_status(api, name, **status):
    images = [{"names": [f"registry.example/image-{count}:{time.time()}"]} for count in range(50)]
    api.request("PATCH", f"/api/v1/nodes/{name}/status", {"status": {"images": images, **status}})


def test_a_status_report_costs_little_from_a_peer_and_nothing_from_a_stranger(api, relay, start_feed):
    three_sites(api)
    api.apply(node("last", "shop"), objects.node("addressless", "shop"))
    feed = start_feed(api.netns, relay.source).wait_connected()
    before, lists = relay.received["nodes"], relay.count("nodes", "list")
    for name in ("near", "addressless", "far", "lone") * 20:
        report_status(api, name)
    api.delete(node("last"))
    feed.wait(lambda: "last" not in feed.node_names(), "the event that follows them")
    assert relay.received["nodes"] - before < 40 * 600
    assert relay.count("nodes", "list") == lists


def test_a_peers_addresses_and_marks_are_followed(api, start_feed):
    def wait_near(what, condition):
        feed.wait(lambda: condition(feed.store.node("near")), what)

    three_sites(api)
    feed = start_feed(api.netns, source_of(api)).wait_connected()
    for addresses in ((), ("192.168.1.50",), ("fd00::1", "192.168.1.50"), ("fd00::1", "192.168.1.51")):
        report_status(api, "near", addresses=[{"type": "InternalIP", "address": each} for each in addresses])
        wait_near("its addresses", lambda near, addresses=addresses: near.addresses == addresses)
    for mark in (names.RELAY, names.GATEWAY):
        api.apply(node("near", "shop", {mark: "true"}))
        wait_near("the mark", lambda near, mark=mark: near.labels.get(mark) == "true" and near.addresses)
        api.apply(node("near", "shop"))
        wait_near("the mark to go", lambda near, mark=mark: mark not in near.labels)
    assert "near" not in feed.deleted()


def test_a_label_tier_follows_a_peers_label(api, start_feed):
    three_sites(api)
    api.apply(objects.service("web", scope="label:rack"), node("near", "shop", {"rack": "1"}))
    feed = start_feed(api.netns, source_of(api))
    feed.wait_endpoints("web", {NEAR, FAR})
    api.apply(node("near", "shop", {"rack": "2"}))
    feed.wait_endpoints("web", {FAR})


def test_this_nodes_own_reports_cost_a_row_and_all_that_is_read_of_it_stays_current(
    api, lab, start_relay, start_feed
):
    here = lab.site("shop").node("here")
    api.apply(
        objects.node(here, "shop"), node("far", "plant", {"rack": "1"}), slice_on("web", far=FAR, lone=LONE)
    )
    relay = start_relay(Relay, api, here)
    feed = start_feed(here, relay.source).wait_connected()

    def label(key, value):
        api.request("PATCH", "/api/v1/nodes/here", {"metadata": {"labels": {key: value}}})

    def until_labelled(key, value):
        label(key, value)
        feed.wait(lambda: feed.store.own_node.labels.get(key) == value, f"{key}={value}")

    before = relay.received["nodes"]
    for _ in range(40):
        report_status(api, "here")
    until_labelled(names.RELAY, "true")
    assert relay.received["nodes"] - before < 40 * 450 + 15_000  # With the headings and one list.
    for key, value in ((names.RELAY, None), (names.ZONE, "east"), (names.ZONE, "west")):
        until_labelled(key, value)

    label("rack", "1")  # Nothing reads it yet.
    api.apply(objects.service("web", scope="label:rack,cluster"))
    feed.wait_endpoints("web", {FAR})
    assert feed.views["web"] == [{FAR}]
    until_labelled("rack", "2")

    for old, new in ((here.ip6, "fd99::7"), (here.ip4, "192.0.2.7")):  # A row does not show the first.
        addresses = [new if each == old else each for each in feed.store.own_node.addresses]
        here.ip(
            f"address add {new} dev lo {'nodad' * (':' in new)}",
            *[f"address delete {old}/64 dev eth0"] * (":" in old),
        )
        report_status(api, "here", addresses=[{"type": "InternalIP", "address": each} for each in addresses])
        feed.wait(lambda new=new: new in feed.store.own_node.addresses, "its new address")

    taint = {"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}
    api.request("PATCH", "/api/v1/nodes/here", {"spec": {"taints": [taint]}})
    feed.loop.call_soon_threadsafe(feed.feed.follow_taints)
    feed.wait(lambda: feed.store.own_node.draining, "the taint")
    api.request("PATCH", "/api/v1/nodes/here", {"spec": {"taints": None}})
    feed.wait(lambda: not feed.store.own_node.draining, "its removal")
