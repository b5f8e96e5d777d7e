import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeproxy.dataplane.iptables.chains import verdict_mark
from edgeproxy.dataplane.iptables.hooks import Hook, is_hooked
from edgeproxy.dataplane.marks import MAX_BITS, MIN_BITS, Marks
from edgeproxy.dataplane.model import Verdict

MASKS = st.sets(st.integers(0, 31), min_size=MIN_BITS, max_size=MAX_BITS).map(
    lambda places: Marks(sum(1 << place for place in places))
)


def test_the_default_bits_are_the_releases():
    marks = Marks()
    assert (marks.masquerade, marks.hop_mask, marks.max_hop, marks.of_hop(0xABC)) == (
        0x4000,
        0x1FFF,
        4095,
        0x1ABC,
    )


@given(MASKS, st.integers(0), st.integers(0, 0xFFFFFFFF))
def test_a_hop_keeps_to_the_mask_and_is_read_back_among_other_bits(marks, number, others):
    hop = number % marks.max_hop + 1
    assert not marks.of_hop(hop) & ~marks.hop_mask
    assert marks.hop_of(marks.of_hop(hop) | others & ~marks.hop_mask) == hop


@given(MASKS)
def test_verdicts_keep_to_the_mask_and_are_neither_hops_nor_each_other(marks):
    verdicts = {verdict_mark(marks, each) for each in (Verdict.REFUSE, Verdict.DROP)}
    assert len(verdicts) == 2
    for value, mask in ([int(part, 16) for part in each.split("/")] for each in verdicts):
        assert not value & ~mask and not mask & ~marks.mask and not marks.hop_of(value)


@pytest.mark.parametrize(
    "text", ["", "5fff", "24575", "0x", "0x1f", "0x7fff", "0x1ff000000", "-0x5fff", "0x5f_ff"]
)
def test_a_bad_mask_is_refused(text):
    with pytest.raises(ValueError, match="such as 0x5fff, with 6 to 14"):
        Marks.parse(text)


@pytest.mark.parametrize(
    ("place", "rules", "hooked"),
    [
        ({}, ["-j DOCKER", "OURS"], True),
        ({}, ["-j KUBE-POSTROUTING", "OURS"], False),
        ({"first": True}, ["-s 172.17.0.0/16 -j MASQUERADE", "OURS"], False),
        (
            {"first": True},
            ["-j cali-POSTROUTING", "-j CILIUM_POST_nat", "-j EDGEPROXY-POSTROUTING", "OURS"],
            True,
        ),
        ({"last": True}, ["-j KUBE-FORWARD", "OURS", "-j cali-POSTROUTING"], True),
        ({"last": True}, ["OURS", "-j CONNMARK --save-mark"], False),
        (
            {"last": True},
            ["OURS", '-m comment --comment "cali:mp77" -j MARK --set-xmark 0x10000/0x10000'],
            True,
        ),
        ({"last": True}, [], False),
    ],
)
def test_a_hook_moves_only_for_a_rule_that_would_undo_it(place, rules, hooked):
    saved = {"POSTROUTING": [rule.replace("OURS", "-j EDGEPROXY-X") for rule in rules]}
    assert is_hooked(Hook("POSTROUTING", "EDGEPROXY-X", **place), saved) == hooked
