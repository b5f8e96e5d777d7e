"""Which nodes this one calls through WireGuard, and what they may reach here. No I/O.

A Service may have a pod at each of a thousand sites, and a scope that falls back to all of them. So a node
calls only some of a Service's nodes. Each node ranks the others in an order of its own, which is the same for
all Services: the load spreads over the fleet, the choice is stable, and Services share their peers.
"""

import hashlib
from collections.abc import Collection, Iterable
from heapq import nsmallest
from ipaddress import ip_network
from typing import TypeAlias

from msgspec import Struct

from edgeproxy.cluster.records import Family, Key, Node
from edgeproxy.cluster.store import StoreReader
from edgeproxy.dataplane.model import FAR_RANGES
from edgeproxy.scope.choice import Pool, ScopedService, is_usable
from edgeproxy.scope.findings import GONE, Findings, Opening
from edgeproxy.scope.tiers import group_of
from edgeproxy.site import members
from edgeproxy.site.wireguard.identity import Identity

IN_USE = 32  # Nodes for each Service, in the tier that wins.
IN_RESERVE = 3  # In each of its other tiers, so that a failover waits for no key.
MAX_OPENINGS = 4096

_FAR_NETWORKS = {family: ip_network(cidr) for family, cidr in FAR_RANGES.items()}

_Rank: TypeAlias = tuple[int, bytes, str]  # The lowest is the best. It ends with the node's name.


class _FarIdentity(members.Identity, frozen=True, gc=False):
    """Its number is the one that was published with the node's key."""

    def tunnel_address(self, family: Family) -> str:
        return str(_FAR_NETWORKS[family][self.number])


def as_member(identity: Identity) -> members.Member:
    return members.Member(_FarIdentity(identity.node, identity.number), identity.end)


def in_clear(own: Node | None, nodes: Iterable[Node], mode: str, labels: tuple[str, ...]) -> frozenset[str]:
    """The nodes that need no encryption. Those in no group count as one group. An unknown one is in none."""
    if own is None or mode == "all":
        return frozenset()
    group = group_of(own.labels, labels)
    return frozenset(node.name for node in nodes if group_of(node.labels, labels) == group)


class _Ranked(Struct, frozen=True):
    pool: Pool  # It keeps the id in use.
    best: list[_Rank]


class Callees:
    """The far nodes that the Services' rules may send a flow to."""

    def __init__(self, own: str) -> None:
        self._own = own
        self._near: Collection[str] = ()
        self._by_service: dict[Key, frozenset[str]] = {}
        self._ranked: dict[Key, dict[int, _Ranked]] = {}  # Of large Services: a change costs only its slice.

    def set_near(self, names: Collection[str]) -> None:
        """These are never called. Follow it with each Service on a node that has come or gone."""
        self._near, self._ranked = names, {}

    def names(self) -> frozenset[str]:
        return frozenset().union(*self._by_service.values())

    def follow(self, key: Key, scoped: ScopedService | None) -> bool:
        """Return whether the Service's choice has changed."""
        before, known = self._by_service.pop(key, frozenset()), self._ranked.pop(key, {})
        pools = scoped.pools if scoped and _leaves_node(scoped) else ()
        ranked = {id(pool): known.get(id(pool)) or self._rank(pool) for pool in pools}
        alike: dict[tuple[int, Family, object], list[_Rank]] = {}
        for each in ranked.values():
            if each.best:
                alike.setdefault((each.pool.tier, each.pool.family, each.pool.ports), []).extend(each.best)
        if not (scoped and alike):
            return bool(before)
        if sum(len(pool.endpoints) for pool in pools) > IN_USE:
            self._ranked[key] = ranked
        winning = next((pool.tier for pool in scoped.winners()), 0)
        self._by_service[key] = frozenset(
            name
            for (tier, *_), ranks in alike.items()
            for name in _names(ranks)[: IN_USE if tier == winning else IN_RESERVE]
        )
        return self._by_service[key] != before

    def _rank(self, pool: Pool) -> _Ranked:
        """A pod that is still starting counts too, so that its node's key is here before it is ready."""
        states: dict[str, int] = {}
        for each in pool.endpoints:
            if each.node and each.node != self._own and each.node not in self._near:
                state = 0 if each.ready else 1 if is_usable(each) else 2
                states[each.node] = min(state, states.get(each.node, state))
        ranks = ((state, self._hash(node), node) for node, state in states.items())
        return _Ranked(pool, nsmallest(IN_USE, ranks))

    def _hash(self, node: str) -> bytes:
        return hashlib.blake2s(f"{self._own}/{node}".encode(errors="replace"), digest_size=8).digest()


def _names(ranks: list[_Rank]) -> list[str]:
    return list(dict.fromkeys(name for _, _, name in sorted(ranks)))


def _leaves_node(scoped: ScopedService) -> bool:
    """A Local policy holds only at the ClusterIP."""
    service = scoped.service
    return not service.internal_local or service.type != "ClusterIP" or bool(service.external_ips)


def openings(store: StoreReader, found: Findings, own: members.Identity) -> list[Opening]:
    """The ports of this node's endpoints, ready or not: a peer may hear of a change before this node does.

    A headless Service is left out, since no flow to one takes a hop.
    """
    on_host = store.own_node.addresses if store.own_node else ()
    every = set()
    for owner in (store.slices[key] for key in store.slices_on_node(store.node_name)):
        if not ((service := store.services.get(owner.service_key)) and service.cluster_ips):
            continue
        for listed in (each for each in owner.endpoints if each.node == store.node_name):
            present = found.present_address(owner, listed, store.node_name)
            ways = [(listed.address, "", False)]
            if present == GONE:
                ways = []
            elif present != listed.address:  # Until the cluster hears of it, only the group knows.
                ways = [(listed.address, present, False), (present, "", True)]
            elif present in on_host:  # A node at another site may have the same address.
                ways.append((own.tunnel_address(owner.family), present, False))
            every |= {
                Opening(port.protocol.lower(), address, port.port, leads_to, only_members)
                for port in owner.ports
                for address, leads_to, only_members in ways
            }
    return sorted(every)
