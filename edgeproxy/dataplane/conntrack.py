"""Deletes stale flows from the connection tracker, through pyroute2."""

import asyncio
import gc
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address, ip_network
from typing import Any

from pyroute2 import NetlinkError
from pyroute2.netlink import NETLINK_NETFILTER, NLM_F_ACK, NLM_F_REQUEST
from pyroute2.netlink.nfnetlink.nfctsocket import AsyncNFCTSocket, NFCTAttrTuple, nfct_msg

from edgeproxy.cluster.records import Family
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.model import TUNNEL_RANGES, Vip
from edgeproxy.dataplane.stale_flows import Flow, Sweep
from edgeproxy.host.netlink import Netlink

_DELETE = 1 << 8 | 2  # NFNL_SUBSYS_CTNETLINK, IPCTNL_MSG_CT_DELETE
_SEEN_REPLY = 2  # IPS_SEEN_REPLY
_TUNNELS = {family: ip_network(cidr) for family, cidr in TUNNEL_RANGES.items()}
_PROTOCOLS = {socket.IPPROTO_TCP: "tcp", socket.IPPROTO_UDP: "udp"}
# Each dump walks the kernel's whole table, but parsing an entry here costs far more than skipping it there.
_MAX_DUMPS_BY_PORT = 8


def delete_stale(sweep: Sweep, marks: Marks) -> int:
    """Return how many flows went. It blocks, so call it in a thread."""
    try:
        with _cycles_collected():
            families = {vip.family for vip in sweep.vips}
            return sum(asyncio.run(_sweep_family(sweep, family, marks)) for family in families)
    except NetlinkError as error:
        raise OSError(error.code, error.args[-1]) from error


@contextmanager
def _cycles_collected() -> Iterator[None]:
    """pyroute2's sockets and messages form cycles that hold large buffers.

    The collector counts objects, not bytes, and would let 50 MiB of them pile up. A full collection holds up
    DNS for as long as the cluster is large, so it runs only if some of them may have grown old meanwhile.
    """

    def agings() -> int:
        return sum(generation["collections"] for generation in gc.get_stats()[1:])

    before = agings()
    try:
        yield
    finally:
        gc.collect(1 if agings() == before else 2)


def _filters(sweep: Sweep, family: Family, domain: int) -> Iterator[dict[str, Any]]:
    vips = [vip for vip in sweep.vips if vip.family == family]
    ports = {vip.port for vip in vips if vip.protocol == "udp"}
    for port in ports if len(ports) <= _MAX_DUMPS_BY_PORT else (None,):
        yield {"tuple_orig": NFCTAttrTuple(family=domain, proto=socket.IPPROTO_UDP, dport=port)}
    if any(vip.protocol == "tcp" for vip in vips):
        yield {"status": 0, "status_mask": _SEEN_REPLY}


async def _sweep_family(sweep: Sweep, family: Family, marks: Marks) -> int:
    domain = socket.AF_INET6 if family == 6 else socket.AF_INET
    deleted = 0
    async with AsyncNFCTSocket(nfgen_family=domain) as reader:
        with Netlink(NETLINK_NETFILTER) as deleter:
            for wanted in _filters(sweep, family, domain):
                async for entry in await reader.dump(**wanted):
                    asked = NFCTAttrTuple.from_netlink(domain, entry.get_attr("CTA_TUPLE_ORIG"))
                    if asked.proto in _PROTOCOLS and sweep.is_stale(_flow(entry, asked, family, marks)):
                        deleted += _delete(deleter, entry, asked)
    return deleted


def _flow(entry: Any, asked: Any, family: Family, marks: Marks) -> Flow:
    reply = NFCTAttrTuple.from_netlink(asked.family, entry.get_attr("CTA_TUPLE_REPLY"))
    hop = marks.hop_of(entry.get_attr("CTA_MARK") or 0)
    return Flow(
        Vip(family, asked.daddr, _PROTOCOLS[asked.proto], asked.dport),
        reply.saddr,
        reply.sport,
        hop=hop if hop and ip_address(reply.daddr) in _TUNNELS[family] else 0,  # Else the mark is another's.
        replied=bool(entry.get_attr("CTA_STATUS") & _SEEN_REPLY),
    )


def _delete(deleter: Netlink, entry: Any, asked: Any) -> bool:
    """It must not await: pyroute2 would meanwhile read the whole dump ahead, into memory."""
    # With the id, a newer flow that has taken the same ports is spared.
    message = nfct_msg.create_from(
        tuple_orig=asked, id=entry.get_attr("CTA_ID"), zone=entry.get_attr("CTA_ZONE")
    )
    message["nfgen_family"] = asked.family
    message["header"].update(type=_DELETE, flags=NLM_F_REQUEST | NLM_F_ACK)
    message.encode()
    try:
        deleter.exchange(bytes(message.data))
    except FileNotFoundError:
        return False
    return True
