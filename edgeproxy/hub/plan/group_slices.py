"""Which endpoints of one Service each group can need.

Every tier is exact, but for `cluster` behind another tier. That is a sample, by consistent hashing: sites lie
on a ring, and a group takes an endpoint from each of the next few that have one. So a change at one site
reaches only a few other groups, and the same cluster always gives the same sample.
"""

import hashlib
from bisect import bisect
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice, zip_longest
from typing import NamedTuple, TypeAlias, TypeVar

from edgeproxy.cluster.records import Endpoint, EndpointSlice, Namespace, Service
from edgeproxy.scope.choice import is_draining
from edgeproxy.scope.coverage import Coverage, labels_read
from edgeproxy.scope.policy import Policy, scope_of
from edgeproxy.scope.tiers import CLUSTER, GROUP, Place, Reach, Tier, format_tiers, group_of
from edgeproxy.sources.group_slices import Shape

SAMPLE = 3  # For each family and set of ports.
MAX_NODES, MAX_ENDPOINTS = 500, 500  # Of one group slice.
MAX_TOTAL = 50_000  # The endpoints in all group slices of one Service, without the samples.

Entry: TypeAlias = tuple[Shape, Endpoint]
_T = TypeVar("_T")


class Share(NamedTuple):
    """What one group gets."""

    coverage: Coverage
    entries: tuple[Entry, ...] = ()
    why_whole: str = ""  # Why it must read the originals instead.


class Fleet:
    def __init__(self, labels_by_node: dict[str, dict[str, str]], policy: Policy) -> None:
        self.policy = policy
        self.places = {
            name: Place(name, group_of(labels, policy.group_labels), labels)
            for name, labels in sorted(labels_by_node.items())
        }
        self.members: dict[str, list[Place]] = {"": []}  # "": the nodes in no group.
        for place in self.places.values():
            self.members.setdefault(place.group, []).append(place)
        self.names = {group: tuple(each.node for each in places) for group, places in self.members.items()}


def shares(
    service: Service, namespace: Namespace, slices: Iterable[EndpointSlice], fleet: Fleet
) -> dict[str, Share]:
    """By group."""
    scopes = {each: _Scope(service, namespace, fleet.policy, each) for each in (True, False)}
    index = _Index(slices, fleet, scopes[True].tiers)
    coverages, cells = {}, {}
    for group, members in fleet.members.items():
        scope = scopes[bool(group)]
        labels = sorted(
            {text for each in scope.label_tiers for p in members for text in labels_read([each], p)}
        )
        nodes = fleet.names[group] if scope.has_own else None
        coverages[group] = Coverage(service.uid, scope.text, nodes, tuple(labels))
        groups = dict.fromkeys([group] * scope.has_own + scope.groups)
        cells[group] = [index.by_group.get(each, ()) for each in groups]
        cells[group] += [index.by_label.get(each, ()) for each in labels]
    sizes = {group: sum(map(len, each)) for group, each in cells.items()}
    too_many = sum(size for size in sizes.values() if size <= MAX_ENDPOINTS) > MAX_TOTAL
    found = {}
    for group, coverage in coverages.items():
        scope = scopes[bool(group)]
        if scope.is_cluster or (scope.falls_back and index.has_hints):
            why = "the scope needs every endpoint"
        elif too_many or sizes[group] > MAX_ENDPOINTS or len(coverage.nodes or ()) > MAX_NODES:
            why = "it would be too large"
        else:
            near = dict.fromkeys(chain(*cells[group]))
            chosen = chain(near, index.sample(group, near) if scope.falls_back else ())
            found[group] = Share(coverage, tuple(map(index.entries.__getitem__, chosen)))
            continue
        found[group] = Share(Coverage(service.uid, scope.text), why_whole=why)
    return found


class _Scope:
    """A Service's scope, for the nodes that are in a group or for those that are not."""

    def __init__(self, service: Service, namespace: Namespace, policy: Policy, in_group: bool) -> None:
        self.tiers = scope_of(service, namespace, policy, in_group).tiers
        self.text, self.falls_back = format_tiers(self.tiers), CLUSTER in self.tiers
        near = self.tiers[: self.tiers.index(CLUSTER)] if self.falls_back else self.tiers
        self.is_cluster = self.falls_back and not any(in_group or tier != GROUP for tier in near)
        # A node must also know those of its own endpoints that others may send to.
        self.has_own = in_group or any(tier.reach is not Reach.GROUP for tier in self.tiers)
        self.groups = [name for tier in near if tier.reach is Reach.GROUP for name in tier.names]
        self.label_tiers = [tier for tier in self.tiers if tier.reach is Reach.LABEL]


class _Index:
    """One Service's endpoints. An endpoint is known by its number in `entries`."""

    def __init__(self, slices: Iterable[EndpointSlice], fleet: Fleet, tiers: Sequence[Tier]) -> None:
        self.entries: list[Entry] = []
        self.by_group: dict[str, list[int]] = defaultdict(list)
        self.by_label: dict[str, list[int]] = defaultdict(list)
        self.has_hints = False
        label_tiers = [tier for tier in tiers if tier.reach is Reach.LABEL]
        by_ports: dict[object, tuple[dict[str, list[int]], dict[str, list[int]]]] = {}
        for owner in sorted(slices, key=lambda each: each.name):
            shape = owner.family, owner.ports, owner.group
            ready, draining = by_ports.setdefault(shape[:2], (defaultdict(list), defaultdict(list)))
            for number, endpoint in enumerate(owner.endpoints, len(self.entries)):
                self.entries.append((shape, endpoint))
                self.has_hints |= bool(endpoint.zone_hints or endpoint.node_hints)
                place = fleet.places.get(endpoint.node)
                group = place.group if place else "" if endpoint.node else owner.group
                if place or group:
                    self.by_group[group].append(number)
                for label in labels_read(label_tiers, place) if place and label_tiers else ():
                    self.by_label[label].append(number)
                if endpoint.ready or is_draining(endpoint):
                    (ready if endpoint.ready else draining)[group or endpoint.node].append(number)
        self._rings = [[_Ring(sites, self.entries) for sites in both] for both in by_ports.values()]

    def sample(self, group: str, near: Container[int]) -> Iterator[int]:
        """Ready endpoints that are not `near`, or draining ones if there are none."""
        for ready, draining in self._rings:
            yield from ready.sample(group, near) or draining.sample(group, near)


class _Ring:
    def __init__(self, sites: dict[str, list[int]], entries: Sequence[Entry]) -> None:
        self._sites = sorted(
            (_point(site), site, sorted((_point(entries[each][1].address), each) for each in numbers))
            for site, numbers in sites.items()
        )

    def sample(self, group: str, near: Container[int]) -> list[int]:
        by_site, within = [], _point(f"within {group}")
        for _, _, endpoints in _around(self._sites, bisect(self._sites, (_point(group),))):
            far = (each for _, each in _around(endpoints, bisect(endpoints, (within,))) if each not in near)
            if (first := next(far, None)) is not None:
                by_site.append((first, far))
                if len(by_site) == SAMPLE:
                    return [first for first, _ in by_site]
        turns = zip_longest(*(chain([first], rest) for first, rest in by_site))
        return list(islice((each for turn in turns for each in turn if each is not None), SAMPLE))


def _around(items: Sequence[_T], start: int) -> Iterator[_T]:
    return map(items.__getitem__, range(start - len(items), start))


@lru_cache(maxsize=1 << 16)
def _point(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())
