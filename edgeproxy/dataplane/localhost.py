"""The pair of links by which NodePorts are served on 127.0.0.1.

The kernel lets a flow from 127.0.0.1 leave by a link only if that link has `route_localnet`, which also lets
whoever is on it reach all that listens on loopback (CVE-2020-8558). So no real link gets that setting. The
flow is translated twice instead, and between the two it crosses a veth pair that has both ends on this node:

    127.0.0.1 > 127.0.0.1:port   is translated to   CLIENT > SERVER:port,   and leaves by LINK.
    CLIENT > SERVER:port         arrives by PEER,   and is a Service's frontend like any other.

Neither address is on any link. With the rules gone, the ports are closed and nothing else is open.
"""

import socket
from contextlib import suppress

from edgeproxy.dataplane.model import LOCALHOST_CLIENT, LOCALHOST_LINK, LOCALHOST_SERVER
from edgeproxy.host import links
from edgeproxy.host.monitor import HostMonitor
from edgeproxy.host.netlink import CREATE, EXCLUSIVE, LINK, ROUTE, Netlink
from edgeproxy.host.rtnetlink import encode
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.tasks import Wakeup, in_thread

_PEER = "edgeproxy-lo1"
# A link without ARP sends each frame to its own MAC address. Both ends have this one, so the peer takes it.
_MAC = "02:65:64:67:65:7f"
_RETRY_SECONDS = 5

# linux/if.h, ip.h and rtnetlink.h
_UP_WITHOUT_ARP, _ROUTE_LOCALNET = 0x1 | 0x80, 26
# A static route to one address on the link.
_HOST_ROUTE = {"family": socket.AF_INET, "dst_len": 32, "proto": 4, "scope": 253, "type": 1}


class LocalhostLinks:
    def __init__(self, context: Context, host: HostMonitor) -> None:
        self._wanted = context.config.proxy.localhost_node_ports and context.config.proxy.enabled
        self._problems = context.problems
        self._wakeup = Wakeup()
        if self._wanted:
            host.observers.append(self._wakeup)

    async def run(self) -> None:
        while True:
            failure = None
            try:
                await in_thread(_set_up if self._wanted else remove)
            except OSError as error:
                failure = f"cannot set up the veth link {LOCALHOST_LINK}: {error.strerror}"
            self._problems.set("AddressFailed", "NodePorts on 127.0.0.1", failure)
            await self._wakeup.wait(_RETRY_SECONDS if failure else None)


def remove() -> bool:
    """Return whether it was there. Its peer and their routes go with it."""
    return links.delete_link(LOCALHOST_LINK)


def _set_up() -> None:
    peer = {"IFLA_IFNAME": _PEER, "IFLA_ADDRESS": _MAC}
    pair = {"IFLA_INFO_KIND": "veth", "IFLA_INFO_DATA": {"VETH_INFO_PEER": peer}}
    with Netlink() as kernel:
        with suppress(FileExistsError):
            kernel.new(
                LINK, encode(LINK, ifname=LOCALHOST_LINK, address=_MAC, linkinfo=pair), CREATE | EXCLUSIVE
            )
        for name, address in ((LOCALHOST_LINK, LOCALHOST_SERVER), (_PEER, LOCALHOST_CLIENT)):
            link = socket.if_nametoindex(name)
            links.set_ipv4_options(link, {_ROUTE_LOCALNET: name == LOCALHOST_LINK})
            kernel.new(LINK, encode(LINK, index=link, flags=_UP_WITHOUT_ARP, change=_UP_WITHOUT_ARP), 0)
            kernel.new(ROUTE, encode(ROUTE, dst=address, oif=link, **_HOST_ROUTE))
