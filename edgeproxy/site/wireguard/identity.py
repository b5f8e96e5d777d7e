"""Who a node is to its WireGuard peers: its name, its number and its public key. No I/O.

The number gives the node its addresses inside the tunnel:

    end   248.0.0.0/8 plus the number. Traffic for the node itself goes there.
    via   249.0.0.0/8 plus the number for the first rendezvous, 250.0.0.0/8 for the second, and so on.
          What is sent there goes to that rendezvous, which passes it on.
"""

import binascii
import hashlib
from ipaddress import IPv4Address

from msgspec import Struct

MAX_NUMBER = (1 << 24) - 2  # A range's first and last addresses are not used.
OVERLAY_RANGE = "248.0.0.0/5"
END_RANGE = "248.0.0.0/8"

_END_OCTET = 248
_KEY_BYTES = 32
_CANDIDATES = 4  # Among 5,000 nodes, all four are taken for one name in 10^14.


class Identity(Struct, frozen=True, gc=False):
    node: str
    number: int
    public_key: str  # In base64, as `wg` prints it.

    @property
    def end(self) -> str:
        return end_address(self.number)

    def via(self, rendezvous: int) -> str:
        return via_address(self.number, rendezvous)


def end_address(number: int) -> str:
    return str(IPv4Address(_END_OCTET << 24 | number))


def via_address(number: int, rendezvous: int) -> str:
    """`rendezvous` counts from 0, in an order on which all nodes agree."""
    return str(IPv4Address((_END_OCTET + 1 + rendezvous) << 24 | number))


def via_range(rendezvous: int) -> str:
    return f"{via_address(0, rendezvous)}/8"


def number_at(address: str) -> int:
    """The number in an end or via address."""
    return int(IPv4Address(address)) & 0xFF_FFFF


def numbers_for(node: str) -> tuple[int, ...]:
    """The numbers that a node may take, best first. Having so few, it cannot pick another node's at will."""
    digest = hashlib.blake2s(node.encode(errors="replace"), digest_size=4 * _CANDIDATES).digest()
    return tuple(1 + int.from_bytes(digest[at : at + 4]) % MAX_NUMBER for at in range(0, len(digest), 4))


def is_key(text: str) -> bool:
    """Only the one spelling that `wg` prints counts, so equal keys are equal text. All zeros is no key."""
    try:
        raw = binascii.a2b_base64(text)
    except ValueError:
        return False
    return len(raw) == _KEY_BYTES and any(raw) and binascii.b2a_base64(raw, newline=False).decode() == text


def is_sound(identity: Identity) -> bool:
    return identity.number in numbers_for(identity.node) and is_key(identity.public_key)
