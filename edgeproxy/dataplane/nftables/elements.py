"""Frontends as the elements of sets and maps, and changes to them as transactions. No I/O.

Keys and data are in the kernel's form: fields side by side, each padded to whole 32-bit words.

A change may be too large for one transaction. So it is made in three phases, which may be cut anywhere and
still send every new flow to a target of the old frontend or of the new:

1. *Fill*: make the new frontend's picker if it is missing, and write the slots that are new or changed.
2. *Redirect*: in one step, point the VIP at that picker and change its other properties.
3. *Clear*: delete what only the old frontend used.
"""

import struct
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from ipaddress import ip_network
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from edgeproxy.dataplane.marks import bits_of
from edgeproxy.dataplane.model import Action, Balance, Change, Frontend, Target, Verdict, Vip
from edgeproxy.dataplane.nftables.endpoint_ids import ID_BYTES, EndpointIds, ServicePort, port_of
from edgeproxy.dataplane.nftables.layout import FIRST_SLOT, Layout, Picker, hop_set, slot_map
from edgeproxy.dataplane.slots import BLOCK, blocks, difference, is_large, reassign

# A transaction is one datagram, and a user namespace caps that at about 400 KB.
MAX_ELEMENTS_AT_ONCE = 1000

ElementKey: TypeAlias = bytes | tuple[bytes, bytes]  # A pair is a range: its first and its last key.
Value: TypeAlias = bytes | str  # A map's data, or a verdict as nft writes it. A set's members have b"".
Elements: TypeAlias = dict[str, dict[ElementKey, Value]]  # By the name of the set or map.

_PROTOCOLS = {"tcp": 6, "udp": 17, "sctp": 132}
_PORT, _PROTOCOL_AND_PORT = struct.Struct("!H2x"), struct.Struct("!B3xH2x")
_HOP_OF = attrgetter("hop")


class Transaction:
    """The kernel deletes first, and then adds."""

    def __init__(self) -> None:
        self.deleted: Elements = defaultdict(dict)
        self.added: Elements = defaultdict(dict)
        self.size = 0

    def add(self, name: str, members: Mapping[ElementKey, Value]) -> None:
        self.added[name].update(members)
        self.size += len(members)

    def delete(self, name: str, keys: Iterable[ElementKey]) -> None:
        for key in keys:
            if self.added[name].pop(key, None) is None:
                self.deleted[name][key] = b""
                self.size += 1


class _Side(NamedTuple):
    """A frontend's `action` or its `outside`, where that is a Balance."""

    frontend: Frontend
    picker: Picker
    targets: tuple[Target, ...]


