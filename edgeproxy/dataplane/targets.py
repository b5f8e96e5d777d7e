"""Kubernetes' own rules for choosing endpoints, applied inside what the scope allows. No I/O."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from msgspec import Struct, structs

from edgeproxy.cluster.records import Endpoint, Family, ServicePort, SlicePort
from edgeproxy.dataplane.model import Target
from edgeproxy.scope.choice import Pool, is_draining, winning_pools

_Candidate: TypeAlias = tuple[Endpoint, int]  # With its port number.


class Locality(Struct, frozen=True):
    """This node, and how it reaches the others."""

    node: str
    zone: str = ""
    hops: Mapping[str, int] = {}
    unrouted: bool = False
    node_addresses: frozenset[str] = frozenset()  # Those of the cluster's nodes, which need no hop.

    def reaches(self, endpoint: Endpoint) -> bool:
        """Where pods are unrouted, another node's pod needs a hop: its address may be a local pod's too."""
        node = endpoint.node
        return node in ("", self.node) or node in self.hops or endpoint.address in self.node_addresses


class PortEndpoints:
    """The endpoints behind one port of a Service, in one family."""

    def __init__(self, pools: Iterable[Pool], family: Family, port: ServicePort, locality: Locality) -> None:
        self._locality = locality
        self._port = port
        self._pools: list[Pool] = []
        self._alive: list[Pool] = []
        for pool in pools:
            if pool.family == family and (found := self._slice_port(pool)):
                if locality.unrouted:
                    pool = structs.replace(pool, endpoints=tuple(filter(locality.reaches, pool.endpoints)))
                self._pools.append(pool)
                if not pool.looks_dead(found):
                    self._alive.append(pool)
        self._winners = winning_pools(self._pools, self._alive)

    def cluster(self) -> tuple[Target, ...]:
        """The winning tier's ready endpoints, narrowed by hints; else its serving, terminating ones."""
        candidates = self._candidates(self._winners)
        ready = self._hinted([each for each in candidates if each[0].ready])
        return self._targets(ready or [each for each in candidates if is_draining(each[0])])

    def local(self) -> tuple[Target, ...]:
        """The same for this node's endpoints of any tier, without hints."""
        for pools in (self._alive, self._pools):
            own = [each for each in self._candidates(pools) if each[0].node == self._locality.node]
            if chosen := [each for each in own if each[0].ready] or [
                each for each in own if is_draining(each[0])
            ]:
                return self._targets(chosen)
        return ()

    def serving(self) -> tuple[Target, ...]:
        """Those that may keep a UDP flow: alive, serving, and no farther away than the winning tier."""
        near = [pool for pool in self._alive if self._winners and pool.tier <= self._winners[0].tier]
        return self._targets([each for each in self._candidates(near) if each[0].serving])

    def _slice_port(self, pool: Pool) -> SlicePort | None:
        return pool.port_named(self._port.name, self._port.protocol)

    def _candidates(self, pools: Sequence[Pool]) -> list[_Candidate]:
        found = [
            (endpoint, port.port)
            for pool in pools
            if (port := self._slice_port(pool))
            for endpoint in pool.endpoints
        ]
        if len({endpoint.address for endpoint, _ in found}) == len(found):
            return found
        # An endpoint that moves is in two slices for a moment. The best copy is written last, and stays.
        locality = self._locality
        found.sort(key=lambda c: (not c[0].terminating, c[0].ready, c[0].serving, c[0].node == locality.node))
        unique = {(each.address, port, locality.unrouted and each.node): (each, port) for each, port in found}
        return list(unique.values())

    def _hinted(self, ready: list[_Candidate]) -> list[_Candidate]:
        """KEP-2433 and KEP-3015: a level of hints counts only if every ready endpoint has it."""
        node, zone = self._locality.node, self._locality.zone
        if all(each.node_hints for each, _ in ready) and (
            ours := [c for c in ready if node in c[0].node_hints]
        ):
            return ours
        if all(each.zone_hints for each, _ in ready) and (
            ours := [c for c in ready if zone in c[0].zone_hints]
        ):
            return ours
        return ready

    def _targets(self, chosen: list[_Candidate]) -> tuple[Target, ...]:
        hops, own = self._locality.hops, ("", self._locality.node)
        return tuple(
            sorted(
                {
                    Target(each.address, port, hops.get(each.node, 0), each.node in own)
                    for each, port in chosen
                }
            )
        )
