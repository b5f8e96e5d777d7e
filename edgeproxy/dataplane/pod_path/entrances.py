"""Where pods' packets enter this node. No I/O."""

from collections.abc import Collection, Iterator
from ipaddress import ip_address, ip_interface, ip_network
from typing import NamedTuple, TypeAlias

from edgeproxy.cluster.records import FAMILIES, Family, family_of
from edgeproxy.dataplane.model import DNS_LINK, Vip
from edgeproxy.host.facts import HostFacts, Link, is_plain_name

_CANDIDATES = 64  # Addresses at the top of a subnet, of which one will be free.


class Entrance(NamedTuple):
    """A link to pods, in one family."""

    link: str
    family: Family
    link_index: int
    mac: bytes
    sources: tuple[str, ...]  # Addresses that a pod there might have. Firewalls would drop any other.
    routed: bool  # The link leads to one pod, whose address is the only source. Otherwise it is a subnet's.
    in_pod_range: bool  # If not, it may be a bridge of Docker's or LXD's, with no pods.


Path: TypeAlias = tuple[Entrance, Vip]  # From a pod on that link, to that address and port.


def entrances(facts: HostFacts, outside: Collection[str], pod_cidrs: Collection[str]) -> list[Entrance]:
    inside = (
        link
        for link in facts.links
        if link.carrier and len(link.mac) == 6 and is_plain_name(link.name)
        if link.name not in (*outside, "lo", DNS_LINK)
    )
    ranges, own = [ip_network(cidr) for cidr in pod_cidrs], facts.addresses

    def in_pod_range(address: str) -> bool:
        return any(ip_address(address) in each for each in ranges)

    found = []
    for link in inside:
        for family in FAMILIES:
            options = [
                Entrance(link.name, family, link.index, link.mac, sources, routed, in_pod_range(sources[0]))
                for sources, routed in _sources(link, family, own)
                if sources
            ]
            found += sorted(options, key=lambda each: not each.in_pod_range)[:1]
    return found


def _sources(link: Link, family: Family, own: Collection[str]) -> Iterator[tuple[tuple[str, ...], bool]]:
    for address in link.host_routes:
        if family_of(address) == family and address not in own:
            yield (address,), True
    for subnet in (ip_interface(prefix).network for prefix in link.prefixes):
        if subnet.version == family and not subnet.is_link_local:
            # Pods get their addresses from the bottom up, so those at the top are likely free.
            top = (str(subnet[-down]) for down in range(2, min(2 + _CANDIDATES, subnet.num_addresses)))
            yield tuple(each for each in top if each not in own), False
