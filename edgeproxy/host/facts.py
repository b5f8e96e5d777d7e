"""This machine's links, and which of them lead to its own pods. No I/O."""

import re
from collections.abc import Iterable
from ipaddress import ip_interface, ip_network

from msgspec import Struct

# What network plugins put between a pod and its node.
_POD_LINK_KINDS = ("veth", "netkit")
# The links of a node that is itself a container are veths too, under these names.
_CONTAINER_UPLINK = re.compile(r"(eth|host)\d")
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_.@-]*")


class Link(Struct, frozen=True):
    name: str
    index: int
    kind: str = ""  # "" for a physical link.
    mtu: int = 1500
    up: bool = True
    master: int = 0  # The index of its bridge.
    addresses: tuple[str, ...] = ()
    prefixes: tuple[str, ...] = ()  # The same, as "address/length".
    default_routers: tuple[str, ...] = ()
    carrier: bool = True
    mac: bytes = b""  # Empty unless it is an Ethernet link, as Wi-Fi, bridges, bonds and VLANs are too.
    gateway_addresses: tuple[str, ...] = ()  # Those of `addresses` that this node only holds for its group.
    host_routes: tuple[str, ...] = ()  # Of a pod's link: the single addresses that are routed straight to it.
    local_routes: tuple[str, ...] = ()  # Addresses that a route alone makes this node's.
    peer_is_elsewhere: bool = False  # Of a veth: its other end is in another network namespace.


class HostFacts(Struct, frozen=True):
    links: tuple[Link, ...] = ()

    @property
    def addresses(self) -> frozenset[str]:
        return frozenset(address for link in self.links for address in link.addresses)

    def link(self, name: str) -> Link | None:
        return next((link for link in self.links if link.name == name), None)

    def has_carrier(self, link: Link) -> bool:
        """A bridge has a carrier while any pod or virtual machine is on it, so go by its other ports."""
        ports = (port for port in self.links if port.master == link.index)
        cables = [port.carrier for port in ports if port.kind not in (*_POD_LINK_KINDS, "tun")]
        return link.carrier and (not cables or any(cables))

    def outside_links(self, node_addresses: Iterable[str], pod_cidrs: Iterable[str] = ()) -> tuple[str, ...]:
        """The links on which other machines can reach this one: all but loopback and those to its pods."""
        own, pods = set(node_addresses), [ip_network(cidr) for cidr in pod_cidrs]

        def leads_outside(link: Link) -> bool:
            if link.default_routers or not own.isdisjoint(link.addresses):
                return True
            if link.kind in ("bridge", "openvswitch"):
                return not all(is_to_pod(port) for port in self.links if port.master == link.index)
            return link.name != "lo" and not is_to_pod(link)

        def is_to_pod(link: Link) -> bool:
            """No plugin gives the node's end of a pod's link a subnet, as a LAN has."""
            subnets = [
                each
                for each in map(ip_interface, link.prefixes)
                if each.network.num_addresses > 4 and not each.is_link_local
            ]
            on_a_lan = subnets and not any(each.ip in cidr for each in subnets for cidr in pods)
            return link.kind in _POD_LINK_KINDS and not (on_a_lan or _CONTAINER_UPLINK.match(link.name))

        return tuple(sorted(_as_pattern(link.name) for link in self.links if leads_outside(link)))


def is_plain_name(name: str) -> bool:
    """Whether a link's name is safe in a rule."""
    return bool(_PLAIN_NAME.fullmatch(name))


def _as_pattern(name: str) -> str:
    """A name that is safe in a rule. One with odd characters is cut there, and ends in the wildcard `*`."""
    safe = _PLAIN_NAME.match(name)
    assert safe
    return name if safe[0] == name else f"{safe[0]}*"
