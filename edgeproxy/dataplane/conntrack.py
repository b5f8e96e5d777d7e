"""Deletes stale flows from the connection tracker, by ctnetlink. Every call blocks.

A node may track hundreds of thousands of flows, of which a change concerns a few. So the kernel is asked to
leave out the others, and of what it sends only a flow to a changed VIP is decoded. The dump is read
one datagram at a time, so memory does not grow with the table.
"""

import errno
import os
import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from ipaddress import ip_address, ip_network

from edgeproxy.cluster.records import FAMILIES, Family, socket_family
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.model import ANY_LOCAL, FAR_RANGES, TUNNEL_RANGES, Vip
from edgeproxy.dataplane.stale_flows import Flow, Sweep
from edgeproxy.host import netlink
from edgeproxy.host.netlink import pack, u32
from edgeproxy.runtime.tasks import check_cancelled

# linux/netlink.h and linux/netfilter/nfnetlink_conntrack.h
_NETLINK_NETFILTER, _NESTED = 12, 0x8000
NEW, GET, DELETE = 0x100, 0x101, 0x102
_ORIGINAL, _REPLY, _STATUS, _MARK, _ID, _ZONE, _FILTER, _STATUS_MASK = 1, 2, 3, 8, 12, 18, 25, 26
_MARK_MASK = 21
_TUPLE_IP, _TUPLE_PROTO, _IPV4_DST, _PROTO_NUMBER, _PROTO_DST_PORT = 1, 2, 2, 1, 3
_FILTER_ORIGINAL, _BY_DST, _BY_PROTOCOL, _BY_DST_PORT = 1, 1 << 1, 1 << 3, 1 << 5
_SEEN_REPLY = 2

# Source, destination, protocol, source port and destination port, less their attributes' headers. The kernel
# always writes a tuple in this order, and starts each entry with the original one.
_TUPLES = {4: struct.Struct("!8x4s4x4s8xB7xH6xH"), 6: struct.Struct("!8x16s4x16s8xB7xH6xH")}
_FIRST_TUPLE_AT = 8

_PROTOCOLS = {"udp": socket.IPPROTO_UDP, "tcp": socket.IPPROTO_TCP}  # UDP first: its flows never end.
_TUNNELS = [ip_network(cidr) for cidr in (*TUNNEL_RANGES.values(), *FAR_RANGES.values())]
_MAX_DUMPS_BY_PORT = 4  # Each walks the kernel's whole table. For more ports, one dump serves them all.
_DELETES_AT_ONCE = 64  # Each may bring an error message, and all must fit in the socket's buffer.


def delete_stale(sweep: Sweep, marks: Marks) -> int:
    """Return how many flows went."""
    deleted, batch = 0, []
    with netlink.open_socket(_NETLINK_NETFILTER) as deleter:
        deleter.setblocking(False)
        for protocol in _PROTOCOLS:
            for family in FAMILIES:
                vips = [vip for vip in sweep.vips if vip.family == family and vip.protocol == protocol]
                for entry in _entries_for(vips, family, protocol):
                    if sweep.is_stale(_flow(entry, family, protocol, marks)):
                        batch.append(_deletion(entry, family))
                    if len(batch) == _DELETES_AT_ONCE:
                        deleted += _flush(deleter, batch)
                deleted += _flush(deleter, batch)
    return deleted


def far_hops_in_use(marks: Marks) -> set[int]:
    """The ids of the encrypted hops that tracked flows take."""
    flagged = dict.fromkeys((_MARK, _MARK_MASK), marks.hop_flag.to_bytes(4))
    entries = (entry for family in FAMILIES for entry in _far_entries(family, flagged))
    return {marks.hop_of(int.from_bytes(entry.get(_MARK, b""))) for entry in entries}


def delete_far_flows() -> None:
    """With their link and its rules gone, their packets would follow the ordinary routes."""
    with netlink.open_socket(_NETLINK_NETFILTER) as deleter:
        deleter.setblocking(False)
        for family in FAMILIES:
            for entry in _far_entries(family, {}):
                _flush(deleter, [_deletion(entry, family)])


def _far_entries(family: Family, conditions: dict[int, bytes]) -> Iterator[dict[int, bytes]]:
    clients = ip_network(FAR_RANGES[family])
    for body in dump(request(GET, netlink.DUMP, family, conditions)):
        entry = netlink.unpack(body[4:])
        if any(
            ip_address(each) in clients
            for each in netlink.unpack(netlink.unpack(entry[_REPLY])[_TUPLE_IP]).values()
        ):
            yield entry


