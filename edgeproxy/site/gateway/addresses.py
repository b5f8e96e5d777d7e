"""Gateway addresses on this node's links. Every call is one short exchange with the kernel.

They are leased, so that a node whose agent has died lets go of an address that another has taken over.
"""

from contextlib import suppress

from edgeproxy.host.links import GATEWAY_METRIC, address_body, domain_of, host_bits, read_addresses
from edgeproxy.host.netlink import ADDRESS, Netlink
from edgeproxy.host.rtnetlink import encode

_NO_DAD, _NO_PREFIX_ROUTE = 0x02, 0x200  # linux/if_addr.h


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
        elif not each.is_secondary:
            found |= {address: link for address, link in ours.items() if link == each.link}
    return found


def hold(address: str, link: int, seconds: int) -> None:
    # It is deprecated. So flannel, which prefers a permanent address to DHCP's, passes it over, and in IPv6
    # it is never the source of the node's own traffic (RFC 6724).
    body = encode(
        ADDRESS,
        family=domain_of(address),
        index=link,
        local=address,
        prefixlen=host_bits(address),
        cacheinfo={"ifa_preferred": 0, "ifa_valid": seconds},
        flags=_NO_DAD | _NO_PREFIX_ROUTE,
        rt_priority=GATEWAY_METRIC,
    )
    with Netlink() as kernel:
        kernel.new(ADDRESS, body)


def release(address: str, link: int) -> None:
    with Netlink() as kernel, suppress(OSError):  # Its lease ran out just now.
        kernel.delete(ADDRESS, address_body(link, address))
