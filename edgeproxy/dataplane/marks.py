"""Which bits of the packet and connection marks are ours, and what they say. No I/O.

Other programs use these marks too, some bit by bit and some as whole numbers, and no bit is free of them
all. So a bit alone never makes a packet ours: routing rules match the exact mark of a hop that is in use, and
netfilter's rules also ask whether the flow was translated. All other bits are left as they were found.
"""

import re
from functools import cached_property

from msgspec import Struct

from edgeproxy.dataplane.model import MAX_HOP_ID
from edgeproxy.runtime.config import MARK_MASK

MIN_BITS, MAX_BITS = 6, 2 + MAX_HOP_ID.bit_length()


class Marks(Struct, frozen=True, dict=True):
    """The mask's highest bit asks for masquerade, the next one flags a hop, and the rest hold its id.

    By default those are kube-proxy's 0x4000, which network plugins keep clear of, 0x1000, and 0xfff.
    """

    mask: int = MARK_MASK

    @classmethod
    def parse(cls, text: str) -> "Marks":
        mask = int(text, 16) if re.fullmatch(r"\s*0[xX][0-9a-fA-F]{1,8}\s*", text) else 0
        if not MIN_BITS <= mask.bit_count() <= MAX_BITS:
            raise ValueError(
                f"{text!r} is not a mask such as {MARK_MASK:#x}, with {MIN_BITS} to {MAX_BITS} of 32 bits set"
            )
        return cls(mask)

    @cached_property
    def bits(self) -> list[int]:
        return bits_of(self.mask)

    @property
    def masquerade(self) -> int:
        return self.bits[-1]

    @property
    def hop_flag(self) -> int:
        return self.bits[-2]

    @property
    def hop_mask(self) -> int:
        return self.mask ^ self.masquerade

    @property
    def max_hop(self) -> int:
        return (1 << len(self.bits) - 2) - 1

    def of_hop(self, hop: int) -> int:
        return self.hop_flag | sum(bit for place, bit in enumerate(self.bits) if hop >> place & 1)

    def hop_of(self, mark: int) -> int:
        """0 if the mark lacks the flag."""
        hop = sum(1 << place for place, bit in enumerate(self.bits[:-2]) if mark & bit)
        return hop if mark & self.hop_flag else 0


DEFAULT_MARKS = Marks()


def bits_of(mark: int) -> list[int]:
    """From the lowest."""
    return [1 << place for place in range(32) if mark >> place & 1]


def all_but(bits: int) -> int:
    return ~bits & 0xFFFFFFFF
