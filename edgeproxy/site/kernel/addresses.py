"""Gateway addresses on this node's links. Every call is one short exchange with the kernel.

They are leased, so that a node whose agent has died lets go of an address that another has taken over.
"""

import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

from edgeproxy.site.kernel import entries, netlink
from edgeproxy.site.kernel.netlink import ADDRESS, ROUTE, Netlink
from edgeproxy.site.packets import unpacked

FOR_EVER = 0xFFFFFFFF

_IFA_RT_PRIORITY = 9
# The metric of an address that has no route: harmless, and it tells ours from all others.
_OURS = netlink.u32(4793)
_IFA_FLAGS, _NO_DAD, _NO_PREFIX_ROUTE = 8, 0x02, 0x200


def held() -> dict[str, int]:
    """With the index of each one's link."""
    return {address: link for address, link, ours in _read() if ours}


def hosts_own() -> set[str]:
    """Every other address of this host."""
    return {address for address, _, ours in _read() if not ours}


def hold(address: str, link: int, seconds: int) -> None:
    # In IPv6 it is deprecated, so that it is never the source of the node's own traffic (RFC 6724).
    lifetimes = struct.pack("II8x", 0 if ":" in address else seconds, seconds)
    flags = netlink.u32(_NO_DAD | _NO_PREFIX_ROUTE)
    more = netlink.pack({entries.IFA_CACHEINFO: lifetimes, _IFA_FLAGS: flags, _IFA_RT_PRIORITY: _OURS})
    with Netlink() as kernel:
        kernel.new(ADDRESS, entries.address(link, address).body() + more)


def release(address: str, link: int) -> None:
    with Netlink() as kernel, suppress(OSError):  # Its lease ran out just now.
        kernel.delete(ADDRESS, entries.address(link, address).body())


def default_routers() -> set[str]:
    with Netlink() as kernel:
        routes = kernel.dump(ROUTE, bytes(12))
    defaults = (body for body in routes if body[0] in (socket.AF_INET, socket.AF_INET6) and not body[1])
    return {unpacked(via) for body in defaults if (via := netlink.unpack(body[12:]).get(entries.RTA_GATEWAY))}


def _read() -> Iterator[tuple[str, int, bool]]:
    with Netlink() as kernel:
        bodies = kernel.dump(ADDRESS, bytes(8))
    for body in bodies:
        attributes = netlink.unpack(body[8:])
        address = attributes.get(entries.IFA_LOCAL) or attributes.get(entries.IFA_ADDRESS)
        if address and body[0] in (socket.AF_INET, socket.AF_INET6):
            yield (
                unpacked(address),
                struct.unpack_from("I", body, 4)[0],
                attributes.get(_IFA_RT_PRIORITY) == _OURS,
            )
