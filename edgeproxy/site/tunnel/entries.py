"""Addresses, neighbours, routes and rules as values, so that what is wanted compares with what is. No I/O."""

import socket
import struct
from typing import NamedTuple

from edgeproxy.cluster.records import Family, family_of
from edgeproxy.dataplane.model import MAX_HOP_ID
from edgeproxy.host import netlink
from edgeproxy.host.netlink import ADDRESS, NEIGHBOUR, ROUTE, RULE, u32
from edgeproxy.site.ip import packed, socket_family
from edgeproxy.site.tunnel.priorities import COUNT, LOCAL_TABLE, USUAL, ForeignRule

OWNER = 93  # The `protocol` of our routes and rules. It is unassigned in linux/rtnetlink.h.
FIRST_TABLE = 47_930_000  # It has the routes to tunnel addresses. Each hop's table follows, by its id.

# linux/fib_rules.h
_TO_TABLE, _GO_TO = 1, 2
_INVERT = 2
_FRA_DST, _FRA_IIFNAME, _FRA_GOTO, _FRA_PRIORITY, _FRA_FWMARK, _FRA_TABLE = 1, 3, 4, 6, 10, 15
_FRA_FWMASK, _FRA_PROTOCOL, _FRA_IP_PROTO, _FRA_DPORT_RANGE = 16, 21, 22, 24
# linux/rtnetlink.h, linux/if_addr.h and linux/neighbour.h
RTA_DST, RTA_OIF, RTA_GATEWAY, _RTA_PRIORITY, _RTA_PREFSRC, RTA_TABLE = 1, 4, 5, 6, 7, 15
_UNICAST, _LOCAL, _SCOPE_LINK, _SCOPE_HOST, _ONLINK = 1, 2, 253, 254, 4
_METRIC = 1024  # IPv6's default. It keeps a local route of ours apart from the kernel's for the same address.
_CLONED = 0x200  # The copy of a route in which the kernel notes a path's MTU.
IFA_ADDRESS, IFA_LOCAL, IFA_CACHEINFO, _NO_DAD = 1, 2, 6, 2
_NDA_DST, _NDA_LLADDR, _NDA_VNI = 1, 2, 7
_PERMANENT, _SELF = 0x80, 2

_ADDRESS_HEADER = struct.Struct("BBBBI")  # Family, prefix length, flags, scope, link.
_NEIGHBOUR_HEADER = struct.Struct("BxxxIHBx")  # Family, link, state, flags.
_ROUTE_HEADER = struct.Struct("BBxxxBBBI")  # Family, prefix length, protocol, scope, type or action, flags.

# For each kind: the bits of the header, and the attributes, that we set. The kernel adds more of both.
_COMPARED = {
    ADDRESS: (_ADDRESS_HEADER.pack(255, 255, _NO_DAD, 255, 0xFFFFFFFF), (IFA_ADDRESS,)),
    NEIGHBOUR: (
        _NEIGHBOUR_HEADER.pack(255, 0xFFFFFFFF, _PERMANENT, _SELF),
        (_NDA_DST, _NDA_LLADDR, _NDA_VNI),
    ),
    ROUTE: (
        _ROUTE_HEADER.pack(255, 255, 255, 255, 255, _ONLINK),
        (RTA_DST, RTA_OIF, RTA_GATEWAY, _RTA_PRIORITY, _RTA_PREFSRC, RTA_TABLE),
    ),
    RULE: (
        _ROUTE_HEADER.pack(255, 255, 0, 0, 255, _INVERT),
        (
            _FRA_DST,
            _FRA_IIFNAME,
            _FRA_GOTO,
            _FRA_PRIORITY,
            _FRA_FWMARK,
            _FRA_TABLE,
            _FRA_FWMASK,
            _FRA_PROTOCOL,
            _FRA_IP_PROTO,
            _FRA_DPORT_RANGE,
        ),
    ),
}


