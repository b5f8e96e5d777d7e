"""Which of MetaServer's rows are believed, and how damaged slices are mended."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeproxy.cluster import names
from edgeproxy.cluster.records import Endpoint, EndpointSlice, Node, SlicePort
from edgeproxy.cluster.store import Store
from edgeproxy.hub.sync_records import harmful
from edgeproxy.sources.decode import Item
from edgeproxy.sources.platforms.kubeedge import filters
from edgeproxy.sources.platforms.kubeedge.ledger import Ledger, merged

KEY = ("default", "web-1")
A, B, C = (Endpoint(f"10.0.0.{number}", node) for number, node in enumerate("abc", 1))
DAMAGED = Endpoint("127.0.0.1", "a")


def item(version, *endpoints, name=KEY[1], family=4, port=80, fault=""):
    ports = (SlicePort("https", "TCP", port),)
    record = EndpointSlice("default", name, "uid", "web", family, ports, endpoints)
    return Item(("default", name), "uid", str(version), (record,), fault)


def endpoints_of(found):
    return found and found.records[0].endpoints


@pytest.mark.parametrize(
    ("listed", "row", "expected"),
    [
        ([item(5, A)], item(4, B), None),
        ([item(5, A)], item(5, A), None),
        ([item(5, A)], item(5), None),  # Filtered for a group with no endpoint.
        ([item(5, A)], item(5, B), (A, B)),  # Filtered for another group.
        ([item(5, A)], item(6, B), (B,)),
        ([], item(10, A), None),  # A ghost.
        ([], item(11, A), (A,)),
    ],
)
def test_rows_after_a_list_at_version_10(listed, row, expected):
    ledger = Ledger(0)
    ledger.replace(listed, 10)
    assert endpoints_of(ledger.judge(row, ())) == expected
    assert ledger.doubts == {}


@pytest.mark.parametrize(
    ("cached", "row", "believed"),
    [
        (item(0, A).records, item(5, A), True),
        (item(0, A).records, item(5, B), False),
        ((), item(5, A), False),
        ((), item(11, A), True),
    ],
)
def test_after_a_restart_at_version_10_a_row_is_believed_or_doubted(cached, row, believed):
    ledger = Ledger(10)
    assert (ledger.judge(row, cached), ledger.doubts) == ((row, {}) if believed else (None, {KEY: row}))


def test_a_slower_watch_does_not_bring_back_what_another_has_deleted():
    ledger = Ledger(10)
    ledger.put(item(12, A))
    ledger.delete(KEY, 0)
    assert ledger.judge(item(12, A), ()) is None
    assert ledger.judge(item(14, B), ()) == item(14, B)


def test_a_provisional_slice_yields_to_its_row():
    ledger = Ledger(0)
    ledger.replace([item(5, A, B)], 10)
    ledger.provisional = {KEY}
    assert ledger.judge(item(5, C), ()) == item(5, C)


@given(st.lists(st.lists(st.sampled_from([A, B, C]), unique=True), min_size=1))
def test_views_of_one_version_merge_into_each_endpoint_once(views):
    whole = item(5, *views[0])
    for view in views:
        whole = merged(whole, item(5, *view))
    assert sorted(endpoints_of(whole), key=str) == sorted({each for view in views for each in view}, key=str)


LEGACY = Item(("default", "web"), "", "4", item(4, A, B, name="web/0-ipv4").records)
EMPTY = Item(("default", "web"), "", "4", ())


@pytest.mark.parametrize(
    ("listed", "legacy", "expected"),
    [
        ([item(5, DAMAGED, port=10550)], LEGACY, item(5, A, B)),
        ([item(5)], LEGACY, item(5, A, B)),
        ([item(5)], EMPTY, item(5)),
        ([item(5, DAMAGED)], EMPTY, None),
        ([item(5, DAMAGED)], None, None),
        ([item(5, Endpoint("127.0.0.1", "c"))], LEGACY, None),  # They are not about the same pods.
        ([item(5, DAMAGED), item(5, DAMAGED, name="web-2")], LEGACY, None),
        ([item(5, family=6, fault="not an IPv6 address")], LEGACY, None),
        ([item(5, family=6, fault="not an IPv6 address")], EMPTY, None),
    ],
)
def test_legacy_endpoints_mend_a_slice_only_if_they_fit(listed, legacy, expected):
    by_key = {each.key: each for each in listed}
    assert filters.from_legacy([KEY], by_key, {legacy.key: legacy} if legacy else {}).get(KEY) == expected


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"here": "shop", "near": "shop"}, False),
        ({"near": "plant"}, False),
        ({"new": "plant"}, False),
        ({"new": "shop"}, True),
        ({"far": "shop"}, True),
        ({"here": "plant"}, True),
        ({"here": ""}, True),
    ],
)
def test_which_changes_of_nodes_need_filtered_slices_again(change, expected):
    def nodes(groups):
        return [
            Node(name, labels={names.KUBEEDGE_GROUP: group} if group else {})
            for name, group in groups.items()
        ]

    store = Store("here")
    for node in nodes({"here": "shop", "near": "shop", "far": "plant"}):
        store.put(node)
    assert filters.joins_our_group(store, nodes(change)) is expected


def test_which_sync_records_are_harmful():
    def record(name, kind, about):
        return {"metadata": {"name": name}, "spec": {"objectKind": kind, "objectName": about}}

    records = [
        record("till.shop.1", "Node", "till.shop"),
        record("till.shop.0", "Node", "till.shop"),  # Of the Node that it was before it joined again.
        record("till.shop.2", "Node", "near"),
        record("till.shop.3", "Node", "gone"),
        record("till.shop.4", "Namespace", "gone"),
        {"metadata": {"name": "bare"}},
    ]
    found = harmful(records, {"till.shop": "1", "near": "2"})
    assert [(each.node, each.watched, each.cut_off) for each in found] == [
        ("till.shop", "gone", True),
        ("till.shop", "near", False),
        ("till.shop", "till.shop", True),
    ]
