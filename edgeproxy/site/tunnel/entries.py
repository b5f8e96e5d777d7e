"""Addresses, neighbours, routes and rules as values, so that what is wanted compares with what is. No I/O.

The fields are those that we set, under their names in rtnetlink(7). The kernel adds more, which are ignored.
"""

from typing import TypeAlias

from msgspec import Struct

from edgeproxy.cluster.records import family_of, socket_family

OWNER = 93  # The `protocol` of our routes and rules. It is unassigned in linux/rtnetlink.h.
FIRST_TABLE = 47_930_000  # It has the routes to tunnel addresses. Each hop's table follows, by its id.
MAIN_TABLE, LOCAL_TABLE = 254, 255

# linux/socket.h, rtnetlink.h, neighbour.h and fib_rules.h
BRIDGE = 7
PERMANENT, SELF, ONLINK, INVERT = 0x80, 2, 4, 2
_UNICAST, _LOCAL, _SCOPE_LINK, _SCOPE_HOST = 1, 2, 253, 254
TO_TABLE, GO_TO = 1, 2

_HOST_BITS = {4: 32, 6: 128}
_METRIC = 1024  # IPv6's default. It keeps a local route of ours apart from the kernel's for the same address.


class Address(Struct, frozen=True, gc=False):
    family: int
    index: int
    address: str
    prefixlen: int
    scope: int = 0


class Neighbour(Struct, frozen=True, gc=False):
    """In the family BRIDGE it is a forwarding entry: a VXLAN link sends the frames for `lladdr` to `dst`."""

    family: int
    ifindex: int
    dst: str | None = None
    lladdr: str | None = None
    vni: int | None = None  # Only if it is not the link's own.
    flags: int = 0
    state: int = PERMANENT


class Route(Struct, frozen=True, gc=False):
    family: int
    table: int
    type: int
    oif: int | None = None
    scope: int = 0
    priority: int | None = None
    dst: str | None = None
    dst_len: int = 0
    gateway: str | None = None
    prefsrc: str | None = None  # The address that a socket with none of its own sends from.
    flags: int = 0
    proto: int = OWNER


class Rule(Struct, frozen=True, gc=False):
    family: int
    priority: int = 0
    action: int = TO_TABLE
    table: int = 0
    goto: int | None = None
    dst: str | None = None
    dst_len: int = 0
    fwmark: int | None = None
    fwmask: int | None = None
    iifname: str | None = None
    ip_proto: int | None = None
    dport_range: str | None = None
    flags: int = 0
    protocol: int = OWNER


Entry: TypeAlias = Address | Neighbour | Route | Rule


def address(link: int, own: str) -> Address:
    family = family_of(own)
    return Address(socket_family(family), link, own, _HOST_BITS[family], _SCOPE_HOST * own.startswith("127."))


def neighbour(link: int, its_address: str, mac: bytes) -> Neighbour:
    return Neighbour(socket_family(family_of(its_address)), link, its_address, mac.hex(":"))


def forwarding(link: int, mac: bytes, remote: str, vni: int | None = None) -> Neighbour:
    return Neighbour(BRIDGE, link, remote, mac.hex(":"), vni, SELF)


def link_route(table: int, link: int, to: str, source: str | None, length: int = 0) -> Route:
    """To one host, unless a prefix's `length` is given."""
    family = family_of(to)
    scope, metric = (_SCOPE_LINK, None) if family == 4 else (0, _METRIC)
    length = length or _HOST_BITS[family]
    return Route(socket_family(family), table, _UNICAST, link, scope, metric, to, length, prefsrc=source)


def local_route(link: int, own: str) -> Route:
    """Makes an address this host's, though no link has it."""
    family = family_of(own)
    scope = _SCOPE_HOST if family == 4 else 0
    return Route(socket_family(family), LOCAL_TABLE, _LOCAL, link, scope, _METRIC, own, _HOST_BITS[family])


def default_route(table: int, link: int, via: str) -> Route:
    family = family_of(via)
    metric = None if family == 4 else _METRIC
    return Route(socket_family(family), table, _UNICAST, link, priority=metric, gateway=via, flags=ONLINK)
