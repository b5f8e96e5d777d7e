"""Applies the nftables layout to the kernel."""

import re
import socket
from collections.abc import Collection, Sequence
from contextlib import suppress

from edgeproxy.cluster.records import Family
from edgeproxy.dataplane.backend import BackendError
from edgeproxy.dataplane.model import Change, Door, Frontend, HostRules
from edgeproxy.dataplane.nftables import elements, host_rules, layout, tickets
from edgeproxy.dataplane.nftables.elements import Generation
from edgeproxy.dataplane.nftables.events import ForeignChanges
from edgeproxy.dataplane.nftables.layout import Layout
from edgeproxy.dataplane.nftables.library import Nft

_OBJECT = re.compile(r"^\t(chain|set|map) (\S+) \{", re.MULTILINE)
_GENERATION = re.compile(r"g(\d{1,9})/")
_UDP_DOOR = re.compile(r"(?:([0-9a-f.:]+) \. )?udp \. (\d+) :")
_TABLES = (layout.TABLE, host_rules.TABLE)


class NftablesBackend:
    drift_check_seconds = 0.5  # A check only reads a socket that is nearly always empty.

    def __init__(self, family: Family) -> None:
        self._family = family
        self._ip = layout.nft_family(family)
        self._nft = Nft()
        self._foreign: ForeignChanges | None = None
        self._tampered = False
        self._live = Generation(Layout(family, 0), tickets.Tickets())

    def rewrite(self, frontends: Collection[Frontend], pod_cidrs: Sequence[str]) -> set[Door]:
        self._watch()
        self._tampered = False
        chains, sets = self._objects(layout.TABLE)
        number = 1 + max(
            (int(found[1]) for name in chains + sets if (found := _GENERATION.match(name))), default=0
        )
        fresh = Generation(Layout(self._family, number), self._inherit_tickets(sets, frontends))
        try:
            self._nft.run(fresh.layout.skeleton(pod_cidrs))
            for transaction in fresh.transactions((None, frontend) for frontend in frontends):
                self._nft.run(transaction)
        except BackendError:
            with suppress(BackendError):  # Or retries would pile up half-built generations.
                built = (
                    [name for name in names if name.startswith(fresh.layout.prefix)]
                    for names in self._objects(layout.TABLE)
                )
                self._nft.run(fresh.layout.delete(*built))
            raise
        self._switch_to(fresh.layout)
        self._live = fresh
        doors = {
            door
            for name in sets
            if name.endswith(("/addresses", "/node-ports"))
            for door in self._udp_doors(name)
        }
        old_chains = [name for name in chains if name not in layout.HOOKS]
        self._delete(old_chains, [name for name in sets if name != layout.AFFINITY_SET])
        return doors

    def update(self, changes: Sequence[Change]) -> None:
        # Before Linux 6.2 a chain cannot be deleted just after the element that named it, so a picker
        # waits until it is unused both before and after an update.
        idle = set(self._live.unused_pickers())
        for transaction in self._live.transactions(changes):
            self._nft.run(transaction)
        for picker in idle.intersection(self._live.unused_pickers()):
            with suppress(BackendError):
                self._nft.run(self._live.layout.delete_picker(picker))
                self._live.forget(picker)

    def write_host_rules(self, rules: HostRules) -> None:
        self._watch()
        table = f"{self._ip} {host_rules.TABLE}"
        script, kept = host_rules.script(self._family, rules)
        stale = [name for name in self._objects(host_rules.TABLE)[0] if name not in kept]
        try:
            self._nft.run(script + "".join(f"delete chain {table} {name}\n" for name in stale))
        except BackendError:  # Someone has put another kind of chain under one of our names.
            self._nft.run(f"add table {table}\ndelete table {table}\n{script}")

    def try_out(self, frontends: Collection[Frontend]) -> None:
        trial = Layout(self._family, 0, "edgeproxy-trial")
        pending = list(frontends)
        while True:
            batch, pending = pending[:100], pending[100:]
            made = Generation(trial, tickets.Tickets()).transactions((None, frontend) for frontend in batch)
            self._nft.run(trial.skeleton(()) + "".join(made) + trial.hooks(), dry=True)
            if not pending:
                return

    def holds(self, frontends: Collection[Frontend]) -> bool:
        """Listing would load a whole map. But adding fails if a value differs, and deleting if it is gone."""
        try:
            for frontend in frontends:
                for verb in ("add", "delete"):
                    self._nft.run(
                        elements.script(self._live.layout, verb, self._live.elements(frontend)), dry=True
                    )
        except (BackendError, KeyError):
            return False
        self._tampered |= self.drifted()
        return not self._tampered

    def drifted(self) -> bool:
        if self._foreign is None:
            return False
        changed, domain = self._foreign.tables(), socket.AF_INET6 if self._family == 6 else socket.AF_INET
        tampered, self._tampered = self._tampered, False
        return tampered or changed is None or any((domain, table) in changed for table in _TABLES)

    def remove(self) -> list[str]:
        removed = []
        for table in _TABLES:
            with suppress(BackendError):
                self._nft.run(f"delete table {self._ip} {table}")
                removed.append(f"nftables table {self._ip} {table}")
        return removed

    def _watch(self) -> None:
        if self._foreign is None:
            self._foreign = ForeignChanges(
                lambda name: self._nft.run(f"add table ip {name}\ndelete table ip {name}")
            )

    def _objects(self, table: str) -> tuple[list[str], list[str]]:
        """The names of a table's chains, and of its sets and maps."""
        try:
            found = _OBJECT.findall(self._nft.run(f"list table {self._ip} {table}", terse=True))
        except BackendError:
            return [], []
        return [name for kind, name in found if kind == "chain"], [
            name for kind, name in found if kind != "chain"
        ]

    def _list_map(self, name: str) -> str:
        try:
            return self._nft.run(f"list map {self._ip} {layout.TABLE} {name}")
        except BackendError:
            return ""

    def _udp_doors(self, name: str) -> list[Door]:
        found = _UDP_DOOR.findall(self._list_map(name))
        return [Door(self._family, address, "udp", int(port)) for address, port in found]

    def _inherit_tickets(self, sets: list[str], frontends: Collection[Frontend]) -> tickets.Tickets:
        inherited: dict[tuple[str, str], list[str]] = {}
        for name in sets:
            if "-sticky-" in name and name.count("/") == 1:
                inherited |= tickets.parse_listing(self._list_map(name))
        book = tickets.Tickets()
        for frontend in frontends if inherited else ():
            book.inherit(frontend, elements.door_key(frontend.door), inherited)
        return book

    def _switch_to(self, fresh: Layout) -> None:
        try:
            self._nft.run(fresh.hooks())
        except BackendError:  # Someone has put another kind of chain under one of our names.
            misfits = [name for name in self._objects(layout.TABLE)[0] if name in layout.HOOKS]
            self._nft.run(fresh.delete(misfits, []) + fresh.hooks())

    def _delete(self, chains: list[str], sets: list[str]) -> None:
        """In two steps, for kernels before 6.2. What stays is unreachable, and goes with the next rewrite."""
        if chains or sets:
            with suppress(BackendError):
                flush = "".join(f"flush chain {self._live.layout.table} {name}\n" for name in chains)
                self._nft.run(flush + self._live.layout.delete([], sets))
                self._nft.run(self._live.layout.delete(chains, []))
