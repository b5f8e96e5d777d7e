"""Keeps the DNS addresses on this node.

Calico, flannel and the kubelet may take any link's address for the node's, unless it is link-local. So every
other address is only a `local` route, which delivers just the same and which they do not see.
"""

from collections.abc import Collection
from contextlib import suppress

from edgeproxy.cluster.records import family_of
from edgeproxy.dataplane.model import DNS_LINK
from edgeproxy.host import links
from edgeproxy.host.facts import HostFacts
from edgeproxy.host.netlink import ADDRESS, ROUTE, Netlink
from edgeproxy.runtime.tasks import in_thread


def held_addresses(facts: HostFacts) -> set[str]:
    return set.union(*_held(facts))


async def add(wanted: Collection[str], facts: HostFacts) -> None:
    """An address that another link has is added all the same: that link may be EdgeMesh's, and go."""
    link, (addresses, routes) = facts.link(DNS_LINK), _split(wanted)
    held = _held(facts)
    if addresses - held[0] or routes - held[1] or (wanted and link and not link.up):
        await in_thread(_change, wanted, (), ())


async def remove_others(wanted: Collection[str], facts: HostFacts) -> None:
    addresses, routes = (held - kept for held, kept in zip(_held(facts), _split(wanted), strict=True))
    if addresses or routes:
        await in_thread(_change, wanted, addresses, routes)


def _held(facts: HostFacts) -> tuple[set[str], set[str]]:
    if (link := facts.link(DNS_LINK)) is None:
        return set(), set()
    return {each for each in link.addresses if not each.startswith("fe80:")}, set(link.local_routes)


def _split(wanted: Collection[str]) -> tuple[set[str], set[str]]:
    addresses = {each for each in wanted if each.startswith("169.254.")}
    return addresses, set(wanted) - addresses


def _change(wanted: Collection[str], old_addresses: Collection[str], old_routes: Collection[str]) -> None:
    addresses, routes = _split(wanted)
    link = links.make_link(DNS_LINK)
    with Netlink() as kernel:
        for each in links.read_addresses():
            if each.link == link and each.address in old_addresses:
                kernel.delete(ADDRESS, links.address_body(link, each.address, each.prefix_length))
        for address in addresses:
            kernel.new(ADDRESS, links.address_body(link, address))
        # The routes come afterwards, since a link's IPv4 routes go with its last address.
        for address in old_routes:
            with suppress(ProcessLookupError):  # The kernel's word for a route that has gone.
                kernel.delete(ROUTE, links.local_route_body(link, address))
        for address in sorted(routes, key=family_of):  # IPv4 first: IPv6 may be off.
            kernel.new(ROUTE, links.local_route_body(link, address))
