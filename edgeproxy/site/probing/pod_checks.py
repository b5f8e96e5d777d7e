"""Asks the pods of a member whose own address is silent whether it is really dead. No I/O.

A Node's address may be stale or private while the pod network reaches the node all the same.
"""

import random
from collections.abc import Collection, Iterator
from itertools import islice

from edgeproxy.cluster.store import StoreReader
from edgeproxy.site.probes import Outcome, Outcomes, PodQuestion, Probe, share
from edgeproxy.site.probing.endpoints import Endpoints

_AT_ONCE = 2  # Ports, and as many echoes, for one member in one tick.
_MAX_ADDRESSES = 16  # Of one member's endpoints, to choose from.
_COPIES = 4  # Of each echo, while it decides whether a member is dead.
_MAX_COPIES = 100  # For all members together.


class PodChecks:
    def __init__(self, store: StoreReader, endpoints: Endpoints, routed: bool) -> None:
        """Where pods are not `routed`, an echo would reach a local pod that has the same address."""
        self._store, self._endpoints, self._routed = store, endpoints, routed
        self._echoes: dict[str, dict[str, Probe]] = {}  # By member and address. Kept for late answers.
        self._asked: set[str] = set()
        self._last_to_answer: dict[str, tuple[str, int]] = {}

    def ask(self, questions: Collection[PodQuestion]) -> list[Probe]:
        """Hurry some of the ports' probes, and return the echoes to send."""
        ports: dict[str, list[Probe]] = {each.node: [] for each in questions}
        for probe in self._endpoints.probes.values() if questions else ():
            if probe.node in ports:
                ports[probe.node].append(probe)
        echoes, copies = [], share(_MAX_COPIES, len(questions), _COPIES)
        for question in questions:
            for probe in self._choose(question, ports[question.node]):
                self._asked.add(probe.node)
                if probe.port:
                    self._endpoints.schedule.hurry(probe)
                else:
                    probe.copies = 1 if question.dead or question.answering else copies
                    echoes.append(probe)
        return echoes

    def judge(self, outcomes: Outcomes, members: Collection[str]) -> dict[str, bool]:
        """For each member that was asked or heard from, whether any of its pods answered."""
        answered = {
            probe.node: (probe.address, probe.port)
            for probe, outcome in outcomes.items()
            if outcome is Outcome.ANSWER
            and (probe.port or self._echoes.get(probe.node, {}).get(probe.address) is probe)
        }
        known = self._last_to_answer | answered
        self._last_to_answer = {node: each for node, each in known.items() if node in members}
        heard = dict.fromkeys(self._asked, False) | dict.fromkeys(answered, True)
        self._echoes = {node: each for node, each in self._echoes.items() if node in members}
        self._asked = set()
        return heard

    def _choose(self, question: PodQuestion, ports: list[Probe]) -> list[Probe]:
        name = question.node
        addresses = set(islice(self._addresses(name), _MAX_ADDRESSES)) - {question.node_address}
        earlier = self._echoes.get(name, {})
        self._echoes[name] = {each: earlier.get(each) or Probe(name, each) for each in addresses}
        echoes = list(self._echoes[name].values())
        if question.dead:
            ports = []  # Their usual turns are enough.
        proven = [
            each for each in ports + echoes if (each.address, each.port) == self._last_to_answer.get(name)
        ]
        if proven and question.answering:
            return proven
        ports = [each for each in ports if not each.dead]
        others = (random.sample(kind, min(len(kind), _AT_ONCE)) for kind in (ports, echoes))
        return list({*proven}.union(*others))

    def _addresses(self, node: str) -> Iterator[str]:
        for key in self._store.services_on_node(node) if self._routed else ():
            for owner in self._store.slices_of(key):
                yield from (
                    each.address for each in owner.endpoints if each.node == node and not each.terminating
                )
