"""Who loses a place at the rendezvous's TCP port."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeproxy.site.wireguard.tls.places import Places, source_of


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("192.0.2.1", "::ffff:192.0.2.1", True),
        ("::ffff:192.0.2.1", "::ffff:192.0.2.2", False),
        ("2001:db8:1:1::1", "2001:db8:1:2::2", True),
        ("2001:db8:1::1", "2001:db8:2::1", False),
        ("fe80::1%eth0", "fe80::2", True),
    ],
)
def test_what_counts_as_one_sender(one, other, same):
    assert (source_of(one) == source_of(other)) == same


def test_a_flood_from_a_few_addresses_displaces_only_itself():
    places = Places(8)
    places.add("node", b"shop")
    assert "node" not in {places.add(number, bytes([number % 3])) for number in range(1000)}


def test_a_flood_from_many_addresses_displaces_no_favoured_source():
    places = Places(8)
    places.add("known", b"shop", favoured=True)
    places.add("new", b"factory")
    evicted = {places.add(number, number.to_bytes(2)) for number in range(1000)}
    assert "new" in evicted and "known" not in evicted


def test_a_stranger_at_a_favoured_address_gains_one_place():
    places = Places(8)
    places.add("node", b"factory")
    assert "node" not in {places.add(number, b"shop", favoured=True) for number in range(1000)}


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()) | st.integers(0, 60), max_size=60))
def test_it_stays_within_its_capacity_and_takes_from_the_source_that_holds_most(steps):
    places, model = Places(4), {}
    for number, step in enumerate(steps):
        if isinstance(step, int):
            places.discard(step)
            model.pop(step, None)
            continue
        source, favoured = step
        evicted = places.add(number, bytes([source]), favoured)
        assert (evicted is not None) == (len(model) == 4)
        if evicted is not None:
            counts = Counter(each for each in model.values() if not each[1]) or Counter(model.values())
            assert counts[model.pop(evicted)] == max(counts.values())
        model[number] = source, favoured and (source, True) not in model.values()
        assert list(places) == list(model)
