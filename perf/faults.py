"""How soon a gateway address leaves a holder that dies or hangs, and an upgrade on a starved processor."""

import time

from edgeproxy.lab.lookups import lookup
from edgeproxy.lab.network import Lab
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.faults import frozen
from tests.lab.site.gateways import gateway, holders
from tests.lab.site.group import Group, unplugged
from tests.lab.starving import starved

ADDRESS = "192.168.1.100"


def measure(results, quick):
    with Lab() as lab:
        group = Group(lab, "pair", "a b", "--gateway-cidr", "192.168.1.0/24")
        pod = group.nodes[0].pod("pod")
        service = gateway(group, f"*={ADDRESS}", pod)
        group.start()
        faults = {"gateway-death": unplugged, "gateway-hang": lambda node: frozen(group.agents[node])}
        for name, fault in [*faults.items()] * (1 if quick else 2):
            results.add(_seconds_to_move(group, fault), name)
        _starved_upgrade(results, group, pod, service)


def _seconds_to_move(group, fault):
    group.wait_until_acquainted()
    (holder,) = wait_for(lambda: len(found := holders(group.nodes, ADDRESS)) == 1 and found, "one holder")
    others = [node for node in group.nodes if node is not holder]
    time.sleep(3)  # For a member that has just come back to rejoin the election.
    with fault(holder):
        began = time.monotonic()
        wait_equal(lambda: holders(others, ADDRESS), others)
        return time.monotonic() - began


def _starved_upgrade(results, group, pod, service):
    began, slowest = time.monotonic(), 0
    new = pod.node.start_agent(*group.source.agent_flags, *group.flags)
    with starved(new):
        while "ready:" not in new.output():
            assert new.running, new.output()
            asked = time.monotonic()
            answer = lookup(pod, service.name)
            slowest = max(slowest, time.monotonic() - asked if answer == service.ip4 else 5)
            time.sleep(0.01)
    results.add(time.monotonic() - began, "starved-upgrade")
    results.add(slowest, "starved-upgrade-dns")
