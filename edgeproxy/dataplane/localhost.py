"""The pair of links by which NodePorts are served on 127.0.0.1.

The kernel lets a flow from 127.0.0.1 leave by a link only if that link has `route_localnet`, which also lets
whoever is on it reach all that listens on loopback (CVE-2020-8558). So no real link gets that setting. The
flow is translated twice instead, and between the two it crosses a veth pair that has both ends on this node:

    127.0.0.1 > 127.0.0.1:port   is translated to   CLIENT > SERVER:port,   and leaves by LINK.
    CLIENT > SERVER:port         arrives by PEER,   and is a Service's frontend like any other.

Neither address is on any link. With the rules gone, the ports are closed and nothing else is open.
"""

import errno
import socket
import struct

from edgeproxy.dataplane.model import LOCALHOST_CLIENT, LOCALHOST_LINK, LOCALHOST_SERVER
from edgeproxy.host import links
from edgeproxy.host.monitor import HostMonitor
from edgeproxy.host.netlink import CREATE, LINK, ROUTE, Netlink, pack, text, u32
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.tasks import Wakeup, in_thread

_PEER = "edgeproxy-lo1"
_MAC = b"\x02edge\x7f"  # Of both ends. A link without ARP sends to its own address, which is then the peer's.
_RETRY_SECONDS = 5

# linux/if.h, if_link.h, veth.h, ip.h and rtnetlink.h
_LINK_HEADER, _UP_WITHOUT_ARP = struct.Struct("4xIII"), 0x1 | 0x80
_IFLA_ADDRESS, _IFLA_IFNAME, _IFLA_LINKINFO, _IFLA_AF_SPEC = 1, 3, 18, 26
_INFO_KIND, _INFO_DATA, _VETH_PEER, _INET_CONF, _ROUTE_LOCALNET = 1, 2, 1, 1, 26
_ROUTE_HEADER = struct.pack("BBxxBBBB4x", socket.AF_INET, 32, 254, 4, 253, 1)  # Main, static, link, unicast.
_RTA_DST, _RTA_OIF, _EXCLUSIVE = 1, 4, 0x200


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
    def end(name: str, more: dict[int, bytes]) -> bytes:
        return _LINK_HEADER.pack(0, 0, 0) + pack({_IFLA_IFNAME: text(name), _IFLA_ADDRESS: _MAC, **more})

    pair = pack({_INFO_KIND: b"veth", _INFO_DATA: pack({_VETH_PEER: end(_PEER, {})})})
    with Netlink() as kernel:
        try:
            kernel.new(LINK, end(LOCALHOST_LINK, {_IFLA_LINKINFO: pair}), CREATE | _EXCLUSIVE)
        except OSError as error:
            if error.errno != errno.EEXIST:
                raise
        for name, address in ((LOCALHOST_LINK, LOCALHOST_SERVER), (_PEER, LOCALHOST_CLIENT)):
            index = socket.if_nametoindex(name)
            # By netlink, because a container's /proc/sys is read-only.
            setting = pack({_INET_CONF: pack({_ROUTE_LOCALNET: u32(name == LOCALHOST_LINK)})})
            header = _LINK_HEADER.pack(index, _UP_WITHOUT_ARP, _UP_WITHOUT_ARP)
            kernel.new(LINK, header + pack({_IFLA_AF_SPEC: pack([(socket.AF_INET, setting)])}), 0)
            kernel.new(
                ROUTE, _ROUTE_HEADER + pack({_RTA_DST: socket.inet_aton(address), _RTA_OIF: u32(index)})
            )
