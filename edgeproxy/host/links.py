"""Reads links and sets addresses, through pyroute2. Every call blocks, so make it in a thread."""

import errno
import socket
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from pyroute2 import IPRoute, NetlinkError

from edgeproxy.host.facts import HostFacts, Link

_IFF_UP = 1
_IFA_F_NODAD = 2
_RT_SCOPE_LINK = 253
_RT_TABLE_MAIN = 254


@contextmanager
def _netlink() -> Iterator[Any]:
    try:
        with IPRoute() as route:
            yield route
    except NetlinkError as error:
        raise OSError(error.code, error.args[-1]) from error


def read_facts() -> HostFacts:
    with _netlink() as route:
        prefixes: dict[int, list[tuple[str, int]]] = {}
        for each in route.get_addr():
            address = each.get("IFA_LOCAL") or each.get("IFA_ADDRESS")
            prefixes.setdefault(each["index"], []).append((address, each["prefixlen"]))
        defaults = {
            each.get("RTA_OIF")
            for family in (socket.AF_INET, socket.AF_INET6)
            for each in route.route("dump", family=family)
            if each["dst_len"] == 0 and each["table"] == _RT_TABLE_MAIN and each.get("RTA_GATEWAY")
        }
        return HostFacts(
            tuple(
                Link(
                    name=each.get("IFLA_IFNAME"),
                    index=each["index"],
                    kind=_kind(each),
                    mtu=each.get("IFLA_MTU"),
                    up=bool(each["flags"] & _IFF_UP),
                    master=each.get("IFLA_MASTER") or 0,
                    addresses=tuple(address for address, _ in prefixes.get(each["index"], ())),
                    prefixes=tuple(
                        f"{address}/{length}" for address, length in prefixes.get(each["index"], ())
                    ),
                    has_default_route=each["index"] in defaults,
                )
                for each in route.get_links()
            )
        )


def _kind(link: Any) -> str:
    return str(link.get(("IFLA_LINKINFO", "IFLA_INFO_KIND")) or "")


def hold_addresses(name: str, add: Collection[str], remove: Collection[str]) -> None:
    """Keep addresses on a link of their own. It is an empty bridge, since some kernels lack dummy links."""
    with _netlink() as route:
        if not route.link_lookup(ifname=name):
            route.link("add", ifname=name, kind="bridge")
        index = route.link_lookup(ifname=name)[0]
        route.link("set", index=index, state="up")
        for each in route.get_addr(index=index):
            if each.get("IFA_ADDRESS") in remove:
                route.addr("del", index=index, address=each.get("IFA_ADDRESS"), prefixlen=each["prefixlen"])
        for address in add:
            if ":" in address:
                # Deprecated, so that it is never picked as the source of the node's own traffic (RFC 6724).
                lifetimes = {"preferred_lft": 0, "valid_lft": 0xFFFFFFFF}
                route.addr(
                    "replace", index=index, address=address, prefixlen=128, flags=_IFA_F_NODAD, **lifetimes
                )
            else:
                route.addr("replace", index=index, address=address, prefixlen=32, scope=_RT_SCOPE_LINK)


def delete_link(name: str) -> bool:
    """Return whether it was there."""
    try:
        with _netlink() as route:
            route.link("del", index=socket.if_nametoindex(name))
    except OSError as error:
        if error.errno in (None, errno.ENODEV):
            return False
        raise
    return True
