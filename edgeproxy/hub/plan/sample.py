"""A few of the fleet's endpoints for each group, by consistent hashing.

Sites lie on a ring, and a group takes one endpoint from each of the next few. So a change at one site reaches
only a few groups, and the same endpoints always give the same sample.
"""

import hashlib
from bisect import bisect, insort
from collections.abc import Container, Iterator, Sequence
from itertools import chain, islice, zip_longest
from operator import itemgetter
from typing import Generic, TypeVar

SAMPLE = 3

_T = TypeVar("_T")
_POINT = itemgetter(0)


class Ring(Generic[_T]):
    """A change returns the groups whose samples it may have changed."""

    def __init__(self) -> None:
        self._order: list[tuple[int, str]] = []
        self._sites: dict[str, list[tuple[int, _T]]] = {}  # Each is a ring of its own.
        self._visitors: dict[str | None, set[str]] = {}  # By site. None: those that went all the way round.

    def __bool__(self) -> bool:
        return bool(self._order)

    def add(self, site: str, address: str, item: _T) -> set[str]:
        affected = self._visitors.pop(site, set())
        if site not in self._sites:
            at = bisect(self._order, (_point(site), site))
            following = self._order[at % len(self._order)][1] if self._order else None
            affected = self._visitors.pop(following, set()) | self._visitors.pop(None, set())
            self._order.insert(at, (_point(site), site))
        insort(self._sites.setdefault(site, []), (_point(address), item), key=_POINT)
        return affected

    def remove(self, site: str, address: str, item: _T) -> set[str]:
        self._sites[site].remove((_point(address), item))
        if not self._sites[site]:
            del self._sites[site]
            self._order.remove((_point(site), site))
        return self._visitors.pop(site, set())

    def sample(self, group: str, without: Container[_T]) -> list[_T]:
        """With too few sites, it takes more from each."""
        by_site, within = [], _point(f"within {group}")
        for site in _around(self._order, _point(group)):
            self._visitors.setdefault(site, set()).add(group)
            items = (each for each in _around(self._sites[site], within) if each not in without)
            if (first := next(items, None)) is not None:
                by_site.append(chain([first], items))
                if len(by_site) == SAMPLE:
                    return list(map(next, by_site))
        self._visitors.setdefault(None, set()).add(group)
        return list(
            islice((each for turn in zip_longest(*by_site) for each in turn if each is not None), SAMPLE)
        )


def _around(ring: Sequence[tuple[int, _T]], point: int) -> Iterator[_T]:
    start = bisect(ring, point, key=_POINT)
    return (ring[index][1] for index in range(start - len(ring), start))


def _point(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())
