"""Hand-made IPv4 packets, for what no socket of this kernel will send."""

import socket
import struct

from edgeproxy.lab.waiting import wait_for

SCTP = 132


def _crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def sctp_init(source_port, port):
    """RFC 9260, 3.3.2."""
    header, chunk = (
        struct.pack("!HHI", source_port, port, 0),
        struct.pack("!BBHIIHHI", 1, 0, 20, 7, 65535, 1, 1, 1),
    )
    return header + struct.pack("<I", _crc32c(header + bytes(4) + chunk)) + chunk


def tcp_segment(source, destination, sequence, acknowledged, payload):
    header = struct.pack("!HHIIBBH", source[1], destination[1], sequence, acknowledged, 5 << 4, 0x18, 1000)
    pseudo = (
        socket.inet_aton(source[0])
        + socket.inet_aton(destination[0])
        + struct.pack("!HH", 6, 20 + len(payload))
    )
    total = sum(word for (word,) in struct.iter_unpack("!H", pseudo + header + payload))
    return header + struct.pack("!HH", 0xFFFF - total % 0xFFFF, 0) + payload


def next_packet(raw, wanted):
    """The first packet's (source address, transport header and data) for which `wanted` holds."""
    raw.settimeout(5)

    def received():
        packet, (source, _) = raw.recvfrom(2048)
        return wanted(packet[20:]) and (source, packet[20:])

    return wait_for(received, "a packet", every=0)
