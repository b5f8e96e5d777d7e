"""This node's identity, and those of the peers that it talks to.

want(), introduce() ─▶ whose Nodes to follow ─▶ keyring ─▶ get(), by_number(), why(), observers
                                                  └─▶ the state folder, for a start with no API server
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING

from edgeproxy.cluster.records import Node, Record
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.tasks import Wakeup, in_thread, run_together
from edgeproxy.site.wireguard import key_files
from edgeproxy.site.wireguard.identity import Identity, numbers_for
from edgeproxy.site.wireguard.keyring import KeyFault, Keyring
from edgeproxy.site.wireguard.publication import publication_of

if TYPE_CHECKING:
    from edgeproxy.sources.feed import Feed


class Directory:
    """`rendezvous` names the nodes that are always wanted. If this node is one, it knows every node."""

    def __init__(self, context: Context, feed: "Feed", rendezvous: Collection[str]) -> None:
        self._context, self._name = context, context.config.node_name
        self._rendezvous = frozenset(rendezvous)
        self.private_key_path = key_files.private_key_path(context.config.state_dir, self._name)
        self.own: Identity | None = None  # None until the key is read or made. Its number may change.
        self.own_fault: KeyFault | None = None  # Why peers will not believe this node.
        self.observers: list[Callable[[], None]] = []  # They only mark work.
        self._keyring = Keyring({}, {})
        self._wanted: frozenset[str] = frozenset()
        self._changed = Wakeup()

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

    def want(self, names: Iterable[str]) -> None:
        """Replace the set of nodes to which this one sends flows of its own."""
        if (wanted := frozenset(names)) != self._wanted:
            self._wanted = wanted
            self._changed()

    def introduce(self, caller: Identity) -> bool:
        """Take a rendezvous's word for a peer that calls first, and say whether it is now believed."""
        self._keyring.introduce(caller)
        self._settle()
        return self.get(caller.node) == caller

    def release(self, name: str) -> None:
        """Forget a caller that has gone quiet."""
        self._keyring.callers.pop(name, None)
        self._changed()

    async def run(self) -> None:
        self._context.store.observers.append(self._object_changed)
        self._context.store.on_synced.append(self._changed)
        try:
            await run_together({"wireguard-keys": self._keep_settled()})
        finally:
            self._context.store.observers.remove(self._object_changed)

    def _object_changed(self, old: Record | None, new: Record | None) -> None:
        if isinstance(new or old, Node):
            self._changed()

    async def _keep_settled(self) -> None:
        key = await in_thread(key_files.ensure_key, self.private_key_path)
        while not self._context.store.synced:
            await self._changed.wait()
        node = self._context.store.own_node
        shown = publication_of(node) if node else None
        self.own = Identity(self._name, shown.number if shown else numbers_for(self._name)[0], key)
        while True:
            self._settle()
            await self._changed.wait()

    def _settle(self) -> None:
        store, wanted = self._context.store, self._wanted | self._rendezvous
        if self._name in self._rendezvous:
            wanted |= {node.name for node in store.nodes.values() if node.wireguard}
        for name in {*wanted, *self.callers}:
            self._keyring.observe(name, store.node(name))
        self._keyring.settle(wanted, self.own)
        for observer in self.observers:
            observer()
