"""The scoped view: every Service with the endpoints that this node may use. Packets and DNS both read it."""

from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct

from edgeproxy.cluster.records import Endpoint, EndpointSlice, Key, Namespace, Node, Record, Service
from edgeproxy.cluster.store import StoreReader
from edgeproxy.scope.choice import Pool, ScopedService, is_usable
from edgeproxy.scope.findings import Findings, FindingsReader, ProbeResults, changed_keys, recorrected
from edgeproxy.scope.policy import Policy, scope_of
from edgeproxy.scope.tiers import Place, Tier, admits, group_of

_Failures = tuple[bool, frozenset[int]]
_NONE: _Failures = (False, frozenset())
_ENDPOINTS_PER_SERVICE = 50  # For `refresh`'s limit: this many take about as long as a Service itself does.


class _ScopedSlice(Struct, frozen=True, gc=False):
    tiers: tuple[Tier, ...]
    pools: tuple[Pool, ...]
    has_group_endpoint: bool


class ViewReader:
    """What the parts get. Observers only mark work."""

    def __init__(self, store: StoreReader, policy: Policy, findings: FindingsReader) -> None:
        self.store, self.policy, self.findings = store, policy, findings
        self._services: dict[Key, ScopedService] = {}
        self.services: Mapping[Key, ScopedService] = self._services
        self.complete = False  # Whether it has ever caught up with a synced store.
        # Called with (old, new) when one Service's entry changes.
        self.observers: list[Callable[[ScopedService | None, ScopedService | None], None]] = []
        # Called whenever a refresh leaves nothing dirty: the view is then whole, and may be applied.
        self.on_settled: list[Callable[[], None]] = []
        self._dirty: set[Key] = set(store.services)
        self._places: dict[str, Place] = {}

    @property
    def here(self) -> Place:
        return self.place(self.store.node_name)

    @property
    def settled(self) -> bool:
        return self.complete and not self._dirty

    def place(self, node: str) -> Place:
        return self._places.get(node) or Place(node)

    def place_of_endpoint(self, owner: EndpointSlice, endpoint: Endpoint) -> Place:
        return self.place(endpoint.node) if endpoint.node else Place("", owner.group)

    def tier_of(self, tiers: tuple[Tier, ...], there: Place) -> int | None:
        """The index of the first tier that admits the place."""
        here = self.here
        return next((index for index, tier in enumerate(tiers) if admits(tier, here, there)), None)


