"""Seeded churn and faults on a bad site, mixed with upgrades, under steady traffic.

`make soak` runs it for longer.
"""

import os
import random
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median

from edgeproxy.lab import objects
from edgeproxy.lab.lookups import lookup
from edgeproxy.lab.traffic import Flow, ask
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.disks import SmallDisk
from tests.lab.faults import frozen
from tests.lab.loss import lossy
from tests.lab.restarts.steady import Steady
from tests.lab.services.world import reaches
from tests.lab.starving import starved
from tests.lab.uplink import SlowUplink

SECONDS = float(os.environ.get("SOAK_SECONDS") or 16)
SEED = int(os.environ.get("SOAK_SEED") or 1)
SERVICES = {f"svc{number}": f"10.96.6.{number}" for number in range(1, 5)}
# For the middle one of three stretches. A leak grows in each, and a new thread or a longer queue in only one.
ALLOWED_GROWTH_KIB = 1024


class Soak:
    """`here` and `mate` are the shop. Every scope in use keeps to it, so `far` must never be reached."""

    def __init__(self, lab, api):
        self.api, self.chance = api, random.Random(SEED)
        self.shop = lab.site("shop")
        self.node = self.shop.node("here")
        # The far node shares the LAN, so that a leak would arrive even while the uplink is cut.
        nodes = {"here": self.node, "mate": self.shop.node("mate"), "far": self.shop.node("far")}
        self.pods = {
            f"{name}{number}": node.pod(f"{name}{number}") for name, node in nodes.items() for number in "12"
        }
        self.mate, self.client = nodes["mate"], self.node.pod("client")
        self.disk, self.hardships = SmallDisk(self.node.state_dir, "8m"), {}
        self.backend, self.cut, self.done = "nftables", False, Counter()
        self.endpoints, self.scopes = {}, {}
        api.apply(*(objects.node(node, "depot" if name == "far" else "shop") for name, node in nodes.items()))
        for name in SERVICES:
            self.move_pods(name)
            self.rescope(name)
        self.agent = self.start()

    def close(self):
        self.end_hardships()
        self.disk.close()

    def launch(self):
        return self.node.start_agent(*self.api.agent_flags, "--backend", self.backend)

    def start(self):
        return ready(self.launch())

    def move_pods(self, name):
        self.endpoints[name] = [
            "far1",
            *self.chance.sample(sorted(self.pods.keys() - {"far1"}), self.chance.randrange(5)),
        ]
        pods = [self.pods[each] for each in self.endpoints[name]]
        self.api.apply(*(objects.endpoint_slice(each, pods) for each in (name, f"{name}-peers")))

    def rescope(self, name):
        scope = self.scopes[name] = self.chance.choice(["node", "group", "node,group"])
        self.api.apply(
            objects.service(name, SERVICES[name], scope=scope),
            objects.service(f"{name}-peers", "None", scope=scope),
        )

    def come_and_go(self, _):
        """Objects under names never used again, which a leak would keep."""
        name = f"passing{self.done.total()}"
        passing = (
            objects.service(name),
            objects.endpoint_slice(name, [self.pods["mate1"]]),
            objects.node(name, "shop"),
        )
        self.api.apply(*passing)
        self.api.delete(*passing)

    def kill(self, _):
        if self.cut and "full disk" in self.hardships:
            return  # It may have no cache yet, and then rightly waits for the cloud.
        self.agent.kill()
        self.backend = self.chance.choice(["nftables", "nftables", "iptables"])
        self.agent = self.start()

    def upgrade(self, _):
        if not self.cut:
            old, self.agent = self.agent, self.start()
            assert old.stop() == 0

    def starved_upgrade(self, _):
        if not self.cut:
            old, self.agent = self.agent, self.launch()
            with starved(self.agent, self.chance.choice([0.05, 0.25]) if SECONDS > 60 else 0.25):
                ready(self.agent)
            assert old.stop() == 0

    def hang_in_an_upgrade(self, _):
        """Either agent hangs while the other runs and the cluster changes."""
        if not self.cut:
            old, self.agent = self.agent, self.launch()
            hung = self.chance.choice([old, self.agent])
            if hung is self.agent:
                ready(self.agent)
            with frozen(hung):
                self.churn(self.chance.uniform(0, min(8, SECONDS / 8)), [])
            ready(self.agent)
            assert old.stop() == 0

    def toggle_loss(self, _):
        self.toggle("loss", lambda: lossy(self.mate, 20))

    def toggle_slow_link(self, _):
        self.toggle("slow link", lambda: SlowUplink(self.shop, kbit=512, delay=0.2, loss=0.01))

    def toggle_full_disk(self, _):
        self.toggle("full disk", lambda: filled(self.disk))

    def toggle(self, name, hardship):
        if name in self.hardships:
            self.hardships.pop(name).close()
        else:
            self.hardships[name] = ExitStack()
            self.hardships[name].enter_context(hardship())

    def end_hardships(self):
        while self.hardships:
            self.hardships.popitem()[1].close()

    def flush(self, _):
        self.node.nft("flush ruleset")

    def toggle_uplink(self, _):
        (self.shop.restore_uplink if self.cut else self.shop.cut_uplink)()
        self.cut = not self.cut

    def churn(self, seconds, faults):
        steps = [self.move_pods] * 30 + [self.rescope] * 10 + [self.come_and_go] * 10 + faults
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            step = self.chance.choice(steps)
            step(self.chance.choice(list(SERVICES)))
            self.done[step.__name__] += 1

    def converges(self):
        self.end_hardships()
        if self.cut:
            self.toggle_uplink(None)
        for name, address in SERVICES.items():
            near = {"node": ("here",), "group": ("here", "mate")}
            tiers = (
                [pod for pod in self.endpoints[name] if pod.startswith(near[tier])]
                for tier in self.scopes[name].split(",")
            )
            expected = next(filter(None, tiers), [])
            records = " ".join(sorted(self.pods[each].ip4 for each in expected)) or "NXDOMAIN"
            wait_equal(lambda name=name: lookup(self.client, f"{name}-peers"), records, 30)
            reaches(self.client, address, " ".join(expected) or "refused")

    def memory_kib(self):
        return int(Path(f"/proc/{self.agent.pid}/status").read_text().partition("VmRSS:")[2].split()[0])


