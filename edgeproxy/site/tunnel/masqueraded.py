"""Takes the tunnel addresses off the link, where release 0.1 put them, and keeps the flows that use them.

That release masqueraded its hops, and the kernel forgets every masqueraded flow when its address goes. So
each such flow is first replaced by a copy with the same translations, which is tied to no address. A packet
that came between the two steps would start a flow of its own, so a flow is replaced only while it is quiet.
"""

import asyncio
from contextlib import suppress

from edgeproxy.cluster.records import Family, family_of
from edgeproxy.dataplane import conntrack
from edgeproxy.dataplane.nftables.requests import NETLINK_NETFILTER
from edgeproxy.host.links import address_body, read_addresses
from edgeproxy.host.netlink import ACK, ADDRESS, CREATE, DUMP, EXCLUSIVE, Netlink, pack, unpack
from edgeproxy.runtime.tasks import in_thread
from edgeproxy.site.ip import packed

_LOOK_SECONDS = 1.5  # A flow's timeout is given in whole seconds.
_RELEASED_HOP_FLAG = (0x1000).to_bytes(4)

# linux/netfilter/nfnetlink_conntrack.h
_NESTED = 0x8000
_ORIGINAL, _REPLY, _STATUS, _PROTOCOL_INFO, _SOURCE_NAT, _TIMEOUT, _MARK = 1, 2, 3, 4, 6, 7, 8
_ID, _DESTINATION_NAT, _ZONE, _MARK_MASK = 12, 13, 18, 21
_ADDRESSES, _PORTS = 1, 2  # In a tuple.
_PROTOCOL, _SOURCE_PORT, _DESTINATION_PORT = 1, 2, 3
_NAT_PORTS, _TCP, _TCP_STATE, _TCP_FLAGS = 3, 1, 1, (4, 5)
_TIME_WAIT, _CLOSE = b"\7", b"\10"
_LIBERAL = b"\10\10"  # The flag and its mask. The copy does not know the connection's windows.
_SETTABLE_STATUS = 0b1110  # Confirmed, assured, and seen in reply.

Attributes = dict[int, bytes]


async def retire(link: int, address: str) -> None:
    """Call it once new flows are no longer masqueraded. Raises OSError."""
    if not await in_thread(is_on, link, address):
        return
    timeouts = {flow[_ID]: b"" for flow in await in_thread(_flows, address)}
    while timeouts := await in_thread(_replace_quiet, address, timeouts):  # noqa: ASYNC110
        await asyncio.sleep(_LOOK_SECONDS)
    await in_thread(_take_off, link, address)


def is_on(link: int, address: str) -> bool:
    return any((each.link, each.address) == (link, address) for each in read_addresses())


def _take_off(link: int, address: str) -> None:
    with Netlink() as kernel:
        kernel.delete(ADDRESS, address_body(link, address))


def _replace_quiet(address: str, timeouts: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """Takes and returns the timeout of each flow that is left, by its id. A packet would have renewed it."""
    left = {}
    for flow in _flows(address):
        if flow[_ID] not in timeouts:
            continue
        if flow[_TIMEOUT] < timeouts[flow[_ID]]:
            with Netlink(NETLINK_NETFILTER) as kernel, suppress(FileNotFoundError):
                kernel.exchange(_replacement(family_of(address), flow))
        else:
            left[flow[_ID]] = flow[_TIMEOUT]
    return left


def _flows(address: str) -> list[Attributes]:
    """The open ones whose replies come to the address."""
    family, hops = family_of(address), {_MARK: _RELEASED_HOP_FLAG, _MARK_MASK: _RELEASED_HOP_FLAG}
    request = conntrack.request(conntrack.GET, DUMP, family, hops)
    with Netlink(NETLINK_NETFILTER) as kernel:
        flows = [unpack(body[4:]) for body in kernel.exchange(request)]
    return [
        flow
        for flow in flows
        if packed(address) in unpack(unpack(flow[_REPLY])[_ADDRESSES]).values()
        and _SOURCE_PORT in unpack(unpack(flow[_REPLY])[_PORTS])
        and _tcp_state(flow) not in (_TIME_WAIT, _CLOSE)
    ]


def _tcp_state(flow: Attributes) -> bytes:
    return unpack(unpack(flow.get(_PROTOCOL_INFO, b"")).get(_TCP, b"")).get(_TCP_STATE, b"")


def _replacement(family: Family, flow: Attributes) -> bytes:
    """Three requests for one system call, so that the flow is missing only for microseconds."""
    # The numbers of the attributes for a tuple's two addresses, and for the address of a translation.
    source, destination, nat_address = (3, 4, 4) if family == 6 else (1, 2, 1)
    asked, asked_ports = (unpack(unpack(flow[_ORIGINAL])[each]) for each in (_ADDRESSES, _PORTS))
    reply, reply_ports = (unpack(unpack(flow[_REPLY])[each]) for each in (_ADDRESSES, _PORTS))

    def translation(side: int, port: int) -> bytes:
        return pack({nat_address: reply[side], _NESTED | _NAT_PORTS: pack({1: reply_ports[port]})})

    # The kernel derives the reply's tuple from the untranslated one.
    untranslated = {
        _NESTED | _ADDRESSES: pack({source: asked[destination], destination: asked[source]}),
        _NESTED | _PORTS: pack(
            {
                _PROTOCOL: asked_ports[_PROTOCOL],
                _SOURCE_PORT: asked_ports[_DESTINATION_PORT],
                _DESTINATION_PORT: asked_ports[_SOURCE_PORT],
            }
        ),
    }
    key = {_NESTED | _ORIGINAL: flow[_ORIGINAL]} | ({_ZONE: flow[_ZONE]} if _ZONE in flow else {})
    copy = key | {
        _NESTED | _REPLY: pack(untranslated),
        _NESTED | _SOURCE_NAT: translation(destination, _DESTINATION_PORT),
        _NESTED | _DESTINATION_NAT: translation(source, _SOURCE_PORT),
        _TIMEOUT: flow[_TIMEOUT],
        _MARK: flow[_MARK],
    }
    if state := _tcp_state(flow):
        tcp = pack({_TCP_STATE: state} | dict.fromkeys(_TCP_FLAGS, _LIBERAL))
        copy[_NESTED | _PROTOCOL_INFO] = pack({_NESTED | _TCP: tcp})
    elif _PROTOCOL_INFO in flow:
        copy[_NESTED | _PROTOCOL_INFO] = flow[_PROTOCOL_INFO]
    status = (int.from_bytes(flow[_STATUS]) & _SETTABLE_STATUS).to_bytes(4)
    return (
        conntrack.request(conntrack.DELETE, 0, family, key | {_ID: flow[_ID]})
        + conntrack.request(conntrack.NEW, CREATE | EXCLUSIVE, family, copy)
        + conntrack.request(conntrack.NEW, ACK, family, key | {_STATUS: status})
    )
