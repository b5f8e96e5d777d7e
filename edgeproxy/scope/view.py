"""The scoped view: every Service with the endpoints that this node may use. Packets and DNS both read it."""

from collections.abc import Callable, Iterable, Mapping

from edgeproxy.cluster.records import Endpoint, EndpointSlice, Key, Namespace, Node, Record, Service
from edgeproxy.cluster.store import StoreReader
from edgeproxy.scope.choice import Pool, ScopedService, is_usable
from edgeproxy.scope.findings import Findings, FindingsReader, changed_keys
from edgeproxy.scope.policy import Policy, scope_of
from edgeproxy.scope.tiers import Place, Tier, admits, group_of

_Failures = tuple[bool, frozenset[int]]
_NONE: _Failures = (False, frozenset())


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
        self._places.update((node.name, self._place_of(node)) for node in store.nodes.values())
        store.observers.append(self._object_changed)
        store.on_synced.append(lambda: self.on_dirty())
        findings.observers.append(self._findings_changed)

    def refresh(self, limit: int | None = None) -> bool:
        """Recompute up to `limit` dirty Services, and say whether more wait."""
        if not self.store.synced:
            return False
        for _ in range(min(len(self._dirty), limit or len(self._dirty))):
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
                self._mark(self.store.services_on_node(node))
        if services := changed_keys(old.probes, new.probes):
            self._mark(services)
        if old.pod_addresses is not new.pod_addresses:
            self._mark(self.store.services_on_node(self.store.node_name))

    def _mark(self, keys: Iterable[Key]) -> None:
        self._dirty.update(keys)
        self.on_dirty()

    def _object_changed(self, old: Record | None, new: Record | None) -> None:
        record = new or old
        if isinstance(record, Service):
            self._mark((record.key,))
        elif isinstance(record, EndpointSlice):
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
        if self._places.get(name) != before:
            self._mark(
                self.store.services if name == self.store.node_name else self.store.services_on_node(name)
            )

    def _place_of(self, node: Node) -> Place:
        return Place(node.name, group_of(node.labels, self.policy.group_labels), node.labels)

    def _compute(self, key: Key) -> ScopedService | None:
        service, namespace = self.store.services.get(key), self.store.namespace(key[0])
        if service is None or namespace is None:
            return None  # The Namespace may narrow the scope, so a new Service waits for it.
        group = self.here.group
        scope = scope_of(service, namespace, self.policy, bool(group))
        slices = self.store.slices_of(key)
        pools = tuple(pool for each in slices for pool in self._pools(each, scope.tiers))
        in_group = bool(group) and any(
            self.place_of_endpoint(each, endpoint).group == group and is_usable(endpoint)
            for each in slices
            for endpoint in each.endpoints
        )
        return ScopedService(service, scope, pools, in_group)

    def _pools(self, owner: EndpointSlice, tiers: tuple[Tier, ...]) -> list[Pool]:
        found = self.findings.latest
        probed = owner.service_key in found.probes
        tier_by_node: dict[str, int | None] = {}
        pooled: dict[tuple[int, _Failures], list[Endpoint]] = {}
        for endpoint in owner.endpoints:
            if endpoint.node not in tier_by_node:
                tier_by_node[endpoint.node] = self.tier_of(tiers, self.place_of_endpoint(owner, endpoint))
            tier, failures = tier_by_node[endpoint.node], _NONE
            if tier is None:
                continue
            if probed or endpoint.node == self.store.node_name:
                endpoint = found.corrected(owner, endpoint, self.store.node_name)
            if probed or found.is_dead(endpoint.node):
                failures = found.failures(owner, endpoint)
            pooled.setdefault((tier, failures), []).append(endpoint)
        return [
            Pool(tier, owner.family, owner.ports, tuple(endpoints), *failures)
            for (tier, failures), endpoints in pooled.items()
        ]
