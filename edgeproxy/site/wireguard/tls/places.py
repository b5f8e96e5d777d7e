"""A bounded set of connections, in which a newcomer always finds a place. No I/O.

The source that holds the most gives up its oldest. So a flood from a few addresses displaces only itself. A
flood from many displaces no favoured connection, unless all are favoured.
"""

from collections.abc import Iterator
from ipaddress import IPv6Address, ip_address
from typing import Generic, TypeVar

_T = TypeVar("_T")
_SITE_PREFIX_BYTES = 6  # One subscriber may have a whole /48.


def source_of(address: str) -> bytes:
    """What counts as one sender."""
    parsed = ip_address(address.partition("%")[0])
    if isinstance(parsed, IPv6Address):
        return parsed.ipv4_mapped.packed if parsed.ipv4_mapped else parsed.packed[:_SITE_PREFIX_BYTES]
    return parsed.packed


class Places(Generic[_T]):
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._holders: dict[_T, tuple[bool, bytes]] = {}
        # By whether they are favoured, and then by source. The oldest come first.
        self._held: dict[bool, dict[bytes, dict[_T, None]]] = {False: {}, True: {}}

    def __len__(self) -> int:
        return len(self._holders)

    def __iter__(self) -> Iterator[_T]:
        return iter(list(self._holders))

    def add(self, item: _T, source: bytes, favoured: bool = False) -> _T | None:
        """Return the one that has lost its place, if any. A source is favoured for one place only."""
        evicted = None
        if len(self) >= self._capacity:
            evicted = next(iter(max((self._held[False] or self._held[True]).values(), key=len)))
            self.discard(evicted)
        favoured = favoured and source not in self._held[True]
        self._holders[item] = favoured, source
        self._held[favoured].setdefault(source, {})[item] = None
        return evicted

    def discard(self, item: _T) -> None:
        if holder := self._holders.pop(item, None):
            favoured, source = holder
            del self._held[favoured][source][item]
            if not self._held[favoured][source]:
                del self._held[favoured][source]