class Generation:
    """Tracks what one generation of rules holds. It assumes that the kernel takes every transaction."""

    def __init__(self, layout: Layout, pack_address: Callable[[str], bytes]) -> None:
        self.layout = layout
        self._pack_address = pack_address
        self._ids = EndpointIds()
        self._pending = Transaction()
        self._pickers: dict[Picker, int] = {}  # Those in the kernel, with how many frontends use each.
        self._chains: Counter[str] = Counter()  # How many pickers use each chain,
        self._maps: Counter[str] = Counter()  # and each map.
        self._shared: Counter[tuple[str, bytes]] = Counter()  # How many users each member of a set has.
        # The slots of large frontends, by VIP and `outside`, once they differ from the order of the targets.
        self._slots: dict[tuple[Vip, bool], list[Target]] = {}

    def inherit_ids(
        self, frontends: Collection[Frontend], old: Iterable[tuple[bytes, bytes]], hops: Mapping[bytes, int]
    ) -> None:
        """Take over another generation's endpoint IDs, and with them every client's affinity.

        `old` has the elements that lead from a VIP and an ID to a target, and `hops` has each ID's hop.
        """
        sticky = [each for each in frontends if any(side.affinity_seconds for side in each.balances())]
        sticky.sort(key=port_of)
        # What is read stays packed, and goes port by port, so that it adds nothing to the peak of memory.
        found: dict[ServicePort, bytearray] = defaultdict(bytearray)
        by_key = {self._key(each.vip): found[port_of(each)] for each in sticky}
        width = len(self._pack_address("::" if self.layout.ip == "ip6" else "0.0.0.0")) + _PORT.size
        for key, target in old if sticky else ():
            if (packed_pairs := by_key.get(key[:-ID_BYTES])) is not None and len(target) == width:
                packed_pairs += key[-ID_BYTES:] + target
        del by_key
        for port, its_frontends in groupby(sticky, port_of):
            known: dict[bytes, list[bytes]] = defaultdict(list)
            for endpoint_id, target in struct.iter_unpack(f"{ID_BYTES}s{width}s", found.pop(port)):
                known[target].append(endpoint_id)
            balances = (balance for each in its_frontends for balance in each.balances() if known)
            targets = list(dict.fromkeys(each for balance in balances for each in balance.targets))
            # Unrouted pods of several nodes may have one address, so those whose hop agrees come first.
            for any_hop in (False, True) if hops else (True,):
                for each, packed in zip(targets, self._packed(targets), strict=True):
                    for endpoint_id in known.get(packed, ()):
                        if any_hop or hops.get(endpoint_id, 0) == each.hop:
                            self._ids.inherit(port, each, endpoint_id)

    def transactions(
        self, changes: Sequence[Change], max_elements: int = MAX_ELEMENTS_AT_ONCE
    ) -> Iterator[str | Transaction]:
        """In order: scripts that make pickers, and changes of elements.

        Each phase goes through all of the changes before the next begins. That keeps the new verdicts in few
        transactions, which matters because each such transaction makes the kernel check all of our rules.
        """
        for phase in (self._fill, self._redirect, self._clear):
            for old, new in changes:
                for script in phase(old, new):  # Each yields wherever a transaction may end.
                    if script:
                        yield script
                    if self._pending.size >= max_elements:
                        yield self._take_pending()
        if self._pending.size:
            yield self._take_pending()

    def expected(self, frontends: Iterable[Frontend]) -> Iterator[Transaction]:
        """Transactions that add these frontends' own elements. KeyError: one has not been written."""
        transaction = Transaction()
        for frontend in frontends:
            parts = list(self._entry(frontend).items())
            for outside, side in _sides(frontend).items():
                slots = self._slots.get((frontend.vip, outside), side.targets)
                if set(slots) != set(side.targets):
                    raise KeyError(frontend.vip)
                for block in blocks(len(slots)):
                    parts.append(self._slot_elements(side, block, slots))
                    if side.picker.uses_ids:
                        parts.append(self._id_elements(side, slots[block.start : block.stop]))
            for name, members in parts:
                transaction.add(name, members)
                if transaction.size >= MAX_ELEMENTS_AT_ONCE:
                    yield transaction
                    transaction = Transaction()
        yield transaction

    def unused_pickers(self) -> list[Picker]:
        return [picker for picker, users in self._pickers.items() if not users]

    def deletion_of(self, picker: Picker) -> str:
        """The script that deletes an unused picker, less what it shares with others."""
        return self.layout.delete(
            [name for name in self.layout.chains(picker) if self._chains[name] == 1],
            [name for name in self.layout.maps(picker) if self._maps[name] == 1],
        )

    def forget(self, picker: Picker) -> None:
        """For when the kernel has taken `deletion_of` it."""
        del self._pickers[picker]
        self._chains -= Counter(self.layout.chains(picker))
        self._maps -= Counter(self.layout.maps(picker))

    def _fill(self, old: Frontend | None, new: Frontend | None) -> Iterator[str]:
        for outside, side in _sides(new).items():
            picker, vip = side.picker, side.frontend.vip
            if picker not in self._pickers:
                yield from self.layout.add_picker(picker, self._chains)
                self._chains.update(self.layout.chains(picker))
                self._maps.update(self.layout.maps(picker))
            self._pickers[picker] = self._pickers.get(picker, 0) + 1

            earlier = _counterpart(old, side)
            before, (went, came) = earlier.targets if earlier else (), _turnover(earlier, side)
            for start in range(0, len(came), BLOCK):
                self._count_targets(side, came[start : start + BLOCK], 1)
                yield ""

            slots: Sequence[Target] = side.targets
            if before and is_large(slots):
                slots = self._slots[vip, outside] = self._slots.get((vip, outside)) or list(before)
                changed = reassign(slots, went, came)
            else:
                changed = [n for n, each in enumerate(slots) if len(came) == len(slots) or before[n] != each]
            by_block: dict[int, list[int]] = defaultdict(list)
            for slot in changed:
                by_block[slot // BLOCK].append(slot)
            for block in by_block.values():
                name, members = self._slot_elements(side, block, slots)
                if before:
                    self._pending.delete(name, self._slot_keys(vip, [n for n in block if n < len(before)]))
                self._pending.add(name, members)
                yield ""

    def _redirect(self, old: Frontend | None, new: Frontend | None) -> Iterator[str]:
        before, after = self._entry(old) if old else {}, self._entry(new) if new else {}
        for name, members in before.items():
            self._pending.delete(name, [key for key, _ in members.items() - after.get(name, {}).items()])
        for name, members in after.items():
            self._pending.add(name, dict(members.items() - before.get(name, {}).items()))
        for frontend, step in ((new, 1), (old, -1)):
            if frontend and frontend.is_cluster_ip:
                self._count_member("cluster-ips", self._pack_address(frontend.vip.address), step)
            if frontend and frontend.is_gateway:
                self._count_member("gateways", self._pack_address(frontend.vip.address), step)
        yield ""

    def _clear(self, old: Frontend | None, new: Frontend | None) -> Iterator[str]:
        for outside, side in _sides(old).items():
            self._pickers[side.picker] -= 1
            later = _counterpart(new, side)
            after, (went, _) = later.targets if later else (), _turnover(side, later)
            if not later:
                self._slots.pop((side.frontend.vip, outside), None)
            for block in blocks(len(side.targets))[len(after) // BLOCK :]:
                keys = self._slot_keys(side.frontend.vip, range(max(block.start, len(after)), block.stop))
                self._pending.delete(self._slot_map(side.picker, block.start), keys)
                yield ""
            for start in range(0, len(went), BLOCK):
                self._count_targets(side, went[start : start + BLOCK], -1)
                yield ""

    def _count_targets(self, side: _Side, targets: Sequence[Target], step: int) -> None:
        """Add or delete all that these targets need, other than their slots."""
        for address in [self._pack_address(each.address) for each in targets if each.local]:
            self._count_member("hairpins", address * 2, step)
        if not side.picker.uses_ids:
            return
        port = port_of(side.frontend)
        if step > 0:
            self._ids.acquire(port, targets)
        if side.picker.hops:
            for each, endpoint_id in zip(targets, self._ids.of(port, targets), strict=True):
                for bit in bits_of(self.layout.marks.of_hop(each.hop)) if each.hop else ():
                    self._count_member(hop_set(bit), endpoint_id, step)
        if step > 0:
            self._pending.add(*self._id_elements(side, targets))
        else:
            self._pending.delete(*self._id_elements(side, targets))
            self._ids.release(port, targets)

    def _count_member(self, name: str, key: bytes, step: int) -> None:
        """A member of a shared set comes with its first user, and goes with its last."""
        if (name, key) not in self._shared:
            self._pending.add(self.layout.prefix + name, {key: b""})
        self._shared[name, key] += step
        if not self._shared[name, key]:
            del self._shared[name, key]
            self._pending.delete(self.layout.prefix + name, (key,))

    def _entry(self, frontend: Frontend) -> Elements:
        """The elements that a packet meets before the picker."""
        g, key = self.layout.prefix, self._key(frontend.vip)
        kind = "addresses" if frontend.vip.address else "node-ports"
        elements: Elements = {g + kind: {key: self._verdict(frontend.vip, frontend.action, False)}}
        if frontend.outside is not None:
            elements[f"{g}outside-{kind}"] = {key: self._verdict(frontend.vip, frontend.outside, True)}
        if frontend.ignores_node:
            elements[f"{g}not-for-node"] = {key: b""}
        if frontend.allowed_sources is not None:
            elements[f"{g}guarded"] = {key: b""}
            elements[f"{g}allowed"] = {
                (key + each.network_address.packed, key + each.broadcast_address.packed): b""
                for each in map(ip_network, frontend.allowed_sources)
            }
        return elements

    def _verdict(self, vip: Vip, action: Action, outside: bool) -> str:
        if isinstance(action, Balance):
            return f"goto {self.layout.name(_picker(vip, action, outside))}"
        refuse = f"goto {self.layout.prefix}refuse"
        return {Verdict.REFUSE: refuse, Verdict.DROP: "drop", Verdict.IGNORE: "accept"}[action]

    def _slot_elements(
        self, side: _Side, numbers: Sequence[int], slots: Sequence[Target]
    ) -> tuple[str, dict[ElementKey, Value]]:
        """For slots of one block. Each leads to its target, or to its target's ID."""
        targets, picker = [slots[number] for number in numbers], side.picker
        values = self._ids.of(port_of(side.frontend), targets) if picker.uses_ids else self._packed(targets)
        keys = self._slot_keys(side.frontend.vip, numbers)
        return self._slot_map(picker, numbers[0]), dict(zip(keys, values, strict=True))

    def _id_elements(self, side: _Side, targets: Sequence[Target]) -> tuple[str, dict[ElementKey, Value]]:
        key, ids = self._key(side.frontend.vip), self._ids.of(port_of(side.frontend), targets)
        pairs = zip(ids, self._packed(targets), strict=True)
        return self.layout.stem(side.picker), {key + each: target for each, target in pairs}

    def _slot_map(self, picker: Picker, slot: int) -> str:
        stem = self.layout.stem(picker)
        return slot_map(stem, slot // BLOCK) if picker.uses_ids else stem

    def _slot_keys(self, vip: Vip, numbers: Iterable[int]) -> list[bytes]:
        key = self._key(vip)
        return [key + (FIRST_SLOT + number).to_bytes(4, sys.byteorder) for number in numbers]

    def _key(self, vip: Vip) -> bytes:
        port = _PROTOCOL_AND_PORT.pack(_PROTOCOLS[vip.protocol], vip.port)
        return self._pack_address(vip.address) + port if vip.address else port

    def _packed(self, targets: Iterable[Target]) -> list[bytes]:
        return [self._pack_address(each.address) + _PORT.pack(each.port) for each in targets]

    def _take_pending(self) -> Transaction:
        full, self._pending = self._pending, Transaction()
        return full


def split_key(key: bytes) -> tuple[bytes, int, int]:
    """A VIP's packed address, which a NodePort lacks, its protocol's number, and its port."""
    return key[:-8], int.from_bytes(key[-8:-7]), int.from_bytes(key[-4:-2])


def _sides(frontend: Frontend | None) -> dict[bool, _Side]:
    """By whether it is the side for outside clients."""
    if frontend is None:
        return {}
    return {
        outside: _Side(frontend, _picker(frontend.vip, action, outside), action.targets)
        for outside, action in ((False, frontend.action), (True, frontend.outside))
        if isinstance(action, Balance)
    }


def _counterpart(frontend: Frontend | None, side: _Side) -> _Side | None:
    """The same side of another frontend at that VIP, if its elements are in the same maps."""
    other = _sides(frontend).get(side.picker.outside)
    return other if other and other.picker.sharing == side.picker.sharing else None


def _turnover(old: _Side | None, new: _Side | None) -> tuple[Sequence[Target], Sequence[Target]]:
    """The targets that went, and those that came. When a VIP passes to another Service, none stays."""
    if old and new and port_of(old.frontend) == port_of(new.frontend):
        return difference(old.targets, new.targets)
    return old.targets if old else (), new.targets if new else ()


def _picker(vip: Vip, balance: Balance, outside: bool) -> Picker:
    size, hops = len(balance.targets), any(map(_HOP_OF, balance.targets))
    if is_large(balance.targets):
        size += -size % BLOCK
    return Picker(not vip.address, outside, balance.masquerade, size, balance.affinity_seconds, hops)
