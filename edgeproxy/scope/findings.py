"""What this node has found out for itself, which the cluster may not know while the uplink is down.

It is one frozen value. `site/` and the CNI results publish it. The view, the data plane and `explain`
read it.
"""

from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar

from msgspec import Struct, structs

from edgeproxy.cluster.records import Endpoint, EndpointSlice, Family, Key, family_of
from edgeproxy.cluster.store import StoreReader

EndpointId: TypeAlias = tuple[str, str]  # (node, address): addresses may repeat from node to node.

_K = TypeVar("_K")
_V = TypeVar("_V")


class Origin(Enum):
    """Each value reads well after "according to"."""

    PROBES = "this node's probes"
    EARLIER_AGENT = "an earlier agent on this node"
    CNI_RESULTS = "the network plugin's result files"
    MEMBER = "the agent on that node"
    OWN_BOOT = "this node's own reboot"
    LAN = "ARP and neighbour discovery on the LAN"
    CONFIG = "the agent's flags"


class Fact(Struct, Generic[_V], frozen=True):
    value: _V
    origin: Origin
    since: float  # On the monotonic clock: when this agent learnt it.


class MemberState(Struct, frozen=True):
    liveness: Literal["alive", "dead", "unknown"]
    relay: str = ""  # The member through which it is reached, if it does not answer directly.
    only_by_pods: bool = False  # Its pods answer, but its Node's address does not.


class ProbeResults(Struct, frozen=True):
    """For one Service."""

    dead_ports: dict[EndpointId, frozenset[int]] = {}  # TCP ports that fail their probes.
    vouched: frozenset[EndpointId] = frozenset()  # In use although the cluster calls them unready.
    gone: frozenset[EndpointId] = frozenset()  # Dead on every port, UDP too.


class Listing(NamedTuple):
    """An endpoint as a slice has it. What is known of it lapses when the cluster changes any of these."""

    namespace: str
    pod: str
    address: str


GONE = ""


class Corrections(Struct, frozen=True):
    """For the endpoints of one node."""

    addresses: Mapping[Listing, str] = {}  # Where each pod is now, or GONE.
    doubted: bool = False  # The node may have rebooted, and they are GONE only until it says more.


class Opening(Struct, frozen=True, gc=False, order=True):
    """A port at which a peer may call one of this node's endpoints."""

    protocol: str  # In lower case.
    address: str
    port: int
    leads_to: str = ""  # The endpoint's real address, if it is another. It does not hold for members.
    only_members: bool = False


class FarRules(Struct, frozen=True):
    """What the packet rules need to know of the hops that WireGuard carries."""

    own: tuple[str, str]  # This node's addresses on those hops: IPv4's, then IPv6's.
    openings: tuple[Opening, ...]  # All that a peer may reach by its hop.
    agent_ports: tuple[int, ...]  # The UDP ports at which it may talk to this agent, inside WireGuard.
    device_ports: tuple[int, ...]  # Those of the WireGuard packets that a rendezvous passes on.
    is_rendezvous: bool
    members: tuple[str, ...] = ()  # The addresses of the peers in this group, who know where its pods are.
    narrow: tuple[tuple[int, int], ...] = ()  # Each hop that carries less than its link, with its MTU.

    def openings_in(self, family: Family) -> list[Opening]:
        return [each for each in self.openings if family_of(each.address) == family]

    def members_in(self, family: Family) -> list[str]:
        return [each for each in self.members if family_of(each) == family]


class HopRules(Struct, frozen=True):
    """What the packet rules need to know of the tunnel. A hop is the way through it to one node."""

    own: tuple[str, str] | None  # This node's tunnel addresses, IPv4's first. None: every hop is encrypted.
    peers: tuple[str, ...]  # Who may send to the tunnel's port.
    ids: tuple[int, ...]  # The hop ids that a flow's mark may carry. Empty only with `far`.
    far: FarRules | None = None  # None: WireGuard is off.


class Hops(Struct, frozen=True):
    by_node: Mapping[str, int] = {}  # The hop that a new flow to each node takes. Other nodes are routed.
    rules: HopRules | None = None  # None: there is no tunnel.
    # Those of `by_node` whose hop WireGuard carries, with their addresses on it: IPv4's, then IPv6's.
    encrypted: Mapping[str, tuple[str, str]] = {}
    # The only nodes to which a flow may go unencrypted. None: WireGuard is off, so that is all of them.
    in_clear: frozenset[str] | None = None


NO_RESULTS = ProbeResults()


