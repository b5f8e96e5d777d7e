"""The nodes that this one deals with, and the identity of each inside the tunnel. No I/O."""

import hashlib
import itertools
from collections.abc import Iterable

from msgspec import Struct

from edgeproxy.cluster import names
from edgeproxy.cluster.records import Family, Node, family_of
from edgeproxy.scope.tiers import group_of
from edgeproxy.site.ip import unpacked

_TUNNEL_PREFIX_6 = bytes.fromhex("fd6564676570") + bytes(6)


class Identity(Struct, frozen=True, gc=False):
    """Who a node is. It stays the same whatever the node's address, and however it is reached."""

    name: str
    number: int  # 27 bits of a hash of the name, so that all nodes agree on it without exchanging messages.

    @property
    def mac(self) -> bytes:
        return b"\x02\x65" + self.number.to_bytes(4)

    @property
    def tunnel_addresses(self) -> tuple[str, str]:
        return self.tunnel_address(4), self.tunnel_address(6)

    def tunnel_address(self, family: Family) -> str:
        """It lies in TUNNEL_RANGES."""
        if family == 4:
            return unpacked((0xF000_0000 | self.number).to_bytes(4))
        return unpacked(_TUNNEL_PREFIX_6 + self.number.to_bytes(4))


class Member(Struct, frozen=True, gc=False):
    """A node, and what its Node object says of it at present."""

    identity: Identity
    address: str  # The Node's first address in the IP family that this node uses between nodes.
    preferred_relay: bool = False
    preferred_gateway: bool = False

    @property
    def name(self) -> str:
        return self.identity.name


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
            preferred = (node.labels.get(label) == "true" for label in (names.RELAY, names.GATEWAY))
            (peers if is_peer else others)[node.name] = Member(
                Identity(node.name, number), address, *preferred
            )
    return Roster(group, peers.pop(own.name), peers, others)


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2s(text.encode(errors="replace"), digest_size=4).digest())
