"""A group in the middle of an upgrade from the last release."""

import threading

from edgeproxy.lab.traffic import Flow, ask
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab import release
from tests.lab.site.gateways import gateway, holders, one_holder, status_of_gateway
from tests.lab.site.group import Group, reaches, unplugged

ADDRESSES = ("192.168.1.100", "fd00:1::100", "192.168.77.100")  # No member has the subnet of the last.


def test_it_shares_a_group_with_the_release_and_takes_over_from_it(lab):
    park = Group(lab, "park", "a b", "--gateway-cidr", "192.168.0.0/16,fd00:1::/64")
    (a, b), till = park.nodes, park.site.outsider("till")
    till.ip(f"route add {ADDRESSES[2]} dev eth0")
    pod = a.pod("pod")
    gateway(park, ",".join(f"*={address}" for address in ADDRESSES), pod)

    def held_by(node):
        wait_equal(lambda: [holders(park.nodes, address) for address in ADDRESSES], [[node]] * 3)

    def hand_over(node):
        """With no connection lost, none refused, and no moment with another holder or none."""
        flows = [Flow(till, address, 80) for address in ADDRESSES]
        old, successor = park.agents[node], threading.Thread(target=park.start, args=[node])
        assert {flow.ask(5).server for flow in flows} == {"pod"}
        successor.start()

        def done():
            till.ip("neigh flush all")
            for address in ADDRESSES:
                assert ask(till, address, 80, timeout=5).server == "pod"
                assert set(holders(park.nodes, address)) <= {node}
            return not successor.is_alive()

        wait_for(done, "the successor", 60)
        old.popen.terminate()
        wait_for(lambda: done() and not old.running, "the old agent to end")
        # By the time the other has looked again, it would have noticed a silent holder.
        assert [one_holder(park.nodes, address) for address in ADDRESSES] == [node] * 3
        for flow in flows:
            with flow:
                assert flow.ask(5).server == "pod"
        assert "gave up" not in park.agents[node].output()

    park.start(a, env=release.environment(lab))
    held_by(a)
    assert ADDRESSES[1] in a.run("ip", "address"), "only the release lists an IPv6 gateway address"
    park.start(b)
    wait_equal(lambda: [status_of_gateway(b, address) for address in ADDRESSES], [("standby", "")] * 3)
    assert [one_holder(park.nodes, address) for address in ADDRESSES] == [a] * 3
    with unplugged(a):
        wait_for(lambda: all(holders([b], address) for address in ADDRESSES), "b to take over")
    # Between equals, the higher address wins.
    held_by(b)
    assert [one_holder(park.nodes, address) for address in ADDRESSES] == [b] * 3
    reaches(till, ADDRESSES[1], pod)
    park.label(a, gateway="true")
    held_by(a)
    park.label(a)

    hand_over(a)
    assert ADDRESSES[1] not in a.run("ip", "address")
    hand_over(a)
