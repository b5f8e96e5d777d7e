"""Gateway addresses on this node's links. Every call is one short exchange with the kernel.

They are leased, so that a node whose agent has died lets go of an address that another has taken over.
"""

import struct
from contextlib import suppress

from edgeproxy.host import netlink
from edgeproxy.host.links import GATEWAY_METRIC, IFA_RT_PRIORITY, read_addresses
from edgeproxy.host.netlink import ADDRESS, Netlink
from edgeproxy.site.tunnel import entries

_IFA_FLAGS, _SECONDARY, _NO_DAD, _NO_PREFIX_ROUTE = 8, 0x01, 0x02, 0x200


def held() -> dict[str, int]:
    """With the index of each one's link."""
    return {each.address: each.link for each in read_addresses() if each.is_gateway}


def out_of_order() -> dict[str, int]:
    """Those in IPv4 that are listed ahead of a primary address of the link, as after DHCP has put it back."""
    ours: dict[str, int] = {}
    found: dict[str, int] = {}
    for each in read_addresses():
        if ":" in each.address:
            continue
        if each.is_gateway:
            ours[each.address] = each.link
        elif not struct.unpack("I", each.attributes[_IFA_FLAGS])[0] & _SECONDARY:
            found |= {address: link for address, link in ours.items() if link == each.link}
    return found


def hold(address: str, link: int, seconds: int) -> None:
    # It is deprecated. So flannel, which prefers a permanent address to DHCP's, passes it over, and in IPv6
    # it is never the source of the node's own traffic (RFC 6724).
    more = {
        entries.IFA_CACHEINFO: struct.pack("II8x", 0, seconds),
        _IFA_FLAGS: netlink.u32(_NO_DAD | _NO_PREFIX_ROUTE),
        IFA_RT_PRIORITY: GATEWAY_METRIC,
    }
    with Netlink() as kernel:
        kernel.new(ADDRESS, entries.address(link, address).body() + netlink.pack(more))


def release(address: str, link: int) -> None:
    with Netlink() as kernel, suppress(OSError):  # Its lease ran out just now.
        kernel.delete(ADDRESS, entries.address(link, address).body())
