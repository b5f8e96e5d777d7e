"""Reads links, addresses, routes and neighbours, and makes the few writes that every node needs.

Every call blocks, so make it in a thread.
"""

import socket
import struct
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from edgeproxy.host.facts import HostFacts, Link
from edgeproxy.host.netlink import (
    ADDRESS,
    ADDRESS_HEADER,
    CREATE,
    LINK,
    LINK_HEADER,
    NEIGHBOUR,
    NEIGHBOUR_HEADER,
    ROUTE,
    ROUTE_HEADER,
    Netlink,
    pack,
    read_text,
    read_u32,
    text,
    u32,
    unpack,
)

# linux/if.h, if_arp.h and if_link.h
IFF_UP, _IFF_RUNNING, _ARPHRD_ETHER = 0x1, 0x40, 1
_IFLA_ADDRESS, _IFLA_IFNAME, _IFLA_MTU, _IFLA_MASTER, _IFLA_LINKINFO = 1, 3, 4, 10, 18
_IFLA_STATS64, _IFLA_AF_SPEC, _IFLA_INFO_KIND, _IFLA_INET_CONF = 23, 26, 1, 1
_IFLA_LINK_NETNSID = 37
# linux/if_addr.h and neighbour.h
_IFA_ADDRESS, _IFA_LOCAL, _IFA_RT_PRIORITY, _IFA_F_SECONDARY = 1, 2, 9, 1
_NDA_DST, _NDA_LLADDR, _NUD_STALE, _NUD_NOARP = 1, 2, 0x4, 0x40
# linux/rtnetlink.h
_RTA_DST, _RTA_OIF, _RTA_GATEWAY, _RTA_PRIORITY = 1, 4, 5, 6
_UNICAST, _LOCAL, _BY_KERNEL, _STATIC = 1, 2, 2, 4
_SCOPE_LINK, _SCOPE_HOST, _MAIN_TABLE, _LOCAL_TABLE = 253, 254, 254, 255

_ADDRESS_BITS: dict[int, int] = {socket.AF_INET: 32, socket.AF_INET6: 128}
_LOCAL_ROUTE_METRIC = 53  # Keeps our route apart from the kernel's, where a link has the same address.

FOR_EVER = 0xFFFFFFFF
# A gateway address has no route, so its metric is harmless, and tells it from all other addresses.
GATEWAY_METRIC = 4793


class Address(NamedTuple):
    link: int
    address: str
    prefix_length: int
    is_gateway: bool
    is_secondary: bool


class DefaultRoute(NamedTuple):
    link: int
    router: str


class HostRoute(NamedTuple):
    """A route to one address, with no router on the way."""

    link: int
    address: str
    local: bool


class PacketCounts(NamedTuple):
    received: int
    sent: int


def domain_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def host_bits(address: str) -> int:
    return _ADDRESS_BITS[domain_of(address)]


def index_of(name: str) -> int:
    """0 if there is no such link."""
    try:
        return socket.if_nametoindex(name)
    except OSError:
        return 0


def parse_route(body: bytes) -> DefaultRoute | HostRoute | None:
    """None for other routes, and for those that the kernel makes for a link's own addresses."""
    domain, length, table, protocol, _, kind, _ = ROUTE_HEADER.unpack_from(body)
    usual = domain in _ADDRESS_BITS and (table, kind) in ((_MAIN_TABLE, _UNICAST), (_LOCAL_TABLE, _LOCAL))
    if not usual or (length and (length != _ADDRESS_BITS[domain] or protocol == _BY_KERNEL)):
        return None
    attributes = unpack(body[ROUTE_HEADER.size :])
    link, router = read_u32(attributes, _RTA_OIF), attributes.get(_RTA_GATEWAY)
    if not length:
        return DefaultRoute(link, socket.inet_ntop(domain, router)) if router else None
    return None if router else HostRoute(link, socket.inet_ntop(domain, attributes[_RTA_DST]), kind == _LOCAL)


def parse_address(body: bytes) -> Address | None:
    domain, length, flags, _, link = ADDRESS_HEADER.unpack_from(body)
    attributes = unpack(body[ADDRESS_HEADER.size :])
    packed = attributes.get(_IFA_LOCAL) or attributes.get(_IFA_ADDRESS)
    if not packed or domain not in _ADDRESS_BITS:
        return None
    is_gateway = read_u32(attributes, _IFA_RT_PRIORITY) == GATEWAY_METRIC
    return Address(link, socket.inet_ntop(domain, packed), length, is_gateway, bool(flags & _IFA_F_SECONDARY))


def read_addresses() -> list[Address]:
    return list(filter(None, map(parse_address, _dump(ADDRESS, ADDRESS_HEADER))))


def read_neighbours() -> dict[int, list[str]]:
    """By link, the hosts that answered when the kernel last asked."""
    found: dict[int, list[str]] = {}
    for body in _dump(NEIGHBOUR, NEIGHBOUR_HEADER):
        domain, link, state = NEIGHBOUR_HEADER.unpack_from(body)
        attributes = unpack(body[NEIGHBOUR_HEADER.size :])
        if domain in _ADDRESS_BITS and _NDA_LLADDR in attributes and state != _NUD_NOARP:
            found.setdefault(link, []).append(socket.inet_ntop(domain, attributes[_NDA_DST]))
    return found