class Findings(Struct, frozen=True):
    members: Mapping[str, Fact[MemberState]] = {}  # The other nodes of the group, by name.
    probes: Mapping[Key, Fact[ProbeResults]] = {}  # Only Services that have something to tell.
    pod_addresses: Mapping[Key, Fact[tuple[str, ...]]] = {}  # This node's pods, by (namespace, name).
    corrections: Mapping[str, Fact[Corrections]] = {}  # By node. Of this one, only pods that are gone.
    gateways: Mapping[Key, Fact[tuple[str, ...]]] = {}  # The gateway addresses that each Service has here.
    # None until the hops of an earlier agent are known. Rules written sooner would cut off what those reach.
    hops: Fact[Hops] | None = None

    def is_dead(self, node: str) -> bool:
        return (fact := self.members.get(node)) is not None and fact.value.liveness == "dead"

    def results(self, service: Key) -> ProbeResults:
        return fact.value if (fact := self.probes.get(service)) else NO_RESULTS

    def present_address(self, owner: EndpointSlice, endpoint: Endpoint, own_node: str) -> str:
        """Where the endpoint's pod is, or GONE."""
        if endpoint.node == own_node and endpoint.pod:
            known = self.pod_addresses.get((owner.namespace, endpoint.pod))
            addresses = known.value if known else ()
            if address := next((each for each in addresses if family_of(each) == owner.family), None):
                return address
            if any(endpoint.address in held.value for held in self.pod_addresses.values()):
                return GONE  # It has not started again since a reboot, and another pod has its old address.
        listing = Listing(owner.namespace, endpoint.pod, endpoint.address)
        return self.corrections_on(endpoint.node).get(listing, endpoint.address)

    def corrections_on(self, node: str) -> Mapping[Listing, str]:
        return fact.value.addresses if (fact := self.corrections.get(node)) else {}

    def corrected(self, owner: EndpointSlice, endpoint: Endpoint, own_node: str) -> Endpoint:
        """The endpoint with its pod's present address, and ready if the probes say so."""
        address = self.present_address(owner, endpoint, own_node)
        if address == GONE:
            return structs.replace(endpoint, ready=False, serving=False)
        if address != endpoint.address:
            endpoint = structs.replace(endpoint, address=address)
        vouched = self.results(owner.service_key).vouched
        if vouched and not endpoint.terminating and (endpoint.node, endpoint.address) in vouched:
            endpoint = structs.replace(endpoint, ready=True, serving=True)
        return endpoint

    def failures(self, owner: EndpointSlice, endpoint: Endpoint) -> tuple[bool, frozenset[int]]:
        """Whether the endpoint is dead as a whole, and which of its TCP ports are."""
        results, identity = self.results(owner.service_key), (endpoint.node, endpoint.address)
        if self.is_dead(endpoint.node) or identity in results.gone:
            return True, frozenset()
        dead_ports = results.dead_ports.get(identity, frozenset())
        every_port = all(port.protocol == "TCP" and port.port in dead_ports for port in owner.ports)
        return bool(dead_ports) and every_port, dead_ports


def values_of(facts: Mapping[_K, Fact[_V]]) -> dict[_K, _V]:
    return {key: fact.value for key, fact in facts.items()}


def changed_keys(old: Mapping[_K, Fact[_V]], new: Mapping[_K, Fact[_V]]) -> list[_K]:
    """The publisher keeps an unchanged fact, and an unchanged mapping, as the same object."""
    return [] if old is new else [key for key in old.keys() | new.keys() if old.get(key) is not new.get(key)]


def recorrected(old: Findings, new: Findings, store: StoreReader) -> Iterator[EndpointSlice]:
    """The slices with an endpoint whose correction has changed."""
    for node in changed_keys(old.corrections, new.corrections):
        before, after = old.corrections_on(node), new.corrections_on(node)
        pods = {listing[:2] for listing, _ in before.items() ^ after.items()}
        for owner in map(store.slices.__getitem__, store.slices_on_node(node)):
            if any(each.node == node and (owner.namespace, each.pod) in pods for each in owner.endpoints):
                yield owner


class FindingsReader:
    def __init__(self) -> None:
        self.latest = Findings()
        self.observers: list[Callable[[Findings, Findings], None]] = []  # (old, new). They only mark work.


class Publisher(FindingsReader):
    """Makes each new value. A fact that is stated again keeps its age."""

    def __init__(self, clock: Callable[[], float]) -> None:
        super().__init__()
        self._clock = clock

    def set_members(self, states: Mapping[str, tuple[MemberState, Origin]]) -> None:
        self._replace("members", states)

    def set_pod_addresses(self, addresses: Mapping[Key, tuple[str, ...]]) -> None:
        self._replace("pod_addresses", {key: (each, Origin.CNI_RESULTS) for key, each in addresses.items()})

    def set_corrections(self, by_node: Mapping[str, tuple[Corrections, Origin]]) -> None:
        self._replace("corrections", by_node)

    def set_gateways(self, addresses: Mapping[Key, tuple[str, ...]], origin: Origin) -> None:
        self._replace("gateways", {key: (each, origin) for key, each in addresses.items()})

    def set_hops(self, hops: Hops | None, origin: Origin) -> None:
        fact = hops and self._fact(self.latest.hops, hops, origin)
        if fact is not self.latest.hops:
            self._publish(hops=fact)

    def update_probes(self, results: Mapping[Key, ProbeResults], origin: Origin) -> None:
        """Services that are not named keep their results."""
        old = self.latest.probes
        news = {
            key: None if each == NO_RESULTS else self._fact(old.get(key), each, origin)
            for key, each in results.items()
        }
        if any(fact is not old.get(key) for key, fact in news.items()):
            self._publish(probes={key: fact for key, fact in {**old, **news}.items() if fact})

    def _replace(self, field: str, values: Mapping[_K, tuple[_V, Origin]]) -> None:
        old: Mapping[_K, Fact[_V]] = getattr(self.latest, field)
        new = {key: self._fact(old.get(key), *each) for key, each in values.items()}
        if changed_keys(old, new):
            self._publish(**{field: new})

    def _fact(self, old: Fact[_V] | None, value: _V, origin: Origin) -> Fact[_V]:
        return (
            old if old and (old.value, old.origin) == (value, origin) else Fact(value, origin, self._clock())
        )

    def _publish(self, **changes: object) -> None:
        old, self.latest = self.latest, structs.replace(self.latest, **changes)
        for observer in self.observers:
            observer(old, self.latest)
