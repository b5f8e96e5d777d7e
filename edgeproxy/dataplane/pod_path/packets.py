"""Just enough of IP, UDP and TCP to start a flow and to recognise what follows. No I/O."""

import struct
from ipaddress import ip_address
from typing import NamedTuple

from edgeproxy.dataplane.model import Vip

SYN, RST, ACK = 0x02, 0x04, 0x10

_TCP, _UDP = 6, 17
_HOP_LIMIT = 64


class Packet(NamedTuple):
    protocol: str
    source: str
    source_port: int
    destination: str
    destination_port: int
    sequence: int = 0
    flags: int = 0
    payload: bytes = b""  # Of UDP.


def udp(source: str, source_port: int, to: Vip, payload: bytes) -> bytes:
    segment = struct.pack("!4H", source_port, to.port, 8 + len(payload), 0) + payload
    return _in_ip(source, to.address, _UDP, segment, checksum_at=6)


def tcp(source: str, source_port: int, to: Vip, sequence: int, flags: int) -> bytes:
    segment = struct.pack("!HHIIBBHHH", source_port, to.port, sequence, 0, 5 << 4, flags, 0xFFFF, 0, 0)
    return _in_ip(source, to.address, _TCP, segment, checksum_at=16)


def parse(data: bytes) -> Packet | None:
    """None for anything but TCP or UDP straight after the IP header."""
    if len(data) < 28:
        return None
    if data[0] >> 4 == 6:
        protocol, addresses, segment = data[6], (data[8:24], data[24:40]), data[40:]
    else:
        protocol, addresses, segment = data[9], (data[12:16], data[16:20]), data[(data[0] & 15) * 4 :]
    if len(segment) < {_TCP: 20, _UDP: 8}.get(protocol, len(segment) + 1):
        return None
    source, destination = (str(ip_address(each)) for each in addresses)
    source_port, destination_port, sequence = struct.unpack_from("!HHI", segment)
    if protocol == _UDP:
        return Packet("udp", source, source_port, destination, destination_port, payload=segment[8:])
    return Packet("tcp", source, source_port, destination, destination_port, sequence, segment[13])


def _in_ip(source: str, destination: str, protocol: int, segment: bytes, checksum_at: int) -> bytes:
    addresses = ip_address(source).packed + ip_address(destination).packed
    # The pseudo-headers of both families sum to the same (RFC 768; RFC 8200, section 8.1).
    checksum = _checksum(addresses + struct.pack("!HH", protocol, len(segment)) + segment)
    segment = segment[:checksum_at] + checksum + segment[checksum_at + 2 :]
    if ":" in source:
        return struct.pack("!IHBB", 6 << 28, len(segment), protocol, _HOP_LIMIT) + addresses + segment
    start = struct.pack("!BBHIBB", 0x45, 0, 20 + len(segment), 0, _HOP_LIMIT, protocol)
    return start + _checksum(start + addresses) + addresses + segment


def _checksum(data: bytes) -> bytes:
    """RFC 1071. It is never zero, which in UDP means that there is none."""
    return (0xFFFF - int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF).to_bytes(2)
