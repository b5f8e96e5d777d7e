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
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial

from edgeproxy.cluster.records import FAMILIES, Family, socket_family
from edgeproxy.dataplane.backend import Backend, BackendError
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.model import Change, Frontend, HostRules, Vip
from edgeproxy.dataplane.nftables import elements, host_rules, layout, requests, sets
from edgeproxy.dataplane.nftables.elements import Generation, Transaction
from edgeproxy.dataplane.nftables.endpoint_ids import ID_BYTES
from edgeproxy.dataplane.nftables.events import ForeignChanges
from edgeproxy.dataplane.nftables.layout import Layout
from edgeproxy.dataplane.nftables.library import ANCHOR_SET, Nft
from edgeproxy.runtime.tasks import check_cancelled

_GENERATION = re.compile(r"g(\d{1,9})/")
_HOP_SET = re.compile(r"g\d+/hop/(0x[0-9a-f]{1,8})")
_TRIAL_TABLE = "edgeproxy-trial"
_TABLES = (layout.TABLE, host_rules.TABLE, _TRIAL_TABLE)


class NftablesBackend:
    drift_check_seconds = 0.5
    drift_check_blocks = False  # It only reads a socket that is nearly always empty.

    def __init__(
        self, family: Family, nft: Nft, writer: sets.ElementWriter, foreign: ForeignChanges, marks: Marks
    ) -> None:
        self._family, self._marks = family, marks
        self._domain = socket_family(family)
        self._nft, self._writer, self._foreign = nft, writer, foreign
        self._watched: set[str] = set()
        self._live = self._generation(0)
        self._table = self._live.layout.table

    def rewrite(self, frontends: Collection[Frontend], pod_cidrs: Sequence[str]) -> set[Vip]:
        chains, maps = self._objects()
        taken = [int(found[1]) for found in map(_GENERATION.match, chains + maps) if found]
        self._live = self._generation(0)  # What was known of the old one is in doubt, and takes memory.
        fresh = self._generation(1 + max(taken, default=0))
        following = fresh.layout
        try:
            # This comes first: it goes over a socket of its own, so it would pass for someone else's change.
            requests.add_verdict_maps(self._domain, layout.TABLE, following.verdict_maps())
            self._watch(layout.TABLE)
            chains, maps = self._objects(lambda name: not name.startswith(following.prefix))
            self._inherit_ids(fresh, maps, frontends)
            self._change(following.skeleton(pod_cidrs))
            self._apply(fresh, [(None, frontend) for frontend in frontends])
            self._switch_to(following)
        except BackendError:  # Retries must not pile up half-built generations.
            self._delete(*self._objects(lambda name: name.startswith(following.prefix)))
            raise
        self._live = fresh
        vips = self._udp_vips(maps)
        self._delete(chains, maps)
        return vips

    def update(self, changes: Sequence[Change]) -> None:
        # Before Linux 6.2 a chain cannot be deleted just after the element that named it, so a picker
        # waits until it is unused both before and after an update.
        idle = set(self._live.unused_pickers())
        self._apply(self._live, changes)
        for picker in idle.intersection(self._live.unused_pickers()):
            with suppress(BackendError):
                self._change(self._live.deletion_of(picker))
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
        table = f"{self._live.layout.ip} {_TRIAL_TABLE}"
        try:
            self._nft.change(table, f"table {table} {{ chain trial {{ udp dport set 1; }}; }}", dry=True)
        except BackendError:
            return False
        return True

    def try_out(self, frontends: Collection[Frontend]) -> None:
        trial = self._generation(0, _TRIAL_TABLE)
        table, skeleton = trial.layout.table, trial.layout.skeleton(())
        if not frontends:  # Learn now, and not at the first Service, that this kernel lacks a feature.
            pickers = "".join(itertools.chain(*map(trial.layout.add_picker, layout.SAMPLE_PICKERS)))
            self._nft.change(table, skeleton + pickers + trial.layout.hooks(), dry=True)
            return
        # These take several transactions, so they are really written, to a table that no packet meets.
        requests.delete_table(self._domain, _TRIAL_TABLE)
        try:
            requests.add_verdict_maps(self._domain, _TRIAL_TABLE, trial.layout.verdict_maps())
            self._nft.change(table, skeleton)
            self._apply(trial, [(None, frontend) for frontend in frontends])
        finally:
            requests.delete_table(self._domain, _TRIAL_TABLE)

    def holds(self, frontends: Collection[Frontend]) -> bool:
        """Reading a map means reading all of it, so this makes two dry runs on the frontends' elements.

        Adding an element fails if its key has another value, and deleting fails if it is gone.
        """
        try:
            for adding in self._live.expected(frontends):
                deleting = Transaction()
                for name, members in adding.added.items():
                    deleting.delete(name, members)
                for each in (adding, deleting):
                    check_cancelled()
                    self._writer.change(self._domain, layout.TABLE, each, dry=True)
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

    def _generation(self, number: int, table: str = layout.TABLE) -> Generation:
        return Generation(
            Layout(self._family, number, self._marks, table), partial(socket.inet_pton, self._domain)
        )

    def _apply(self, generation: Generation, changes: Sequence[Change]) -> None:
        for step in generation.transactions(changes):
            if isinstance(step, str):
                self._nft.change(generation.layout.table, step)
            else:
                check_cancelled()
                self._writer.change(self._domain, generation.layout.table_name, step)

    def _change(self, script: str) -> None:
        self._nft.change(self._table, script)

    def _watch(self, table: str) -> None:
        """Call it before writing a whole table: earlier changes by others then no longer matter."""
        ours = f"{self._live.layout.ip} {table}"

        def touch(chain: str) -> None:
            self._nft.change(ours, f"add chain {ours} {chain}\ndelete chain {ours} {chain}")

        self._foreign.watch(self._domain, table, touch)
        self._watched.add(table)

    def _objects(self, wanted: Callable[[str], bool] = bool) -> tuple[list[str], list[str]]:
        """The names of the chains, and of the sets and maps, other than those that outlast generations."""
        chains = filter(wanted, requests.chain_names(self._domain, layout.TABLE))
        maps = filter(wanted, requests.set_names(self._domain, layout.TABLE))
        return (
            [name for name in chains if name not in layout.HOOKS],
            [name for name in maps if name not in (layout.AFFINITY_SET, ANCHOR_SET)],
        )

    def _udp_vips(self, maps: list[str]) -> set[Vip]:
        vips = set()
        for name in maps:
            if name.endswith(("/addresses", "/node-ports")):
                with suppress(BackendError, ValueError):  # Someone may have put another map under that name.
                    for key, _ in sets.read(self._domain, layout.TABLE, name):
                        address, protocol, port = elements.split_key(key)
                        if protocol == socket.IPPROTO_UDP:
                            text = socket.inet_ntop(self._domain, address) if address else ""
                            vips.add(Vip(self._family, text, "udp", port))
        return vips

    def _inherit_ids(self, fresh: Generation, maps: list[str], frontends: Collection[Frontend]) -> None:
        read = partial(sets.read, self._domain, layout.TABLE)
        sticky = [name for name in maps if "-sticky-" in name]
        marks: dict[bytes, int] = {}  # By endpoint ID.
        for name in maps if sticky else ():
            if found := _HOP_SET.fullmatch(name):
                for key, _ in read(name):
                    marks[key] = marks.get(key, 0) | int(found[1], 16)
            elif name in sticky and name.endswith("/hops"):  # Earlier releases have a map of whole marks.
                marks |= {key[-ID_BYTES:]: int.from_bytes(mark, sys.byteorder) for key, mark in read(name)}
        to_targets = (each for name in sticky if name.count("/") == 1 for each in read(name))
        fresh.inherit_ids(
            frontends, to_targets, {key: self._marks.hop_of(mark) for key, mark in marks.items()}
        )

    def _switch_to(self, fresh: Layout) -> None:
        try:
            self._change(fresh.hooks())
        except BackendError:  # Someone may have put another kind of chain under one of our names.
            chains = requests.chain_names(self._domain, layout.TABLE)
            self._change(fresh.delete([name for name in chains if name in layout.HOOKS], []) + fresh.hooks())

    def _delete(self, chains: list[str], maps: list[str]) -> None:
        """In two steps, for kernels before 6.2. What stays is unreachable, and goes with the next rewrite."""
        if chains or maps:
            with suppress(BackendError):
                flush = "".join(f"flush chain {self._table} {name}\n" for name in chains)
                self._change(flush + self._live.layout.delete([], maps))
                self._change(self._live.layout.delete(chains, []))


def open_backends(marks: Marks) -> dict[Family, Backend]:
    nft, writer = Nft(), sets.ElementWriter()
    foreign = ForeignChanges(writer.port)
    return {family: NftablesBackend(family, nft, writer, foreign, marks) for family in FAMILIES}


def remove_tables(family: Family) -> list[str]:
    """It needs no libnftables, so an agent that has lost the library can still move to another back end."""
    try:
        requests.generation()
    except BackendError:
        return []  # This kernel has no nftables.
    removed = (table for table in _TABLES if requests.delete_table(socket_family(family), table))
    return [f"nftables table {layout.nft_family(family)} {table}" for table in removed]
