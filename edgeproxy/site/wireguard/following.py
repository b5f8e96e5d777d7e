"""The label selectors by which peers' Nodes are followed. No I/O.

A selector cannot list names, but a Node's name allows only a few numbers, and its number is a label.
A changed selector costs a list of all its Nodes. So newcomers get a *batch* of their own. Batches are merged
only when there are too many, or when most of their Nodes are no longer peers.
"""

from collections.abc import Set

from msgspec import Struct

from edgeproxy.cluster import names
from edgeproxy.site.wireguard.identity import numbers_for

MAX_BATCHES = 3  # Each is a connection.
MAX_NAMED = 200  # Keeps a URL under 8 KiB. Past this, every Node that has a key is followed.
_SPARE = 4  # So many former peers never cause a list.


class Batch(Struct, frozen=True):
    selector: str
    nodes: frozenset[str] | None  # None: all.

    def covers(self, name: str) -> bool:
        return self.nodes is None or name in self.nodes


EVERYONE = (Batch(names.WIREGUARD_NUMBER, None),)


def batches_for(wanted: Set[str], earlier: tuple[Batch, ...]) -> tuple[Batch, ...]:
    if len(wanted) > (MAX_NAMED // 2 if earlier == EVERYONE else MAX_NAMED):
        return EVERYONE
    kept = tuple(batch for batch in earlier if batch.nodes and not batch.nodes.isdisjoint(wanted))
    followed = {name for batch in kept for name in batch.nodes or ()}
    if newcomers := wanted - followed:
        kept += (_batch(newcomers),)
    if len(kept) > MAX_BATCHES or len(followed - wanted) > max(len(wanted), _SPARE):
        return (_batch(wanted),)
    return kept


def _batch(nodes: Set[str]) -> Batch:
    numbers = sorted({number for name in nodes for number in numbers_for(name)})
    return Batch(f"{names.WIREGUARD_NUMBER} in ({','.join(map(str, numbers))})", frozenset(nodes))