def read_packet_counts(links: Collection[int]) -> dict[int, PacketCounts]:
    counts = {}
    with Netlink() as kernel:
        for link in links:
            with suppress(OSError):  # It has just gone.
                attributes = unpack(kernel.get(LINK, LINK_HEADER.pack(0, link, 0, 0))[LINK_HEADER.size :])
                counts[link] = PacketCounts(*struct.unpack_from("QQ", attributes[_IFLA_STATS64]))
    return counts


def read_facts() -> HostFacts:
    addresses = read_addresses()
    routes: dict[int, list[DefaultRoute | HostRoute]] = {}
    for route in filter(None, map(parse_route, _dump(ROUTE, ROUTE_HEADER))):
        routes.setdefault(route.link, []).append(route)
    links = []
    for body in _dump(LINK, LINK_HEADER):
        hardware, index, flags, _ = LINK_HEADER.unpack_from(body)
        attributes = unpack(body[LINK_HEADER.size :])
        own = [each for each in addresses if each.link == index]
        routers = tuple(each.router for each in routes.get(index, ()) if isinstance(each, DefaultRoute))
        hosts = [each for each in routes.get(index, ()) if isinstance(each, HostRoute)]
        links.append(
            Link(
                name=read_text(attributes[_IFLA_IFNAME]),
                index=index,
                kind=read_text(unpack(attributes.get(_IFLA_LINKINFO, b"")).get(_IFLA_INFO_KIND, b"")),
                mtu=read_u32(attributes, _IFLA_MTU),
                up=bool(flags & IFF_UP),
                master=read_u32(attributes, _IFLA_MASTER),
                addresses=tuple(each.address for each in own),
                prefixes=tuple(f"{each.address}/{each.prefix_length}" for each in own),
                default_routers=routers,
                carrier=bool(flags & _IFF_RUNNING),
                mac=attributes.get(_IFLA_ADDRESS, b"") if hardware == _ARPHRD_ETHER else b"",
                gateway_addresses=tuple(each.address for each in own if each.is_gateway),
                host_routes=tuple(each.address for each in hosts if not each.local),
                local_routes=tuple(each.address for each in hosts if each.local),
                peer_is_elsewhere=_IFLA_LINK_NETNSID in attributes,
            )
        )
    return HostFacts(tuple(links))


def make_link(name: str) -> int:
    """Return its index. It is an empty bridge, since some kernels lack dummy links."""
    bridge = {_IFLA_IFNAME: text(name), _IFLA_LINKINFO: pack({_IFLA_INFO_KIND: b"bridge"})}
    with Netlink() as kernel:
        kernel.new(LINK, LINK_HEADER.pack(0, 0, IFF_UP, IFF_UP) + pack(bridge), CREATE)
    return socket.if_nametoindex(name)


def delete_link(name: str) -> bool:
    """Return whether it was there."""
    if index := index_of(name):
        with Netlink() as kernel:
            kernel.delete(LINK, LINK_HEADER.pack(0, index, 0, 0))
    return bool(index)


def set_ipv4_options(link: int, options: Mapping[int, int]) -> None:
    """A link's sysctls, by their numbers in linux/ip.h. /proc/sys is read-only in a pod."""
    ipv4 = pack({_IFLA_INET_CONF: pack({option: u32(value) for option, value in options.items()})})
    attributes = pack({_IFLA_AF_SPEC: pack([(socket.AF_INET, ipv4)])})
    with Netlink() as kernel:
        kernel.new(LINK, LINK_HEADER.pack(0, link, 0, 0) + attributes, 0)


def address_body(link: int, address: str, length: int | None = None) -> bytes:
    length = host_bits(address) if length is None else length
    header = ADDRESS_HEADER.pack(domain := domain_of(address), length, 0, _SCOPE_LINK, link)
    return header + pack({_IFA_LOCAL: socket.inet_pton(domain, address)})


def local_route_body(link: int, address: str) -> bytes:
    domain = domain_of(address)
    header = ROUTE_HEADER.pack(domain, host_bits(address), _LOCAL_TABLE, _STATIC, _SCOPE_HOST, _LOCAL, 0)
    destination = socket.inet_pton(domain, address)
    return header + pack(
        {_RTA_DST: destination, _RTA_OIF: u32(link), _RTA_PRIORITY: u32(_LOCAL_ROUTE_METRIC)}
    )


def neighbour_body(link: int, address: str, mac: bytes) -> bytes:
    header = NEIGHBOUR_HEADER.pack(domain := domain_of(address), link, _NUD_STALE)
    return header + pack({_NDA_DST: socket.inet_pton(domain, address), _NDA_LLADDR: mac})


def _dump(kind: int, header: struct.Struct) -> list[bytes]:
    with Netlink() as kernel:
        return kernel.dump(kind, bytes(header.size))
