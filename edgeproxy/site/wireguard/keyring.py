"""Which key this node believes for each peer, and why none for the others. No I/O.

Theory of operation. The first key seen on a Node is *pinned* to that Node's UID. After that:

    the Node shows the pinned key         The peer is believed. Its number may change.
    it shows another key                  That is reported, and the pinned key stays in force.
    an administrator has accepted a key   That key is pinned, once the Node shows it.
    the Node has another UID              It was recreated, so it starts afresh.
    it is gone, or shows no key           The peer loses its access. The pin stays, so that taking a key
                                          away and putting another there is still a change.

A peer that calls first is introduced by a rendezvous, and believed at once, before its Node has been read.
Such a key only lets the caller in, which the rendezvous could do in its own name anyway. A node to which
this one sends its own flows is never believed on the rendezvous's word, and the Node always overrules it.

No two peers may have one number or one key. Whoever has it keeps it, and between newcomers the name that
sorts first wins.
"""

import re
from collections.abc import Collection, Iterable

from msgspec import Struct, structs

from edgeproxy.cluster.records import Node
from edgeproxy.site.wireguard import faults
from edgeproxy.site.wireguard.faults import KeyFault
from edgeproxy.site.wireguard.identity import Identity, is_sound
from edgeproxy.site.wireguard.publication import publication_of

MAX_CALLERS = 5000  # The most nodes that Kubernetes supports.
MAX_IDLE_PINS = 5000  # Of nodes that are no longer peers. The longest idle go first.

_NODE_NAME = re.compile(r"[a-z0-9][-a-z0-9.]{0,252}")


class Pin(Struct, frozen=True, gc=False):
    uid: str
    number: int
    key: str
    revoked: bool = False  # When last read, the Node was gone or showed no key.


class Keyring:
    def __init__(self, pins: dict[str, Pin], callers: dict[str, Identity | None]) -> None:
        self.pins = pins  # The longest idle come first.
        self.callers = callers  # With the rendezvous's word, until the Node has been read.
        self.believed: dict[str, Identity] = {}
        self.faults: dict[str, KeyFault] = {}
        self.by_number: dict[int, Identity] = {}
        # The Nodes that have been read, and what is wrong there.
        self._read: dict[str, tuple[Node | None, KeyFault | None]] = {}

    def observe(self, name: str, node: Node | None) -> None:
        """Take in what the cluster says now. None: it has no such Node."""
        if name not in self._read or self._read[name][0] is not node:
            pin, fault = judge(name, node, self.pins.get(name))
            self._read[name] = node, fault
            if pin:
                self.pins[name] = pin
        if name in self.callers:
            self.callers[name] = None

    def holders(self) -> set[str]:
        """The nodes whose pins are in force."""
        return {name for name, pin in self.pins.items() if not pin.revoked}

    def introduce(self, caller: Identity) -> None:
        has_room = caller.node in self.callers or len(self.callers) < MAX_CALLERS
        if has_room and _NODE_NAME.fullmatch(caller.node) and is_sound(caller):
            known = caller.node in self._read or caller.node in self.pins
            self.callers[caller.node] = None if known else caller

    def settle(self, wanted: Collection[str], own: Identity | None) -> None:
        """Work out `believed`, `by_number` and `faults`, for the wanted nodes and the callers."""
        peers = {*wanted, *self.callers} - {own.node if own else ""}
        self._forget_all_but(peers)
        claims = [claim for name in peers if (claim := self._claim(name, name in wanted))]
        claims.sort(
            key=lambda each: (each.node not in self.pins, self.believed.get(each.node) != each, each.node)
        )
        self.faults = {name: fault for name, (_, fault) in self._read.items() if fault}
        self._admit(claims, own)
        for name in peers - self.believed.keys() - self.faults.keys():
            self.faults[name] = faults.missing(name) if name in self.pins else faults.not_looked_up(name)

    def _claim(self, name: str, wanted: bool) -> Identity | None:
        if pin := self.pins.get(name):
            return None if pin.revoked else Identity(name, pin.number, pin.key)
        return None if wanted else self.callers[name]

    def _admit(self, claims: Iterable[Identity], own: Identity | None) -> None:
        by_number = {own.number: own} if own else {}
        by_key = {own.public_key: own} if own else {}
        self.believed = {}
        for claim in claims:
            if holder := by_key.get(claim.public_key):
                self.faults[claim.node] = faults.shared(claim.node, holder.node)
            elif holder := by_number.get(claim.number):
                self.faults[claim.node] = faults.contested(claim.node, holder.node)
            else:
                self.believed[claim.node] = by_number[claim.number] = by_key[claim.public_key] = claim
        self.by_number = by_number

    def _forget_all_but(self, peers: set[str]) -> None:
        self._read = {name: reading for name, reading in self._read.items() if name in peers}
        idle = [name for name in self.pins if name not in peers][-MAX_IDLE_PINS:]
        self.pins = {name: self.pins[name] for name in (*idle, *sorted(peers & self.pins.keys()))}


def judge(name: str, node: Node | None, pin: Pin | None) -> tuple[Pin | None, KeyFault | None]:
    """The pin that follows from one reading of a Node, and what is wrong with that Node."""
    revoked = structs.replace(pin, revoked=True) if pin else None
    try:
        shown = publication_of(node) if node else None
    except ValueError as error:
        return revoked, faults.unreadable(name, str(error))
    if node is None or shown is None:
        return revoked, faults.missing(name)
    accepted = node.wireguard_accepted.strip()
    pinned = pin.key if pin and pin.uid == node.uid else accepted or shown.first_key
    if shown.key in (pinned, accepted):
        return Pin(node.uid, shown.number, shown.key), None
    if pin and pin.uid == node.uid:
        # Whoever changed the key must not be able to move the true node's addresses.
        return structs.replace(pin, revoked=False), faults.changed(name, shown.key)
    return revoked, faults.changed(name, shown.key)
