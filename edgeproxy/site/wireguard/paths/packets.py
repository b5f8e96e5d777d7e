"""The headers of echoes and probes, as raw sockets have them. No I/O."""

import struct

from edgeproxy.site.wireguard.paths.messages import Probe, read_probe

ECHO_REQUEST, ECHO_REPLY = 8, 0
SMALLEST_ECHO = 28
_TAG = b"wg"  # An echo's identifier.
_UDP = struct.Struct("!HHHH")


def echo(size: int) -> bytes:
    """`size` includes the IP header that the kernel adds."""
    return _icmp(ECHO_REQUEST, _TAG + bytes(2 + max(0, size - SMALLEST_ECHO)))


def is_answer(packet: bytes) -> bool:
    icmp = after_ipv4_header(packet)
    return icmp[:2] == bytes((ECHO_REPLY, 0)) and icmp[4:6] == _TAG


def answer_to(packet: bytes) -> bytes | None:
    icmp = after_ipv4_header(packet)
    return _icmp(ECHO_REPLY, icmp[4:]) if icmp[:2] == bytes((ECHO_REQUEST, 0)) and icmp[4:6] == _TAG else None


def datagram(source_port: int, port: int, payload: bytes) -> bytes:
    """With no checksum, which IPv4 allows. For IPv6 the kernel writes one."""
    return _UDP.pack(source_port, port, _UDP.size + len(payload), 0) + payload


def read_datagram(data: bytes, port: int) -> tuple[Probe, int] | None:
    """A probe for this port, and its source port."""
    if len(data) < _UDP.size:
        return None
    source_port, destination, _, _ = _UDP.unpack_from(data)
    probe = read_probe(data[_UDP.size :])
    return (probe, source_port) if probe and destination == port else None


def after_ipv4_header(packet: bytes) -> bytes:
    return packet[4 * (packet[0] & 0xF) :] if packet else b""


def _icmp(kind: int, rest: bytes) -> bytes:
    """RFC 1071: the one's complement sum of 16-bit words is the whole number modulo 65535."""
    start = bytes((kind, 0))
    return start + (-int.from_bytes(start + rest + bytes(len(rest) % 2)) % 0xFFFF).to_bytes(2) + rest
