"""What an API server would have added to the objects in files."""

import hashlib
from collections.abc import Iterator, Mapping
from ipaddress import IPv4Network
from typing import TypeAlias

from msgspec import structs

from edgeproxy.cluster.records import EndpointSlice, Key, Kind, Namespace, Node, Record, Service

Tables: TypeAlias = dict[Kind, dict[Key, Record]]

ASSIGNED = IPv4Network("10.111.0.0/16")  # The last /16 of kubeadm's default Service range.


def add_implied(tables: Tables, unusable: set[tuple[Kind, Key]], node_name: str, before: Tables) -> None:
    """`before` is what is in force now."""
    tables[Node].setdefault(("", node_name), Node(node_name))
    for namespace, _ in tables[Service]:
        if (Namespace, ("", namespace)) not in unusable:  # A broken one may have narrowed the scope.
            tables[Namespace].setdefault(("", namespace), Namespace(namespace))
    _prefer_slices(tables[EndpointSlice])
    _assign_cluster_ips(tables[Service], before[Service])


def _prefer_slices(table: dict[Key, Record]) -> None:
    """A dump of a cluster has each Service's endpoints twice: in slices, and in a legacy Endpoints."""
    slices = [each for each in table.values() if isinstance(each, EndpointSlice)]
    sliced = {each.service_key for each in slices if "/" not in each.name}
    for each in slices:
        if "/" in each.name and each.service_key in sliced:
            del table[each.key]


def _assign_cluster_ips(table: dict[Key, Record], before: Mapping[Key, Record]) -> None:
    services = [each for each in table.values() if isinstance(each, Service)]
    taken = {address for each in services for address in each.cluster_ips}
    wanting = [
        each for each in services if not (each.cluster_ips or each.headless or each.type == "ExternalName")
    ]
    # Those already in force choose first, so that a newcomer whose name hashes alike moves nobody.
    for service in sorted(wanting, key=lambda each: (each.key not in before, each.key)):
        candidates = _candidates(service.key, before.get(service.key))
        if address := next((each for each in candidates if each not in taken), None):
            taken.add(address)
            table[service.key] = structs.replace(service, cluster_ips=(address,))


def _candidates(key: Key, earlier: Record | None) -> Iterator[str]:
    if isinstance(earlier, Service):
        yield from (each for each in earlier.cluster_ips if each.startswith("10.111."))
    start = int.from_bytes(hashlib.sha256("/".join(key).encode()).digest()[:4])
    hosts = ASSIGNED.num_addresses - 2
    for step in range(hosts):
        yield str(ASSIGNED[1 + (start + step) % hosts])
