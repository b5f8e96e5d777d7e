"""Which of this node's links an address belongs on, and whether it can be served there. No I/O."""

from enum import IntFlag
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network

from msgspec import Struct

from edgeproxy.cluster.records import family_of
from edgeproxy.host.facts import HostFacts, Link

NO_LINK = "this node has no link on its LAN"


class Reach(IntFlag):
    """What a member knows of the LAN of one address."""

    OWN_LAN = 1  # It is the LAN of the member's Node address.
    OTHER_LAN = 2
    SERVES = 4  # The member could serve it now.


class Placement(Struct, frozen=True):
    link: Link | None = None  # Where to ask who has the address. None if no link could carry the question.
    known: bool = False  # A subnet or the operator says where its LAN is. Otherwise the link is a guess.
    obstacle: str = ""  # Why this node cannot serve it just now.


def place(address: str, facts: HostFacts, own: Link | None, named: str, was_known: bool) -> Placement:
    """On a link whose subnet has it, or else on the `named` one, or else on the node's `own`.

    `was_known` forbids that last guess: the link of the address's LAN has been here, and is gone.
    """

    def rank(link: Link) -> tuple[bool, bool, int, bool]:
        return link.name == named, facts.has_carrier(link), subnet_length(link, address), link == own

    # The subnet of a VPN, or of Docker's bridge, may cover that of a LAN.
    on_subnet = [link for link in facts.links if link.mac and subnet_length(link, address)]
    on_subnet = [link for link in on_subnet if link.name == named or not _ends_here(link, facts)]
    link = max(on_subnet, key=rank, default=None) or (facts.link(named) if named else None)
    if link:
        return _checked(address, facts, link, known=True)
    guess = _checked(address, facts, own, known=False) if own else Placement(obstacle=NO_LINK)
    if named:
        return Placement(guess.link, obstacle=f"this node lacks the link {named} that --gateway-link names")
    return Placement(guess.link, True, NO_LINK) if was_known else guess


def subnet_length(link: Link, address: str) -> int:
    """The length of the link's longest prefix that has the address, or 0."""
    wanted = ip_address(address)
    return max((each.prefixlen for each in _subnets(link) if wanted in each), default=0)


def reserved_addresses(facts: HostFacts) -> dict[str, str]:
    """Those that no gateway may have, with whose they are.

    The router is known even while it is off, as it may be for minutes after a power cut.
    """
    reserved: dict[str, str] = {}
    for link in facts.links:
        reserved |= dict.fromkeys(link.default_routers, "this node's default router")
        reserved |= dict.fromkeys(_own_addresses(link), "this node's own address")
        for subnet in _subnets(link):
            if subnet.num_addresses > 2:
                ends = (subnet.network_address, subnet.broadcast_address)
                reserved |= {str(each): f"one end of the subnet {subnet}" for each in ends}
    return reserved


def _checked(address: str, facts: HostFacts, link: Link, known: bool) -> Placement:
    family = family_of(address)
    if not link.mac:
        return Placement(None, known, f"{link.name} is not an Ethernet link")
    if not facts.has_carrier(link):
        return Placement(None, known, f"{link.name} has no carrier")
    if family not in map(family_of, _own_addresses(link)):
        # Alone there, it would pass for the node's address. Nor would replies find their way to that LAN.
        return Placement(link, known, f"{link.name} has no IPv{family} address of its own")
    return Placement(link, known)


def _ends_here(link: Link, facts: HostFacts) -> bool:
    """Whether it is a bridge with only containers and virtual machines on it."""
    ports = (port for port in facts.links if port.master == link.index)
    return link.kind == "bridge" and all(port.kind == "tun" or port.name.startswith("veth") for port in ports)


def _own_addresses(link: Link) -> list[str]:
    return [each for each in link.addresses if each not in link.gateway_addresses]


def _subnets(link: Link) -> list[IPv4Network | IPv6Network]:
    networks = (ip_network(each, strict=False) for each in link.prefixes)
    return [each for each in networks if each.num_addresses > 1]
