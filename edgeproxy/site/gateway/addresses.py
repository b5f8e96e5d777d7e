"""Gateway addresses on this node's links. Every call to the kernel is one short exchange."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from edgeproxy.host.facts import Link
from edgeproxy.host.links import FOR_EVER, GATEWAY_METRIC, address_body, domain_of, host_bits, read_addresses
from edgeproxy.host.netlink import ADDRESS, Netlink
from edgeproxy.host.rtnetlink import encode
from edgeproxy.site.gateway import anycast
from edgeproxy.site.gateway.lan import Lans
from edgeproxy.site.gateway.timings import Timings

_NO_DAD, _NO_PREFIX_ROUTE = 0x02, 0x200  # linux/if_addr.h


class Addresses:
    """An IPv4 address is put on its link with a lifetime. An IPv6 one is joined as an anycast address."""

    def __init__(self, timings: Timings, own_macs: Callable[[], Collection[bytes]]) -> None:
        self._timings, self._own_macs, self._lans = timings, own_macs, Lans()
        self._joined: dict[str, anycast.Anycast] = {}
        self._is_new = True  # Until it has acted, what a predecessor has joined counts as this node's.

    def present(self, wanted: Collection[str]) -> dict[str, int]:
        """The gateway addresses here, each with its link's index. Others' anycast ones count if `wanted`."""
        found = {address: each.link.index for address, each in self._joined.items()}
        if self._is_new and wanted:
            found |= {address: link for address, link in anycast.joined().items() if address in wanted}
        return found | held()

    def tidy(self, links: Mapping[str, Link]) -> dict[str, int]:
        """Put each address behind its link's own, join what a predecessor has, and say what is present."""
        self._lans.keep_only(links.values())
        for address, index in out_of_order().items():
            release(address, index)
            hold(address, index, self._timings.lease)
        present, self._is_new = self.present(links), False
        for address, link in links.items():
            if ":" in address and present.get(address) == link.index:
                self._join(address, link)
        return present

    def hold(self, address: str, link: Link, lease: int, announce: bool) -> None:
        if ":" in address:
            self._join(address, link)
        else:
            hold(address, link.index, lease)
        if announce:
            self._lans.on(link).announce(address)

    def release(self, address: str, link: int) -> None:
        if joined := self._joined.pop(address, None):
            joined.close()
        release(address, link)

    async def answered_elsewhere(self, links: Mapping[str, Link]) -> set[str]:
        with suppress(OSError):  # A link has just gone.
            found = await self._lans.who_has(links.items(), 4, self._timings.quick_answer, override_only=True)
            return {address for address, macs in found.items() if macs.difference(self._own_macs())}
        return set()

    def leave(self, links: Mapping[str, int], leases: Mapping[str, int]) -> Callable[[], None]:
        """Leave the addresses to a successor. Call the result to close the IPv6 ones' sockets."""
        joined, self._joined, self._is_new = self._joined, {}, True
        self._lans.keep_only(())
        for address in leases.keys() - joined.keys():
            with suppress(OSError):
                hold(address, links[address], leases[address])

        def let_go() -> None:
            for address, each in joined.items():
                each.close()
                # With no successor and no peer to take it, it has to outlast this process.
                with suppress(OSError):
                    if leases.get(address) == FOR_EVER and address not in anycast.joined():
                        hold(address, each.link.index, FOR_EVER)

        return let_go

    def _join(self, address: str, link: Link) -> None:
        earlier = self._joined.get(address)
        if not earlier or earlier.link.mac != link.mac:
            release(address, link.index)  # A predecessor may have left it as a plain address.
            self._joined[address] = anycast.Anycast(address, link)
            if earlier:
                earlier.close()


def held() -> dict[str, int]:
    """The gateway addresses that are on a link, each with that link's index."""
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
