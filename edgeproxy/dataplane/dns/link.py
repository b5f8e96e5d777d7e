"""Keeps the DNS addresses on this node.

Calico, flannel and the kubelet may take any link's address for the node's, unless it is link-local. So every
other address is only a `local` route, which delivers just the same and which they do not see.
"""

from collections.abc import Collection

from edgeproxy.cluster.records import family_of
from edgeproxy.dataplane.model import DNS_LINK
from edgeproxy.host import links
from edgeproxy.host.facts import HostFacts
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
    links.hold_addresses(DNS_LINK, addresses, old_addresses)
    # Afterwards, since a link's IPv4 routes go with its last address.
    links.hold_local_routes(DNS_LINK, sorted(routes, key=family_of), old_routes)  # IPv6 may be off.
