import pytest

from edgeproxy.host import netlink
from edgeproxy.site.tunnel import entries
from edgeproxy.site.tunnel.priorities import LOCAL_TABLE, ForeignRule, Place, place

CILIUM = ForeignRule(9, 2004, 0x200, 0xF00)
STOCK = [ForeignRule(0, LOCAL_TABLE), ForeignRule(32766, 254)]


def wg_quick(first):
    return [ForeignRule(first, 254), ForeignRule(first + 1, 51820, 51820, 0xFFFFFFFF, inverted=True)]


@pytest.mark.parametrize(
    ("foreign", "mark", "expected"),
    [
        ([], 0x1005, Place(40)),
        (wg_quick(32764), 0x1005, Place(40)),
        (wg_quick(38), 0x1005, Place(34)),
        ([CILIUM], 0x1005, Place(40)),
        ([CILIUM], 0x1205, Place(5)),  # An id from the release.
        ([CILIUM, *wg_quick(7)], 0x1005, Place(3)),
        ([ForeignRule(41, 7, 0x80, 0x80)], 0x1005, Place(37)),  # Our jump would pass over it.
        ([ForeignRule(1, 254), *wg_quick(38)], 0x1005, Place(34, (1,))),
        (wg_quick(4), 0x1005, Place(40, (4, 5))),
    ],
)
def test_our_rules_go_as_late_as_is_safe(foreign, mark, expected):
    assert place(STOCK + foreign, [mark]) == expected


def test_our_rules_are_known_where_the_kernel_keeps_no_owner():
    """Before Linux 4.17. Taken for another program's, they would chase one another down the list."""

    def as_listed(entry):
        return entry.header + netlink.pack([each for each in entry.attributes if each[0] != 21])

    for ours in (
        entries.jump_unless_marked(4, 34, 37, 0x1000),
        entries.rule_for_mark(6, 41, 0x1005, 0x1FFF, entries.FIRST_TABLE + 5),
        entries.rule_for_range(43, "240.0.0.0/5", entries.FIRST_TABLE),
    ):
        assert entries.is_ours(netlink.RULE, as_listed(ours), set())
        assert entries.read(netlink.RULE, as_listed(ours)) == ours
    for foreign in (entries.rule_for_mark(4, 41, 1, 1, 100), entries.jump_from_link(4, 9000, 9003, "tun0")):
        assert not entries.is_ours(netlink.RULE, as_listed(foreign), set())
