"""Wire structs to records. Every null and default is settled here.

A function raises ValueError if the object as a whole is unusable, and adds to `skipped` each single entry
that it leaves out. Text that repeats from object to object is interned, and equal port lists are shared.
"""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import lru_cache
from sys import intern
from typing import TypeVar

from edgeproxy.cluster import names
from edgeproxy.cluster.records import (
    FAMILIES,
    PROTOCOLS,
    Endpoint,
    EndpointSlice,
    Family,
    Namespace,
    Node,
    Service,
    ServicePort,
    SlicePort,
    family_of,
)
from edgeproxy.sources import wire
from edgeproxy.sources.addresses import canonical_address, canonical_cidr

_SERVICE_TYPES = ("ClusterIP", "NodePort", "LoadBalancer", "ExternalName")
_DEFAULT_AFFINITY, _MAX_AFFINITY = 10800, 86400  # Seconds, as the API server has them.
_CHANGED_AT = "endpoints.kubernetes.io/last-change-trigger-time"
_AUTOSCALER_TAINT = "ToBeDeletedByClusterAutoscaler"
_NO_CONDITIONS = wire.Conditions()
NOTHING: dict[str, str] = {}  # Shared by every record without labels or annotations. Nobody writes to it.

_T = TypeVar("_T")


@lru_cache(maxsize=1024)
def _first_seen(value: object) -> object:
    return value


def shared(value: tuple[_T, ...]) -> tuple[_T, ...]:
    """An equal tuple that other records already hold, if there is one."""
    return _first_seen(value)  # type: ignore[return-value]


def service(source: wire.Service, skipped: list[str]) -> tuple[Service]:
    meta, spec = source.metadata, source.spec or wire.ServiceSpec()
    kind = _one_of(spec.type, "spec.type", _SERVICE_TYPES)
    written = [
        each for each in spec.cluster_ips or [spec.cluster_ip or ""] if each and kind != "ExternalName"
    ]
    headless = written[:1] == ["None"]
    balancer = source.status.load_balancer if source.status and kind == "LoadBalancer" else None
    ingress = (balancer.ingress if balancer else None) or ()
    ranges = _valid(spec.load_balancer_source_ranges or (), canonical_cidr, "source range", skipped)
    if spec.load_balancer_source_ranges and not ranges:
        # Leaving them all out would admit everyone.
        raise ValueError("no entry of loadBalancerSourceRanges is a CIDR")
    created = _moment(meta.creation_timestamp)
    record = Service(
        namespace=intern(meta.namespace or "default"),
        name=meta.name or "",
        uid=meta.uid or "",
        created=intern(created.isoformat()[:19] + "Z") if created else "",
        type=kind,
        cluster_ips=() if headless else _cluster_ips(written),
        headless=headless,
        ports=shared(tuple(map(_service_port, spec.ports or ()))),
        external_name=spec.external_name or "",
        external_ips=_valid(spec.external_ips or (), canonical_address, "external IP", skipped),
        load_balancer_ips=_valid(
            (each.ip for each in ingress if each.ip_mode != "Proxy"), canonical_address, "ingress IP", skipped
        ),
        load_balancer_class=spec.load_balancer_class or "",
        source_ranges=ranges,
        internal_local=_is_local(spec.internal_traffic_policy, "spec.internalTrafficPolicy"),
        external_local=_is_local(spec.external_traffic_policy, "spec.externalTrafficPolicy"),
        health_check_node_port=_optional_port(spec.health_check_node_port, "healthCheckNodePort"),
        affinity_seconds=_affinity_seconds(spec),
        publish_not_ready=bool(spec.publish_not_ready_addresses),
        traffic_distribution=intern(spec.traffic_distribution or ""),
        labels=_kept(meta.labels, names.SERVICE_LABELS),
        annotations=_kept(meta.annotations, names.SERVICE_ANNOTATIONS),
    )
    return (record,)


