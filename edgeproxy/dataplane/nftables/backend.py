"""Applies the nftables layout to the kernel.

Theory of operation
-------------------

The Services table has three base chains, which the kernel calls, and each only jumps into the live
*generation*: a complete set of chains and maps whose names share a prefix, such as `g7/`.

`update` changes the live generation in place. It trusts that the kernel holds what was last written.

`rewrite` trusts nothing. It runs at start, after someone else has changed the table, and after a refused
update, and takes a generation through these states:

    building   Numbered above every generation in the table, and filled in bounded transactions. No packet
               reaches it. If the kernel refuses a step it is deleted, and the old one is still live.
    live       One transaction points the base chains at it. A packet meets the old rules or the new, and
               never neither.
    retired    Its successor is live. It is read for its UDP VIPs, whose flows may be stale, and deleted.

An agent that dies at any step leaves a live generation, and the next rewrite deletes all the others.

Only the affinity set outlasts generations. It names endpoints by their IDs, so a rewrite first reads the old
generation's IDs and gives each endpoint the same one again. Other releases read ours in the same way: the
prefix, `/addresses`, `/node-ports` and the maps that `_inherit_ids` reads must keep their names and keys.
"""

import itertools
import re
import socket
from collections.abc import Collection, Sequence
from contextlib import suppress

from edgeproxy.cluster.records import FAMILIES, Family
from edgeproxy.dataplane.backend import Backend, BackendError
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.model import Change, Frontend, HostRules, Vip
from edgeproxy.dataplane.nftables import elements, endpoint_ids, host_rules, layout, requests
from edgeproxy.dataplane.nftables.elements import Generation
from edgeproxy.dataplane.nftables.events import ForeignChanges
from edgeproxy.dataplane.nftables.layout import Layout
from edgeproxy.dataplane.nftables.library import ANCHOR_SET, Nft

_GENERATION = re.compile(r"g(\d{1,9})/")
_UDP_VIP = re.compile(r"(?:([0-9a-f.:]+) \. )?udp \. (\d+) :")
_TABLES = (layout.TABLE, host_rules.TABLE)
_TRIAL_BATCH = 100  # Frontends.


