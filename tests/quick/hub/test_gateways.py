"""Pools, and who gets which gateway address."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeproxy.hub.plan.gateways import allocate
from edgeproxy.hub.plan.objects import FieldError
from edgeproxy.hub.plan.pools import parse_pool
from edgeproxy.site.gateway.claims import entries_for
from tests.quick.hub.samples import gateway, merged, node, node_group

ADDRESSES, ALLOCATED = "edgeproxy.io/gateway-addresses", "edgeproxy.io/allocated-addresses"


def holding(name, text, written=None):
    return merged(gateway(name, text), {"metadata": {"annotations": {ALLOCATED: written or text}}})


def after(allocation):
    return merged(allocation.service, {"metadata": {"annotations": allocation.annotations}})


def outcome(services, nodes=(), **pools):
    plans = allocate(services, [node_group(name, pool) for name, pool in pools.items()], nodes)
    return [
        (after(each)["metadata"]["annotations"].get(ADDRESSES), each.fault and each.fault.reason)
        for each in plans
    ]


def test_a_pool_lists_its_addresses():
    pool = parse_pool("192.0.2.9, 192.0.2.1 - 192.0.2.2, 192.0.2.16/30, 192.0.2.32/32, 2001:db8::/64")
    assert [each.rpartition(".")[2] for each in pool.addresses(4)] == ["9", "1", "2", "17", "18", "32"]
    assert next(pool.addresses(6)) == "2001:db8::1"


@pytest.mark.parametrize(
    "text",
    [
        "x",
        "192.0.2.1,",
        "192.0.2.2-192.0.2.1",
        "192.0.2.1-2001:db8::1",
        "192.0.2.1/24",
        "224.0.0.1",
        "192.0.2.1-",
    ],
)
def test_an_unreadable_pool_names_the_annotation(text):
    with pytest.raises(FieldError, match="gateway-pool"):
        parse_pool(text)


POOL = "192.0.2.1-192.0.2.3"


@pytest.mark.parametrize(
    ("services", "pools", "expected"),
    [
        pytest.param([gateway("s")], {}, [(None, "NoPool")], id="no pool"),
        pytest.param(
            [gateway("s")], {"a": POOL, "b": POOL}, [("a=192.0.2.1, b=192.0.2.2", None)], id="shared LAN"
        ),
        pytest.param(
            [gateway("s", ipFamilies=["IPv6"])], {"a": POOL}, [(None, "PoolExhausted")], id="other family"
        ),
        pytest.param(
            [gateway("s", ipFamilies=["IPv6", "IPv4"])],
            {"a": f"{POOL}, fd00::/8"},
            [("a=fd00::1", None)],
            id="first family",
        ),
        pytest.param([holding("s", "a=192.0.2.3")], {"a": POOL}, [("a=192.0.2.3", None)], id="stable"),
        pytest.param(
            [holding("s", "a=192.0.2.9")], {"a": POOL}, [("a=192.0.2.1", None)], id="the pool has moved"
        ),
        pytest.param(
            [holding("s", "a=192.0.2.9")], {"a": "typo"}, [("a=192.0.2.9", None)], id="a typo frees nothing"
        ),
        pytest.param([gateway("s")], {"a": "typo"}, [(None, "UnreadablePool")], id="and gives nothing"),
        pytest.param(
            [holding("s", "z=192.0.2.9")], {"a": POOL}, [("a=192.0.2.1", None)], id="the group has gone"
        ),
        pytest.param(
            [holding("s", "a=192.0.2.9", "a=192.0.2.1")], {"a": POOL}, [("a=192.0.2.9", None)], id="edited"
        ),
        pytest.param(
            [holding("s1", "a=192.0.2.1"), holding("s2", "a=192.0.2.1")],
            {"a": POOL},
            [("a=192.0.2.1", None), ("a=192.0.2.2", None)],
            id="a copy of a Service",
        ),
    ],
)
def test_allocation(services, pools, expected):
    assert outcome(services, **pools) == expected


def test_a_nodes_address_is_never_given():
    host = merged(node("n"), {"status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.1"}]}})
    assert outcome([gateway("s")], [host], a=POOL) == [("a=192.0.2.2", None)]


POOLS = st.dictionaries(st.sampled_from("abc"), st.sampled_from([POOL, "192.0.2.3-192.0.2.6", "192.0.2.1"]))
NAMES = st.sets(st.sampled_from("pqrs"))


@given(st.lists(st.tuples(POOLS, NAMES, NAMES), max_size=8))
def test_no_address_is_ever_held_twice_whichever_writes_a_kill_loses(history):
    services = {}
    for pools, present, lost in history:
        services = {name: services.get(name) or gateway(name) for name in sorted(present)}
        for each in allocate(services.values(), [node_group(*entry) for entry in pools.items()], []):
            if (name := each.service["metadata"]["name"]) not in lost:
                services[name] = after(each)
        texts = [each["metadata"]["annotations"].get(ADDRESSES, "") for each in services.values()]
        held = [address for text in texts for group in "abc" for address in entries_for(text, group)[0]]
        assert len(held) == len(set(held))