def endpoint_slice(source: wire.EndpointSlice, skipped: list[str]) -> tuple[EndpointSlice, ...]:
    if source.address_type == "FQDN":
        return ()
    family: Family = 4
    if source.address_type:
        family = 4 if _one_of(source.address_type, "addressType", ("IPv4", "IPv6")) == "IPv4" else 6
    elif first := next((each.addresses[0] for each in source.endpoints or () if each.addresses), None):
        family = family_of(canonical_address(first) or "")
    endpoints = []
    for each in source.endpoints or ():
        if not each.addresses:
            continue
        address = canonical_address(each.addresses[0])
        if address is None or family_of(address) != family:
            skipped.append(f"endpoint {each.addresses[0][:80]!r} is not an IPv{family} address")
        else:
            endpoints.append(_endpoint(address, each, each.conditions or _NO_CONDITIONS, each.hints))
    meta = source.metadata
    owner = (meta.labels or NOTHING).get(names.SERVICE_NAME) or ""
    return (_slice(meta, meta.name or "", owner, family, _slice_ports(source.ports, skipped), endpoints),)


def legacy_endpoints(source: wire.Endpoints, skipped: list[str]) -> tuple[EndpointSlice, ...]:
    """A slice for each subset and family. The slash keeps their names apart from those of real slices."""
    meta, slices = source.metadata, []
    unready = wire.Conditions(ready=False, serving=False)
    for index, subset in enumerate(source.subsets or ()):
        ports, endpoints = _slice_ports(subset.ports, skipped), []
        for entries, conditions in (
            (subset.addresses, _NO_CONDITIONS),
            (subset.not_ready_addresses, unready),
        ):
            for each in entries or ():
                for address in _valid((each.ip,), canonical_address, "endpoint", skipped):
                    endpoints.append(_endpoint(address, each, conditions, None))
        for family in FAMILIES:
            if members := [each for each in endpoints if family_of(each.address) == family]:
                name = f"{meta.name}/{index}-ipv{family}"
                slices.append(_slice(meta, name, meta.name or "", family, ports, members))
    return tuple(slices)


def node(source: wire.Node, skipped: list[str]) -> tuple[Node]:
    meta, spec = source.metadata, source.spec or wire.NodeSpec()
    listed = (source.status.addresses if source.status else None) or ()
    addresses = (
        each.address for kind in ("InternalIP", "ExternalIP") for each in listed if each.type == kind
    )
    record = Node(
        name=intern(meta.name or ""),
        uid=meta.uid or "",
        labels={intern(key): intern(value or "") for key, value in (meta.labels or NOTHING).items()},
        addresses=_valid(addresses, canonical_address, "address", skipped),
        pod_cidrs=_valid(spec.pod_cidrs or (spec.pod_cidr,), canonical_cidr, "pod CIDR", skipped),
        draining=bool(meta.deletion_timestamp) or any(t.key == _AUTOSCALER_TAINT for t in spec.taints or ()),
        wireguard=(meta.annotations or NOTHING).get(names.WIREGUARD) or "",
        wireguard_accepted=(meta.annotations or NOTHING).get(names.WIREGUARD_ACCEPTED) or "",
    )
    return (record,)


def namespace(source: wire.Object, skipped: list[str]) -> tuple[Namespace]:
    meta = source.metadata
    scope = _kept(meta.annotations, frozenset({names.SCOPE})).get(names.SCOPE)
    return (Namespace(intern(meta.name or ""), meta.uid or "", scope),)


def _slice(
    meta: wire.Metadata,
    name: str,
    owner: str,
    family: Family,
    ports: tuple[SlicePort, ...],
    endpoints: list[Endpoint],
) -> EndpointSlice:
    changed = _moment((meta.annotations or NOTHING).get(_CHANGED_AT))
    return EndpointSlice(
        namespace=intern(meta.namespace or "default"),
        name=name,
        uid=meta.uid or "",
        service=owner,
        family=family,
        ports=ports,
        endpoints=tuple(endpoints),
        group=intern((meta.labels or NOTHING).get(names.SLICE_GROUP) or ""),
        changed_at=changed.timestamp() if changed else 0.0,
    )