class Entry(NamedTuple):
    kind: int
    header: bytes
    attributes: tuple[tuple[int, bytes], ...]  # Sorted.

    @property
    def is_neighbour(self) -> bool:
        """And no forwarding entry, which is of the same kind."""
        return self.kind == NEIGHBOUR and self.header[0] != socket.AF_BRIDGE

    @property
    def identity(self) -> "Entry":
        """Less what writing another entry replaces in place, and deleting this one would not tell apart."""
        kept = tuple(each for each in self.attributes if (self.kind, each[0]) != (ROUTE, _RTA_PREFSRC))
        return self._replace(attributes=kept)

    def body(self) -> bytes:
        attributes = dict(self.attributes)
        if self.kind == ADDRESS:
            attributes[IFA_LOCAL] = attributes[IFA_ADDRESS]
        return self.header + netlink.pack(attributes)


def address(link: int, own: str) -> Entry:
    family, scope = family_of(own), _SCOPE_HOST if own.startswith("127.") else 0
    header = _ADDRESS_HEADER.pack(
        socket_family(family), _host_bits(family), _NO_DAD * (family == 6), scope, link
    )
    return _entry(ADDRESS, header, {IFA_ADDRESS: packed(own)})


def neighbour(link: int, its_address: str, mac: bytes) -> Entry:
    header = _NEIGHBOUR_HEADER.pack(socket_family(family_of(its_address)), link, _PERMANENT, 0)
    return _entry(NEIGHBOUR, header, {_NDA_DST: packed(its_address), _NDA_LLADDR: mac})


def forwarding(link: int, mac: bytes, remote: str, vni: int = 0) -> Entry:
    """Where a VXLAN link sends the frames for `mac`. Give `vni` only if it is not the link's own."""
    header = _NEIGHBOUR_HEADER.pack(socket.AF_BRIDGE, link, _PERMANENT, _SELF)
    return _entry(NEIGHBOUR, header, {_NDA_DST: packed(remote), _NDA_LLADDR: mac, _NDA_VNI: _if_set(vni)})


def host_route(table: int, link: int, to: str, source: str) -> Entry:
    """`source` is "", or the address that a socket with none of its own sends from."""
    more = {RTA_DST: packed(to), _RTA_PREFSRC: packed(source) if source else b""}
    return _route(family_of(to), table, link, _UNICAST, _SCOPE_LINK, more)


def local_route(link: int, own: str) -> Entry:
    """Makes an address this host's, though no link has it."""
    return _route(family_of(own), LOCAL_TABLE, link, _LOCAL, _SCOPE_HOST, {RTA_DST: packed(own)})


def default_route(table: int, link: int, via: str) -> Entry:
    return _route(family_of(via), table, link, _UNICAST, 0, {RTA_GATEWAY: packed(via)})


def _route(family: Family, table: int, link: int, kind: int, scope: int, more: dict[int, bytes]) -> Entry:
    length, flags = (_host_bits(family), 0) if RTA_DST in more else (0, _ONLINK)
    header = _ROUTE_HEADER.pack(socket_family(family), length, OWNER, scope * (family == 4), kind, flags)
    metric = _if_set(_METRIC * (family == 6 or kind == _LOCAL))
    return _entry(ROUTE, header, {RTA_OIF: u32(link), RTA_TABLE: u32(table), _RTA_PRIORITY: metric} | more)


def rule_for_mark(family: Family, priority: int, mark: int, mask: int, table: int) -> Entry:
    return _rule(family, priority, {_FRA_FWMARK: u32(mark), _FRA_FWMASK: u32(mask), _FRA_TABLE: u32(table)})


def rule_for_range(priority: int, cidr: str, table: int) -> Entry:
    first, _, length = cidr.partition("/")
    return _rule(family_of(first), priority, {_FRA_DST: packed(first), _FRA_TABLE: u32(table)}, int(length))


