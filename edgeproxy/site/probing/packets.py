"""The probes on the wire, and their answers. No I/O.

Every probe carries the agent's `tag` and its own `number`, 16 bits each: as an echo's identifier and
sequence number, or as a SYN's sequence number. A probe always sends the same packet, so it keeps one
connection-tracking entry, and a server takes a repeat for a retransmission.
"""

import struct
from typing import NamedTuple

from edgeproxy.cluster.records import Family
from edgeproxy.site.ip import packed, unpacked
from edgeproxy.site.probes import Outcome

_TCP = 6  # Its IP protocol number.
SYN, RST, ACK = 0x02, 0x04, 0x10
ECHO = {4: 8, 6: 128}
ECHO_REPLY = {4: 0, 6: 129}
# The type and code that a failed neighbour lookup gives. A firewall's rejection has other codes.
NO_NEIGHBOUR = {4: bytes((3, 1)), 6: bytes((1, 3))}
MAX_NUMBER = 0xFFFE  # A SYN-ACK acknowledges one more, which must not carry into the tag.


class Answer(NamedTuple):
    outcome: Outcome
    number: int
    address: str  # Of what was probed.


def echo(family: Family, tag: int, number: int) -> bytes:
    """For IPv6 the kernel writes its own checksum over this one."""
    start, end = bytes((ECHO[family], 0)), struct.pack("!HH", tag, number)
    return start + _checksum(start + end) + end


def segment(source: tuple[str, int], target: tuple[str, int], tag: int, number: int, flag: int) -> bytes:
    """A SYN, or the RST that withdraws it."""
    sequence = (tag << 16 | number) + (flag == RST)
    start = struct.pack("!HHIIBBH", source[1], target[1], sequence, 0, 5 << 4, flag, 1024)
    # The two families' pseudo-headers differ in layout, but add up alike.
    pseudo_header = packed(source[0]) + packed(target[0]) + struct.pack("!HH", _TCP, 20)
    return start + _checksum(pseudo_header + start) + bytes(2)


def read_segment(family: Family, packet: bytes, sender: str, tag: int) -> Answer | None:
    header = _payload(family, packet)
    if len(header) < 20:
        return None
    its_tag, acknowledged, flags = struct.unpack_from("!HHxB", header, 8)
    if its_tag != tag or not flags & ACK or not flags & (SYN | RST):
        return None
    return Answer(Outcome.RESET if flags & RST else Outcome.ANSWER, acknowledged - 1, sender)


def read_icmp(family: Family, packet: bytes, sender: str, tag: int) -> Answer | None:
    message = _payload(family, packet)
    if len(message) < 8:
        return None
    if message[0] == ECHO_REPLY[family]:
        outcome, address, header = Outcome.ANSWER, sender, message
    elif message[:2] == NO_NEIGHBOUR[family]:
        quoted = message[8:]
        target, header = (quoted[24:40], quoted[40:]) if family == 6 else (quoted[16:20], _payload(4, quoted))
        if len(header) < 8 or len(target) not in (4, 16):
            return None
        outcome, address = Outcome.NO_NEIGHBOUR, unpacked(target)
        if address == sender:
            return None  # It is there, then: this is its firewall's doing.
    else:
        return None
    its_tag, number = struct.unpack_from("!HH", header, 4)  # The same place in an echo and in a SYN.
    return Answer(outcome, number, address) if its_tag == tag else None


def _payload(family: Family, packet: bytes) -> bytes:
    """A raw IPv4 socket passes the IP header on, and an IPv6 one does not."""
    return packet[(packet[0] & 0x0F) * 4 :] if family == 4 and packet else packet


def _checksum(data: bytes) -> bytes:
    """RFC 1071: the one's complement sum of 16-bit words is the whole number modulo 65535."""
    return (-int.from_bytes(data) % 0xFFFF).to_bytes(2)
