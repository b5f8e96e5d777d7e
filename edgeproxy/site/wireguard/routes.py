"""The WireGuard link's settings and routes. Every call blocks.

As with the tunnel's, no link has this node's addresses, only a local route. Behind each range's route is one
that refuses, so that nothing meant for the tunnel takes the default route while the link is gone.
"""

import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import NamedTuple

from edgeproxy.dataplane.model import WIREGUARD_LINK
from edgeproxy.host.links import IFF_UP, index_of, set_ipv4_options
from edgeproxy.host.netlink import LINK, ROUTE, ROUTE_HEADER, Netlink, pack, read_u32, u32, unpack
from edgeproxy.host.rtnetlink import encode
from edgeproxy.site.wireguard.identity import OVERLAY_RANGE, Identity, end_address, via_address
from edgeproxy.site.wireguard.paths.sizes import FULL_SIZE

LINK_MTU = 1420  # A packet of full size fits again once it is encrypted for a relayed peer.

_OWNER = 94  # The routes' protocol. The tunnel's is 93.
_OVERLAY = IPv4Network(OVERLAY_RANGE)
# linux/rtnetlink.h and ip.h
_UNICAST, _LOCAL, _UNREACHABLE = 1, 2, 7
_MAIN_TABLE, _LOCAL_TABLE, _CLONED = 254, 255, 0x200
_SCOPES = {_UNICAST: 253, _LOCAL: 254, _UNREACHABLE: 0}
_DST, _OIF, _PRIORITY, _PREFSRC, _METRICS, _MTU = 1, 4, 6, 7, 8, 2
_FORWARDING, _ACCEPT_REDIRECTS, _SEND_REDIRECTS = 1, 4, 6
_NO_LINK_LOCAL_ADDRESS = {"AF_INET6": {"IFLA_INET6_ADDR_GEN_MODE": 1}}


class Route(NamedTuple):
    kind: int
    address: str
    length: int
    link: int = 0
    source: str = ""
    mtu: int = 0

    @property
    def body(self) -> bytes:
        table = _LOCAL_TABLE if self.kind == _LOCAL else _MAIN_TABLE
        header = ROUTE_HEADER.pack(
            socket.AF_INET, self.length, table, _OWNER, _SCOPES[self.kind], self.kind, 0
        )
        attributes = {_DST: socket.inet_aton(self.address), _PRIORITY: u32(self.kind == _UNREACHABLE)}
        attributes |= {_OIF: u32(self.link)} if self.link else {}
        attributes |= {_PREFSRC: socket.inet_aton(self.source)} if self.source else {}
        attributes |= {_METRICS: pack({_MTU: u32(self.mtu)})} if self.mtu else {}
        return header + pack(attributes)


def bring_up() -> None:
    with Netlink() as kernel:
        with suppress(OSError):  # The host has no IPv6.
            kernel.new(LINK, encode(LINK, ifname=WIREGUARD_LINK, af_spec=_NO_LINK_LOCAL_ADDRESS), 0)
        kernel.new(LINK, encode(LINK, ifname=WIREGUARD_LINK, mtu=LINK_MTU, flags=IFF_UP, change=IFF_UP), 0)


def wanted(
    link: int, own: Identity, count: int, own_index: int | None, mtus: Mapping[str, int]
) -> Iterator[Route]:
    """In an order in which they can be added. `own_index` is this node's among the `count` rendezvous."""
    ranges = [(end_address(0), own.end, FULL_SIZE)]
    ranges += (
        (via_address(0, index), own.via(index), 0) for index in range(count) if own_index in (None, index)
    )
    for network, address, mtu in ranges:
        yield Route(_UNREACHABLE, network, 8)
        yield Route(_LOCAL, address, 32, link)
        yield Route(_UNICAST, network, 8, link, address, mtu)
    for address, mtu in mtus.items():
        yield Route(_UNICAST, address, 32, link, own.end, mtu)


def keep(link: int, goal: list[Route], forwards: bool) -> None:
    """Mend whatever differs. A link that has been set down has lost its routes, and is set up again."""
    with Netlink() as kernel:
        present = _read(kernel)
        if missing := [route for route in goal if route not in present]:
            bring_up()
        for route in missing:
            kernel.new(ROUTE, route.body)
        replaced = {route[:3] for route in goal}
        for route in present:
            if route[:3] not in replaced:
                with suppress(OSError):  # It has gone with its source address.
                    kernel.delete(ROUTE, route.body)
    if missing or (forwards and not _is_forwarding()):
        set_ipv4_options(link, {_FORWARDING: int(forwards), _ACCEPT_REDIRECTS: 0, _SEND_REDIRECTS: 0})


def read_mtus() -> dict[str, int]:
    """What an earlier agent has found, by end address."""
    with Netlink() as kernel:
        return {route.address: route.mtu for route in _read(kernel) if route.length == 32 and route.mtu}


def remove() -> bool:
    """Return whether there were any."""
    with Netlink() as kernel:
        present = _read(kernel)
        for route in present:
            with suppress(ProcessLookupError):
                kernel.delete(ROUTE, route.body)
    return bool(present)


def link_index() -> int:
    if not (index := index_of(WIREGUARD_LINK)):
        raise OSError(f"the link {WIREGUARD_LINK} has gone")
    return index


def _is_forwarding() -> bool:
    return bool(int(Path("/proc/sys/net/ipv4/conf", WIREGUARD_LINK, "forwarding").read_text()))


def _read(kernel: Netlink) -> set[Route]:
    found = set()
    for body in kernel.dump(ROUTE, bytes([socket.AF_INET]).ljust(ROUTE_HEADER.size, b"\0")):
        _, length, _, protocol, _, kind, flags = ROUTE_HEADER.unpack_from(body)
        if protocol == _OWNER and kind in _SCOPES and not flags & _CLONED:
            attributes = unpack(body[ROUTE_HEADER.size :])
            address = socket.inet_ntoa(attributes.get(_DST, bytes(4)))
            source = socket.inet_ntoa(attributes[_PREFSRC]) if _PREFSRC in attributes else ""
            mtu = read_u32(unpack(attributes.get(_METRICS, b"")), _MTU)
            if IPv4Address(address) in _OVERLAY:
                found.add(Route(kind, address, length, read_u32(attributes, _OIF), source, mtu))
    return found
