"""Which endpoints are probed, and what is published about them. No I/O.

While the uplink is down, the cloud marks a silent node's pods unready, and tells us so when it returns. For a
grace period after that, an endpoint that was ready stays in use if it answers probes: it is *vouched* for.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from operator import attrgetter
from typing import TypeAlias

from edgeproxy.cluster import names
from edgeproxy.cluster.records import Endpoint, EndpointSlice, Key
from edgeproxy.scope.choice import Pool, ScopedService, is_usable
from edgeproxy.scope.findings import EndpointId, Origin, ProbeResults, Publisher, values_of
from edgeproxy.scope.view import ViewReader
from edgeproxy.site.probes import ENDPOINTS, DeadPort, Probe, Schedule

MAX_PORTS = 2048  # It bounds memory and conntrack entries. Going through that many takes 123 s.
MAX_IN_GRACE = 4096  # Endpoints.

PortId: TypeAlias = tuple[str, str, int]  # (node, address, port)
_ADDRESS = attrgetter("address")


class Endpoints:
    def __init__(
        self,
        view: ViewReader,
        publisher: Publisher,
        only_annotated: bool,
        answers: Callable[[str], bool],
    ) -> None:
        """`answers` tells whether a node answers its probes."""
        self.schedule = Schedule(ENDPOINTS)
        self.probes: dict[PortId, Probe] = {}
        self.dirty: set[Key] = set()
        self.left_out: set[Key] = set()  # Services for which MAX_PORTS leaves no room.
        self.grace_began: float | None = None
        self._presumed_dead: dict[PortId, bool] = {}  # An earlier agent's dead ports, with their `gone`.
        self._view, self._only_annotated, self._answers = view, only_annotated, answers
        self._publisher = publisher
        self._by_service: dict[Key, set[Probe]] = {}
        self._services: dict[Probe, tuple[Key, ...]] = {}
        self._in_grace: dict[Key, dict[EndpointId, str]] = {}  # Ready when the uplink returned: the pods.
        self._grace_count = 0
        self._noted: set[Key] = set()  # Services whose entry in `_in_grace` is of this grace period.

    def follow(self, limit: int) -> None:
        """Catch up with some changed Services. Each Service, endpoint and port counts towards `limit`."""
        before = len(self.probes)
        while self.dirty and limit > 0:
            limit -= 1 + self._follow(self.dirty.pop())
        for _ in range(min(before - len(self.probes), len(self.left_out))):
            self.dirty.add(self.left_out.pop())
        if not self.dirty:
            self.dirty = set()  # A set never shrinks.
            self._presumed_dead = {}

    def dead_ports(self) -> frozenset[DeadPort]:
        dead = self._presumed_dead | {port: probe.gone for port, probe in self.probes.items() if probe.dead}
        return frozenset(DeadPort(*port, gone) for port, gone in dead.items())

    def presume_dead(self, known: Iterable[DeadPort]) -> None:
        """Publish an earlier agent's verdicts at once, ahead of the other Services."""
        self._presumed_dead = {(node, address, port): gone for node, address, port, gone in known}
        nodes = {node for node, _, _ in self._presumed_dead}
        for key in {key for node in nodes for key in self._view.store.services_on_node(node)}:
            self._follow(key)

    def publish(self, changed: Iterable[Probe]) -> None:
        self._publish(*{key for probe in changed for key in self._services[probe]})

    def nodes_changed(self, nodes: set[str]) -> None:
        """They died, came back or changed their path, so the verdicts on their endpoints are out of date."""
        for probe in self.probes.values():
            if probe.dead and probe.node in nodes:
                self.schedule.hurry(probe)
        self.dirty.update(self._in_grace)

    def grant_grace(self, changed: EndpointSlice) -> None:
        """Call it before the view takes in a slice, so that no endpoint is out of use even for a moment."""
        key = changed.service_key
        if key not in self._noted and self._grace_count < MAX_IN_GRACE:
            ready = (each for each, _ in self._watched(self._view.services.get(key)) if each.ready)
            self._noted.add(key)
            self._in_grace[key] = {(each.node, each.address): each.pod for each in ready}
            self._grace_count += len(self._in_grace[key]) or 1
        if spared := self._in_grace.get(key):
            found, own = self._publisher.latest, self._view.store.node_name
            for each in changed.endpoints:
                identity = each.node, found.present_address(changed, each, own)
                if spared.get(identity, each.pod) != each.pod:
                    del spared[identity]  # Another pod has the address now.
            self._publish(key)

    def set_grace(self, began: float | None) -> None:
        """Start the grace period that began at that time, or with None end it."""
        if began is None:
            self.dirty.update(self._in_grace)
            self._in_grace = {}
        if began != self.grace_began:
            self.grace_began, self._noted = began, set()
            self._grace_count = sum(map(len, self._in_grace.values()))

    def count_in_grace(self) -> int:
        return sum(
            not each.ready and not each.terminating and (each.node, each.address) in results.vouched
            for key, results in values_of(self._publisher.latest.probes).items()
            if results.vouched
            for owner in self._view.store.slices_of(key)
            for each in owner.endpoints
        )

    def _pools(self, scoped: ScopedService | None) -> Iterator[tuple[Pool, frozenset[int]]]:
        """Those of the group's endpoints that are in scope, with their TCP ports."""
        if not scoped or (self._only_annotated and not scoped.scope.annotated):
            return
        if scoped.service.annotations.get(names.PROBE, "").strip().lower() == "false":
            return
        for pool in scoped.pools:
            if pool.in_group:
                yield pool, frozenset(port.port for port in pool.ports if port.protocol == "TCP")

    def _watched(self, scoped: ScopedService | None) -> Iterator[tuple[Endpoint, frozenset[int]]]:
        return ((each, ports) for pool, ports in self._pools(scoped) for each in pool.endpoints)

    def _ports(self, key: Key) -> dict[EndpointId, list[frozenset[int]]]:
        """An endpoint has one set of ports for each slice that it is in.

        Once there are more than can be probed, only the pools that already have a probe are read.
        """
        spared = self._in_grace.get(key, {})
        probed = {probe.address for probe in self._by_service.get(key, ())}
        found: dict[EndpointId, list[frozenset[int]]] = {}
        for pool, ports in self._pools(self._view.services.get(key)):
            if not ports or (len(found) > MAX_PORTS and probed.isdisjoint(map(_ADDRESS, pool.endpoints))):
                continue
            for each in pool.endpoints:
                if is_usable(each) or ((each.node, each.address) in spared and not each.terminating):
                    found.setdefault((each.node, each.address), []).append(ports)
        return found

    def _follow(self, key: Key) -> int:
        """Return how many endpoints and ports it went through."""
        found, earlier = self._ports(key), self._by_service.pop(key, set())
        # Existing probes come first, so that a Service that does not fit keeps the same ones.
        wanted = {
            probe
            for probe in earlier
            if any(probe.port in ports for ports in found.get((probe.node, probe.address), ()))
        }
        self.left_out.discard(key)
        every = ((*endpoint, port) for endpoint, sets in found.items() for ports in sets for port in ports)
        for port in islice(every, MAX_PORTS):
            if port not in self.probes and len(self.probes) < MAX_PORTS:
                gone = self._presumed_dead.get(port)
                dead = gone is not None
                self.probes[port] = Probe(*port, answered=bool(gone), dead=dead, inherited=dead)
                self.schedule.add(self.probes[port])
            if port in self.probes:
                wanted.add(self.probes[port])
            else:
                self.left_out.add(key)
        if next(every, None):
            self.left_out.add(key)
        for probe in wanted - earlier:
            self._services[probe] = (*self._services.get(probe, ()), key)
        for probe in earlier - wanted:
            self._release(probe, key)
        if wanted:
            self._by_service[key] = wanted
        self._publish(key)
        return len(found) + len(wanted)

    def _release(self, probe: Probe, key: Key) -> None:
        self._services[probe] = tuple(each for each in self._services[probe] if each != key)
        if not self._services[probe]:
            del self._services[probe], self.probes[probe.node, probe.address, probe.port]
            self.schedule.remove(probe)

    def _publish(self, *keys: Key) -> None:
        news: dict[Origin, dict[Key, ProbeResults]] = {}
        for key in keys:
            probes = self._by_service.get(key, ())
            inherited = any(probe.inherited for probe in probes)
            origin = Origin.EARLIER_AGENT if inherited else Origin.PROBES
            news.setdefault(origin, {})[key] = _results(probes, self._vouched(key))
        for origin, results in news.items():
            self._publisher.update_probes(results, origin)

    def _vouched(self, key: Key) -> frozenset[EndpointId]:
        """Every TCP port must answer. For an endpoint that has none, its node must answer."""
        if not (spared := self._in_grace.get(key)):
            return frozenset()
        return frozenset(
            (each.node, each.address)
            for each, ports in self._watched(self._view.services.get(key))
            if (each.node, each.address) in spared
            and (all(self._alive(each, port) for port in ports) if ports else self._answers(each.node))
        )

    def _alive(self, endpoint: Endpoint, port: int) -> bool:
        probe = self.probes.get((endpoint.node, endpoint.address, port))
        return probe is not None and probe.answered and not probe.dead


def _results(probes: Collection[Probe], vouched: frozenset[EndpointId]) -> ProbeResults:
    """An endpoint with no TCP port left loses UDP too."""
    dead: dict[EndpointId, set[int]] = {}
    for probe in probes:
        if probe.dead:
            dead.setdefault((probe.node, probe.address), set()).add(probe.port)
    alive = {(probe.node, probe.address) for probe in probes if not probe.dead}
    gone = frozenset((probe.node, probe.address) for probe in probes if probe.gone) - alive
    return ProbeResults({endpoint: frozenset(ports) for endpoint, ports in dead.items()}, vouched, gone)
