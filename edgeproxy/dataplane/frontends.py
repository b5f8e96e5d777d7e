"""From a scoped Service to its frontends. No I/O.

A frontend is one way to reach one port of a Service (at its ClusterIP, NodePort, external or load-balancer
address), together with what happens to a new flow there.
"""

import ipaddress
from collections.abc import Iterator, Mapping
from operator import attrgetter

from msgspec import Struct, structs

from edgeproxy.cluster import names
from edgeproxy.cluster.records import Family, Key, Service, ServicePort, family_of
from edgeproxy.dataplane.model import (
    ANY_LOCAL,
    LOCALHOST,
    LOCALHOST_CLIENT,
    LOCALHOST_SERVER,
    Action,
    Balance,
    Frontend,
    Masquerade,
    Target,
    Verdict,
    Vip,
)
from edgeproxy.dataplane.slots import difference
from edgeproxy.dataplane.targets import Locality, PortEndpoints, Selector
from edgeproxy.runtime.config import Config
from edgeproxy.scope.choice import ScopedService
from edgeproxy.scope.dns_addresses import dns_addresses
from edgeproxy.scope.findings import Hops, values_of
from edgeproxy.scope.view import ViewReader

# What one Service may ask for, so that it cannot take the agent's memory. docs/limits.md states them.
MAX_TARGETS = 250_000  # Its frontends, times the endpoints of each.
MAX_EXTERNAL_FRONTENDS = 20_000

_PROTOCOLS = {"TCP": "tcp", "UDP": "udp", "SCTP": "sctp"}  # Unlike `lower`, it makes no new strings.


class NodeSetup(Struct, frozen=True):
    """All that frontends depend on, besides the Service itself."""

    locality: Locality
    enabled: bool = True
    in_group: bool = False
    node_pool: str = ""  # OpenYurt's.
    own_addresses: tuple[str, ...] = ()
    pod_cidrs: tuple[str, ...] = ()
    dns_addresses: tuple[str, ...] = ()
    node_local_only: bool = False
    localhost_node_ports: bool = False
    only_scoped: bool = False
    only_edgemesh_labelled: bool = False
    gateways: Mapping[Key, tuple[str, ...]] = {}


def setup_of(config: Config, view: ViewReader) -> NodeSetup:
    store, found, dns = view.store, view.findings.latest, config.dns
    node, hops = store.own_node, found.hops.value if found.hops else Hops()
    # A command that runs off the node has no findings, and so no hops. It takes every endpoint as reachable.
    unrouted = config.proxy.pod_network == "unrouted" and found.hops is not None
    return NodeSetup(
        Locality(
            config.node_name,
            node.labels.get(names.ZONE, "") if node else "",
            hops=hops.by_node,
            unrouted=unrouted,
            node_addresses=frozenset(hops.rules.peers if hops.rules and unrouted else ()),
            in_clear=hops.in_clear,
            own_addresses=node.addresses if node and hops.in_clear is not None else (),
            far_addresses=hops.encrypted,
        ),
        gateways=values_of(found.gateways),
        enabled=config.proxy.enabled,
        in_group=bool(view.here.group),
        node_pool=node.labels.get(names.OPENYURT_POOL, "") if node else "",
        own_addresses=node.addresses if node else (),
        pod_cidrs=config.proxy.cluster_cidrs or (node.pod_cidrs if node else ()),
        dns_addresses=dns_addresses(store, dns.addresses, dns.kube_dns_takeover) if dns.enabled else (),
        node_local_only=config.policy.node_local_only,
        localhost_node_ports=config.proxy.localhost_node_ports,
        only_scoped=config.proxy.manage == "scoped",
        only_edgemesh_labelled=config.proxy.edgemesh_filter == "only-labelled",
    )


def why_left_alone(scoped: ScopedService, setup: NodeSetup) -> str | None:
    """None if the Service is ours to program."""
    service = scoped.service
    if not setup.enabled:
        return "the agent runs with --no-proxy"
    if not service.cluster_ips or service.type == "ExternalName":
        return "it has no ClusterIP"
    if names.PROXY_NAME in service.labels:
        return f"it has the label {names.PROXY_NAME}"
    if (names.EDGEMESH_PROXY_NAME in service.labels) != setup.only_edgemesh_labelled:
        verb = "lacks" if setup.only_edgemesh_labelled else "has"
        return f"it {verb} the label {names.EDGEMESH_PROXY_NAME}"
    if service.type == "LoadBalancer" and service.annotations.get(names.OPENYURT_DISCARD) == "true":
        return f"it has the annotation {names.OPENYURT_DISCARD}"
    if setup.only_scoped and not scoped.scope.annotated and service.key not in setup.gateways:
        return "no annotation gives it a scope, and the agent runs with --manage scoped"
    return None


