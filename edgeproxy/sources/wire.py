"""The fields that are read of each kind, as JSON spells them. The decoder skips the rest without a copy."""

from msgspec import Struct, field


class _Wire(Struct, rename="camel", gc=False):
    pass


class Identity(_Wire):
    name: str | None = None
    namespace: str | None = None
    uid: str | None = None
    resource_version: str | None = None


class Metadata(Identity):
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    labels: dict[str, str | None] | None = None
    annotations: dict[str, str | None] | None = None


class Identified(_Wire):
    """What can still be read of most objects that are otherwise unreadable."""

    metadata: Identity = field(default_factory=Identity)


class Object(_Wire):
    metadata: Metadata


class Port(_Wire):
    name: str | None = None
    protocol: str | None = None
    port: int | None = None
    node_port: int | None = None


class ClientIp(_Wire):
    timeout_seconds: int | None = None


class AffinityConfig(_Wire):
    client_ip: ClientIp | None = field(default=None, name="clientIP")


class ServiceSpec(_Wire):
    type: str | None = None
    cluster_ip: str | None = field(default=None, name="clusterIP")
    cluster_ips: list[str] | None = field(default=None, name="clusterIPs")
    ports: list[Port] | None = None
    external_name: str | None = None
    external_ips: list[str] | None = field(default=None, name="externalIPs")
    load_balancer_class: str | None = None
    load_balancer_source_ranges: list[str] | None = None
    internal_traffic_policy: str | None = None
    external_traffic_policy: str | None = None
    health_check_node_port: int | None = None
    session_affinity: str | None = None
    session_affinity_config: AffinityConfig | None = None
    publish_not_ready_addresses: bool | None = None
    traffic_distribution: str | None = None


class Ingress(_Wire):
    ip: str | None = None
    ip_mode: str | None = None


class LoadBalancer(_Wire):
    ingress: list[Ingress] | None = None


class ServiceStatus(_Wire):
    load_balancer: LoadBalancer | None = None


class Service(Object):
    spec: ServiceSpec | None = None
    status: ServiceStatus | None = None


class Conditions(_Wire):
    ready: bool | None = None
    serving: bool | None = None
    terminating: bool | None = None


class Reference(_Wire):
    kind: str | None = None
    name: str | None = None


class Hints(_Wire):
    for_zones: list[Reference] | None = None
    for_nodes: list[Reference] | None = None


class Target(_Wire):
    hostname: str | None = None
    node_name: str | None = None
    target_ref: Reference | None = None


class Endpoint(Target):
    addresses: list[str] | None = None
    conditions: Conditions | None = None
    hints: Hints | None = None


class EndpointSlice(Object):
    address_type: str | None = None
    ports: list[Port] | None = None
    endpoints: list[Endpoint] | None = None


class LegacyAddress(Target):
    ip: str | None = None


class Subset(_Wire):
    addresses: list[LegacyAddress] | None = None
    not_ready_addresses: list[LegacyAddress] | None = None
    ports: list[Port] | None = None


class Endpoints(Object):
    subsets: list[Subset] | None = None


class Taint(_Wire):
    key: str | None = None


class NodeSpec(_Wire):
    pod_cidr: str | None = field(default=None, name="podCIDR")
    pod_cidrs: list[str] | None = field(default=None, name="podCIDRs")
    taints: list[Taint] | None = None


class NodeAddress(_Wire):
    type: str | None = None
    address: str | None = None


class NodeStatus(_Wire):
    addresses: list[NodeAddress] | None = None


class Node(Object):
    spec: NodeSpec | None = None
    status: NodeStatus | None = None