def _entries_for(vips: Sequence[Vip], family: Family, protocol: str) -> Iterator[dict[int, bytes]]:
    """The attributes of each flow that may have been addressed to one of these."""
    domain = socket_family(family)
    addressed = {(socket.inet_pton(domain, vip.address), vip.port) for vip in vips if vip.address}
    node_ports = {vip.port for vip in vips if vip.address == ANY_LOCAL}
    ports = {vip.port for vip in vips}
    read_tuple, wanted = _TUPLES[family].unpack_from, _PROTOCOLS[protocol]
    by_port = ([vip for vip in vips if vip.port == port] for port in ports)
    for some in by_port if len(ports) <= _MAX_DUMPS_BY_PORT else [vips]:
        for body in dump(request(GET, netlink.DUMP, family, _filter(some))):
            _, address, number, _, port = read_tuple(body, _FIRST_TUPLE_AT)
            if number == wanted and (port in node_ports or (address, port) in addressed):
                yield netlink.unpack(body[4:])


def _filter(vips: Sequence[Vip]) -> dict[int, bytes]:
    """What these have in common. Linux ignores the filter before 5.8, and its status before 5.15."""
    family, address, protocol, port = vips[0]
    fields, original, flags = {_PROTO_NUMBER: bytes([_PROTOCOLS[protocol]])}, {}, _BY_PROTOCOL
    if all(vip.port == port for vip in vips):
        fields[_PROTO_DST_PORT], flags = port.to_bytes(2), flags | _BY_DST_PORT
    # Not for IPv6, where all but the newest kernels invert the comparison, and send every other flow.
    if family == 4 and address and all(vip.address == address for vip in vips):
        original[_TUPLE_IP | _NESTED], flags = pack({_IPV4_DST: socket.inet_aton(address)}), flags | _BY_DST
    unreplied = {_STATUS: bytes(4), _STATUS_MASK: _SEEN_REPLY.to_bytes(4)}
    return {
        _ORIGINAL | _NESTED: pack({**original, _TUPLE_PROTO | _NESTED: pack(fields)}),
        _FILTER | _NESTED: pack({_FILTER_ORIGINAL: u32(flags)}),
        **(unreplied if protocol == "tcp" else {}),
    }


def dump(query: bytes) -> Iterator[bytes]:
    """The body of each flow that the kernel sends in reply."""
    with netlink.open_socket(_NETLINK_NETFILTER) as reader:
        reader.send(query)
        while True:
            check_cancelled()
            for message in netlink.receive(reader):
                if message.kind != NEW:
                    _raise_error(message)
                    return
                yield message.body


def _flow(entry: dict[int, bytes], family: Family, protocol: str, marks: Marks) -> Flow:
    _, asked_for, _, _, asked_port = _TUPLES[family].unpack_from(entry[_ORIGINAL])
    server, client, _, server_port, _ = _TUPLES[family].unpack_from(entry[_REPLY])
    mark = int.from_bytes(entry.get(_MARK, b""))
    # Another program may set the same bit. Only a flow that takes a hop also has a source in the tunnel.
    takes_hop = mark & marks.hop_flag and any(ip_address(client) in each for each in _TUNNELS)
    return Flow(
        Vip(family, socket.inet_ntop(socket_family(family), asked_for), protocol, asked_port),
        socket.inet_ntop(socket_family(family), server),
        server_port,
        hop=marks.hop_of(mark) if takes_hop else 0,
        replied=bool(int.from_bytes(entry[_STATUS]) & _SEEN_REPLY),
    )


def _deletion(entry: dict[int, bytes], family: Family) -> bytes:
    """With the id, a newer flow that has taken the same ports is spared."""
    identity = {kind: entry[kind] for kind in (_ID, _ZONE) if kind in entry}
    return request(DELETE, 0, family, {_ORIGINAL | _NESTED: entry[_ORIGINAL], **identity})


def _flush(deleter: socket.socket, batch: list[bytes]) -> int:
    """Send and empty the batch, and return how many flows went. Only a failure gets an answer, at once."""
    deleted = len(batch)
    if batch:
        deleter.send(b"".join(batch))
        batch.clear()
    with suppress(BlockingIOError):
        while True:
            for message in netlink.receive(deleter):
                deleted -= 1
                _raise_error(message, unless=errno.ENOENT)  # The flow has ended meanwhile.
    return deleted


def request(kind: int, flags: int, family: Family, attributes: dict[int, bytes]) -> bytes:
    return netlink.request(kind, flags, struct.pack("B3x", socket_family(family)) + pack(attributes))


def _raise_error(message: netlink.Message, unless: int = 0) -> None:
    if (code := -struct.unpack_from("i", message.body)[0]) not in (0, unless):
        raise OSError(code, os.strerror(code))