def listens_in_pool(service: Service, node_pool: str) -> bool:
    """OpenYurt's list of `POOL`, `-POOL` and `*`. A pool's first mention wins, and any beats `*`."""
    listed = service.annotations.get(names.OPENYURT_LISTEN)
    if listed is None or not node_pool or service.type not in ("NodePort", "LoadBalancer"):
        return True
    entries = [each.strip() for each in listed.split(",")]
    for name in (node_pool, "*"):
        if entry := next((each for each in entries if each.removeprefix("-") == name), None):
            return entry == name
    return False


def target_limit(service: Service, setup: NodeSetup) -> int:
    """How many endpoints each port may have, so that the Service stays within MAX_TARGETS."""
    extra = _external_frontends(service, setup)
    frontends = len(service.cluster_ips) * len(service.ports)
    if extra <= MAX_EXTERNAL_FRONTENDS:  # Otherwise none of those is served.
        frontends += extra
    return max(1, MAX_TARGETS // max(1, frontends))


def why_cut_short(service: Service, setup: NodeSetup, selector: Selector) -> str | None:
    """None if the Service is served in full. Call it after `each_frontend` has run with this selector."""
    if _external_frontends(service, setup) > MAX_EXTERNAL_FRONTENDS:
        return (
            f"its ports at NodePorts and external addresses come to more than {MAX_EXTERNAL_FRONTENDS:,},"
            " so only its ClusterIPs are served"
        )
    if selector.truncated:
        return (
            f"its ports, addresses and endpoints multiply to more than {MAX_TARGETS:,},"
            f" so each port uses only {selector.limit:,} of its endpoints"
        )
    return None


def _external_frontends(service: Service, setup: NodeSetup) -> int:
    addresses = service.external_ips + service.load_balancer_ips + setup.gateways.get(service.key, ())
    has_node_ports = any(map(attrgetter("node_port"), service.ports))
    return (len(addresses) + has_node_ports * len(service.cluster_ips)) * len(service.ports)


def frontends_for(scoped: ScopedService, setup: NodeSetup) -> tuple[Frontend, ...]:
    selector = Selector(setup.locality, target_limit(scoped.service, setup))
    return tuple(each_frontend(scoped, setup, selector))


def each_frontend(scoped: ScopedService, setup: NodeSetup, selector: Selector) -> Iterator[Frontend]:
    """One at a time, so that the caller can pause. If the Service names a VIP twice, the first counts."""
    selector.follow(() if (left_alone := why_left_alone(scoped, setup)) else scoped.pools)
    seen: set[Vip] = set()
    for cluster_ip in () if left_alone else scoped.service.cluster_ips:
        exposure = _exposure(scoped.service, family_of(cluster_ip), setup)
        for port in scoped.service.ports:
            for frontend in _port_frontends(scoped, cluster_ip, port, setup, selector, exposure):
                if frontend.vip not in seen:
                    seen.add(frontend.vip)
                    yield frontend


class _Exposure(Struct, frozen=True):
    """How a Service is reached other than at its ClusterIP, in one family. It is the same for every port."""

    gateways: list[str]
    balanced: list[str]  # Those and the load balancer's addresses: source ranges apply to them.
    external: list[str]
    allowed_sources: tuple[str, ...] | None
    ports: set[tuple[int, str]]  # Each number, with its protocol.


def _exposure(service: Service, family: Family, setup: NodeSetup) -> _Exposure | None:
    if not 0 < _external_frontends(service, setup) <= MAX_EXTERNAL_FRONTENDS:
        return None
    if not listens_in_pool(service, setup.node_pool):
        return None
    gateways = _of_family(setup.gateways.get(service.key, ()), family)
    balanced = gateways + _of_family(service.load_balancer_ips, family)
    allowed = _allowed_sources(service, family, balanced, setup.own_addresses)
    ports = {(each.port, each.protocol) for each in service.ports}
    return _Exposure(gateways, balanced, _of_family(service.external_ips, family), allowed, ports)


def _port_frontends(
    scoped: ScopedService,
    cluster_ip: str,
    port: ServicePort,
    setup: NodeSetup,
    selector: Selector,
    exposure: _Exposure | None,
) -> Iterator[Frontend]:
    service, family, protocol = scoped.service, family_of(cluster_ip), _PROTOCOLS[port.protocol]
    endpoints = PortEndpoints(selector, family, port)
    cluster = endpoints.cluster()
    serving = endpoints.serving() if protocol == "udp" else ()
    gateways = setup.gateways.get(service.key, ())

    def balance(targets: tuple[Target, ...], masquerade: Masquerade) -> Action:
        if targets:
            return Balance(targets, masquerade, service.affinity_seconds)
        # As kube-proxy: if only a Local policy rules the endpoints out, drop, so that the client's retry
        # may reach another node through its load balancer.
        return Verdict.DROP if cluster else Verdict.REFUSE

    def frontend(address: str, number: int, action: Action, outside: Action | None = None) -> Frontend:
        chosen = action.targets if serving and isinstance(action, Balance) else ()
        vip = Vip(family, address, protocol, number)
        return Frontend(
            vip,
            service.key,
            port.name,
            action,
            outside,
            is_cluster_ip=address == cluster_ip,
            is_gateway=address in gateways,
            lingering=tuple(difference(serving, chosen)[0]),
            created=service.created,
        )

    knows_pods = any(family_of(cidr) == family for cidr in setup.pod_cidrs)
    internal = endpoints.local() if service.internal_local else cluster
    # When this node calls a ClusterIP that it holds itself, for DNS, that address is also the source. No
    # other node could reply to it, so such a flow is masqueraded.
    otherwise = Masquerade.FROM_NODE if cluster_ip in setup.dns_addresses else Masquerade.NEVER
    yield frontend(
        cluster_ip, port.port, balance(internal, Masquerade.UNLESS_POD if knows_pods else otherwise)
    )

    if exposure is None:
        return
    inside = balance(cluster, Masquerade.FROM_NODE if service.external_local else Masquerade.ALWAYS)
    outside: Action | None = None
    if setup.node_local_only:
        outside = Verdict.IGNORE
    elif service.external_local:
        outside = balance(endpoints.local(), Masquerade.NEVER)
    if port.node_port:
        yield frontend(ANY_LOCAL, port.node_port, inside, outside)
        # A gateway address serves no NodePort. Refuse it there, or a kube-proxy beside us would serve it.
        if (port.node_port, port.protocol) not in exposure.ports:
            # The refusal claims to be the youngest Service, so that any with this port at that address wins.
            for address in exposure.gateways:
                yield structs.replace(frontend(address, port.node_port, Verdict.REFUSE), created="9999")
    if port.node_port and setup.localhost_node_ports and family == 4:
        onward = Balance((Target(LOCALHOST_SERVER, port.node_port),), Masquerade.NEVER)
        for address, source, action in (
            (LOCALHOST, "127.0.0.0/8", onward if cluster else Verdict.REFUSE),
            (LOCALHOST_SERVER, f"{LOCALHOST_CLIENT}/32", balance(cluster, Masquerade.ALWAYS)),
        ):
            yield structs.replace(frontend(address, port.node_port, action), allowed_sources=(source,))

    # With no endpoint in the group, a load-balancer or external address is often how this node reaches the
    # cloud. That must not depend on our state, so the node's own traffic is left alone.
    remote_only = setup.in_group and not scoped.has_group_endpoint
    for address in exposure.balanced + exposure.external:
        yield structs.replace(
            frontend(address, port.port, inside, outside),
            allowed_sources=exposure.allowed_sources if address in exposure.balanced else None,
            ignores_node=remote_only and address not in gateways,
        )


def _of_family(addresses: tuple[str, ...], family: Family) -> list[str]:
    return [address for address in addresses if family_of(address) == family and _can_be_served(address)]


def _can_be_served(address: str) -> bool:
    """The API refuses these kinds of address as externalIPs, but accepts them in a load balancer's status."""
    parsed = ipaddress.ip_address(address)
    return not (parsed.is_loopback or parsed.is_unspecified or parsed.is_multicast)


def _allowed_sources(
    service: Service, family: Family, balanced: list[str], own_addresses: tuple[str, ...]
) -> tuple[str, ...] | None:
    ranges = {ipaddress.ip_network(cidr) for cidr in service.source_ranges}
    if not ranges or any(each.prefixlen == 0 and each.version == family for each in ranges):
        return None
    ranges = {each for each in ranges if each.version == family}
    if not ranges:
        return None  # As kube-proxy: ranges of one family leave the other open.
    if any(ipaddress.ip_address(own) in each for own in own_addresses for each in ranges):
        # This node is allowed. If it holds the balancer's address, its own calls have that as their source.
        ranges |= {ipaddress.ip_network(address) for address in balanced}
    return tuple(map(str, ipaddress.collapse_addresses(ranges)))  # type: ignore[type-var]