class View(ViewReader):
    """Changes of the store and the findings mark Services dirty; `refresh` recomputes those."""

    def __init__(self, store: StoreReader, policy: Policy, findings: FindingsReader) -> None:
        super().__init__(store, policy, findings)
        self.on_dirty: Callable[[], None] = lambda: None
        # The slices of Services that have several, so that a change recomputes only its own. An entry goes
        # when the slice does, or when anything changes about a node that it names.
        self._scoped_slices: dict[Key, _ScopedSlice] = {}
        self._endpoints_read = 0
        self._places.update((node.name, self._place_of(node)) for node in store.nodes.values())
        store.observers.append(self._object_changed)
        store.on_synced.append(lambda: self.on_dirty())
        findings.observers.append(self._findings_changed)

    def refresh(self, limit: int | None = None) -> bool:
        """Recompute up to `limit` dirty Services, or fewer if they are large. Say whether more wait."""
        if not self.store.synced:
            return False
        self._endpoints_read = 0
        for done in range(len(self._dirty)):
            if limit and done + self._endpoints_read // _ENDPOINTS_PER_SERVICE >= limit:
                break
            key = self._dirty.pop()
            old, new = self.services.get(key), self._compute(key)
            if new is None:
                self._services.pop(key, None)
            else:
                self._services[key] = new
            if old != new:
                for observer in self.observers:
                    observer(old, new)
        if self._dirty:
            return True
        self._dirty = set()  # A set never shrinks, and popping from a large, empty one is slow.
        self.complete = True
        for callback in self.on_settled:
            callback()
        return False

    def _findings_changed(self, old: Findings, new: Findings) -> None:
        for node in changed_keys(old.members, new.members):
            if old.is_dead(node) != new.is_dead(node):
                self._mark_node(node)
        for service in changed_keys(old.probes, new.probes):
            slices = {each.key for each in self.store.slices_of(service)}
            for node in _nodes_that_differ(old.results(service), new.results(service)):
                self._forget(slices.intersection(self.store.slices_on_node(node)))
            self._mark((service,))
        for owner in recorrected(old, new, self.store):
            self._forget((owner.key,))
            self._mark((owner.service_key,))
        if old.pod_addresses is not new.pod_addresses:
            self._mark_node(self.store.node_name)

    def _mark_node(self, name: str) -> None:
        self._forget(self.store.slices_on_node(name))
        self._mark(self.store.services_on_node(name))

    def _forget(self, slices: Iterable[Key]) -> None:
        for key in slices:
            self._scoped_slices.pop(key, None)

    def _mark(self, keys: Iterable[Key]) -> None:
        self._dirty.update(keys)
        self.on_dirty()

    def _object_changed(self, old: Record | None, new: Record | None) -> None:
        record = new or old
        if isinstance(record, Service):
            self._mark((record.key,))
        elif isinstance(record, EndpointSlice):
            self._forget((record.key,))
            self._mark(each.service_key for each in (old, new) if isinstance(each, EndpointSlice))
        elif isinstance(record, Namespace):
            self._mark(self.store.services_in_namespace(record.name))
        elif isinstance(record, Node):
            self._node_changed(record.name)

    def _node_changed(self, name: str) -> None:
        before, node = self._places.pop(name, None), self.store.node(name)
        if node is not None:
            self._places[name] = self._place_of(node)
        self.on_dirty()  # Parts read the Nodes when the view settles, even if no Service changed.
        if self._places.get(name) == before:
            return
        if name == self.store.node_name:
            self._scoped_slices = {}
            self._mark(self.store.services)
        else:
            self._mark_node(name)

    def _place_of(self, node: Node) -> Place:
        return Place(node.name, group_of(node.labels, self.policy.group_labels), node.labels)

    def _compute(self, key: Key) -> ScopedService | None:
        service, namespace = self.store.services.get(key), self.store.namespace(key[0])
        if service is None or namespace is None:
            return None  # The Namespace may narrow the scope, so a new Service waits for it.
        scope = scope_of(service, namespace, self.policy, bool(self.here.group))
        slices = self.store.slices_of(key)
        parts = [self._scoped_slice(each, scope.tiers, remember=len(slices) > 1) for each in slices]
        pools = tuple(pool for part in parts for pool in part.pools)
        return ScopedService(service, scope, pools, any(part.has_group_endpoint for part in parts))

    def _scoped_slice(self, owner: EndpointSlice, tiers: tuple[Tier, ...], remember: bool) -> _ScopedSlice:
        if (known := self._scoped_slices.get(owner.key)) and known.tiers == tiers:
            return known
        self._endpoints_read += len(owner.endpoints)
        scoped = self._split(owner, tiers)
        if remember:
            self._scoped_slices[owner.key] = scoped
        return scoped

    def _split(self, owner: EndpointSlice, tiers: tuple[Tier, ...]) -> _ScopedSlice:
        found, group = self.findings.latest, self.here.group
        probed, has_group_endpoint = owner.service_key in found.probes, False
        by_node: dict[str, tuple[int | None, bool]] = {}
        pooled: dict[tuple[int, _Failures, bool], list[Endpoint]] = {}
        for endpoint in owner.endpoints:
            if endpoint.node not in by_node:
                there = self.place_of_endpoint(owner, endpoint)
                by_node[endpoint.node] = self.tier_of(tiers, there), bool(group) and there.group == group
            (tier, in_group), failures = by_node[endpoint.node], _NONE
            has_group_endpoint = has_group_endpoint or (in_group and is_usable(endpoint))
            if tier is None:
                continue
            if probed or endpoint.node == self.store.node_name or endpoint.node in found.corrections:
                endpoint = found.corrected(owner, endpoint, self.store.node_name)
            if probed or found.is_dead(endpoint.node):
                failures = found.failures(owner, endpoint)
            pooled.setdefault((tier, failures, in_group), []).append(endpoint)
        pools = (
            Pool(tier, owner.family, owner.ports, tuple(endpoints), *failures, in_group)
            for (tier, failures, in_group), endpoints in pooled.items()
        )
        return _ScopedSlice(tiers, tuple(pools), has_group_endpoint)


def _nodes_that_differ(old: ProbeResults, new: ProbeResults) -> set[str]:
    by_ports = {endpoint for endpoint, _ in old.dead_ports.items() ^ new.dead_ports.items()}
    return {node for node, _ in by_ports | (old.vouched ^ new.vouched) | (old.gone ^ new.gone)}
