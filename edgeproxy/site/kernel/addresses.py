"""Gateway addresses on this node's links. Every call is one short exchange with the kernel.

They are leased, so that a node whose agent has died lets go of an address that another has taken over.
"""

import struct
from contextlib import suppress

from edgeproxy.host import netlink
from edgeproxy.host.links import read_addresses
from edgeproxy.host.netlink import ADDRESS, Netlink
from edgeproxy.site.kernel import entries

_IFA_RT_PRIORITY = 9
# The metric of an address that has no route: harmless, and it tells ours from all others.
_OURS = netlink.u32(4793)
_IFA_FLAGS, _NO_DAD, _NO_PREFIX_ROUTE = 8, 0x02, 0x200


def held() -> dict[str, int]:
    """With the index of each one's link."""
    return {
        each.address: each.link for each in read_addresses() if each.attributes.get(_IFA_RT_PRIORITY) == _OURS
    }


def hosts_own() -> set[str]:
    """Every other address of this host."""
    return {each.address for each in read_addresses() if each.attributes.get(_IFA_RT_PRIORITY) != _OURS}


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
