"""What the agent holds, through MetaServer's faults."""

from contextlib import closing

import pytest

from edgeproxy.lab import objects
from edgeproxy.lab.network import CLOUD_ADDRESS
from edgeproxy.sources.platforms.kubeedge.mirror import MAX_REQUESTS
from tests.lab.control_plane import path_of
from tests.lab.kubeedge.asking import (
    FAR,
    HERE,
    NEAR,
    application,
    in_group,
    legacy_of,
    recorded_nodes,
    wait_pushed,
)
from tests.lab.sources.examples import NEW, OLD, change, slice_on, wait_changed, web
from tests.lab.sources.relay import Relay

pytestmark = pytest.mark.xdist_group("kubeedge")


@pytest.fixture(params=["slices", "endpoints"])
def either(request, api, start_kubeedge):
    """With our slice role, and without."""
    api.install_chart(without=["edgeproxy-cloudcore"] * (request.param == "endpoints"))
    return start_kubeedge()


def more_rounds(kubeedge, feed, count=2):
    """Return once the feed has been through that many whole rounds of watches."""
    seen = kubeedge.requests.count(("watch", "services", ""))
    feed.wait(lambda: kubeedge.requests.count(("watch", "services", "")) > seen + count, "more rounds", 60)


def gets(requests):
    return sorted(name for verb, plural, name in requests if (verb, plural) == ("get", "endpointslices"))


@pytest.mark.parametrize("platform", ["auto", "kubernetes"])
def test_peers_come_and_go_and_none_is_ever_watched(api, kubeedge, start_feed, platform):
    api.apply(objects.node("near", "shop"), objects.node("far", "plant"))
    api.apply(objects.service("web", scope="group,group:plant"))
    feed = start_feed(kubeedge, platform=platform).wait_connected()
    assert feed.feed.status().platform == "kubeedge"
    assert feed.node_names() == {"here", "near", "far"}
    api.apply(objects.node("near"))
    feed.wait(lambda: feed.node_names() == {"here", "far"}, "one Node to leave")
    api.apply(objects.node("new", "shop"))
    feed.wait(lambda: feed.node_names() == {"here", "new", "far"}, "one Node to join")
    api.delete(objects.node("near"))
    feed.wait(lambda: recorded_nodes(api), "this Node's record")
    assert recorded_nodes(api) == {"here"}
    assert (
        kubeedge.requests.count(("watch", "nodes", "")) + kubeedge.requests.count(("watch", "nodes", "here"))
        == 1
    )


def test_a_peers_deletion_and_labels_come_with_the_next_whole_list(api, kubeedge, start_feed):
    api.apply(objects.node("near", "shop"), objects.node("doomed", "shop"))
    feed = start_feed(kubeedge, {"node_list": (1, 1)}).wait_connected()
    api.apply(objects.node("near", "shop", {"aisle": "7"}))
    api.delete(objects.node("doomed"))
    feed.wait(lambda: feed.node_names() == {"here", "near"}, "the deletion")
    assert feed.store.node("near").labels["aisle"] == "7"


def test_a_new_peer_is_looked_for_when_its_first_endpoint_appears(api, kubeedge, start_feed):
    api.apply(in_group("till"))
    feed = start_feed(kubeedge, {"node_poll": 3600}).wait_connected()
    api.apply(objects.node("near", "shop"), slice_on("till", near=NEAR))
    feed.wait_endpoints("till", {NEAR})


def test_no_two_requests_are_the_same(api, node, start_feed):
    """MetaServer would give both one result, and a race between them can make that a failure for good."""
    targets = []

    def serve(request):
        targets.append(request.path)
        if request.is_watch:
            request.start()
            request.wait_for_hang_up(60)
        else:
            request.forward()

    with closing(Relay(api, node, 10550)) as relay:
        relay.rule = serve
        feed = start_feed(relay, token_file=api.token_file).wait_connected()
        feed.wait(lambda: len(targets) > 40, "some rounds and polls")
        feed.stop()
    assert len(set(targets)) == len(targets)


