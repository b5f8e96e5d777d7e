"""Runs the Node watches that scopes need, and merges them into the store.

Whatever changes which Nodes are needed waits until those are known: this Node's new labels, or a scope that
names another group. Otherwise a tier would look empty for a moment, and traffic would leak to the next one.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from contextlib import asynccontextmanager

from msgspec import structs

from edgeproxy.cluster.records import Key, Namespace, Node, Record, Service
from edgeproxy.runtime.context import State
from edgeproxy.runtime.tasks import Wakeup
from edgeproxy.scope.tiers import UNGROUPED, Tier
from edgeproxy.sources.api.node_queries import (
    as_rows,
    every_address,
    fellow_ungrouped,
    labels_read,
    queries_for,
    tiers_asked_by,
)
from edgeproxy.sources.api.query import Query, query_by_key
from edgeproxy.sources.api.reflector import Reflector, Sink
from edgeproxy.sources.api.store_sink import Gate
from edgeproxy.sources.api.sync_status import SyncStatus
from edgeproxy.sources.decode import NODES, Item
from edgeproxy.sources.pacing import Pacer


class Selection:
    """The Nodes that one query matches."""

    def __init__(
        self, query: Query, stored: Mapping[Key, Node], changed: Callable[[Key | None], None]
    ) -> None:
        self.nodes: dict[Key, Node] = {}
        self.listed = False
        self._stored, self._changed = stored, changed
        self._labels = dict([query.known_label]) if query.known_label else {} if query.rows else None

    def records_of(self, key: Key) -> tuple[Record, ...]:
        return (self.nodes[key],) if key in self.nodes else ()

    def slim(self, item: Item) -> Item:
        return item

    async def replace(self, items: Collection[Item]) -> None:
        latest = ((item.key, self._node_of(item) or self._stored.get(item.key)) for item in items)
        before, self.nodes, self.listed = self.nodes, {key: node for key, node in latest if node}, True
        for key in before.keys() | self.nodes.keys():
            self._changed(key)
        self._changed(None)

    async def put(self, item: Item) -> None:
        if (node := self._node_of(item)) and node != self.nodes.get(item.key):
            self.nodes[item.key] = node
            self._changed(item.key)

    def _node_of(self, item: Item) -> Node | None:
        if not (item.records and isinstance(node := item.records[0], Node)):
            return None
        if self._labels is None:
            return node
        # A watch on rows would not keep the other fields current, so they are dropped.
        return Node(node.name, node.uid, self._labels, node.addresses)

    def delete(self, item: Item) -> None:
        held = self.nodes.get(item.key)
        if held and (item.uid == held.uid or not item.uid):
            del self.nodes[item.key]
            self._changed(item.key)


class NodeWatches:
    def __init__(
        self,
        context: State,
        status: SyncStatus,
        reflector: Callable[[Query, Sink], Reflector],
        rows: bool,
        gate: Gate,
        taints_wanted: asyncio.Event | None = None,
    ) -> None:
        """`gate` wraps the storing of Nodes. This one is a row only while `taints_wanted` is clear."""
        self._node_gate, self._taints_wanted = gate, taints_wanted
        self._store, self._problems, self._config = context.store, context.problems, context.config
        self._status, self._reflector, self._rows = status, reflector, rows
        self._own_key = ("", self._config.node_name)
        self._wakeup = Wakeup()
        self._own_query = query_by_key(NODES, self._own_key)
        self._own = Selection(self._own_query, self._store.nodes, self._wakeup)
        self._own_watch: asyncio.Task[None] | None = None
        self._own_labels: frozenset[str] | None = None  # Those that its watch keeps current. None: all.
        self._watches: dict[Query, tuple[Selection, asyncio.Task[None]]] = {}
        self._dirty: set[Key] = set(self._store.nodes)
        self._asked: Counter[Tier] = Counter()  # By objects in the store, and by those that wait at the gate.
        self._served: set[Tier] = set()
        self._settled = asyncio.Condition()
        for record in (*self._store.table(Service).values(), *self._store.table(Namespace).values()):
            self._object_changed(None, record)

    async def run(self) -> None:
        self._store.observers.append(self._object_changed)
        try:
            async with asyncio.TaskGroup() as tasks:
                if self._taints_wanted:
                    waiting = tasks.create_task(
                        self._taints_wanted.wait(), name="wait until taints are wanted"
                    )
                    waiting.add_done_callback(self._wakeup)
                while True:
                    await self._follow_own(tasks)
                    if self._own.listed:
                        await self._reconcile(tasks)
                    await self._wakeup.wait()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            self._store.observers.remove(self._object_changed)
            self._status.forget(self)

    @asynccontextmanager
    async def gate(self, records: Iterable[Record]) -> AsyncIterator[None]:
        """Holds Services and Namespaces back until the Nodes that their scopes ask about are in the store."""
        tiers: set[Tier] = set()
        pacer = Pacer()
        for record in records:
            tiers |= tiers_asked_by(record, self._config.policy)
            await pacer.step()
        self._ask(tiers, 1)
        try:
            if self._store.synced and not tiers <= self._served:
                async with self._settled:
                    await self._settled.wait_for(lambda: tiers <= self._served)
            yield
        finally:
            self._ask(tiers, -1)
            if not self._store.synced:
                self._wakeup()

    def _object_changed(self, old: Record | None, new: Record | None) -> None:
        self._ask(tiers_asked_by(new, self._config.policy), 1)
        self._ask(tiers_asked_by(old, self._config.policy), -1)

    def _ask(self, tiers: Iterable[Tier], step: int) -> None:
        for tier in tiers:
            if tier not in self._asked:
                self._wakeup()
            self._asked[tier] += step
            if not self._asked[tier]:
                del self._asked[tier]
                self._served.discard(tier)
                self._wakeup()

    def _node_changed(self, key: Key | None) -> None:
        if key:
            self._dirty.add(key)
        self._wakeup()

    async def _follow_own(self, tasks: asyncio.TaskGroup) -> None:
        """A row has no taints, and no annotation with a key."""
        labels = None
        if (
            self._rows
            and self._taints_wanted
            and not (self._taints_wanted.is_set() or self._config.wireguard.enabled)
        ):
            labels = labels_read(self._asked, self._config.policy)
        if self._own_watch:
            if self._own_labels is None or (labels is not None and labels <= self._own_labels):
                return
            self._own_watch.cancel()
            await asyncio.wait([self._own_watch])
        self._own.listed, self._own_labels = False, labels
        own = self._reflector(structs.replace(self._own_query, pinned_labels=labels), self._own)
        self._own_watch = tasks.create_task(own.run(), name="watch this Node")

    def _queries(self, here: Node, asked: set[Tier]) -> list[Query]:
        policy, mode = self._config.policy, self._config.wireguard.mode
        unrouted = self._config.proxy.pod_network == "unrouted"
        # Any node may send a plain hop here, and needs an answer. Under WireGuard only the group does.
        everyone = unrouted and mode == "off"
        # A Node without labels would seem to be in no group.
        whole = everyone and (not self._rows or UNGROUPED in asked)
        queries = queries_for(here, asked, policy, whole)
        if self._rows and not whole:
            queries = as_rows(queries, here, policy) + [every_address(here)] * everyone
        if mode == "between-groups":
            queries += [each for each in fellow_ungrouped(here, policy, unrouted) if each not in queries]
        return queries

    async def _reconcile(self, tasks: asyncio.TaskGroup) -> None:
        own = self._own.nodes.get(self._own_key) or self._store.own_node
        missing = "the cluster has no such Node; check --node-name"
        subject = f"Node {self._config.node_name}"
        self._problems.set("NodeNotFound", subject, None if self._own.nodes else missing)
        asked = set(self._asked)
        wanted = self._queries(own or Node(self._config.node_name), asked)
        for query in wanted:
            if query not in self._watches:
                self._status.behind(self)
                selection = Selection(query, self._store.nodes, self._node_changed)
                job = self._reflector(query, selection).run()
                self._watches[query] = selection, tasks.create_task(job, name=f"watch Nodes {query.labels}")
        selections = [self._watches[query][0] for query in wanted]
        if not all(each.listed for each in selections):
            return
        # A Node joins the store before this one moves, and leaves it after: no tier is ever falsely empty.
        dirty, self._dirty = self._dirty - {self._own_key}, set()
        pacer, changed, gone = Pacer(), [], set()
        for query in self._watches.keys() - set(wanted):
            selection, task = self._watches.pop(query)
            dirty.update(selection.nodes)
            task.cancel()
            await asyncio.wait([task])
        for key in dirty:
            if views := [each.nodes[key] for each in selections if key in each.nodes]:
                # The first selection has the most labels, as that of rows comes last. Any may have addresses.
                addresses = next((each.addresses for each in views if each.addresses), ())
                changed.append(structs.replace(views[0], addresses=addresses))
            else:
                gone.add(key)
            await pacer.step()
        changed += [own] if own else []
        async with self._node_gate(changed):
            for node in changed:
                self._store.put(node)
                await pacer.step()
            for key in gone:
                self._store.delete(Node, key)
                await pacer.step()
            if asked >= self._asked.keys() and not {"Service", "Namespace"} & set(self._store.unlisted):
                self._store.mark_listed(Node)
        self._status.caught_up(self)
        async with self._settled:
            self._served = asked & self._asked.keys()
            self._settled.notify_all()
