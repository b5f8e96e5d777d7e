"""Which endpoints of one Service each group can need. Work follows the change.

Every tier is exact, but for `cluster` behind another tier, which is a sample (`sample.py`). An exact tier is
made of cells: the endpoints of one group, or of the nodes with one label.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple, TypeAlias

from edgeproxy.cluster.records import Endpoint, EndpointSlice, Namespace, Service
from edgeproxy.hub.plan.sample import Ring
from edgeproxy.scope.choice import is_draining
from edgeproxy.scope.coverage import Coverage, labels_read
from edgeproxy.scope.policy import Policy, scope_of
from edgeproxy.scope.tiers import CLUSTER, GROUP, Place, Reach, format_tiers, group_of
from edgeproxy.sources.group_slices import Shape

MAX_NODES, MAX_ENDPOINTS = 500, 500  # Of one group slice.
MAX_TOTAL = 50_000  # The endpoints in all group slices of one Service, without the samples.

Entry: TypeAlias = tuple[Shape, Endpoint]
_Cell: TypeAlias = str  # A group's name, or a label as KEY=VALUE.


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


class Plan:
    """It holds while the Service, its Namespace and the fleet stay as they are. The slices may change."""

    def __init__(self, service: Service, namespace: Namespace, fleet: Fleet) -> None:
        self._fleet = fleet
        self._scopes = {each: _Scope(service, namespace, fleet.policy, each) for each in (True, False)}
        self._slices: dict[str, EndpointSlice] = {}
        self._copies: Counter[Entry] = Counter()  # An endpoint that moves is in two slices for a moment.
        self._cells: dict[_Cell, list[Entry]] = defaultdict(list)
        self._rings: dict[object, tuple[Ring[Entry], Ring[Entry]]] = {}  # Ready and draining, by the ports.
        self._hinted, self._verdicts = 0, (False, False)
        self._needs: dict[str, tuple[Coverage, tuple[_Cell, ...]]] = {}
        self._readers: dict[_Cell, list[str]] = defaultdict(list)
        self._sizes: dict[str, int] = {}
        for group, members in fleet.members.items():
            scope = self._scopes[bool(group)]
            read = (labels_read(scope.label_tiers, place) for place in members if scope.label_tiers)
            labels = tuple(sorted(set(chain(*read))))
            cells = tuple(dict.fromkeys(chain([group] * scope.has_own, scope.groups, labels)))
            nodes = fleet.names[group] if scope.has_own else None
            self._needs[group] = Coverage(service.uid, scope.text, nodes, labels), cells
            for cell in cells:
                self._readers[cell].append(group)
        self._dirty = set(self._needs)

    def follow(self, slices: Iterable[EndpointSlice]) -> dict[str, Share]:
        """Takes all of the Service's slices. Returns the shares that may have changed since the last call."""
        before, self._slices = self._slices, {each.name: each for each in slices}
        steps: Counter[Entry] = Counter()
        for name in before.keys() | self._slices.keys():
            if (old := before.get(name)) is not (new := self._slices.get(name)):
                steps.update(_entries(new))
                steps.subtract(_entries(old))
        for entry, step in steps.items():
            if step:
                self._count(entry, step)
        for group in self._dirty:
            size = sum(len(self._cells.get(cell, ())) for cell in self._needs[group][1])
            self._sizes[group] = size if size <= MAX_ENDPOINTS else 0
        verdicts = bool(self._hinted), sum(self._sizes.values()) > MAX_TOTAL
        dirty = self._dirty if verdicts == self._verdicts else self._needs
        self._dirty, self._verdicts = set(), verdicts
        return {group: self._share(group) for group in dirty}

    def _count(self, entry: Entry, step: int) -> None:
        is_new = entry not in self._copies
        self._copies[entry] += step
        if not self._copies[entry]:
            del self._copies[entry]
        elif not is_new:
            return
        (family, ports, slice_group), endpoint = entry
        self._hinted += (1 if is_new else -1) * bool(endpoint.zone_hints or endpoint.node_hints)
        place = self._fleet.places.get(endpoint.node)
        group = place.group if place else "" if endpoint.node else slice_group
        labels = labels_read(self._scopes[True].label_tiers, place) if place else ()
        for cell in dict.fromkeys(chain([group] if place or group else (), labels)):
            if cell in self._readers:
                (self._cells[cell].append if is_new else self._cells[cell].remove)(entry)
                self._dirty.update(self._readers[cell])
        if self._scopes[True].falls_back and (endpoint.ready or is_draining(endpoint)):
            if (family, ports) not in self._rings:
                self._rings[family, ports] = Ring(), Ring()
                self._dirty.update(self._needs)
            rings = self._rings[family, ports]
            change = rings[not endpoint.ready].add if is_new else rings[not endpoint.ready].remove
            self._dirty.update(change(group or endpoint.node, endpoint.address, entry))
            if not any(rings):
                del self._rings[family, ports]

    def _share(self, group: str) -> Share:
        (coverage, cells), scope = self._needs[group], self._scopes[bool(group)]
        has_hints, too_many = self._verdicts
        held = [self._cells.get(cell, ()) for cell in cells]
        if scope.is_cluster or (scope.falls_back and has_hints):
            why = "the scope needs every endpoint"
        elif too_many or sum(map(len, held)) > MAX_ENDPOINTS or len(coverage.nodes or ()) > MAX_NODES:
            why = "it would be too large"
        else:
            near = dict.fromkeys(chain(*held))
            samples = (
                ready.sample(group, near) or draining.sample(group, near)
                for ready, draining in self._rings.values()
            )
            return Share(coverage, tuple(chain(near, *samples)))
        return Share(Coverage(coverage.service_uid, coverage.scope), why_whole=why)


def _entries(owner: EndpointSlice | None) -> list[Entry]:
    if owner is None:
        return []
    shape = owner.family, owner.ports, owner.group
    return [(shape, each) for each in owner.endpoints]