def _endpoint(
    address: str, at: wire.Target, conditions: wire.Conditions, hints: wire.Hints | None
) -> Endpoint:
    target = at.target_ref
    return Endpoint(
        address,
        intern(at.node_name or ""),
        conditions.ready is not False,
        conditions.serving is not False,
        conditions.terminating is True,
        at.hostname or "",
        (target.name or "") if target is not None and target.kind == "Pod" else "",
        _hinted(hints.for_zones) if hints else (),
        _hinted(hints.for_nodes) if hints else (),
    )


def _hinted(hints: list[wire.Reference] | None) -> tuple[str, ...]:
    return shared(tuple(each.name for each in hints or () if each.name))


def _slice_ports(ports: list[wire.Port] | None, skipped: list[str]) -> tuple[SlicePort, ...]:
    kept = []
    for each in ports or ():
        try:
            if number := _optional_port(each.port, "port"):
                kept.append(SlicePort(each.name or "", _one_of(each.protocol, "protocol", PROTOCOLS), number))
        except ValueError as error:
            skipped.append(str(error))
    return shared(tuple(kept))


def _service_port(port: wire.Port) -> ServicePort:
    if not (number := _optional_port(port.port, "port")):
        raise ValueError("an entry of spec.ports has no port")
    protocol = _one_of(port.protocol, "protocol", PROTOCOLS)
    return ServicePort(intern(port.name or ""), protocol, number, _optional_port(port.node_port, "nodePort"))


def _optional_port(number: int | None, what: str) -> int:
    if number and not 0 < number < 65536:
        raise ValueError(f"{what} {number} is not from 1 to 65535")
    return number or 0


def _cluster_ips(written: list[str]) -> tuple[str, ...]:
    faults: list[str] = []
    addresses = _valid(written, canonical_address, "clusterIP", faults)
    if len(set(map(family_of, addresses))) < len(addresses):
        faults.append("clusterIPs has two addresses of one family")
    if faults:
        raise ValueError(faults[0])
    return addresses


def _affinity_seconds(spec: wire.ServiceSpec) -> int:
    if _one_of(spec.session_affinity, "spec.sessionAffinity", ("None", "ClientIP")) == "None":
        return 0
    config = spec.session_affinity_config
    seconds = (config.client_ip.timeout_seconds if config and config.client_ip else 0) or _DEFAULT_AFFINITY
    if not 0 < seconds <= _MAX_AFFINITY:
        raise ValueError(f"the affinity's timeoutSeconds {seconds} is not from 1 to {_MAX_AFFINITY}")
    return seconds


def _is_local(policy: str | None, what: str) -> bool:
    return _one_of(policy, what, ("Cluster", "Local")) == "Local"


def _one_of(word: str | None, what: str, allowed: tuple[str, ...]) -> str:
    """The first of `allowed` is the default."""
    if word and word not in allowed:
        raise ValueError(f"{what} {word[:80]!r} is not one of {', '.join(allowed)}")
    return intern(word) if word else allowed[0]


def _valid(
    texts: Iterable[str | None], canonical: Callable[[str], str | None], what: str, skipped: list[str]
) -> tuple[str, ...]:
    kept: dict[str, None] = {}
    for text in filter(None, texts):
        if value := canonical(text):
            kept[value] = None
        else:
            skipped.append(f"{what} {text[:80]!r} is not valid")
    return tuple(kept)


def _kept(entries: dict[str, str | None] | None, wanted: frozenset[str]) -> dict[str, str]:
    if not entries or wanted.isdisjoint(entries):
        return NOTHING
    return {intern(key): value or "" for key, value in entries.items() if key in wanted}


def _moment(text: str | None) -> datetime | None:
    try:
        moment = datetime.fromisoformat(text or "")
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None
