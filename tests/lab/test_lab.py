"""The lab itself: what other tests take for granted."""

from edgeproxy.lab import objects
from edgeproxy.lab.traffic import SILENT, Reply, ask


def test_pods_reach_each_other_until_the_uplink_is_cut(lab, api):
    shop, factory = lab.site("shop"), lab.site("factory")
    client, near, far = (
        shop.node("a1").pod("client"),
        shop.node("a2").pod("near"),
        factory.node("b1").pod("far"),
    )
    api.apply(
        objects.node(client.node, "shop"), objects.namespace("team"), objects.service("web", "10.96.0.20")
    )
    for family in (4, 6):
        assert ask(client, far.address(family), 8080, timeout=3) == Reply("far", client.address(family))
    shop.cut_uplink()
    assert ask(client, far.ip4, 8080, timeout=0.2).server == SILENT
    assert ask(client, near.ip4, 8080, "udp").server == "near"
    near.node.reboot()
    reborn = near.node.pod("reborn")
    assert ask(client, reborn.ip4, 8080).server == "reborn"
    api.reset()
    assert api.find("/api/v1/namespaces/team") is None
