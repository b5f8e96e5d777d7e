"""Shares a limited number of places between clients. No I/O.

One client may take every place while nobody else wants one. When none is free, the client that holds the most
gives up its oldest to a client that holds fewer (max-min fairness).
"""

from collections.abc import Iterator
from typing import Generic, TypeAlias, TypeVar

Client: TypeAlias = bytes  # The source address of a query, packed.

_T = TypeVar("_T")


class FairShare(Generic[_T]):
    def __init__(self) -> None:
        self._holders: dict[_T, Client] = {}
        self._held: dict[Client, dict[_T, None]] = {}  # Oldest first.

    def __len__(self) -> int:
        return len(self._holders)

    def __iter__(self) -> Iterator[_T]:
        return iter(self._holders)

    def count(self, client: Client) -> int:
        return len(self._held.get(client, ()))

    def oldest(self, client: Client) -> _T | None:
        return next(iter(self._held.get(client, ())), None)

    def add(self, item: _T, client: Client) -> None:
        """An item that two clients want counts against the one that holds less, where it is safer."""
        if item in self._holders and self.count(self._holders[item]) <= self.count(client) + 1:
            return
        self.discard(item)
        self._holders[item] = client
        self._held.setdefault(client, {})[item] = None

    def discard(self, item: _T) -> None:
        if (client := self._holders.pop(item, None)) is not None:
            del self._held[client][item]
            if not self._held[client]:
                del self._held[client]

    def to_evict_for(self, client: Client) -> _T | None:
        """None if `client` already has its share."""
        most = max(self._held.values(), key=len)
        return next(iter(most)) if len(most) > self.count(client) + 1 else None
