"""What cloudcore's two filters do to endpoints. No I/O.

One means to point default/kubernetes at MetaServer, on 127.0.0.1. In a list it does so to other slices too,
and keeps only their first endpoint. Legacy Endpoints escape it.

The other takes the endpoints of other groups out of a `range-nodegroup` Service. Its result changes with the
Nodes' labels while the object's version does not. In a list the two run in any order, so it may also take
out the one endpoint that the first has left.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from msgspec import structs

from edgeproxy.cluster import names
from edgeproxy.cluster.records import EndpointSlice, Key, Node, Record, Service
from edgeproxy.cluster.store import Store
from edgeproxy.sources.decode import Item

_LOOPBACK = "127.0.0.1"  # Kubernetes allows no such endpoint.


def is_filtered(service: Record | None) -> bool:
    return (
        isinstance(service, Service) and service.annotations.get(names.KUBEEDGE_TOPOLOGY) == "range-nodegroup"
    )


def filtered_services(store: Store) -> list[Key]:
    return [key for key, service in store.services.items() if is_filtered(service)]


def slice_of(item: Item) -> EndpointSlice | None:
    return item.records[0] if item.records and isinstance(item.records[0], EndpointSlice) else None


def may_be_damaged(listed: Item) -> bool:
    record = slice_of(listed)
    return record is not None and all(each.address == _LOOPBACK for each in record.endpoints)


def joins_our_group(store: Store, nodes: Collection[Node]) -> bool:
    """Whether storing these Nodes would admit endpoints that cloudcore has so far taken out."""
    own = next((node for node in nodes if node.name == store.node_name), store.own_node)
    group = _group(own)
    return any(_group(node) == group != _group(store.node(node.name)) for node in nodes)


def _group(node: Node | None) -> str | None:
    return None if node is None else node.labels.get(names.KUBEEDGE_GROUP, "")


def with_endpoints_of(damaged: Item, legacy: Item | None) -> Item | None:
    """The slice, with the endpoints and ports of its Service's legacy Endpoints, if those fit it."""
    record = slice_of(damaged)
    if record is None or legacy is None or legacy.records is None:
        return None
    if not (legacy.records or record.endpoints or damaged.fault):  # An IPv6 slice has 127.0.0.1 as a fault.
        return damaged
    fits = [
        each for each in legacy.records if isinstance(each, EndpointSlice) and each.family == record.family
    ]
    # The filter leaves the first endpoint's node and pod as they are, so those must match.
    if len(fits) != 1 or not _pods(record) <= _pods(fits[0]):
        return None
    whole = structs.replace(record, ports=fits[0].ports, endpoints=fits[0].endpoints)
    return structs.replace(damaged, records=(whole,), fault="")


def from_legacy(
    keys: Iterable[Key], listed: Mapping[Key, Item], legacy: Mapping[Key, Item]
) -> dict[Key, Item]:
    """Those of the slices that legacy Endpoints can mend. Each must be its Service's only one of a family."""
    siblings = Counter((each.service_key, each.family) for each in map(slice_of, listed.values()) if each)
    found = {}
    for key in keys:
        record = slice_of(listed[key])
        alone = record is not None and siblings[record.service_key, record.family] == 1
        if record and alone and (whole := with_endpoints_of(listed[key], legacy.get(record.service_key))):
            found[key] = whole
    return found


def _pods(record: EndpointSlice) -> set[tuple[str, str]]:
    return {(each.node, each.pod) for each in record.endpoints}
