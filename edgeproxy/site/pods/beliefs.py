"""What this node believes of each member's pods, and of its own that are gone. No I/O.

Theory of operation. Each other member is in one of three states:

    silent    It has never told of a pod, so the cluster's word stands. It may run release 0.1.
    believed  Its last statement corrects the endpoints that the slices listed when that arrived.
    doubted   It may have rebooted since: it was found dead, or this node has rebooted. Its addresses may be
              other pods' by now, so all that were listed at that moment are out of use.

A statement leads to `believed`. The cluster ends any one correction or doubt by changing that endpoint. It
ends them all, and makes the member `silent`, by being within reach for `patience` while the member is not:
by then the kubelet has reported, or the pods have been marked unready.

A pod of this node is *gone* once a sandbox that was seen has ended. A pod that was never seen is not, since
it may have no result file.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import islice

from edgeproxy.cluster.records import Endpoint, EndpointSlice, Key
from edgeproxy.cluster.store import StoreReader
from edgeproxy.scope.findings import GONE, Corrections, Listing, Origin
from edgeproxy.site.pods import judgement, statement
from edgeproxy.site.probes import KnownPods, PodMemory

MAX_GONE = 256  # Of this node's pods. Those that no slice lists are forgotten first.
PATIENCE_SECONDS = 60  # Kubernetes gives a silent node 50 s, and an outage is noticed sooner than that.


class Beliefs:
    def __init__(self, store: StoreReader, routed: bool, patience: float = PATIENCE_SECONDS) -> None:
        self.by_node: dict[str, tuple[Corrections, Origin]] = {}  # The members that are not `silent`.
        self._store, self._routed, self._patience = store, routed, patience
        self._running: Mapping[Key, tuple[str, ...]] = {}
        self._gone: dict[Key, float] = {}  # Since when, oldest first.
        self._own: dict[Listing, str] = {}
        self._cloud_since: float | None = None

    @property
    def own_pods(self) -> dict[Key, tuple[str, ...]]:
        return {**self._running, **dict.fromkeys(self._gone, ())}

    @property
    def has_gone_pods(self) -> bool:
        return bool(self._gone)

    def findings(self) -> dict[str, tuple[Corrections, Origin]]:
        own = {self._store.node_name: (Corrections(self._own), Origin.CNI_RESULTS)}
        return {node: each for node, each in (self.by_node | own).items() if each[0].addresses}

    def recall(self, known: PodMemory, boot: str, now: float) -> None:
        """Start from what an earlier agent knew. Call `follow_own` next."""
        rebooted = known.boot != boot
        self.by_node, self._running = {}, {}
        self._gone = dict.fromkeys((*known.gone, *(known.running if rebooted else ())), now)
        for node, past in known.members.items():
            if rebooted or past.doubted:
                self._doubt(node, Origin.OWN_BOOT if rebooted else Origin.EARLIER_AGENT)
            else:
                listed = judgement.listings_on(self._store, node) if past.corrections else ()
                kept = {listing: address for listing, address in past.corrections if listing in listed}
                self.by_node[node] = Corrections(kept), Origin.EARLIER_AGENT

    def memory(self, boot: str) -> PodMemory:
        members = {
            node: KnownPods(each.doubted, () if each.doubted else tuple(sorted(each.addresses.items())))
            for node, (each, _) in self.by_node.items()
        }
        running = sorted(islice(self._running, statement.MAX_PODS))
        return PodMemory(boot, tuple(running), tuple(self._gone), members)

    def follow_members(self, members: Collection[str]) -> None:
        self.by_node = {node: each for node, each in self.by_node.items() if node in members}

    def follow_own(self, running: Mapping[Key, tuple[str, ...]], now: float) -> None:
        """Call it when the result files have changed, or this node's endpoints."""
        gone = self._gone | dict.fromkeys(self._running, now)
        self._running, self._gone = running, {pod: at for pod, at in gone.items() if pod not in running}
        listings = judgement.listings_on(self._store, self._store.node_name) if self._gone else ()
        if (excess := len(self._gone) - MAX_GONE) > 0:
            listed = {each[:2] for each in listings}
            for pod in sorted(self._gone, key=listed.__contains__)[:excess]:
                del self._gone[pod]
        self._own = {each: GONE for each in listings if (each.namespace, each.pod) in self._gone}

    def hear(self, node: str, said: bytes) -> bool:
        """Return whether the statement corrects anything."""
        if not said:
            self.by_node.pop(node, None)
            return False
        found = judgement.corrections(self._store, node, statement.unpack(said), self._routed)
        self.by_node[node] = Corrections(found), Origin.MEMBER
        return bool(found)

    def found_dead(self, node: str) -> None:
        if node in self.by_node and not self.by_node[node][0].doubted:
            self._doubt(node, Origin.PROBES)

    def follow_slice(self, old: EndpointSlice | None, new: EndpointSlice | None) -> dict[str, list[Listing]]:
        """Yield to what the cluster has changed. Return what it newly lists, for each node it touched."""
        touched: dict[str, list[Listing]] = {}
        before, after = dict(self._relevant(old)), dict(self._relevant(new))
        for (node, listing), endpoint in after.items():
            earlier = before.get((node, listing))
            if earlier is None:
                touched.setdefault(node, []).append(listing)
            elif endpoint.ready and not earlier.ready:  # So its kubelet has seen it at that address.
                touched.setdefault(node, []).append(listing)
                if node in self.by_node and self.by_node[node][0].doubted:
                    self._withdraw(node, {listing})
        removed: dict[str, set[Listing]] = {}
        for node, listing in before.keys() - after.keys():
            removed.setdefault(node, set()).add(listing)
        for node, listings in removed.items():
            touched.setdefault(node, [])
            if node in self.by_node and not listings.isdisjoint(self.by_node[node][0].addresses):
                self._withdraw(node, listings - judgement.listings_on(self._store, node))
        return touched

    def follow_cloud(self, connected: bool, unanswered: Mapping[str, float], now: float) -> list[str]:
        """Give up what the cluster has had time to speak on. Return the members that are `silent` now."""
        if not connected:
            self._cloud_since = None
            return []
        if self._cloud_since is None:
            self._cloud_since = now
        if self._cloud_since > (limit := now - self._patience):
            return []
        if expired := [pod for pod, at in self._gone.items() if at <= limit]:
            for pod in expired:
                del self._gone[pod]
            self.follow_own(self._running, now)
        silent = [node for node, at in unanswered.items() if at <= limit and node in self.by_node]
        for node in silent:
            del self.by_node[node]
        return silent

    def _doubt(self, node: str, origin: Origin) -> None:
        everything = dict.fromkeys(judgement.listings_on(self._store, node), GONE)
        self.by_node[node] = Corrections(everything, doubted=True), origin

    def _withdraw(self, node: str, listings: set[Listing]) -> None:
        if node in self.by_node:
            held, origin = self.by_node[node]
            if not listings.isdisjoint(held.addresses):
                kept = {each: address for each, address in held.addresses.items() if each not in listings}
                self.by_node[node] = Corrections(kept, held.doubted), origin

    def _relevant(self, owner: EndpointSlice | None) -> Iterator[tuple[tuple[str, Listing], Endpoint]]:
        own = self._store.node_name if self._gone else None
        for each in owner.endpoints if owner else ():
            if owner and each.pod and (each.node in self.by_node or each.node == own):
                yield (each.node, Listing(owner.namespace, each.pod, each.address)), each
