"""Keeps the DNS addresses on this node."""

from collections.abc import Collection

from edgeproxy.dataplane.model import DNS_LINK
from edgeproxy.host import links
from edgeproxy.host.facts import HostFacts
from edgeproxy.runtime.tasks import in_thread


def held_addresses(facts: HostFacts) -> tuple[str, ...]:
    link = facts.link(DNS_LINK)
    return tuple(address for address in link.addresses if not address.startswith("fe80:")) if link else ()


async def add(wanted: Collection[str], facts: HostFacts) -> None:
    """An address that another link has is added all the same: that link may be EdgeMesh's, and go."""
    link = facts.link(DNS_LINK)
    if set(wanted) - set(held_addresses(facts)) or (wanted and link and not link.up):
        await in_thread(links.hold_addresses, DNS_LINK, wanted, ())


async def remove_others(wanted: Collection[str], facts: HostFacts) -> None:
    if others := set(held_addresses(facts)) - set(wanted):
        await in_thread(links.hold_addresses, DNS_LINK, (), others)
