"""Addresses, neighbours, routes and rules as values, so that what is wanted compares with what is. No I/O."""

import socket
import struct
from typing import NamedTuple

from edgeproxy.cluster.records import Family, family_of
from edgeproxy.host import netlink
from edgeproxy.host.netlink import ADDRESS, NEIGHBOUR, ROUTE, RULE, u32
from edgeproxy.site.packets import packed, socket_family

OWNER = 93  # The `protocol` of our routes and rules. It is unassigned in linux/rtnetlink.h.
MAIN_TABLE = 254

# linux/fib_rules.h
TO_TABLE, GO_TO, NOTHING, UNREACHABLE = 1, 2, 3, 7
_INVERT = 2
_FRA_GOTO, _FRA_PRIORITY, _FRA_FWMARK, _FRA_TABLE, _FRA_FWMASK, _FRA_PROTOCOL = 4, 6, 10, 15, 16, 21
# linux/rtnetlink.h, linux/if_addr.h and linux/neighbour.h
RTA_DST, RTA_OIF, RTA_GATEWAY, RTA_TABLE = 1, 4, 5, 15
_UNICAST, _SCOPE_LINK, _ONLINK = 1, 253, 4
_CLONED = 0x200  # The copy of a route in which the kernel notes a path's MTU.
IFA_ADDRESS, IFA_LOCAL, IFA_CACHEINFO, _NO_DAD = 1, 2, 6, 2
_NDA_DST, _NDA_LLADDR, _NDA_VNI = 1, 2, 7
_PERMANENT, _SELF = 0x80, 2

_ADDRESS_HEADER = struct.Struct("BBBxI")  # Family, prefix length, flags, link.
_NEIGHBOUR_HEADER = struct.Struct("BxxxIHBx")  # Family, link, state, flags.
_ROUTE_HEADER = struct.Struct("BBxxxBBBI")  # Family, prefix length, protocol, scope, type or action, flags.

# For each kind: the bits of the header, and the attributes, that we set. The kernel adds more of both.
_COMPARED = {
    ADDRESS: (_ADDRESS_HEADER.pack(255, 255, _NO_DAD, 0xFFFFFFFF), (IFA_ADDRESS,)),
    NEIGHBOUR: (
        _NEIGHBOUR_HEADER.pack(255, 0xFFFFFFFF, _PERMANENT, _SELF),
        (_NDA_DST, _NDA_LLADDR, _NDA_VNI),
    ),
    ROUTE: (_ROUTE_HEADER.pack(255, 255, 255, 255, 255, _ONLINK), (RTA_DST, RTA_OIF, RTA_GATEWAY, RTA_TABLE)),
    RULE: (
        _ROUTE_HEADER.pack(255, 0, 0, 0, 255, _INVERT),
        (_FRA_GOTO, _FRA_PRIORITY, _FRA_FWMARK, _FRA_TABLE, _FRA_FWMASK, _FRA_PROTOCOL),
    ),
}


class Entry(NamedTuple):
    kind: int
    header: bytes
    attributes: tuple[tuple[int, bytes], ...]  # Sorted.

    @property
    def is_forwarding(self) -> bool:
        return self.header[0] == socket.AF_BRIDGE

    def body(self) -> bytes:
        attributes = dict(self.attributes)
        if self.kind == ADDRESS:
            attributes[IFA_LOCAL] = attributes[IFA_ADDRESS]
        return self.header + netlink.pack(attributes)


def address(link: int, own: str) -> Entry:
    family = family_of(own)
    header = _ADDRESS_HEADER.pack(socket_family(family), _host_bits(family), _NO_DAD * (family == 6), link)
    return _entry(ADDRESS, header, {IFA_ADDRESS: packed(own)})


def neighbour(link: int, its_address: str, mac: bytes) -> Entry:
    header = _NEIGHBOUR_HEADER.pack(socket_family(family_of(its_address)), link, _PERMANENT, 0)
    return _entry(NEIGHBOUR, header, {_NDA_DST: packed(its_address), _NDA_LLADDR: mac})


def forwarding(link: int, mac: bytes, remote: str, vni: int = 0) -> Entry:
    """Where a VXLAN link sends the frames for `mac`. Give `vni` only if it is not the link's own."""
    header = _NEIGHBOUR_HEADER.pack(socket.AF_BRIDGE, link, _PERMANENT, _SELF)
    return _entry(NEIGHBOUR, header, {_NDA_DST: packed(remote), _NDA_LLADDR: mac, _NDA_VNI: _if_set(vni)})


def host_route(link: int, to: str) -> Entry:
    family = family_of(to)
    scope = _SCOPE_LINK if family == 4 else 0
    header = _ROUTE_HEADER.pack(socket_family(family), _host_bits(family), OWNER, scope, _UNICAST, 0)
    return _entry(ROUTE, header, {RTA_DST: packed(to), RTA_OIF: u32(link), RTA_TABLE: u32(MAIN_TABLE)})


def default_route(table: int, link: int, via: str) -> Entry:
    header = _ROUTE_HEADER.pack(socket_family(family_of(via)), 0, OWNER, 0, _UNICAST, _ONLINK)
    return _entry(ROUTE, header, {RTA_GATEWAY: packed(via), RTA_OIF: u32(link), RTA_TABLE: u32(table)})


def rule(
    family: Family,
    priority: int,
    action: int,
    to: int = 0,
    mark: int = 0,
    mask: int = 0,
    unless: bool = False,
) -> Entry:
    """`to` is a table or a priority, as the action needs."""
    header = _ROUTE_HEADER.pack(socket_family(family), 0, 0, 0, action, _INVERT * unless)
    attributes = {
        _FRA_PRIORITY: u32(priority),
        _FRA_FWMARK: _if_set(mark),
        _FRA_FWMASK: _if_set(mask),
        _FRA_GOTO: u32(to) if action == GO_TO else b"",
        _FRA_TABLE: u32(to * (action == TO_TABLE)),
        _FRA_PROTOCOL: bytes((OWNER,)),
    }
    return _entry(RULE, header, attributes)


def read(kind: int, body: bytes) -> Entry:
    mask, kept = _COMPARED[kind]
    header = (int.from_bytes(body[: len(mask)]) & int.from_bytes(mask)).to_bytes(len(mask))
    attributes = netlink.unpack(body[len(mask) :])
    return Entry(kind, header, tuple((each, attributes[each]) for each in kept if each in attributes))


def is_ours(kind: int, body: bytes, links: set[int]) -> bool:
    """Links, addresses, neighbours and traffic control all name their link in the same place."""
    if kind == ROUTE:
        return body[5] == OWNER and not _ROUTE_HEADER.unpack_from(body)[-1] & _CLONED
    if kind == RULE:
        return netlink.unpack(body[_ROUTE_HEADER.size :]).get(_FRA_PROTOCOL) == bytes((OWNER,))
    if kind == NEIGHBOUR and not _NEIGHBOUR_HEADER.unpack_from(body)[2] & _PERMANENT:
        return False
    return struct.unpack_from("I", body, 4)[0] in links


def _entry(kind: int, header: bytes, attributes: dict[int, bytes]) -> Entry:
    return Entry(kind, header, tuple(sorted(each for each in attributes.items() if each[1])))


def _if_set(number: int) -> bytes:
    return u32(number) if number else b""


def _host_bits(family: Family) -> int:
    return 128 if family == 6 else 32
