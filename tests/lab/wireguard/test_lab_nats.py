"""The lab's NATs do what the other tests here rely on."""

import socket

import pytest

from edgeproxy.lab.nat import NatSite, public_site
from edgeproxy.lab.network import POD_PORT, Lab
from edgeproxy.lab.traffic import SILENT, Flow, Reply, ask
from edgeproxy.lab.waiting import wait_equal


@pytest.fixture(scope="module")
def hosts():
    with Lab() as lab:
        cloud = public_site(lab, "cloud").node("cloud")
        cloud.serve()
        yield cloud, NatSite(lab, "a").node("a"), NatSite(lab, "b", random_ports=True).node("b")


@pytest.mark.parametrize("family", [4, 6])
class TestNat:
    def test_sites_share_their_addresses_and_are_seen_at_a_public_one_that_can_change(self, hosts, family):
        cloud, a, b = hosts
        assert a.address(family) == b.address(family)
        before = a.site.public_address(family)
        with Flow(a, cloud.address(family), POD_PORT, "udp") as flow:
            assert flow.ask(3) == Reply("cloud", before)
            a.site.change_address()
            assert a.site.public_address(family) != before
            wait_equal(lambda: flow.ask(0.3).client, a.site.public_address(family))

    def test_one_keeps_ports_and_the_other_does_not(self, hosts, family):
        cloud, a, b = hosts
        kind = (socket.AF_INET6 if family == 6 else socket.AF_INET, socket.SOCK_DGRAM)

        def seen_from(node, port):
            with cloud.socket(*kind) as server, node.socket(*kind) as client:
                server.bind(("", port))
                server.settimeout(10)
                client.bind(("", 4000))
                client.sendto(b"?", (cloud.address(family), port))
                return server.recvfrom(1)[1][1]

        assert {seen_from(a, port) for port in (1, 2, 3)} == {4000}
        assert len({seen_from(b, port) for port in (1, 2, 3)}) > 1

    def test_udp_can_be_blocked(self, hosts, family):
        cloud, a, _ = hosts
        a.site.block("udp")
        assert ask(a, cloud.address(family), POD_PORT, "udp", 0.1).server == SILENT
        assert ask(a, cloud.address(family), POD_PORT, "tcp", 3).server == "cloud"
        a.site.block()
        assert ask(a, cloud.address(family), POD_PORT, "udp").server == "cloud"

    def test_a_narrow_uplink_drops_fragments(self, hosts, family):
        cloud, _, b = hosts
        b.site.narrow_uplink(1400)
        before = b.site.uplink_bytes()
        with Flow(b, cloud.address(family), POD_PORT, "udp") as flow:
            assert flow.ask(3, size=1350).server == "cloud"
            assert "cloud" not in {flow.ask(0.1, size=1400).server for _ in range(3)}
        assert b.site.uplink_bytes() - before > 1350
        b.site.widen_uplink()
        with Flow(b, cloud.address(family), POD_PORT, "udp") as flow:
            assert flow.ask(3, size=1400).server == "cloud"