def test_the_api_servers_service_has_its_true_address(either, start_feed):
    feed = start_feed(either).wait_connected()
    more_rounds(either, feed)
    assert feed.views["kubernetes"] == [{CLOUD_ADDRESS}]
    assert [port.port for port in feed.view.services["default", "kubernetes"].pools[0].ports] == [6443]


def test_a_filtered_service_is_right_after_every_list(api, kubeedge, start_feed):
    """The filters run in the harmful order about one time in eight."""
    application(api)
    feed = start_feed(kubeedge, {"relist": (0, 0), "replay": 0, "longest_round": (0, 0)})
    feed.wait(lambda: len(gets(kubeedge.requests)) > 24, "a GET after each of many lists", 60)
    assert feed.views["till"] == [{HERE, NEAR}]


def test_a_filtered_service_follows_this_node_and_its_peers_between_groups(api, node, either, start_feed):
    till = slice_on("till", far=FAR, near=NEAR)
    api.apply(
        objects.node("far", "plant"), objects.node("near", "shop"), in_group("till"), till, legacy_of(till)
    )
    feed = start_feed(either).wait_connected()
    api.apply(objects.node(node, "plant"))
    feed.wait_endpoints("till", {FAR})
    assert feed.views["till"] == [{NEAR}, {FAR}]  # Never refused, and never both.

    api.apply(objects.node("other", "park"), till := slice_on("till", far=FAR, other=NEW), legacy_of(till))
    feed.wait(lambda: NEAR not in str(feed.store.slices_of(("default", "till"))), "the new slice")
    api.apply(objects.node("other", "plant"))
    feed.wait_endpoints("till", {FAR, NEW})
    api.apply(objects.node("far"))
    feed.wait_endpoints("till", {NEW})
    more_rounds(either, feed)
    assert feed.views["till"][2:] == [{FAR, NEW}, {NEW}]


def test_a_change_of_group_while_the_agent_is_down_is_caught_up_with(api, node, kubeedge, start_feed):
    till = application(api)
    first = start_feed(kubeedge).wait_connected()
    wait_pushed(kubeedge, till)
    first.stop()
    api.apply(objects.node(node, "plant"))
    feed = start_feed(kubeedge).wait_connected()
    assert feed.endpoints("till") == {FAR, HERE}


def test_a_service_that_is_no_longer_filtered_gets_the_other_groups_back(api, kubeedge, start_feed):
    application(api)
    feed = start_feed(kubeedge).wait_connected()
    api.apply(objects.service("till", scope="cluster"))
    feed.wait_endpoints("till", {FAR, HERE, NEAR})


def test_a_first_start_takes_endpoints_from_one_list_and_then_moves_to_the_slices(api, kubeedge, start_feed):
    https = [{"name": "https", "port": 8443, "protocol": "TCP"}]
    for name in ("a", "c", *(f"b{number}" for number in range(MAX_REQUESTS - 2))):
        whole = slice_on(name, here=OLD, near=NEW) | {"ports": https}
        api.apply(objects.service(name), legacy_of(whole))
        whole["endpoints"][0]["hints"] = {"forZones": [{"name": "east"}]}  # Which Endpoints do not carry.
        api.apply(whole)
    api.apply(objects.node("near", "shop"), *web("by-hand"))
    api.apply(
        objects.service("six", "fd96::6"), objects.endpoint_slice("six", [{"addresses": ["fd44::6"]}], 6)
    )
    feed = start_feed(kubeedge)
    feed.wait(lambda: feed.store.slices.get(("default", "c-v4")), "the first list")
    feed.wait(lambda: feed.store.slices["default", "c-v4"].endpoints[0].zone_hints, "the true slice")
    first_watch = kubeedge.requests.index(("watch", "services", ""))
    assert gets(kubeedge.requests[:first_watch]) == ["by-hand-v4", "six-v6"]
    assert [feed.views[name] for name in ("a", "by-hand", "six")] == [[{OLD, NEW}], [{OLD}], [{"fd44::6"}]]
    assert {port.port for _, new in feed.changes if new and new.name == "a-v4" for port in new.ports} == {
        8443
    }
    assert feed.reasons() == set()


