"""Reads links and sets addresses. Every call blocks, so make it in a thread."""

import socket
import struct
from collections.abc import Collection
from typing import NamedTuple

from edgeproxy.host import netlink
from edgeproxy.host.facts import HostFacts, Link
from edgeproxy.host.netlink import ADDRESS, LINK, ROUTE, Netlink

# linux/if_link.h, if_addr.h and rtnetlink.h
_LINK_HEADER, _ADDRESS_HEADER = struct.Struct("4xIII"), struct.Struct("BBBBI")
_IFLA_IFNAME, _IFLA_MTU, _IFLA_MASTER, _IFLA_LINKINFO, _IFLA_INFO_KIND = 3, 4, 10, 18, 1
_IFA_ADDRESS, _IFA_LOCAL, _IFA_CACHEINFO, IFA_RT_PRIORITY = 1, 2, 6, 9
_IFLA_ADDRESS, _IFF_RUNNING, _ETHERNET = 1, 0x40, struct.pack("H", 1)
_RTA_OIF, _RTA_GATEWAY = 4, 5
_IFF_UP, _IFA_F_NODAD, _RT_SCOPE_LINK, _RT_TABLE_MAIN = 1, 2, 253, 254
_IP_DOMAINS = (socket.AF_INET, socket.AF_INET6)

FOR_EVER = 0xFFFFFFFF
# A gateway address has no route, so its metric is harmless, and tells it from all other addresses.
GATEWAY_METRIC = netlink.u32(4793)


class Address(NamedTuple):
    link: int
    address: str
    prefix_length: int
    attributes: dict[int, bytes]

    @property
    def is_gateway(self) -> bool:
        return self.attributes.get(IFA_RT_PRIORITY) == GATEWAY_METRIC


class DefaultRoute(NamedTuple):
    link: int
    router: str


def parse_address(body: bytes) -> Address | None:
    domain, prefix_length, _, _, link = _ADDRESS_HEADER.unpack_from(body)
    attributes = netlink.unpack(body[_ADDRESS_HEADER.size :])
    packed = attributes.get(_IFA_LOCAL) or attributes.get(_IFA_ADDRESS)
    if not packed or domain not in _IP_DOMAINS:
        return None
    return Address(link, socket.inet_ntop(domain, packed), prefix_length, attributes)


def read_addresses() -> list[Address]:
    with Netlink() as kernel:
        return list(filter(None, map(parse_address, kernel.dump(ADDRESS, bytes(_ADDRESS_HEADER.size)))))


def read_default_routes() -> list[DefaultRoute]:
    with Netlink() as kernel:
        bodies = kernel.dump(ROUTE, bytes(12))
    routes = []
    for body in bodies:
        domain, prefix_length, _, _, table = body[:5]
        if domain in _IP_DOMAINS and not prefix_length and table == _RT_TABLE_MAIN:
            attributes = netlink.unpack(body[12:])
            if router := attributes.get(_RTA_GATEWAY):
                routes.append(DefaultRoute(_number(attributes, _RTA_OIF), socket.inet_ntop(domain, router)))
    return routes


def read_facts() -> HostFacts:
    addresses, defaults = read_addresses(), read_default_routes()
    with Netlink() as kernel:
        bodies = kernel.dump(LINK, bytes(_LINK_HEADER.size))
    links = []
    for body in bodies:
        index, flags, _ = _LINK_HEADER.unpack_from(body)
        attributes = netlink.unpack(body[_LINK_HEADER.size :])
        own = [each for each in addresses if each.link == index]
        routers = tuple(route.router for route in defaults if route.link == index)
        links.append(
            Link(
                name=netlink.read_text(attributes[_IFLA_IFNAME]),
                index=index,
                kind=netlink.read_text(
                    netlink.unpack(attributes.get(_IFLA_LINKINFO, b"")).get(_IFLA_INFO_KIND, b"")
                ),
                mtu=_number(attributes, _IFLA_MTU),
                up=bool(flags & _IFF_UP),
                master=_number(attributes, _IFLA_MASTER),
                addresses=tuple(each.address for each in own),
                prefixes=tuple(f"{each.address}/{each.prefix_length}" for each in own),
                has_default_route=bool(routers),
                default_routers=routers,
                carrier=bool(flags & _IFF_RUNNING),
                mac=attributes.get(_IFLA_ADDRESS, b"") if body[2:4] == _ETHERNET else b"",
                gateway_addresses=tuple(each.address for each in own if each.is_gateway),
            )
        )
    return HostFacts(tuple(links))


def hold_addresses(name: str, add: Collection[str], remove: Collection[str]) -> None:
    """Keep addresses on a link of their own. It is an empty bridge, since some kernels lack dummy links."""
    bridge = {_IFLA_IFNAME: netlink.text(name), _IFLA_LINKINFO: netlink.pack({_IFLA_INFO_KIND: b"bridge"})}
    with Netlink() as kernel:
        kernel.new(LINK, _LINK_HEADER.pack(0, _IFF_UP, _IFF_UP) + netlink.pack(bridge), netlink.CREATE)
        index = socket.if_nametoindex(name)
        for each in read_addresses():
            if each.link == index and each.address in remove:
                kernel.delete(ADDRESS, _address(index, each.address, each.prefix_length))
        for address in add:
            # In IPv6 it is deprecated, so that it is never the source of the node's own traffic (RFC 6724).
            length, preferred = (128, 0) if ":" in address else (32, FOR_EVER)
            lifetimes = netlink.pack({_IFA_CACHEINFO: struct.pack("II8x", preferred, FOR_EVER)})
            kernel.new(ADDRESS, _address(index, address, length) + lifetimes)


def delete_link(name: str) -> bool:
    """Return whether it was there."""
    try:
        index = socket.if_nametoindex(name)
    except OSError:
        return False
    with Netlink() as kernel:
        kernel.delete(LINK, _LINK_HEADER.pack(index, 0, 0))
    return True


def _address(link: int, address: str, prefix_length: int) -> bytes:
    domain = socket.AF_INET6 if ":" in address else socket.AF_INET
    header = _ADDRESS_HEADER.pack(domain, prefix_length, _IFA_F_NODAD, _RT_SCOPE_LINK, link)
    return header + netlink.pack({_IFA_LOCAL: socket.inet_pton(domain, address)})


def _number(attributes: dict[int, bytes], wanted: int) -> int:
    return int(struct.unpack("I", attributes.get(wanted, bytes(4)))[0])
