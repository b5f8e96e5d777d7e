"""This node's identity, and those of the peers that it talks to.

    want(), introduce() ─▶ whose Nodes to follow ─▶ keyring ─▶ get(), by_number(), why(), observers
                                                      └─▶ the state folder, for a start with no API server

Only what the cluster itself says changes a pin. Until it answers, the saved pins stand.
"""

import asyncio
from collections.abc import Callable, Collection, Iterable, Mapping

from msgspec import Struct

from edgeproxy.cluster.records import Node, Record
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.problems import ObjectRef
from edgeproxy.runtime.tasks import Wakeup, in_thread, run_together
from edgeproxy.site.wireguard import faults, key_files
from edgeproxy.site.wireguard.faults import KeyFault
from edgeproxy.site.wireguard.following import EVERYONE, Batch, batches_for
from edgeproxy.site.wireguard.identity import Identity, numbers_for
from edgeproxy.site.wireguard.key_files import Saved
from edgeproxy.site.wireguard.keyring import Keyring
from edgeproxy.site.wireguard.publication import shown_by
from edgeproxy.site.wireguard.publisher import Publisher
from edgeproxy.sources.feed import Feed


class Timings(Struct, frozen=True):
    publish: tuple[float, float] = (1, 120)  # The first and the longest pause between writes to the Node.
    save: float = 2  # The least time between writes to the disk, for the sake of SD cards.
    disk_retry: float = 10


_DEFAULTS = Timings()


