"""What this node has seen for itself, which the cluster may not know while the uplink is down."""

from typing import TypeAlias

from msgspec import Struct, structs

from edgeproxy.cluster.records import Endpoint, EndpointSlice, Key, family_of

EndpointId: TypeAlias = tuple[str, str]  # (node, address): addresses may repeat from node to node.


class ProbeResults(Struct, frozen=True):
    """For one Service."""

    dead_ports: dict[EndpointId, frozenset[int]] = {}  # TCP ports that fail their probes.
    vouched: frozenset[EndpointId] = frozenset()  # In use although the cluster calls them unready.
    gone: frozenset[EndpointId] = frozenset()  # Dead on every port, UDP too.


_NO_RESULTS = ProbeResults()


class Observations:
    def __init__(self) -> None:
        self.dead_nodes: frozenset[str] = frozenset()
        self.probes: dict[Key, ProbeResults] = {}
        self.pod_addresses: dict[Key, tuple[str, ...]] = {}  # This node's pods, by (namespace, name).

    def corrected(self, owner: EndpointSlice, endpoint: Endpoint, own_node: str) -> Endpoint:
        if endpoint.node == own_node and endpoint.pod:
            known = self.pod_addresses.get((owner.namespace, endpoint.pod), ())
            if address := next((each for each in known if family_of(each) == owner.family), None):
                endpoint = structs.replace(endpoint, address=address)
            elif any(endpoint.address in held for held in self.pod_addresses.values()):
                # Its pod has not come back yet, and another has its old address.
                return structs.replace(endpoint, ready=False, serving=False)
        probes = self.probes.get(owner.service_key)
        if probes and not endpoint.terminating and (endpoint.node, endpoint.address) in probes.vouched:
            endpoint = structs.replace(endpoint, ready=True, serving=True)
        return endpoint

    def health(self, owner: EndpointSlice, endpoint: Endpoint) -> tuple[bool, frozenset[int]]:
        """Whether the endpoint is dead as a whole, and which of its TCP ports are."""
        probes, identity = self.probes.get(owner.service_key, _NO_RESULTS), (endpoint.node, endpoint.address)
        if endpoint.node in self.dead_nodes or identity in probes.gone:
            return True, frozenset()
        dead_ports = probes.dead_ports.get(identity, frozenset())
        every_port = all(port.protocol == "TCP" and port.port in dead_ports for port in owner.ports)
        return bool(dead_ports) and every_port, dead_ports
