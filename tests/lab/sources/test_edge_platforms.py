"""The traps of MetaServer and YurtHub, against stand-ins for them."""

import pytest

from edgeproxy.lab import objects
from edgeproxy.lab.control_plane import path_of
from edgeproxy.sources.platforms import edge, kubeedge
from tests.lab.sources.examples import NEW, OLD, change, slice_on, small_cluster, wait_changed, web
from tests.lab.sources.stand_ins import MetaServer, YurtHub

SLICES = "endpointslices"


@pytest.fixture(autouse=True)
def frequent_cloud_checks(monkeypatch):
    monkeypatch.setattr(edge, "CLOUD_CHECK_SECONDS", 0.3)


@pytest.fixture
def meta(api, start_relay):
    small_cluster(api)
    return start_relay(MetaServer, api)


@pytest.fixture
def feed(api, meta, start_feed):
    return start_feed(api.netns, meta.source).wait_connected()


def stored(api, manifest):
    return api.request("GET", path_of(manifest))


def barrier(api, meta, feed, plural):
    """Return once the feed has handled all that was pushed, or replayed, for that kind."""
    name = f"barrier-{len(feed.changes)}"
    manifest, table = (
        (slice_on(name), feed.store.slices) if plural == SLICES else (web(name)[0], feed.store.services)
    )
    feed.wait(
        lambda: any(r.plural == plural and getattr(r, "replayed", 0) for r in list(meta.open)), "a watch"
    )
    api.apply(manifest)
    meta.push(plural, stored(api, manifest), "ADDED")
    feed.wait(lambda: ("default", manifest["metadata"]["name"]) in table, "the barrier")


def next_cycle(meta, feed, plural):
    watches = meta.count(plural, "watch")
    meta.end_watches()
    feed.wait(lambda: meta.count(plural, "watch") > watches, "the next watch")


def test_metaserver_is_recognised_and_asked_only_for_this_node_and_its_group(api, meta, feed):
    assert feed.feed.status().platform == "kubeedge"
    assert meta.accepted == {"application/json"}
    selectors = [each.query for each in list(meta.open) if each.plural == "nodes" and each.is_watch]
    assert len(selectors) == 4
    for query in selectors:
        assert query["fieldSelector"] == "metadata.name=here" or " in (shop)" in query["labelSelector"]
    assert feed.endpoints("kubernetes") == set()  # No pod could reach the 127.0.0.1 that it is given.


def test_a_node_that_leaves_the_group_with_no_event_is_found_by_the_next_list(
    api, meta, start_feed, monkeypatch
):
    monkeypatch.setattr(kubeedge, "NODE_WATCH_SECONDS", (2, 2))
    api.apply(objects.node("near", "shop"))
    feed = start_feed(api.netns, meta.source).wait_connected()
    assert feed.node_names() == {"here", "near"}
    api.apply(objects.node("near", "plant"))
    feed.wait(lambda: feed.node_names() == {"here"}, "the Node to leave")


def test_an_unfiltered_slice_after_a_filtered_one_leaks_nothing(api, meta, feed):
    """kubeedge/kubeedge#4660"""
    unfiltered = slice_on("web", here=NEW, far="10.244.9.9")
    api.apply(objects.node("far", "plant"), unfiltered)
    whole = stored(api, unfiltered)
    meta.push(SLICES, whole | {"endpoints": whole["endpoints"][:1]})
    meta.push(SLICES, whole)
    feed.wait(lambda: len(feed.view.services["default", "web"].pools) == 2, "the unfiltered slice")
    assert feed.views["web"] == [{OLD}, {NEW}]


def test_slices_that_a_list_points_at_loopback_are_fetched_once_each(api, meta, start_feed):
    """kubeedge/kubeedge#7194"""
    meta.damages_slices = True
    api.apply(slice_on("web", here=OLD, other=NEW), objects.node("other", "shop"))
    feed = start_feed(api.netns, meta.source).wait_connected()
    feed.wait_endpoints("web", {OLD, NEW})
    next_cycle(meta, feed, SLICES)
    assert feed.views["web"] == [{OLD, NEW}]
    assert meta.count("web-v4", "list") == 1


def test_a_damaged_slice_is_taken_from_the_watch_at_the_same_version(api, meta, start_feed):
    meta.damages_slices = True
    meta.rule = lambda request: request.fail(404) if request.plural == "web-v4" else meta.serve(request)
    meta.push(SLICES, stored(api, slice_on("web")))
    feed = start_feed(api.netns, meta.source)
    feed.wait_endpoints("web", {OLD})
    assert not any("127.0.0.1" in seen for seen in feed.views["web"])


