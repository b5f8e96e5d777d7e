"""A Service as this node sees it, and the rule that picks the winning tier."""

from collections.abc import Sequence
from operator import attrgetter

from msgspec import Struct

from edgeproxy.cluster.records import Endpoint, Family, Service, SlicePort
from edgeproxy.scope.policy import Scope
from edgeproxy.scope.tiers import Tier


class Pool(Struct, frozen=True, gc=False):
    """Endpoints that are treated alike: of one slice, and equal in all the fields below."""

    tier: int  # The first of the scope's tiers that admits them, as an index.
    family: Family
    ports: tuple[SlicePort, ...]
    endpoints: tuple[Endpoint, ...]
    dead: bool = False  # On all ports: their node is dead, or every port fails its probe.
    dead_ports: frozenset[int] = frozenset()  # TCP ports that fail their probes.
    in_group: bool = False  # They are in this node's group.

    def looks_dead(self, port: SlicePort | None = None) -> bool:
        return self.dead or (port is not None and port.protocol == "TCP" and port.port in self.dead_ports)


class ScopedService(Struct, frozen=True, gc=False):
    service: Service
    scope: Scope
    pools: tuple[Pool, ...]  # Every endpoint that some tier admits, and no other.
    has_group_endpoint: bool = False  # Whether this node's group has a usable one, whatever the scope.

    def winners(self) -> list[Pool]:
        """The pools of the winning tier, over all ports and families."""
        return winning_pools(self.pools, [pool for pool in self.pools if not pool.looks_dead()])

    def winning_tier(self) -> Tier | None:
        winners = self.winners()
        return self.scope.tiers[winners[0].tier] if winners else None


def is_draining(endpoint: Endpoint) -> bool:
    return endpoint.serving and endpoint.terminating


def is_usable(endpoint: Endpoint) -> bool:
    return endpoint.ready or is_draining(endpoint)


def winning_pools(pools: Sequence[Pool], alive: Sequence[Pool]) -> list[Pool]:
    """The first tier with a ready endpoint wins, else the first with a serving, terminating one.

    That is tried among the pools that look alive. If none of those can serve, the probes are more likely
    wrong than the whole Service dead, so it is tried again among all pools.
    """
    for candidates in (alive, pools):
        for can_serve in (attrgetter("ready"), is_draining):
            if tiers := [pool.tier for pool in candidates if any(map(can_serve, pool.endpoints))]:
                first = min(tiers)
                return [pool for pool in candidates if pool.tier == first]
    return []