def jump_unless_marked(family: Family, priority: int, to: int, bit: int) -> Entry:
    more = {_FRA_GOTO: u32(to), _FRA_FWMARK: u32(bit), _FRA_FWMASK: u32(bit)}
    return _rule(family, priority, more, flags=_INVERT)


def jump_from_link(family: Family, priority: int, to: int, name: str) -> Entry:
    return _rule(family, priority, {_FRA_GOTO: u32(to), _FRA_IIFNAME: netlink.text(name)})


def jump_for_udp_port(family: Family, priority: int, to: int, port: int) -> Entry:
    udp = {_FRA_IP_PROTO: bytes((socket.IPPROTO_UDP,)), _FRA_DPORT_RANGE: struct.pack("HH", port, port)}
    return _rule(family, priority, {_FRA_GOTO: u32(to)} | udp)


def _rule(family: Family, priority: int, more: dict[int, bytes], length: int = 0, flags: int = 0) -> Entry:
    action = _GO_TO if _FRA_GOTO in more else _TO_TABLE
    header = _ROUTE_HEADER.pack(socket_family(family), length, 0, 0, action, flags)
    return _entry(
        RULE,
        header,
        {_FRA_PRIORITY: u32(priority), _FRA_TABLE: u32(0), _FRA_PROTOCOL: bytes((OWNER,))} | more,
    )


def read_foreign_rule(body: bytes) -> ForeignRule:
    attributes = netlink.unpack(body[_ROUTE_HEADER.size :])
    priority, table, mark, mask = (
        struct.unpack("I", attributes.get(each, bytes(4)))[0]
        for each in (_FRA_PRIORITY, _FRA_TABLE, _FRA_FWMARK, _FRA_FWMASK)
    )
    return ForeignRule(priority, table, mark, mask, bool(_ROUTE_HEADER.unpack_from(body)[-1] & _INVERT))


def read(kind: int, body: bytes) -> Entry:
    mask, kept = _COMPARED[kind]
    header = (int.from_bytes(body[: len(mask)]) & int.from_bytes(mask)).to_bytes(len(mask))
    attributes = netlink.unpack(body[len(mask) :])
    if kind == RULE:
        attributes.setdefault(_FRA_PROTOCOL, bytes((OWNER,)))
    return Entry(kind, header, tuple((each, attributes[each]) for each in kept if each in attributes))


def is_ours(kind: int, body: bytes, links: set[int]) -> bool:
    """Links, addresses, neighbours and traffic control all name their link in the same place."""
    if kind == ROUTE:
        return body[5] == OWNER and not _ROUTE_HEADER.unpack_from(body)[-1] & _CLONED
    if kind == RULE:
        return _is_our_rule(body)
    if kind == NEIGHBOUR and not _NEIGHBOUR_HEADER.unpack_from(body)[2] & _PERMANENT:
        return False
    return struct.unpack_from("I", body, 4)[0] in links


def names_owner(rule: bytes) -> bool:
    """Before Linux 4.17 no rule does, and a condition on the port is silently left out as well."""
    return _FRA_PROTOCOL in netlink.unpack(rule[_ROUTE_HEADER.size :])


def _is_our_rule(body: bytes) -> bool:
    attributes = netlink.unpack(body[_ROUTE_HEADER.size :])
    if _FRA_PROTOCOL in attributes:
        return attributes[_FRA_PROTOCOL] == bytes((OWNER,))
    rule = read_foreign_rule(body)
    jumps_ours = attributes.get(_FRA_GOTO) == u32(min(rule.priority, USUAL) + COUNT - 1)
    return jumps_ours or 0 <= rule.table - FIRST_TABLE <= MAX_HOP_ID


def _entry(kind: int, header: bytes, attributes: dict[int, bytes]) -> Entry:
    return Entry(kind, header, tuple(sorted(each for each in attributes.items() if each[1])))


def _if_set(number: int) -> bytes:
    return u32(number) if number else b""


def _host_bits(family: Family) -> int:
    return 128 if family == 6 else 32
