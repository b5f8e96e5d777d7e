"""Kubernetes' own rules for choosing endpoints, applied inside what the scope allows. No I/O.

Whatever takes a look at every endpoint is done pool by pool, and remembered. The view keeps the pools of an
unchanged slice as the same objects, so a change costs work only for its own slice.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import chain, compress, islice
from operator import attrgetter
from typing import TypeAlias

from msgspec import Struct, structs

from edgeproxy.cluster.records import Endpoint, Family, ServicePort, SlicePort, family_of
from edgeproxy.dataplane.model import Target
from edgeproxy.dataplane.slots import is_large
from edgeproxy.scope.choice import Pool, is_draining, winning_pools

_Test: TypeAlias = Callable[[Endpoint], bool]
_is_ready: _Test = attrgetter("ready")
_address: Callable[[Endpoint], str] = attrgetter("address")
_is_serving: _Test = attrgetter("serving")


class Locality(Struct, frozen=True):
    """This node, and how it reaches the others."""

    node: str
    zone: str = ""
    hops: Mapping[str, int] = {}
    unrouted: bool = False
    node_addresses: frozenset[str] = frozenset()  # Those of the cluster's nodes, which need no hop.
    in_clear: frozenset[str] | None = None  # With WireGuard, every other node needs its hop.
    own_addresses: tuple[str, ...] = ()
    far_addresses: Mapping[str, tuple[str, str]] = {}  # Of the nodes whose hops are encrypted.

    def address_of(self, endpoint: Endpoint) -> str:
        """A node at another site may have this one's address, and no route leads away from that."""
        if endpoint.address in self.own_addresses and (far := self.far_addresses.get(endpoint.node)):
            return far[family_of(endpoint.address) == 6]
        return endpoint.address

    def reaches(self, endpoint: Endpoint) -> bool:
        """Where pods are unrouted, another node's pod needs a hop: its address may be a local pod's too."""
        node = endpoint.node
        if node in ("", self.node) or node in self.hops:
            return True
        if self.in_clear is not None and node not in self.in_clear:
            return False
        return not self.unrouted or endpoint.address in self.node_addresses

    def is_ready_here(self, endpoint: Endpoint) -> bool:
        return endpoint.node == self.node and endpoint.ready

    def is_draining_here(self, endpoint: Endpoint) -> bool:
        return endpoint.node == self.node and is_draining(endpoint)

    def is_ready_for_node(self, endpoint: Endpoint) -> bool:
        return endpoint.ready and self.node in endpoint.node_hints

    def is_ready_for_zone(self, endpoint: Endpoint) -> bool:
        return endpoint.ready and self.zone in endpoint.zone_hints


class _PoolMemo:
    """One pool's endpoints that are within reach, and what has been worked out from them."""

    __slots__ = ("_locality", "_passes", "_targets", "destinations", "pool", "ports", "source")

    def __init__(self, pool: Pool, locality: Locality, ports: Mapping[tuple[str, str], SlicePort]) -> None:
        self.source, self.ports, self._locality = pool, ports, locality
        # Two endpoints with the same destination are copies of one.
        self.destinations: list[Hashable] = [each.address for each in pool.endpoints]
        if locality.unrouted or locality.in_clear is not None:
            pool = structs.replace(pool, endpoints=tuple(filter(locality.reaches, pool.endpoints)))
            self.destinations = [*self._as_targets(pool.endpoints, 0)]
        self.pool = pool
        self._passes: dict[_Test, bytes] = {}
        self._targets: dict[tuple[bytes, int], tuple[Target, ...]] = {}

    def passes(self, test: _Test) -> bytes:
        """1 or 0 for each endpoint."""
        if test not in self._passes:
            self._passes[test] = bytes(map(test, self.pool.endpoints))
        return self._passes[test]

    def targets(self, test: _Test, port: int, limit: int) -> tuple[Target, ...]:
        key = self.passes(test), port
        if key not in self._targets:
            chosen = islice(compress(self.pool.endpoints, key[0]), limit)
            self._targets[key] = tuple(sorted(self._as_targets(chosen, port)))
        return self._targets[key]

    def _as_targets(self, endpoints: Iterable[Endpoint], port: int) -> list[Target]:
        hops, own = self._locality.hops, ("", self._locality.node)
        address = self._locality.address_of if self._locality.far_addresses else _address
        return [Target(address(each), port, hops.get(each.node, 0), each.node in own) for each in endpoints]


_Member: TypeAlias = tuple[_PoolMemo, int]  # A pool that serves a Service's port, and at which number.


