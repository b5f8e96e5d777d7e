"""KubeEdge's faults, with no agent. Passing on both, these show that the stand-in has them too."""

import pytest

from edgeproxy.cluster import names
from edgeproxy.lab import objects
from edgeproxy.lab.waiting import wait_for
from tests.lab.control_plane import path_of
from tests.lab.kubeedge.asking import (
    FAR,
    HERE,
    NEAR,
    NODES,
    SERVICES,
    SLICES,
    application,
    get,
    in_group,
    laptop,
    recorded_nodes,
    wait_pushed,
    watching,
)
from tests.lab.sources.examples import NEW, slice_on, web

pytestmark = pytest.mark.xdist_group("kubeedge")


def addresses(endpoint_slice):
    return tuple(each["addresses"][0] for each in endpoint_slice.get("endpoints") or ())


def test_listed_slices_are_damaged_and_filtered_in_either_order(api, kubeedge):
    till = application(api)
    wait_for(lambda: addresses(get(kubeedge, path_of(till))) == (HERE, NEAR), "the filter")
    seen = set()

    def both_orders():
        seen.add(addresses(get(kubeedge, f"{SLICES}?fieldSelector=metadata.name=till-v4")["items"][0]))
        return len(seen) == 2

    wait_for(both_orders, "both results", 60)
    assert seen == {("127.0.0.1",), ()}


def test_the_filtered_view_changes_while_the_version_does_not(api, node, kubeedge):
    till = application(api)
    version = get(kubeedge, path_of(till))["metadata"]["resourceVersion"]
    api.apply(objects.node(node, "plant"))
    wait_for(lambda: addresses(get(kubeedge, path_of(till))) == (FAR, HERE), "the other view")
    assert get(kubeedge, path_of(till))["metadata"]["resourceVersion"] == version


def test_an_endpoint_without_a_node_name_ends_cloudcore_and_validate_finds_it(api, kubeedge):
    api.apply(objects.service("plain"), objects.endpoint_slice("plain", [{"addresses": [NEW]}]))
    api.apply(in_group("till"), slice_on("till", here=HERE))
    assert laptop(api, "group", "validate").returncode == 0
    wait_for(lambda: get(kubeedge, f"{SLICES}?limit=1")["metadata"].get("continue"), "a list from the cloud")
    with watching(kubeedge, SLICES):
        wait_pushed(kubeedge, slice_on("till"))
        api.apply(objects.endpoint_slice("till", [{"addresses": [NEW]}], name="till-by-hand"))
        wait_for(lambda: kubeedge.crashed, "cloudcore to end")
    done = laptop(api, "group", "validate")
    (finding,) = done.stdout.splitlines()[1:]
    assert done.returncode == 1
    assert finding.split()[:4] == ["EndpointSlice", "default/till-by-hand", "NoNodeName", NEW]


def test_a_failed_list_is_a_success_with_the_stored_rows(api, start_kubeedge):
    kubeedge = start_kubeedge()  # Without our role, so that slices are denied.
    assert get(kubeedge, SLICES)["items"] in ([], None)
    with watching(kubeedge, SERVICES):
        api.apply(web()[0])
        wait_pushed(kubeedge, web()[0])
    kubeedge.cut()
    listed = get(kubeedge, f"{SERVICES}?limit=1")
    assert {each["metadata"]["name"] for each in listed["items"]} == {"kubernetes", "web"}
    assert listed["metadata"]["selfLink"] == "/core/v1/services/null/null"


def test_a_watch_replays_ghosts_and_keeps_quiet_about_older_pushes(api, kubeedge):
    doomed, older, newer = (objects.service(name) for name in ("doomed", "older", "newer"))
    api.apply(doomed)
    with watching(kubeedge, SERVICES):
        wait_pushed(kubeedge, doomed)
    kubeedge.cut()
    api.delete(doomed)
    api.apply(older, *web())
    kubeedge.restore()
    get(kubeedge, path_of(web()[1]))  # A GET stores a row, which is newer than `older`.
    with watching(kubeedge, SERVICES) as events:
        wait_pushed(kubeedge, older)
        api.apply(objects.node("bystander"), newer)
        wait_for(lambda: ("ADDED", "newer") in events, "the newer Service")
    assert ("ADDED", "doomed") in events and ("DELETED", "doomed") not in events
    with watching(kubeedge, SERVICES) as events:
        wait_for(lambda: ("ADDED", "older") in events, "the replay")


def test_a_watched_node_that_leaves_and_is_deleted_cuts_this_one_off_until_pruned(api, kubeedge):
    """The release before this one watched its group like so."""
    api.apply(objects.node("near", "shop"), objects.node("stays", "shop"))
    with watching(kubeedge, NODES, f"{names.KUBEEDGE_GROUP}%3Dshop"):
        wait_for(lambda: recorded_nodes(api) == {"here", "near", "stays"}, "the sync records")
    api.apply(objects.node("near"))
    api.delete(objects.node("near"))
    wait_for(lambda: kubeedge.sessions_closed >= 2, "the connection to be dropped again", 60)

    rows = [line.split()[:4] for line in laptop(api, "kubeedge", "prune", "--dry-run").stdout.splitlines()]
    assert rows[1:] == [
        ["here", "near", "cut", "off"],
        ["here", "stays", "at", "risk"],
        ["Found", "2", "records."],
    ]
    assert recorded_nodes(api) == {"here", "near", "stays"}
    assert laptop(api, "kubeedge", "prune").stdout.endswith("Removed 2 records.\n")
    assert recorded_nodes(api) == {"here"}

    def syncs_twice_undisturbed():
        """With no watch open, only the sync controller pushes, and it would drop the connection first."""
        closed = kubeedge.sessions_closed
        for scope in ("node", "group"):
            api.apply(objects.service("web", scope=scope))
            wait_pushed(kubeedge, web()[0])
        return kubeedge.sessions_closed == closed

    api.apply(web()[0])
    wait_for(
        lambda: get(kubeedge, f"{SERVICES}?limit=1").get("metadata", {}).get("continue"), "the cloud", 60
    )
    with watching(kubeedge, SERVICES):
        wait_pushed(kubeedge, web()[0])
    wait_for(syncs_twice_undisturbed, "the connection to last", 60)
