"""Kubernetes objects, cut down to what the agent reads.

Sources make these once, on arrival, and settle every null and default there. Whoever holds a record may
rely on this: addresses and CIDRs are valid and canonical, ports are in 1..65535, and a protocol is one of
PROTOCOLS. Names, labels and annotations are unchecked text.

Records hold no resource version, so an update that changes nothing we read compares equal and costs
nothing. They cannot form cycles, so the garbage collector skips them (`gc=False`).
"""

from typing import Literal, TypeAlias

from msgspec import Struct

Family: TypeAlias = Literal[4, 6]
Key: TypeAlias = tuple[str, str]  # (namespace, name); the namespace is "" for Nodes and Namespaces.

FAMILIES: tuple[Family, Family] = (4, 6)
PROTOCOLS = ("TCP", "UDP", "SCTP")


def family_of(address_or_cidr: str) -> Family:
    return 6 if ":" in address_or_cidr else 4


def socket_family(family: Family) -> int:
    return 10 if family == 6 else 2  # Linux's AF_INET6 and AF_INET.


def with_port(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


class ServicePort(Struct, frozen=True, gc=False):
    name: str
    protocol: str
    port: int
    node_port: int = 0  # 0: none.


class Service(Struct, frozen=True, gc=False):
    namespace: str
    name: str
    uid: str = ""
    created: str = ""  # RFC 3339 in UTC, so it sorts as text.
    type: str = "ClusterIP"
    cluster_ips: tuple[str, ...] = ()  # Empty for headless and ExternalName Services.
    headless: bool = False
    ports: tuple[ServicePort, ...] = ()
    external_name: str = ""
    external_ips: tuple[str, ...] = ()
    load_balancer_ips: tuple[str, ...] = ()  # Only those whose ipMode is VIP.
    load_balancer_class: str = ""
    source_ranges: tuple[str, ...] = ()
    internal_local: bool = False  # internalTrafficPolicy: Local
    external_local: bool = False  # externalTrafficPolicy: Local
    health_check_node_port: int = 0
    affinity_seconds: int = 0  # 0: no ClientIP affinity.
    publish_not_ready: bool = False
    traffic_distribution: str = ""
    labels: dict[str, str] = {}  # Only names.SERVICE_LABELS.
    annotations: dict[str, str] = {}  # Only names.SERVICE_ANNOTATIONS.

    @property
    def key(self) -> Key:
        return self.namespace, self.name


class SlicePort(Struct, frozen=True, gc=False):
    name: str
    protocol: str
    port: int


class Endpoint(Struct, frozen=True, gc=False):
    address: str
    node: str = ""  # "": the endpoint has no nodeName.
    ready: bool = True
    serving: bool = True
    terminating: bool = False
    hostname: str = ""
    pod: str = ""  # The name in targetRef, if that is a Pod.
    zone_hints: tuple[str, ...] = ()
    node_hints: tuple[str, ...] = ()


class EndpointSlice(Struct, frozen=True, gc=False):
    namespace: str
    name: str
    uid: str = ""
    service: str = ""  # "": the slice names no Service, and is used for nothing.
    family: Family = 4
    ports: tuple[SlicePort, ...] = ()
    endpoints: tuple[Endpoint, ...] = ()
    group: str = ""  # The group of those endpoints that have no node.
    changed_at: float = 0.0  # When the pod changed that caused this version, as Unix time. 0: unknown.

    @property
    def key(self) -> Key:
        return self.namespace, self.name

    @property
    def service_key(self) -> Key:
        return self.namespace, self.service


class Node(Struct, frozen=True, gc=False):
    name: str
    uid: str = ""
    labels: dict[str, str] = {}
    # The rest is empty for a Node of which only the metadata is watched.
    addresses: tuple[str, ...] = ()  # InternalIPs first, then ExternalIPs.
    pod_cidrs: tuple[str, ...] = ()
    draining: bool = False  # Being deleted, or tainted for removal by the autoscaler.
    wireguard: str = ""  # The annotations names.WIREGUARD and names.WIREGUARD_ACCEPTED.
    wireguard_accepted: str = ""

    @property
    def key(self) -> Key:
        return "", self.name


class Namespace(Struct, frozen=True, gc=False):
    name: str
    uid: str = ""
    scope: str | None = None  # The scope annotation, if it has one.

    @property
    def key(self) -> Key:
        return "", self.name


Record: TypeAlias = Service | EndpointSlice | Node | Namespace
Kind: TypeAlias = type[Record]

KINDS: tuple[Kind, ...] = (Namespace, Node, Service, EndpointSlice)