class Selector:
    """Chooses the targets of one Service, at most `limit` for a port. Keep it for the next change."""

    def __init__(self, locality: Locality, limit: int) -> None:
        self.locality, self.limit = locality, limit
        self.truncated = False  # Whether some port has had more than `limit` since `follow`.
        self.memos: dict[int, _PoolMemo] = {}  # By the id of their source, which they keep alive.

    def follow(self, pools: Iterable[Pool]) -> None:
        known, self.memos, self.truncated = self.memos, {}, False
        by_name: dict[int, dict[tuple[str, str], SlicePort]] = {}  # Many pools have the very same ports.
        for pool in pools:
            if id(pool) not in known and id(pool.ports) not in by_name:
                by_name[id(pool.ports)] = {(each.name, each.protocol): each for each in reversed(pool.ports)}
            self.memos[id(pool)] = known.get(id(pool)) or _PoolMemo(
                pool, self.locality, by_name[id(pool.ports)]
            )


class PortEndpoints:
    """The endpoints behind one port of a Service, in one family."""

    def __init__(self, selector: Selector, family: Family, port: ServicePort) -> None:
        self._selector, self._locality = selector, selector.locality
        self._members: dict[int, _Member] = {}  # By the id of their pool.
        self._pools: list[Pool] = []
        self._alive: list[Pool] = []
        for memo in selector.memos.values():
            # An endpoint that has no encrypted hop yet still wins for its tier: a missing key widens nothing.
            pool = memo.pool if self._locality.in_clear is None else memo.source
            if pool.family == family and (found := memo.ports.get((port.name, port.protocol))):
                self._members[id(pool)] = memo, found.port
                self._pools.append(pool)
                if not pool.looks_dead(found):
                    self._alive.append(pool)
        self._winners = winning_pools(self._pools, self._alive)

    def cluster(self) -> tuple[Target, ...]:
        """The winning tier's ready endpoints, narrowed by hints; else its serving, terminating ones."""
        members = self._without_copies(self._winners)
        # KEP-2433 and KEP-3015: a level of hints counts only if every ready endpoint has it.
        for lacks_hint, is_for_us in (
            (_is_ready_without_node_hint, self._locality.is_ready_for_node),
            (_is_ready_without_zone_hint, self._locality.is_ready_for_zone),
        ):
            all_hinted = not any(1 in memo.passes(lacks_hint) for memo, _ in members)
            if all_hinted and (ours := self._targets(members, is_for_us)):
                return ours
        return self._targets(members, _is_ready) or self._targets(members, is_draining)

    def local(self) -> tuple[Target, ...]:
        """The same for this node's endpoints of any tier, without hints."""
        for members in map(self._without_copies, (self._alive, self._pools)):
            for test in (self._locality.is_ready_here, self._locality.is_draining_here):
                if chosen := self._targets(members, test):
                    return chosen
        return ()

    def serving(self) -> tuple[Target, ...]:
        """Those that may keep a UDP flow: alive, serving, and no farther away than the winning tier."""
        near = [pool for pool in self._alive if self._winners and pool.tier <= self._winners[0].tier]
        return self._targets(self._without_copies(near), _is_serving)

    def _without_copies(self, pools: Sequence[Pool]) -> list[_Member]:
        """An endpoint that moves is in two slices for a moment. Only its best copy counts."""
        by_port: dict[int, list[_PoolMemo]] = defaultdict(list)
        for pool in pools:
            memo, port = self._members[id(pool)]
            by_port[port].append(memo)
        return [(memo, port) for port, memos in by_port.items() for memo in self._merge_copies(memos)]

    def _merge_copies(self, memos: list[_PoolMemo]) -> list[_PoolMemo]:
        """Merge the pools that share a destination into one, which has only the best copy of each."""
        destinations = list(chain.from_iterable(memo.destinations for memo in memos))
        if not (surplus := len(destinations) - len(set(destinations))):
            return memos
        copied = {each for each, count in Counter(destinations).most_common(surplus) if count > 1}
        touched = [memo for memo in memos if not copied.isdisjoint(memo.destinations)]
        copies = [
            each for memo in touched for each in zip(memo.destinations, memo.pool.endpoints, strict=True)
        ]
        node = self._locality.node
        copies.sort(key=lambda c: (not c[1].terminating, c[1].ready, c[1].serving, c[1].node == node))
        best = structs.replace(touched[0].pool, endpoints=tuple(dict(copies).values()))  # The last one stays.
        untouched = [memo for memo in memos if copied.isdisjoint(memo.destinations)]
        return [*untouched, _PoolMemo(best, self._locality, {})]

    def _targets(self, members: list[_Member], test: _Test) -> tuple[Target, ...]:
        limit = self._selector.limit
        by_pool = (memo.targets(test, port, limit + 1) for memo, port in members)  # One more shows an excess.
        if len(members) == 1:
            chosen = next(by_pool)  # Not a copy, so that frontends share it.
        else:
            chosen = tuple(islice(chain.from_iterable(by_pool), limit + 1))
        self._selector.truncated |= len(chosen) > limit
        return chosen[:limit] if len(members) == 1 or is_large(chosen) else tuple(sorted(chosen[:limit]))


def _is_ready_without_node_hint(endpoint: Endpoint) -> bool:
    return endpoint.ready and not endpoint.node_hints


def _is_ready_without_zone_hint(endpoint: Endpoint) -> bool:
    return endpoint.ready and not endpoint.zone_hints