def ready(agent):
    wait_for(lambda: "ready:" in agent.output() or not agent.running, "the agent to be ready", 120)
    assert agent.running, agent.output()
    return agent


@contextmanager
def filled(disk):
    disk.fill()
    try:
        yield
    finally:
        disk.make_room()


def test_soak(lab, api):
    print(f"\nseed {SEED}, {SECONDS:g} s")
    soak = Soak(lab, api)
    client, names = soak.client, list(SERVICES)
    with (
        closing(soak),
        Flow(client, SERVICES["svc1"], 80, "udp") as fixed_port,
        Steady(
            lambda: ask(client, SERVICES[random.choice(names)], 80, timeout=0.05).server,
            lambda: fixed_port.ask(0.05).server,
            lambda: lookup(client, f"{random.choice(names)}-peers", timeout=0.05),
        ) as traffic,
    ):
        faults = [soak.toggle_loss, soak.toggle_slow_link, soak.toggle_full_disk, soak.kill, soak.upgrade]
        faults += [soak.starved_upgrade, soak.hang_in_an_upgrade, soak.flush, soak.toggle_uplink]
        for fault in faults:  # However short the run, it has each of them.
            fault(None)
            soak.done[fault.__name__] += 1
        rounds = max(1, round(SECONDS / 40))
        for _ in range(rounds):
            soak.churn(SECONDS / 2 / rounds, faults)
            soak.converges()

        # One process from here on, so that its memory can be compared.
        soak.churn(SECONDS / 8, [soak.flush])
        soak.converges()
        memory = [soak.memory_kib()]
        for _ in range(3):
            soak.churn(SECONDS / 8, [soak.flush])
            soak.converges()
            memory.append(soak.memory_kib())
        grown = [after - before for before, after in pairwise(memory)]

    print(
        f"{dict(soak.done)}; {sum(each.total() for each in traffic.outcomes)} probes; memory grew {grown} KiB"
    )
    far = [soak.pods["far1"], soak.pods["far2"]]
    assert [pod.server.seen.total() for pod in far] == [0, 0], "a packet left its scope"
    assert not any(pod.ip4 in answer.split() for pod in far for answer in traffic.outcomes[2])
    assert any(name.startswith("mate") for name in traffic.outcomes[0])
    assert not any("Node mate: it does not" in agent.output() for agent in soak.node.processes)
    assert median(grown) < ALLOWED_GROWTH_KIB
