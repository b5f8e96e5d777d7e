"""Keeps the DNS addresses on this node."""

from collections.abc import Collection

from edgeproxy.dataplane.model import DNS_LINK
from edgeproxy.host.facts import HostFacts


def held_addresses(facts: HostFacts) -> tuple[str, ...]:
    link = facts.link(DNS_LINK)
    return tuple(address for address in link.addresses if not address.startswith("fe80:")) if link else ()


def differs(wanted: Collection[str], facts: HostFacts) -> bool:
    link = facts.link(DNS_LINK)
    return set(wanted) != set(held_addresses(facts)) or (link is not None and not link.up)


def hold(wanted: Collection[str], facts: HostFacts) -> None:
    """An address that another link has is added all the same: that link may be EdgeMesh's, and go."""
    from edgeproxy.host import links  # Keeps pyroute2's import off the way to the first rules.

    links.hold_addresses(DNS_LINK, wanted, set(held_addresses(facts)) - set(wanted))
