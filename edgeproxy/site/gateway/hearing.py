"""Whether anything arrives on a link. A cut beyond the first switch or converter leaves the carrier up.

VRRP notices such a cut only on the link that it runs on. On each other link, the members send an ARP probe or
a neighbour solicitation every second, and watch the link's count of packets received. No I/O.
"""

from collections.abc import Collection, Mapping

# Rounds with nothing received. Where two members hear nobody but each other, a cut silences both. The holder
# is the more patient, so that the address then stays where it is.
_STANDBY_ROUNDS, _HOLDER_ROUNDS = 3, 5


class Hearing:
    """Links are named by their index."""

    def __init__(self) -> None:
        self.silent: frozenset[int] = frozenset()
        self._counts: dict[int, int] = {}
        self._quiet_rounds: dict[int, int] = {}

    def is_quiet(self, link: int) -> bool:
        return self._quiet_rounds.get(link, 1) > 0

    def hears(self, link: int, holding: bool) -> bool:
        """A link that has yet to be counted is trusted only if it has an address already."""
        return link not in self.silent if link in self._counts else holding

    def note(self, counts: Mapping[int, int], holding: Collection[int]) -> None:
        """One round. `holding` are the links that have a gateway address."""
        earlier, self._quiet_rounds = self._quiet_rounds, {}
        silent = set()
        for link, count in counts.items():
            patience = _HOLDER_ROUNDS if link in holding else _STANDBY_ROUNDS
            if link not in self._counts:
                rounds = 1 if link in holding else patience
            else:
                rounds = earlier[link] + 1 if count == self._counts[link] else 0
            self._quiet_rounds[link] = rounds
            if rounds >= patience or (rounds and link in self.silent):
                silent.add(link)
        self._counts, self.silent = dict(counts), frozenset(silent)
