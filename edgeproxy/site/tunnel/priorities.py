"""Where the hops' routing rules go among those of other programs. No I/O.

No fixed place is safe. A rule that is added without a priority, as wg-quick's are, lands just ahead of all
the others, so ours move ahead of whichever rule might take a hop's packet.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from edgeproxy.site.tunnel.entries import LOCAL_TABLE

COUNT = 4  # Ours take this many priorities in a row.
USUAL = 40
# Two rules without a priority need two numbers ahead of ours, or they would end up in the wrong order.
_FIRST_POSSIBLE = 2


class ForeignRule(NamedTuple):
    priority: int
    table: int = 0
    mark: int = 0
    mask: int = 0
    inverted: bool = False

    def may_take(self, marks: Collection[int]) -> bool:
        """Its other conditions are taken as met."""
        matches = self.inverted or any(not (mark ^ self.mark) & self.mask for mark in marks)
        return matches and self.table != LOCAL_TABLE


class Place(NamedTuple):
    first: int
    behind: tuple[int, ...] = ()  # The priorities of rules that leave no room ahead of them.


def place(foreign: Iterable[ForeignRule], marks: Collection[int]) -> Place:
    near = [rule for rule in foreign if rule.priority < USUAL + COUNT]
    taken = {rule.priority for rule in near}
    rivals = sorted({rule.priority for rule in near if rule.may_take(marks)})
    # Unmarked packets jump over our rules, so none of another program's may lie between them.
    free = [
        first for first in range(_FIRST_POSSIBLE, USUAL + 1) if taken.isdisjoint(range(first, first + COUNT))
    ] or [USUAL + COUNT]
    return min(
        (Place(first, tuple(each for each in rivals if each < first)) for first in free),
        key=lambda each: (len(each.behind), -each.first),
    )