def test_a_kind_that_cloudcore_cannot_list_is_never_watched(api, meta, start_feed):
    """kubeedge/kubeedge#7303, and #4086: the slice list has the wrong kind and no metadata."""
    meta.forbidden = {SLICES}
    legacy = {"apiVersion": "v1", "kind": "Endpoints", "metadata": {"name": "web"}}
    legacy["subsets"] = [{"addresses": [{"ip": NEW, "nodeName": "here"}], "ports": [{"port": 8080}]}]
    api.apply(legacy)
    feed = start_feed(api.netns, meta.source).wait_connected()
    feed.wait_endpoints("web", {NEW})
    meta.forbidden.add("services")
    meta.end_watches()
    feed.wait_problem("BadReply", "does not relay the Service list")
    assert meta.fatal_watches == []
    meta.forbidden = set()
    feed.wait_connected()
    next_cycle(meta, feed, SLICES)
    feed.wait_endpoints("web", {OLD})  # Slices, now that they are served.
    api.delete(legacy)


@pytest.mark.parametrize("rows", ["empty", "stale"])
def test_a_list_from_the_stored_rows_changes_nothing(api, meta, feed, rows):
    """kubeedge/kubeedge#4459"""
    if rows == "stale":
        meta.rows = {"services": {"web": stored(api, web()[0])}}
        meta.rows["namespaces"] = {"default": stored(api, objects.namespace("default"))}
    before = feed.tables()
    meta.online, meta.stall_seconds = False, 0.3
    feed.wait_problem("ApiUnreachable", "the edge platform is offline")
    watches = meta.count("services", "watch")
    change(api)
    assert feed.tables() == before
    assert meta.count("services", "watch") == watches  # One opened offline would never be registered.
    meta.online = True
    wait_changed(feed)


def test_a_replayed_ghost_does_not_come_back(api, meta, feed):
    """kubeedge/kubeedge#7301"""
    meta.push("services", stored(api, web("doomed")[0]))
    api.delete(*web("doomed"))
    next_cycle(meta, feed, "services")
    barrier(api, meta, feed, "services")
    history = [new is not None for old, new in feed.changes if (new or old).name == "doomed"]
    assert history == [True, False]


def test_a_delete_for_an_earlier_uid_is_ignored(api, meta, feed):
    """kubeedge/kubeedge#3445"""
    service = web()[0]
    first = stored(api, service)
    api.delete(service)
    api.apply(service)
    second = stored(api, service)
    meta.push("services", second, "ADDED")
    meta.push("services", first, "DELETED")
    barrier(api, meta, feed, "services")
    assert feed.store.services["default", "web"].uid == second["metadata"]["uid"]
    meta.push("services", second, "DELETED")
    feed.wait_endpoints("web", None)


def test_a_lost_event_is_healed_and_an_older_replay_does_not_undo_that(api, meta, feed):
    """kubeedge/kubeedge#6464"""
    meta.push(SLICES, stored(api, slice_on("web")))
    api.apply(slice_on("web", here=NEW))
    next_cycle(meta, feed, SLICES)
    barrier(api, meta, feed, SLICES)
    assert feed.views["web"] == [{OLD}, {NEW}]


@pytest.mark.parametrize("cached_agent", [False, True])
def test_yurthub_offline_changes_nothing_and_is_caught_up_with(api, start_relay, start_feed, cached_agent):
    hub = start_relay(YurtHub, api, port=10261)
    plurals = ("services", "namespaces", "nodes") if cached_agent else ("services",)
    hub.stale = {plural: api.request("GET", f"/api/v1/{plural}") for plural in plurals}
    small_cluster(api)
    first = start_feed(api.netns, hub.source, leader=True).wait_connected()
    assert first.feed.status().platform == "openyurt"
    assert hub.user_agents == {"edgeproxy"}  # For which the hub filters no slices.
    hub.go_offline()
    first.wait_problem("ApiUnreachable", "the edge platform is offline")
    first.stop()
    feed = start_feed(api.netns, hub.source)
    feed.wait_problem("ApiUnreachable", "the edge platform is offline")
    change(api)
    assert feed.tables() == first.tables()
    hub.online = True
    wait_changed(feed)