class Directory:
    """`rendezvous` names the nodes that are always wanted. If this node is one, it knows every node."""

    def __init__(
        self, context: Context, feed: Feed, rendezvous: Collection[str], timings: Timings = _DEFAULTS
    ) -> None:
        self._store, self._problems, self._timings = context.store, context.problems, timings
        self._name, self._state_dir = context.config.node_name, context.config.state_dir
        self._rendezvous = frozenset(rendezvous)
        self.private_key_path = key_files.private_key_path(self._state_dir, self._name)
        self.own: Identity | None = None  # None until the key is read or made. Its number may change.
        self.own_fault: KeyFault | None = None  # Why peers will not believe this node.
        self.observers: list[Callable[[], None]] = []  # They only mark work.
        self._keyring = Keyring({}, {})
        self._wanted: frozenset[str] = frozenset()
        self._batches: tuple[Batch, ...] = ()
        self._reported: set[tuple[str, str]] = set()
        self._changed, self._unsaved, self._loaded = Wakeup(), Wakeup(), asyncio.Event()
        self._publisher = Publisher(context.store, feed, self._changed, timings.publish)
        self._lookup = feed.lookup
        self._lookup.on_answer = self._changed
        context.store.observers.append(self._object_changed)

    @property
    def peers(self) -> Mapping[str, Identity]:
        """Every node that is believed: the wanted ones, the rendezvous and the callers."""
        return self._keyring.believed

    @property
    def callers(self) -> Collection[str]:
        return self._keyring.callers.keys()

    @property
    def faults(self) -> Mapping[str, KeyFault]:
        return self._keyring.faults

    def get(self, name: str) -> Identity | None:
        return self.peers.get(name)

    def by_number(self, number: int) -> Identity | None:
        return self._keyring.by_number.get(number)

    def why(self, name: str) -> KeyFault | None:
        """Why a peer has no key. One whose key has changed has both a fault and its old identity."""
        return self.faults.get(name)

    async def loaded(self) -> None:
        """Wait for the disk, never for the network. If the key cannot be had, `own` is still None."""
        await self._loaded.wait()

    def want(self, names: Iterable[str]) -> None:
        """Replace the set of nodes to which this one sends flows. A pinned one is believed on return."""
        if (wanted := frozenset(names)) != self._wanted:
            self._wanted = wanted
            self._settle()

    def introduce(self, caller: Identity) -> bool:
        """Take a rendezvous's word for a peer that calls first, and say whether it is now believed."""
        if caller.node not in self.callers or self.get(caller.node) != caller:
            self._keyring.introduce(caller)
            self._settle()
        return self.get(caller.node) == caller

    def release(self, name: str) -> None:
        """Forget a caller that has gone quiet."""
        self._keyring.callers.pop(name, None)
        self._changed()

    async def run(self) -> None:
        """For each turn as leader. It reads the disk anew, since another agent may have led meanwhile."""
        try:
            key, saved = await self._read_key(), await self._read_peers()
            self.own = Identity(self._name, saved.number, key)
            self._keyring = Keyring(dict(saved.pins), dict(saved.callers))
            self._settle(announce=True)
            self._loaded.set()
            await run_together(
                {
                    "wireguard-keys": self._keep_settled(),
                    "wireguard-publisher": self._publisher.run(),
                    "wireguard-pins": self._keep_saved(saved),
                }
            )
        finally:
            self._loaded.clear()

    def _object_changed(self, old: Record | None, new: Record | None) -> None:
        if isinstance(new, Node) and new.name == self._name:
            self._changed()

    async def _read_key(self) -> str:
        while True:
            try:
                return await in_thread(key_files.ensure_key, self.private_key_path)
            except OSError as error:
                self.own_fault = faults.no_private_key(str(error))
                self._report()
                self._loaded.set()  # The rest of the agent must not wait for a full disk.
                await asyncio.sleep(self._timings.disk_retry)

    async def _read_peers(self) -> Saved:
        try:
            return await in_thread(key_files.load, self._state_dir, self._name)
        except OSError as error:
            self._report_disk(f"cannot be read: {error.strerror or error}; peers wait for the API server")
            return Saved(self._name, numbers_for(self._name)[0])

    async def _keep_settled(self) -> None:
        while True:
            await self._changed.wait()
            self._settle()

    def _settle(self, announce: bool = False) -> None:
        if self.own is None:
            return
        keyring = self._keyring
        before = self.own, self.own_fault, keyring.believed, keyring.faults
        if shown := shown_by(self._store.own_node):  # Peers go by the Node, so this node does too.
            self.own = Identity(self._name, shown.number, self.own.public_key)
        wanted = self._follow()
        rivals: list[Node] | None = None
        for batch in self._batches:
            if (found := self._lookup.answer(batch.selector)) is None:
                continue
            for name in filter(batch.covers, {*wanted, *self.callers} - {self._name}):
                keyring.observe(name, found.get(("", name)))
            if batch.covers(self._name):
                rivals = list(found.values())
        keyring.settle(wanted, self.own)
        self.own_fault = self._publisher.update(self.own, rivals)
        self._unsaved()
        if announce or before != (self.own, self.own_fault, keyring.believed, keyring.faults):
            self._report()
            for observer in self.observers:
                observer()

    def _follow(self) -> frozenset[str]:
        """Ask for the Nodes that matter, and return the names of those that are wanted."""
        wanted = self._wanted | self._rendezvous
        if self._name in self._rendezvous:
            self._batches = EVERYONE
            if (found := self._lookup.answer(EVERYONE[0].selector)) is not None:
                wanted |= {node.name for node in found.values() if node.wireguard}
                for name in self._keyring.holders() - wanted:
                    self._keyring.observe(name, None)
            wanted |= self._keyring.holders()
        else:
            # This node's own name brings the Nodes that have any of its numbers.
            self._batches = batches_for({*wanted, *self.callers, self._name}, self._batches)
        self._lookup.ask(batch.selector for batch in self._batches)
        return wanted

    def _report(self) -> None:
        own = {self._name: self.own_fault} if self.own_fault else {}
        reported = set()
        for name, fault in {**self.faults, **own}.items():
            if fault.reason != faults.KEY_NOT_LOOKED_UP:
                # A changed key becomes an Event too, from its own node alone.
                is_event = name == self._name and fault.reason == faults.KEY_CHANGED
                node = self._store.own_node
                subject = ObjectRef("Node", "", name, node.uid if node else "")
                self._problems.report(fault.reason, subject if is_event else str(subject), str(fault))
                reported.add((fault.reason, str(subject)))
        for reason, about in self._reported - reported:
            self._problems.clear(reason, about)
        self._reported = reported

    async def _keep_saved(self, saved: Saved) -> None:
        async def save() -> bool:
            nonlocal saved
            assert self.own is not None
            current = Saved(
                self._name, self.own.number, dict(self._keyring.pins), dict(self._keyring.callers)
            )
            if current != saved:
                try:
                    await in_thread(key_files.save, self._state_dir, current)
                except OSError as error:
                    self._report_disk(
                        f"cannot be written: {error.strerror}; it would be stale after a restart"
                    )
                    return False
                saved = current
                self._report_disk(None)
            return True

        try:
            while True:
                await self._unsaved.wait()
                while not await save():
                    await self._unsaved.wait(self._timings.disk_retry)
                    await asyncio.sleep(self._timings.save)
                await asyncio.sleep(self._timings.save)
        finally:
            await save()

    def _report_disk(self, cause: str | None) -> None:
        subject = str(self._state_dir / key_files.PEERS_FILE)
        self._problems.set("CacheUnavailable", subject, cause and f"the file of peers' keys {cause}")