def test_a_restart_fetches_only_what_has_changed(api, kubeedge, start_feed):
    manifests = [each for number in range(20) for each in web(f"web{number}")]
    api.apply(*manifests)
    manifests.append(application(api))
    before = kubeedge.uplink_bytes
    first = start_feed(kubeedge).wait_connected()
    wait_pushed(kubeedge, *manifests)
    first.stop()
    first_start = kubeedge.uplink_bytes - before
    api.apply(slice_on("web3", here=NEW))

    asked, before = len(kubeedge.requests), kubeedge.uplink_bytes
    feed = start_feed(kubeedge).wait_connected()
    assert feed.views["web3"] == [{OLD}, {NEW}] and feed.views["till"] == [{HERE, NEAR}]
    assert gets(kubeedge.requests[asked:]) == []
    assert [old.name for old, _ in feed.changes if old] == ["web3-v4"]
    assert kubeedge.uplink_bytes - before < first_start


def test_a_list_too_large_for_a_thin_uplink_comes_in_smaller_pages(api, kubeedge, start_feed):
    api.apply(*(objects.service(f"web{number}", annotations={"note": "x" * 4000}) for number in range(100)))
    kubeedge.limit_replies(250_000)
    feed = start_feed(kubeedge, {"relay": kubeedge.relay_seconds, "cloud_check": 30, "node_poll": 60})
    feed.wait(lambda: len(feed.view.services) == 101, "every Service", 120)


def test_an_outage_changes_nothing_and_leaves_no_ghost(api, kubeedge, start_feed):
    """kubeedge/kubeedge#4459 and #7301"""
    api.apply(*web(), *web("doomed"))
    feed = start_feed(kubeedge).wait_connected()
    wait_pushed(kubeedge, *web("doomed"))
    before = feed.tables()
    kubeedge.cut()
    feed.wait_problem("ApiUnreachable", "the edge platform is offline")
    change(api)
    assert feed.tables() == before
    kubeedge.restore()
    wait_changed(feed)
    more_rounds(kubeedge, feed)
    assert feed.endpoints("doomed") is None

    feed.stop()
    restarted = start_feed(kubeedge).wait_connected()
    assert "doomed" not in restarted.views and restarted.tables() == feed.tables()


def test_what_happens_while_the_agent_is_down_is_known_before_it_is_current(api, kubeedge, start_feed):
    api.apply(*web(), *web("doomed"))
    first = start_feed(kubeedge).wait_connected()
    wait_pushed(kubeedge, *web("doomed"))
    first.stop()
    change(api)
    feed = start_feed(kubeedge).wait_connected()
    assert [feed.endpoints(name) for name in ("web", "born", "doomed")] == [{NEW}, {OLD}, None]


def test_a_service_that_is_made_anew_under_its_name_stays(api, kubeedge, start_feed):
    """kubeedge/kubeedge#3445"""
    api.apply(*web())
    feed = start_feed(kubeedge).wait_connected()
    api.delete(web()[0])
    api.apply(web()[0])
    uid = api.request("GET", path_of(web()[0]))["metadata"]["uid"]
    more_rounds(kubeedge, feed)
    assert feed.store.services["default", "web"].uid == uid


def test_a_change_that_cloudcore_believes_delivered_is_found_by_the_next_list(api, kubeedge, start_feed):
    """kubeedge/kubeedge#6464. The row stays stale, and no replay of it may undo the list."""
    api.apply(*web())
    feed = start_feed(kubeedge, {"relist": (1, 1)}).wait_connected()
    wait_pushed(kubeedge, web()[1])
    kubeedge.withhold(api.request("GET", path_of(web()[1])))
    api.apply(slice_on("web", here=NEW))
    feed.wait_endpoints("web", {NEW})
    more_rounds(kubeedge, feed)
    assert feed.views["web"] == [{OLD}, {NEW}]
