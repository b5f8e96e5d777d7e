"""Numbered places for a frontend's targets, so that one pod's change is a small change of rules. No I/O.

The kernel picks among the *slots* 0 to N-1, so there must be no gaps. A small frontend fills them in the
order of its targets. A large one leaves each target in its slot for as long as it can.
"""

from collections.abc import Sequence
from itertools import compress, count, filterfalse

from edgeproxy.dataplane.model import Target

# Slots are written in blocks of this many, and a frontend with more is *large*. It is a little above the
# 100 endpoints of a full slice.
BLOCK = 128


def is_large(targets: Sequence[Target]) -> bool:
    return len(targets) > BLOCK


def blocks(size: int) -> list[range]:
    return [range(start, min(start + BLOCK, size)) for start in range(0, size, BLOCK)]


def difference(old: tuple[Target, ...], new: tuple[Target, ...]) -> tuple[list[Target], list[Target]]:
    """The targets that went, and those that came."""
    if old == new:
        return [], []
    if not old or not new:
        return list(old), list(new)
    # First strip the blocks that are equal at either end. Unchanged slices give the very same objects, which
    # compare much faster than they hash. Each round reverses the lists, so two restore their order.
    for _ in ("from the front", "from the back"):
        same = 0
        while same < len(old) and old[same : same + BLOCK] == new[same : same + BLOCK]:
            same += BLOCK
        old, new = old[same:][::-1], new[same:][::-1]
    return list(filterfalse(set(new).__contains__, old)), list(filterfalse(set(old).__contains__, new))


def reassign(slots: list[Target], went: Sequence[Target], came: Sequence[Target]) -> list[int]:
    """Change `slots` in place, and return those that now hold another target.

    A newcomer takes a freed slot, or else a new one at the end. Other freed slots are filled from the end.
    """
    freed = list(compress(count(), map(set(went).__contains__, slots))) if went else []
    size = len(slots) - len(freed) + len(came)
    vacant = [slot for slot in freed if slot < size] + list(range(len(slots), size))
    displaced = filterfalse(set(went).__contains__, slots[size:])
    slots[size:] = ()
    slots += came[: size - len(slots)]  # Only to make room.
    for slot, target in zip(vacant, (*came, *displaced), strict=True):
        slots[slot] = target
    return vacant
