"""Keeps all that one source holds within its limit. No I/O."""

from edgeproxy.cluster.records import Record
from edgeproxy.sources import limits
from edgeproxy.sources.api.errors import TooLargeError
from edgeproxy.sources.decode import Item


class Budget:
    def __init__(self, memory_limit: int = limits.CHART_MIB) -> None:
        self.used, self.most = 0, limits.scaled(limits.STATE_BYTES, memory_limit)


class Share:
    """One query's part of the budget: the size of its copy, or of its list in progress if that is more."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._held, self._listed = budget, 0, 0

    def listing(self, size: int) -> None:
        """A list has grown to that size. Raises TooLargeError, after which it counts as dropped."""
        try:
            self._set(self._held, size)
        except TooLargeError:
            self._set(self._held, 0)
            raise

    def replace(self, size: int) -> None:
        self._set(size, 0)

    def change(self, held: tuple[Record, ...], new: Item | None) -> None:
        """For an event on the object that `held` came from. None is its deletion. Raises TooLargeError."""
        if new is None or new.records is not None:  # An unusable object leaves the old one in place.
            growth = limits.memory_for(new.records if new else ()) - limits.memory_for(held)
            self._set(max(0, self._held + growth), self._listed)

    def _set(self, held: int, listed: int) -> None:
        growth = max(held, listed) - max(self._held, self._listed)
        if growth > 0 and self._budget.used + growth > self._budget.most:
            most = f"{limits.size_text(self._budget.most)}; raise --memory-limit"
            raise TooLargeError(f"the cluster's Services, endpoints and Nodes would take more than {most}")
        self._budget.used += growth
        self._held, self._listed = held, listed
