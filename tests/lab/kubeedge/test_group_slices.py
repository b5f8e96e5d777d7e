"""Group slices through MetaServer: what the agent holds, and what cloudcore keeps records of."""

import sys

import pytest

from edgeproxy.cluster import names
from edgeproxy.lab import objects
from edgeproxy.lab.waiting import wait_equal
from tests.lab.hub.sliced import LABEL, SLICES, per_group, set_label, written
from tests.lab.kubeedge.asking import FAR, HERE, NEAR, in_group, laptop, wait_pushed
from tests.lab.kubeedge.real import RealKubeEdge
from tests.lab.sources.examples import slice_on

pytestmark = pytest.mark.xdist_group("kubeedge")

NEW = "10.244.2.2"
WAITS = {"hub_patience": 5}


def start_hub(api):
    off = "--no-node-groups", "--no-edge-applications", "--no-gateway-addresses"
    return api.netns.start(
        "hub",
        sys.executable,
        "-m",
        "edgeproxy",
        "hub",
        f"--kubeconfig={api.kubeconfig}",
        "--lease-seconds=2",
        *off,
    )


def original(labels, near=NEAR):
    made = slice_on("till", far=FAR, here=HERE, near=near)
    made["metadata"]["labels"] |= labels
    return made


def pushed(api, kubeedge):
    """The slices of which cloudcore has pushed the present version: by group, or else by name."""
    slices = api.request("GET", f"{SLICES}?fieldSelector=metadata.name!=kubernetes")["items"]
    found = (each["metadata"] for each in slices if kubeedge.has_pushed(each))
    return {each["labels"].get(names.FOR_GROUP, each["name"]) for each in found}


def sources(feed):
    """Whether each of the Service's records is from a group slice."""
    return {each.name.endswith(":0") for each in feed.store.slices_of(("default", "till"))}


def test_only_the_groups_own_slice_is_pushed_even_after_a_move(api, kubeedge, start_feed):
    api.apply(objects.node("far", "plant"), objects.node("near", "shop"))
    api.apply(per_group("till", annotations=in_group("till")["metadata"]["annotations"]), original(LABEL))
    start_hub(api)
    wait_equal(lambda: set(written(api)), {"shop", "plant", ""}, 60)
    feed = start_feed(kubeedge, WAITS).wait_connected()
    api.apply(original(LABEL, NEW))
    feed.wait_endpoints("till", {HERE, NEW})
    wait_equal(lambda: pushed(api, kubeedge), {"shop"}, 30)
    feed.stop()
    feed = start_feed(kubeedge, {"hub_patience": 0.5}).wait_connected()
    api.apply(objects.node(kubeedge.node, "plant"))
    feed.wait_endpoints("till", {HERE, FAR})
    feed.wait(lambda: sources(feed) == {True}, "the new group's slice")
    assert feed.views["till"] == [{HERE, NEW}, {HERE, FAR}]
    wait_equal(lambda: pushed(api, kubeedge) - {"shop"}, {"plant"}, 30)


@pytest.mark.long
def test_the_label_comes_and_goes_and_old_records_are_pruned(api, kubeedge, start_feed):
    service = objects.service("till", scope="group")
    api.apply(objects.node("far", "plant"), objects.node("near", "shop"), service, original({}))
    feed = start_feed(kubeedge, {"hub_patience": 0.5, "watch_originals": 1}).wait_connected()
    wait_pushed(kubeedge, original({}))
    api.apply(original(LABEL))  # The slice's change may be the first to arrive.
    set_label(api, service, True)
    feed.wait_problem("NoGroupSlice")
    api.apply(original(LABEL, NEW))
    feed.wait_endpoints("till", {HERE, NEW})
    start_hub(api)
    feed.wait(lambda: sources(feed) == {True} and not feed.reasons(), "the group slice", 60)
    if isinstance(kubeedge, RealKubeEdge):  # The stand-in keeps no such records in the API.
        wait_equal(lambda: pushed(api, kubeedge), {"shop", "till-v4"}, 30)
        assert laptop(api, "kubeedge", "prune", "--slices").stdout.endswith("Removed 1 record.\n")
        api.apply(original(LABEL))
        feed.wait_endpoints("till", {HERE, NEAR})
        assert laptop(api, "kubeedge", "prune", "--slices", "--dry-run").stdout == "Found 0 records.\n"
        assert pushed(api, kubeedge) == {"shop"}
    set_label(api, service, False)
    api.apply(original({}, "10.244.2.3"))
    feed.wait_endpoints("till", {HERE, "10.244.2.3"})
    feed.wait(
        lambda: [each.name for each in feed.store.slices_of(("default", "till"))] == ["till-v4"], "the end"
    )
    assert all(HERE in each and FAR not in each for each in feed.views["till"])
