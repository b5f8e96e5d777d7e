"""Services with more endpoints than one block of slots, on the real kernel."""

import socket
from ipaddress import ip_address

import pytest

from edgeproxy.dataplane.iptables.backend import IptablesBackend
from edgeproxy.dataplane.iptables.tools import Tools
from edgeproxy.dataplane.marks import DEFAULT_MARKS
from edgeproxy.dataplane.model import Frontend, Verdict, Vip
from edgeproxy.dataplane.slots import BLOCK
from edgeproxy.lab import objects
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab import release
from tests.lab.services.world import PATIENT

FARMS = {4: "10.128.0.0/16", 6: "fd28::/112"}
VIPS = {4: "10.96.3.1", 6: "fd96::3:1"}
PORT = 7070


class Farm:
    """One pod that answers for a range of addresses, and a client pod with many addresses of its own."""

    def __init__(self, world, **spec):
        self.world, pod = world, world.hosts["remote1"]
        for family, cidr in FARMS.items():
            pod.ip(f"route add local {cidr} dev lo")
            world.neighbour.ip(f"route add {cidr} via {pod.address(family)}")
            world.node.ip(f"route add {cidr} via {world.neighbour.address(family)}")
        self.sources = [f"{prefix}{number}" for prefix in world.pod.prefixes for number in range(100, 130)]
        world.pod.ip(*(f"address add {each} dev eth0 {'nodad' * (':' in each)}" for each in self.sources))
        self.listener = pod.socket(socket.AF_INET6, socket.SOCK_STREAM)
        self.listener.bind(("::", PORT))
        self.listener.listen()
        self.listener.settimeout(PATIENT)
        world.source.apply(objects.service("big", *VIPS.values(), ports=[{"port": 80}], **spec))

    def back(self, numbers):
        """In slices of 100. Another Service's change then shows that the kernel has this one."""
        slices = [
            objects.endpoint_slice(
                "big",
                [
                    {"addresses": [str(ip_address(cidr.partition("/")[0]) + each)], "nodeName": "there"}
                    for each in numbers
                    if each // 100 == index
                ],
                family,
                name=f"big-{family}-{index}",
                slice_ports=[{"port": PORT}],
            )
            for family, cidr in FARMS.items()
            for index in range(4)
        ]
        self.world.source.apply(*slices)

    def placements(self):
        """The number of the endpoint that each source reaches."""
        found = []
        for source in self.sources:
            family = ip_address(source).version
            with self.world.pod.socket(
                socket.AF_INET6 if family == 6 else socket.AF_INET, socket.SOCK_STREAM
            ) as client:
                client.bind((source, 0))
                client.settimeout(PATIENT)
                client.connect((VIPS[family], 80))
                with self.listener.accept()[0] as served:
                    found.append(int(ip_address(served.getsockname()[0])) & 0xFFFF)
        return found

    def kernel_agrees(self):
        state = ("--state-dir", self.world.node.state_dir)
        return '"kernel_agrees": true' in self.world.node.run(
            "edgeproxy", "explain", "default/big", "-o", "json", *state
        )


@pytest.mark.parametrize("backend", ["nftables", "iptables"])
def test_clients_of_a_large_service_keep_their_endpoints_through_changes_and_a_restart(world, backend):
    farm, numbers = Farm(world, sessionAffinity="ClientIP"), set(range(1, 2 * BLOCK + 10))
    with farm.listener:
        farm.back(numbers)
        agent = world.start(backend)
        before = farm.placements()
        assert len(set(before)) > 30 and min(before) < BLOCK < max(before)

        gone = set(before[::3])  # That many leave the last block empty.
        farm.back(numbers - gone)
        wait_equal(lambda: gone.intersection(farm.placements()), set())
        wait_for(farm.kernel_agrees, "the kernel to hold the change")
        after = farm.placements()
        assert {old for old, new in zip(before, after, strict=True) if old != new} == gone

        assert "someone else" not in agent.output() and "refus" not in agent.output()
        agent.kill()
        world.start(backend)
        assert farm.placements() == after


def test_clients_keep_their_endpoints_from_the_release_to_this_agent_and_back(world):
    farm = Farm(world, sessionAffinity="ClientIP")
    with farm.listener:
        farm.back(range(1, BLOCK + 10))
        seen = []
        for env in (release.environment(world.lab), {}, release.environment(world.lab)):
            agent = world.start("nftables", env=env)
            seen.append(farm.placements())
            agent.stop()
        assert len(set(seen[0])) > 20
        assert seen == seen[:1] * 3


def test_on_iptables_only_anothers_change_has_all_rules_read_again(lab, monkeypatch):
    saves, save = [], Tools.save
    monkeypatch.setattr(Tools, "save", lambda *arguments: saves.append(1) or save(*arguments))
    old, new = (
        Frontend(Vip(4, VIPS[4], "tcp", 80), ("ns", "a"), "", each) for each in (Verdict.REFUSE, Verdict.DROP)
    )
    with lab.cloud.entered():
        backend = IptablesBackend(4, "nft", DEFAULT_MARKS)
        backend.rewrite([old], ())
        assert not backend.drifted()
        saves.clear()
        backend.update([(old, new)])
        assert not backend.drifted() and not saves
        lab.cloud.run("iptables-nft", "-t", "nat", "-F", "PREROUTING")
        backend.update([(new, old)])
        assert backend.drifted()
