from socket import AF_INET, AF_INET6

import pytest

from edgeproxy.host import netlink
from edgeproxy.site.tunnel import routing
from edgeproxy.site.tunnel.entries import FIRST_TABLE, GO_TO, INVERT, LOCAL_TABLE, Rule
from edgeproxy.site.tunnel.priorities import ForeignRule, Place, place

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

    def as_listed(rule):
        _, body = routing.to_body(rule)
        return body[:12] + netlink.pack([each for each in netlink.unpack(body[12:]).items() if each[0] != 21])

    for ours in (
        Rule(AF_INET, 34, GO_TO, goto=37, fwmark=0x1000, fwmask=0x1000, flags=INVERT),
        Rule(AF_INET6, 41, table=FIRST_TABLE + 5, fwmark=0x1005, fwmask=0x1FFF),
        Rule(AF_INET, 43, table=FIRST_TABLE, dst="240.0.0.0", dst_len=5),
    ):
        assert routing.is_ours(netlink.RULE, as_listed(ours), set())
        assert routing.from_body(netlink.RULE, as_listed(ours)) == ours
    for foreign in (
        Rule(AF_INET, 41, table=100, fwmark=1, fwmask=1),
        Rule(AF_INET, 9000, GO_TO, goto=9003, iifname="tun0"),
    ):
        assert not routing.is_ours(netlink.RULE, as_listed(foreign), set())
