"""A group's agents on simulated time, joined by links that a test can cut."""

import random

from edgeproxy.cluster import names
from edgeproxy.cluster.records import Node
from edgeproxy.site.ip import MAX_TTL, MEMBER_PORT, Sender
from edgeproxy.site.members import roster_of
from edgeproxy.site.peers import messages
from edgeproxy.site.peers.group import Group
from edgeproxy.site.probes import TICK_SECONDS, Outcome


def node(name, number, group="shop", **labels):
    labels = {names.KUBEEDGE_GROUP: group} | {f"edgeproxy.io/{key}": value for key, value in labels.items()}
    return Node(name, labels=labels, addresses=(f"10.0.{number // 250}.{number % 250 + 1}",))


class Simulation:
    def __init__(self, count, relays=(), running=None):
        nodes = [node(f"n{i}", i, relay=str(f"n{i}" in relays).lower()) for i in range(count)]
        self.names = [each.name for each in nodes]
        self.rosters = {
            each.name: roster_of(each, nodes, names.GROUP_LABELS, False) for each in nodes[:running]
        }
        self.peers = {name: Group() for name in self.rosters}
        for name, peers in self.peers.items():
            peers.follow(self.rosters[name], {})
        self.cuts, self.down, self.broken_relays = set(), set(), set()
        self.without_tunnel = set()
        self.loss, self._chance = 0, random.Random(1)  # Of each packet, on each link that it crosses.
        self.now, self.most_sent = 0, 0
        self._outcomes = {name: {} for name in self.peers}
        self.run(3)

    def peer(self, of, other):
        return self.peers[of].by_name[other]

    def run(self, seconds):
        for _ in range(round(seconds / TICK_SECONDS)):
            self.now += 1
            for name in sorted(self.peers.keys() - self.down):
                self._tick(name)

    def seconds_until(self, condition, limit=120):
        began = self.now
        while not condition():
            assert (self.now - began) * TICK_SECONDS < limit
            self.run(TICK_SECONDS)
        return (self.now - began) * TICK_SECONDS

    def carries(self, one, other):
        """Whether frames get there and back, by the paths that the two have chosen."""
        return self._gets(one, other) and self._gets(other, one)

    def _linked(self, one, other):
        return not {one, other} & self.down and not {(one, other), (other, one)} & self.cuts

    def _gets(self, one, other):
        if relay := self.peer(one, other).next_node(self.peers[one].now):
            return relay not in self.broken_relays and self._linked(one, relay) and self._linked(relay, other)
        return self._linked(one, other)

    def _tick(self, name):
        peers = self.peers[name]
        peers.judge(self._outcomes[name], {})
        probes, sent = peers.schedule.take(peers.now), peers.messages()
        self.most_sent = max(self.most_sent, sum(probe.copies for probe in probes) + len(sent))
        for message in sent:
            self._deliver(message)
        self._outcomes[name] = {
            probe: Outcome.ANSWER
            for probe in probes
            if (self.carries if probe.in_tunnel else self._linked)(name, probe.node)
            and any(self._survives(4 if probe.in_tunnel else 2) for _ in range(probe.copies))
        } | {probe: None for probe in probes if probe.in_tunnel and name in self.without_tunnel}

    def _survives(self, links):
        return self._chance.random() < (1 - self.loss) ** links

    def _deliver(self, message):
        first, middle, last = message.route
        for sender, receiver in ((first, middle), (middle, last)):
            if receiver.name not in self.peers or not self._linked(sender.name, receiver.name):
                return
            if not self._survives(1):
                return
            by_number = {each.identity.number: each for each in message.route}
            assert (
                messages.decode(
                    message.encode(), Sender(sender.address, MEMBER_PORT, MAX_TTL), receiver, by_number
                )
                == message
            )
            answer = self.peers[receiver.name].receive(message)
        if answer:
            self._deliver(answer)
