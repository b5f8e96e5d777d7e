"""Reads links and sets addresses. Every call blocks, so make it in a thread."""

import socket
import struct
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from edgeproxy.host import netlink
from edgeproxy.host.facts import HostFacts, Link
from edgeproxy.host.netlink import ADDRESS, LINK, ROUTE, Netlink

# linux/if_link.h, if_addr.h and rtnetlink.h
_LINK_HEADER, _ADDRESS_HEADER = struct.Struct("4xIII"), struct.Struct("BBBBI")
_IFLA_IFNAME, _IFLA_MTU, _IFLA_MASTER, _IFLA_LINKINFO, _IFLA_INFO_KIND = 3, 4, 10, 18, 1
_IFA_ADDRESS, _IFA_LOCAL, IFA_RT_PRIORITY = 1, 2, 9
_IFLA_ADDRESS, _IFF_RUNNING, _ETHERNET = 1, 0x40, struct.pack("H", 1)
_RTA_DST, _RTA_OIF, _RTA_GATEWAY, _RTA_PRIORITY = 1, 4, 5, 6
_RTN_UNICAST, _RTN_LOCAL, _RTPROT_KERNEL, _RTPROT_STATIC, _RT_SCOPE_HOST, _RT_TABLE_LOCAL = (
    1,
    2,
    2,
    4,
    254,
    255,
)
_LOCAL_ROUTE_METRIC = netlink.u32(53)  # Keeps it apart from the route that the same address has on a link.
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


class HostRoute(NamedTuple):
    """A route to one address, with no router on the way."""

    link: int
    address: str
    local: bool


def parse_host_route(body: bytes) -> HostRoute | None:
    """None for other routes, and for those that the kernel makes for a link's own addresses."""
    domain, prefix_length, _, _, table, protocol, _, kind = body[:8]
    if (domain, prefix_length) not in (
        (socket.AF_INET, 32),
        (socket.AF_INET6, 128),
    ) or protocol == _RTPROT_KERNEL:
        return None
    if (table, kind) not in ((_RT_TABLE_MAIN, _RTN_UNICAST), (_RT_TABLE_LOCAL, _RTN_LOCAL)):
        return None
    attributes = netlink.unpack(body[12:])
    if _RTA_GATEWAY in attributes:
        return None
    address = socket.inet_ntop(domain, attributes[_RTA_DST])
    return HostRoute(_number(attributes, _RTA_OIF), address, kind == _RTN_LOCAL)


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
        return _default_routes(kernel.dump(ROUTE, bytes(12)))


def _default_routes(bodies: list[bytes]) -> list[DefaultRoute]:
    routes = []
    for body in bodies:
        domain, prefix_length, _, _, table = body[:5]
        if domain in _IP_DOMAINS and not prefix_length and table == _RT_TABLE_MAIN:
            attributes = netlink.unpack(body[12:])
            if router := attributes.get(_RTA_GATEWAY):
                routes.append(DefaultRoute(_number(attributes, _RTA_OIF), socket.inet_ntop(domain, router)))
    return routes


def read_facts() -> HostFacts:
    addresses = read_addresses()
    with Netlink() as kernel:
        routes, bodies = kernel.dump(ROUTE, bytes(12)), kernel.dump(LINK, bytes(_LINK_HEADER.size))
    defaults, routed = _default_routes(routes), dict[tuple[int, bool], list[str]]()
    for route in filter(None, map(parse_host_route, routes)):
        routed.setdefault((route.link, route.local), []).append(route.address)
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
                host_routes=tuple(routed.get((index, False), ())),
                local_routes=tuple(routed.get((index, True), ())),
            )
        )
    return HostFacts(tuple(links))


def make_link(name: str) -> int:
    """Return its index. It is an empty bridge, since some kernels lack dummy links."""
    bridge = {_IFLA_IFNAME: netlink.text(name), _IFLA_LINKINFO: netlink.pack({_IFLA_INFO_KIND: b"bridge"})}
    with Netlink() as kernel:
        kernel.new(LINK, _LINK_HEADER.pack(0, _IFF_UP, _IFF_UP) + netlink.pack(bridge), netlink.CREATE)
    return socket.if_nametoindex(name)


def hold_local_routes(name: str, add: Collection[str], remove: Collection[str]) -> None:
    index = socket.if_nametoindex(name)
    with Netlink() as kernel:
        for address in remove:
            with suppress(ProcessLookupError):  # The kernel's word for a route that has gone.
                kernel.delete(ROUTE, _local_route(index, address))
        for address in add:
            kernel.new(ROUTE, _local_route(index, address))


def hold_addresses(name: str, add: Collection[str], remove: Collection[str]) -> None:
    """Keep IPv4 addresses on a link of their own. Those to remove may be of either family."""
    index = make_link(name)
    with Netlink() as kernel:
        for each in read_addresses():
            if each.link == index and each.address in remove:
                kernel.delete(ADDRESS, _address(index, each.address, each.prefix_length))
        for address in add:
            kernel.new(ADDRESS, _address(index, address, 32))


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


def _local_route(link: int, address: str) -> bytes:
    domain, length = (socket.AF_INET6, 128) if ":" in address else (socket.AF_INET, 32)
    header = struct.pack(
        "BBxxBBBB4x", domain, length, _RT_TABLE_LOCAL, _RTPROT_STATIC, _RT_SCOPE_HOST, _RTN_LOCAL
    )
    destination = socket.inet_pton(domain, address)
    return header + netlink.pack(
        {_RTA_DST: destination, _RTA_OIF: netlink.u32(link), _RTA_PRIORITY: _LOCAL_ROUTE_METRIC}
    )


def _number(attributes: dict[int, bytes], wanted: int) -> int:
    return int(struct.unpack("I", attributes.get(wanted, bytes(4)))[0])