class NftablesBackend:
    drift_check_seconds = 0.5
    drift_check_blocks = False  # It only reads a socket that is nearly always empty.

    def __init__(self, family: Family, nft: Nft, foreign: ForeignChanges, marks: Marks) -> None:
        self._family, self._marks = family, marks
        self._domain = _domain(family)
        self._nft, self._foreign = nft, foreign
        self._watched: set[str] = set()
        self._live = Generation(Layout(family, 0, marks), endpoint_ids.EndpointIds())
        self._table = self._live.layout.table

    def rewrite(self, frontends: Collection[Frontend], pod_cidrs: Sequence[str]) -> set[Vip]:
        taken = (
            int(found[1]) for name in itertools.chain(*self._objects()) if (found := _GENERATION.match(name))
        )
        following = Layout(self._family, 1 + max(taken, default=0), self._marks)
        try:
            # This comes first: it goes over a socket of its own, so it would pass for someone else's change.
            requests.add_verdict_maps(self._domain, layout.TABLE, following.verdict_maps())
            self._watch(layout.TABLE)
            chains, sets = (
                [name for name in names if not name.startswith(following.prefix)] for names in self._objects()
            )
            fresh = Generation(following, self._inherit_ids(sets, frontends))
            self._change(fresh.layout.skeleton(pod_cidrs))
            for transaction in fresh.transactions((None, frontend) for frontend in frontends):
                self._change(transaction)
            self._switch_to(fresh.layout)
        except BackendError:  # Retries must not pile up half-built generations.
            self._delete(
                *([name for name in names if name.startswith(following.prefix)] for names in self._objects())
            )
            raise
        self._live = fresh
        vips = {
            vip
            for name in sets
            if name.endswith(("/addresses", "/node-ports"))
            for vip in self._udp_vips(name)
        }
        self._delete(chains, sets)
        return vips

    def update(self, changes: Sequence[Change]) -> None:
        # Before Linux 6.2 a chain cannot be deleted just after the element that named it, so a picker
        # waits until it is unused both before and after an update.
        idle = set(self._live.unused_pickers())
        for transaction in self._live.transactions(changes):
            self._change(transaction)
        for picker in idle.intersection(self._live.unused_pickers()):
            with suppress(BackendError):
                self._change(self._live.layout.delete_picker(picker))
                self._live.forget(picker)

    def write_host_rules(self, rules: HostRules) -> None:
        self._watch(host_rules.TABLE)
        table = f"{self._live.layout.ip} {host_rules.TABLE}"
        script, kept = host_rules.script(self._family, rules, self._marks)
        stale = [name for name in requests.chain_names(self._domain, host_rules.TABLE) if name not in kept]
        try:
            self._nft.change(table, script + "".join(f"delete chain {table} {name}\n" for name in stale))
        except BackendError:  # Someone may have put another kind of chain under one of our names.
            requests.delete_table(self._domain, host_rules.TABLE)
            self._nft.change(table, script)

    def rewrites_ports(self) -> bool:
        """Recent kernels forbid it in a user namespace."""
        table = f"{self._live.layout.ip} edgeproxy-trial"
        try:
            self._nft.change(table, f"table {table} {{ chain trial {{ udp dport set 1; }}; }}", dry=True)
        except BackendError:
            return False
        return True

    def try_out(self, frontends: Collection[Frontend]) -> None:
        pending = list(frontends)
        for start in range(0, max(1, len(pending)), _TRIAL_BATCH):
            trial = Layout(self._family, 0, self._marks, "edgeproxy-trial")
            script = trial.skeleton(())
            if not pending:  # Learn now, and not at the first Service, that this kernel lacks a feature.
                script += "".join(map(trial.add_picker, layout.SAMPLE_PICKERS))
            changes = ((None, frontend) for frontend in pending[start : start + _TRIAL_BATCH])
            script += "".join(Generation(trial, endpoint_ids.EndpointIds()).transactions(changes))
            self._nft.change(trial.table, script + trial.hooks(), dry=True)

    def holds(self, frontends: Collection[Frontend]) -> bool:
        """Listing would load a whole map. But adding fails if a value differs, and deleting if it is gone."""
        live = self._live.layout
        try:
            for expected in map(self._live.elements, frontends):
                for verb in ("add", "delete"):
                    self._nft.change(
                        self._table, live.declare(expected) + elements.script(live, verb, expected), dry=True
                    )
        except (BackendError, KeyError):  # KeyError: it has not been written yet.
            return False
        return self._foreign.intact(self._domain, layout.TABLE)

    def drifted(self) -> str:
        changed = {table for table in self._watched if not self._foreign.intact(self._domain, table)}
        self._watched -= changed  # Until it is written again.
        return f"someone else changed our IPv{self._family} rules" if changed else ""

    def remove(self) -> list[str]:
        self._watched.clear()
        return remove_tables(self._family)

    def _change(self, script: str) -> None:
        self._nft.change(self._table, script)

    def _watch(self, table: str) -> None:
        """Call it before writing a whole table: earlier changes by others then no longer matter."""
        ours = f"{self._live.layout.ip} {table}"

        def touch(chain: str) -> None:
            self._nft.change(ours, f"add chain {ours} {chain}\ndelete chain {ours} {chain}")

        self._foreign.watch(self._domain, table, touch)
        self._watched.add(table)

    def _objects(self) -> tuple[list[str], list[str]]:
        """The chains, and the sets and maps, other than those that outlast generations."""
        chains, sets = (
            requests.chain_names(self._domain, layout.TABLE),
            requests.set_names(self._domain, layout.TABLE),
        )
        lasting = (layout.AFFINITY_SET, ANCHOR_SET)
        return [name for name in chains if name not in layout.HOOKS], [
            name for name in sets if name not in lasting
        ]

    def _list_map(self, name: str) -> str:
        with suppress(BackendError):
            return self._nft.list_map(self._table, name)
        return ""

    def _udp_vips(self, name: str) -> list[Vip]:
        found = _UDP_VIP.findall(self._list_map(name))
        return [Vip(self._family, address, "udp", int(port)) for address, port in found]

    def _inherit_ids(self, sets: list[str], frontends: Collection[Frontend]) -> endpoint_ids.EndpointIds:
        inherited: dict[tuple[str, str], list[str]] = {}
        for name in sets:
            if "-sticky-" in name and name.count("/") == 1:
                for place, found in endpoint_ids.parse_listing(self._list_map(name)).items():
                    inherited.setdefault(place, []).extend(found)
        book = endpoint_ids.EndpointIds()
        for frontend in frontends if inherited else ():
            book.inherit(frontend, elements.vip_key(frontend.vip), inherited)
        return book

    def _switch_to(self, fresh: Layout) -> None:
        try:
            self._change(fresh.hooks())
        except BackendError:  # Someone may have put another kind of chain under one of our names.
            misfits = [
                name for name in requests.chain_names(self._domain, layout.TABLE) if name in layout.HOOKS
            ]
            self._change(fresh.delete(misfits, []) + fresh.hooks())

    def _delete(self, chains: list[str], sets: list[str]) -> None:
        """In two steps, for kernels before 6.2. What stays is unreachable, and goes with the next rewrite."""
        if chains or sets:
            with suppress(BackendError):
                flush = "".join(f"flush chain {self._table} {name}\n" for name in chains)
                self._change(flush + self._live.layout.delete([], sets))
                self._change(self._live.layout.delete(chains, []))


def open_backends(marks: Marks) -> dict[Family, Backend]:
    nft, foreign = Nft(), ForeignChanges()
    return {family: NftablesBackend(family, nft, foreign, marks) for family in FAMILIES}


def remove_tables(family: Family) -> list[str]:
    """It needs no libnftables, so an agent that has lost the library can still move to another back end."""
    try:
        requests.generation()
    except BackendError:
        return []  # This kernel has no nftables.
    removed = (table for table in _TABLES if requests.delete_table(_domain(family), table))
    return [f"nftables table {layout.nft_family(family)} {table}" for table in removed]


def _domain(family: Family) -> int:
    return socket.AF_INET6 if family == 6 else socket.AF_INET
