"""The nodes that this one deals with, and the identity of each inside the tunnel. No I/O."""

import hashlib
import itertools
import socket
from collections.abc import Iterable, Mapping

from msgspec import Struct

from edgeproxy.cluster import names
from edgeproxy.cluster.records import Family, Node, family_of
from edgeproxy.dataplane.model import MAX_HOP_ID
from edgeproxy.scope.tiers import group_of

_TUNNEL_PREFIX_6 = bytes.fromhex("fd6564676570") + bytes(6)

# Ids up to this leave the default mask's bits 0xf00 clear. Cilium, NetBird, Istio and mwan3 all set some of
# those, so their rules match no such hop, and no such hop's rule matches their packets.
_LAST_PLAIN_ID = 0xFF
# Of the higher ids, those that the same programs' marks would spell are given out last.
_CONTESTED_IDS = frozenset((*range(0x200, 0x300), *range(0xA00, 0xF00), 0x337, *range(0x100, 0x1000, 0x100)))


class Member(Struct, frozen=True, gc=False):
    name: str
    address: str  # Its Node's first address in the family that the tunnel runs over.
    number: int  # 27 bits, from its name, so that all nodes agree on it without a word.
    relays: bool = False  # Preferred as a relay.
    fronts: bool = False  # Preferred as the holder of a gateway address.

    @property
    def mac(self) -> bytes:
        return b"\x02\x65" + self.number.to_bytes(4)

    def tunnel_address(self, family: Family) -> str:
        """It lies in TUNNEL_RANGES."""
        if family == 4:
            return socket.inet_ntoa((0xF000_0000 | self.number).to_bytes(4))
        return socket.inet_ntop(socket.AF_INET6, _TUNNEL_PREFIX_6 + self.number.to_bytes(4))


class Roster(Struct, frozen=True):
    group: str = ""
    own: Member | None = None  # None while this Node has no address.
    peers: dict[str, Member] = {}  # The rest of the group.
    others: dict[str, Member] = {}  # Nodes outside it. Empty unless the pod network is unrouted.

    @property
    def everyone(self) -> dict[str, Member]:
        return self.peers | self.others


def roster_of(own: Node | None, nodes: Iterable[Node], group_labels: tuple[str, ...], whole: bool) -> Roster:
    """`whole` takes in the nodes of other groups too."""
    group = group_of(own.labels, group_labels) if own else ""
    if own is None or not own.addresses or not (group or whole):
        return Roster(group)
    family = min(map(family_of, own.addresses))
    taken = {0}
    peers: dict[str, Member] = {}
    others: dict[str, Member] = {}
    for node in sorted(nodes, key=lambda each: each.name):
        is_peer = node is own or (bool(group) and group_of(node.labels, group_labels) == group)
        address = next((each for each in node.addresses if family_of(each) == family), "")
        if address and (is_peer or whole):
            hashes = (_hash(f"{node.name}/{salt}") >> 5 for salt in itertools.count())
            taken.add(number := next(each for each in hashes if each not in taken))
            relays, fronts = (node.labels.get(label) == "true" for label in (names.RELAY, names.GATEWAY))
            (peers if is_peer else others)[node.name] = Member(node.name, address, number, relays, fronts)
    return Roster(group, peers.pop(own.name), peers, others)


def assign_hops(
    members: Mapping[str, Member], earlier: Mapping[str, int], most: int = MAX_HOP_ID
) -> dict[str, int]:
    """Running flows carry these ids, so a node keeps its own. Nodes past the first `most` get none."""
    hops = {name: hop for name, hop in earlier.items() if name in members and hop <= most}
    waiting = [member for name, member in members.items() if name not in hops]
    if not waiting:
        return hops
    free = set(range(1, most + 1)).difference(hops.values())
    plain = {hop for hop in free if hop <= _LAST_PLAIN_ID}
    tiers = [sorted(tier) for tier in (plain, free - plain - _CONTESTED_IDS, free & _CONTESTED_IDS)]
    for member in waiting[: len(free)]:
        tier = next(filter(None, tiers))
        hops[member.name] = tier.pop(member.number % len(tier))
    return hops


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2s(text.encode(errors="replace"), digest_size=4).digest())
