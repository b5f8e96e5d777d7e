"""Frontends as map elements, and changes to them as transactions. No I/O."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from edgeproxy.dataplane.marks import bits_of
from edgeproxy.dataplane.model import Action, Balance, Change, Frontend, Target, Verdict, Vip
from edgeproxy.dataplane.nftables.endpoint_ids import EndpointIds
from edgeproxy.dataplane.nftables.layout import Layout, Picker, hop_set, slot_key

# libnftables takes about 2.7 KB for each element of a transaction, and a user namespace caps its size.
MAX_ELEMENTS_AT_ONCE = 1000

Elements: TypeAlias = dict[str, dict[str, str]]  # Set or map name, key, value. A set's values are "".


def vip_key(vip: Vip) -> str:
    port = f"{vip.protocol} . {vip.port}"
    return f"{vip.address} . {port}" if vip.address else port


class _Transaction:
    def __init__(self, layout: Layout) -> None:
        self.size = 0
        self.prologue = ""
        self._layout = layout
        self._deleted: Elements = {}
        self._added: Elements = {}

    def change(self, old: Elements, new: Elements) -> None:
        for name, before in old.items():
            after = new.get(name, {})
            self._note(
                self._deleted, name, {key: "" for key, value in before.items() if after.get(key) != value}
            )
        for name, after in new.items():
            if before := old.get(name, {}):
                after = {key: value for key, value in after.items() if before.get(key) != value}
            self._note(self._added, name, after)

    def _note(self, into: Elements, name: str, elements: dict[str, str]) -> None:
        if elements:
            into.setdefault(name, {}).update(elements)
            self.size += len(elements)

    def __str__(self) -> str:
        changes = script(self._layout, "delete", self._deleted) + script(self._layout, "add", self._added)
        return self.prologue + self._layout.declare(self._deleted | self._added) + changes


def script(layout: Layout, verb: str, elements: Elements) -> str:
    def listed(members: dict[str, str]) -> str:
        return ",".join(
            [f"{key} : {value}" if value and verb == "add" else key for key, value in members.items()]
        )

    return "".join(
        f"{verb} element {layout.table} {name} {{ {listed(members)} }}\n"
        for name, members in elements.items()
        if members
    )


class Generation:
    """Knows what a generation holds, given that every transaction that it made went through."""

    def __init__(self, layout: Layout, ids: EndpointIds) -> None:
        self.layout = layout
        self._ids = ids
        self._pickers: dict[Picker, str] = {}  # Those in the kernel, with their names.
        self._picker_users: Counter[Picker] = Counter()
        self._shared_users: Counter[tuple[str, str]] = Counter()

    def transactions(self, changes: Iterable[Change]) -> Iterator[str]:
        """Bounded in size. All of one frontend's change is in the same one."""
        transaction = _Transaction(self.layout)
        shared_before: dict[tuple[str, str], bool] = {}
        for old, new in changes:
            before = self.elements(old) if old else {}
            for step, frontend in ((1, new), (-1, old)):
                if frontend:
                    self._count(frontend, step, transaction, shared_before)
            transaction.change(before, self.elements(new) if new else {})
            if transaction.size >= MAX_ELEMENTS_AT_ONCE:
                yield self._finish(transaction, shared_before)
                transaction, shared_before = _Transaction(self.layout), {}
        if last := self._finish(transaction, shared_before):
            yield last

    def unused_pickers(self) -> list[Picker]:
        return [picker for picker in self._pickers if not self._picker_users[picker]]

    def forget(self, picker: Picker) -> None:
        del self._pickers[picker], self._picker_users[picker]

    def elements(self, frontend: Frontend) -> Elements:
        """Those that belong to this frontend alone."""
        g, key = self.layout.prefix, vip_key(frontend.vip)
        kind = "addresses" if frontend.vip.address else "node-ports"
        elements: Elements = {}
        elements[g + kind] = {key: self._verdict(frontend, frontend.action, False, key, elements)}
        if frontend.outside is not None:
            elements[f"{g}outside-{kind}"] = {
                key: self._verdict(frontend, frontend.outside, True, key, elements)
            }
        if frontend.ignores_node:
            elements[f"{g}not-for-node"] = {key: ""}
        if frontend.allowed_sources is not None:
            elements[f"{g}guarded"] = {key: ""}
            elements[f"{g}allowed"] = {f"{key} . {cidr}": "" for cidr in frontend.allowed_sources}
        return elements

    def _verdict(
        self, frontend: Frontend, action: Action, outside: bool, key: str, elements: Elements
    ) -> str:
        if not isinstance(action, Balance):
            refuse = f"goto {self.layout.prefix}refuse"
            return {Verdict.REFUSE: refuse, Verdict.DROP: "drop", Verdict.IGNORE: "accept"}[action]
        picker = _picker(frontend.vip, action, outside)
        name, targets = self._pickers[picker], action.targets
        if picker.uses_ids:
            id_of: Callable[[Target], str] = lambda target: self._ids.of(frontend, target)  # noqa: E731
            elements[f"{name}/ids"] = {
                f"{key} . {slot_key(slot)}": id_of(each) for slot, each in enumerate(targets)
            }
            elements[name] = {f"{key} . {id_of(each)}": f"{each.address} . {each.port}" for each in targets}
        else:
            elements[name] = {
                f"{key} . {slot_key(slot)}": f"{each.address} . {each.port}"
                for slot, each in enumerate(targets)
            }
        return f"goto {name}"

    def _count(
        self,
        frontend: Frontend,
        step: int,
        transaction: _Transaction,
        shared_before: dict[tuple[str, str], bool],
    ) -> None:
        """Keep count of the users of what frontends share: pickers, ids and some set elements."""
        shared = [("cluster-ips", frontend.vip.address)] if frontend.is_cluster_ip else []
        shared += [("gateways", frontend.vip.address)] if frontend.is_gateway else []
        for outside, action in ((False, frontend.action), (True, frontend.outside)):
            if isinstance(action, Balance):
                picker = _picker(frontend.vip, action, outside)
                self._picker_users[picker] += step
                if picker not in self._pickers:
                    self._pickers[picker] = self.layout.name(picker)
                    transaction.prologue += self.layout.add_picker(picker)
                if picker.uses_ids:
                    ids = self._ids.count(frontend, action, step)
                    shared += [
                        (hop_set(bit), number)
                        for each, number in zip(action.targets, ids, strict=True)
                        if each.hop
                        for bit in bits_of(self.layout.marks.of_hop(each.hop))
                    ]
                shared += [
                    ("hairpins", f"{each.address} . {each.address}") for each in action.targets if each.local
                ]
        for element in shared:
            shared_before.setdefault(element, element in self._shared_users)
            self._shared_users[element] += step
            if not self._shared_users[element]:
                del self._shared_users[element]

    def _finish(self, transaction: _Transaction, shared_before: dict[tuple[str, str], bool]) -> str:
        before: Elements = {}
        after: Elements = {}
        for (name, key), was_there in shared_before.items():
            if was_there != ((name, key) in self._shared_users):
                (before if was_there else after).setdefault(self.layout.prefix + name, {})[key] = ""
        transaction.change(before, after)
        return str(transaction)


def _picker(vip: Vip, balance: Balance, outside: bool) -> Picker:
    hops = any(target.hop for target in balance.targets)
    return Picker(
        not vip.address, outside, balance.masquerade, len(balance.targets), balance.affinity_seconds, hops
    )
