"""What a node's statement may change about the endpoints that the slices give it. No I/O.

A node speaks only of endpoints that name it and a pod. It can move one within its own pod network, or take
one out. It can add none, and make none ready.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from ipaddress import ip_address, ip_network

from edgeproxy.cluster.records import EndpointSlice, family_of
from edgeproxy.cluster.store import StoreReader
from edgeproxy.scope.findings import GONE, Listing
from edgeproxy.site.ip import packed, unpacked
from edgeproxy.site.pods.statement import Pods, tag_of

# For a pod outside its Node's podCIDR: the prefix that its old and new address must share. By whether pods
# are routed, and by family. An unrouted address means something only on that node, so it can be laxer.
_PREFIXES = {(True, 4): 24, (True, 6): 120, (False, 4): 16, (False, 6): 64}


def listings_on(store: StoreReader, node: str) -> set[Listing]:
    """Not those on the host network, which have no sandbox."""
    known = store.node(node)
    hosts = known.addresses if known else ()
    return {
        Listing(owner.namespace, each.pod, each.address)
        for owner in _slices_on(store, node)
        for each in owner.endpoints
        if each.node == node and each.pod and each.address not in hosts
    }


def disagreements(listings: Iterable[Listing], pods: Pods) -> Iterator[tuple[Listing, str, bool]]:
    """Each with its pod's present address or GONE, and whether another pod has the listed address."""
    in_use = {address for addresses in pods.values() for address in addresses}
    for listing in listings:
        listed, addresses = packed(listing.address), pods.get(tag_of(listing.namespace, listing.pod))
        if present := next((each for each in addresses or () if len(each) == len(listed)), None):
            if present != listed:
                yield listing, unpacked(present), listed in in_use
        elif addresses == () or listed in in_use:
            yield listing, GONE, listed in in_use


def corrections(store: StoreReader, node: str, pods: Pods, routed: bool) -> dict[Listing, str]:
    """An address that is not believed leaves the cluster's in place, unless another pod has that."""
    territory, found = _Territory(store, node, routed), {}
    for listing, address, taken in disagreements(listings_on(store, node), pods):
        if address == GONE or territory.admits(listing.address, address):
            found[listing] = address
        elif taken:
            found[listing] = GONE
    return found


class _Territory:
    """The addresses that one node may claim for its pods."""

    def __init__(self, store: StoreReader, node: str, routed: bool) -> None:
        self._store, self._node, self._routed = store, node, routed

    def admits(self, listed: str, claimed: str) -> bool:
        node, old = self._store.node(self._node), ip_address(listed)
        near = ip_network((listed, _PREFIXES[self._routed, family_of(listed)]), strict=False)
        ranges = (each for each in map(ip_network, node.pod_cidrs if node else ()) if old in each)
        return ip_address(claimed) in next(ranges, near) and claimed not in self._of_others

    @cached_property
    def _of_others(self) -> set[str]:
        """A plugin may ignore podCIDRs, as Calico does, so that two nodes' pods lie side by side."""
        hosts = {address for node in self._store.nodes.values() for address in node.addresses}
        slices = self._store.slices.values() if self._routed else ()
        return hosts | {each.address for one in slices for each in one.endpoints if each.node != self._node}


def _slices_on(store: StoreReader, node: str) -> Iterator[EndpointSlice]:
    return (store.slices[key] for key in store.slices_on_node(node))
