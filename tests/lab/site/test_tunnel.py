"""The tunnel's kernel state, without an agent."""

import pytest

from edgeproxy.dataplane.marks import DEFAULT_MARKS
from edgeproxy.host import netlink
from edgeproxy.site.members import Identity, Member
from edgeproxy.site.tunnel import tunnel, usage
from edgeproxy.site.tunnel.layout import Direct, Layout, Relayed, Remote


def state_of(node):
    listings = "ip rule; ip -6 rule; ip route show table all proto 93; ip -6 route show table all proto 93"
    return sorted(node.run("sh", "-c", f"{listings}; ip neigh show nud permanent; bridge fdb").splitlines())


@pytest.mark.parametrize("family", [4, 6])
def test_any_layout_is_reached_from_any_other_and_then_nothing_is_written(lab, monkeypatch, family):
    node = lab.site("shop").node("a")
    own = Member(Identity("a", 1), node.address(family))
    b, c, d = (Member(Identity(str(n), n), f"{node.site.prefixes[family == 6]}{n}") for n in (12, 13, 14))

    def layout(held, mtu, *remotes):
        return Layout(own, held, mtu, {each.member.name: each for each in remotes}, DEFAULT_MARKS)

    first = layout((node.ip4, node.ip6), 1430, Remote(b, Direct(), 1, True), Remote(c, Relayed(b), 2, True))
    second = layout((), 1400, Remote(c, Direct(), 3, True), Remote(d, Direct(), 0, False))
    states = {}
    with node.entered():
        for name, each in [("none", None), ("first", first), ("second", second)] * 2:
            tunnel.apply(each)
            assert states.setdefault(name, state := state_of(node)) == state
            with monkeypatch.context() as patch:
                for verb in ("new", "delete"):
                    patch.setattr(netlink.Netlink, verb, lambda _, *written: pytest.fail(f"wrote {written}"))
                tunnel.apply(each)
        tunnel.apply(first)
    assert state_of(node) == states["first"] != states["second"] != states["none"]


def test_frames_are_counted_beside_a_link_whose_name_is_not_utf_8(lab):
    node = lab.site("shop").node("a")
    node.run("ip", "link", "add", b"caf\xe9".decode(errors="surrogateescape"), "type", "bridge")
    with node.entered():
        assert usage.frames_received() == 0
