import pytest

from edgeproxy.site.kernel.priorities import LOCAL_TABLE, ForeignRule, Place, place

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
