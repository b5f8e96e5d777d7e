"""Brings the endpoints that the watch on ordinary slices leaves out: those of per-group Services.

Theory of operation. That watch leaves out every slice with the label `edgeproxy.io/slices=per-group`. Their
endpoints are in the store as stand-ins, which come from one of two more watches. Each runs only while some
Service needs it, and each has all that the node needs of a Service, so that a switch is one step.

    the group slice   Used while the Service has the label, and the slice covers this node and this scope,
                      unless it has been found stale (`staleness.py`).
    the originals     Used otherwise, once the hub has had a moment. They are asked for by the Service's
                      name, so it does not matter which of them the controller has labelled so far.
    neither is listed The stand-ins stay as they are.

A slice that gets the label looks deleted to the first watch, perhaps before the Service's own change has
come. So it becomes a stand-in, and the originals tell which it was. A Service without the label is ordinary
again when the first watch has all of its originals.

A new scope, a new member or this Node's new labels wait at a gate until the stand-ins are enough both before
and after the change. Otherwise a tier would look empty for a moment.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterable
from contextlib import asynccontextmanager
from typing import Any, NamedTuple, TypeAlias, TypeVar

from edgeproxy.cluster import names
from edgeproxy.cluster.records import EndpointSlice, Key, Kind, Namespace, Node, Record, Service
from edgeproxy.runtime.context import State
from edgeproxy.runtime.tasks import Wakeup
from edgeproxy.scope.coverage import shortfall
from edgeproxy.scope.findings import Findings, changed_keys
from edgeproxy.scope.policy import scope_of
from edgeproxy.scope.tiers import Place, Tier, group_of
from edgeproxy.sources.api.query import Query
from edgeproxy.sources.api.reflector import Link
from edgeproxy.sources.api.slice_sinks import OrdinarySlices, Selection
from edgeproxy.sources.api.staleness import Staleness
from edgeproxy.sources.api.store_sink import Gate
from edgeproxy.sources.decode import SLICES
from edgeproxy.sources.group_slices import (
    GROUP_SLICES,
    GroupSlice,
    is_original,
    is_per_group,
    is_stand_in,
    stand_in_for,
)
from edgeproxy.sources.pacing import Pacer, now

ORDINARY = Query(SLICES, f"{names.SLICES}!={names.PER_GROUP}")
ALL_ORIGINALS = Query(SLICES, f"!{names.FOR_GROUP}")
_MAX_NAMED_SERVICES = 200  # Keeps a URL short. Past this, all originals are read.

Follow: TypeAlias = Callable[[Query, Selection], Coroutine[Any, Any, None]]
_R = TypeVar("_R", Service, Namespace, Node)


class _Watch(NamedTuple):
    query: Query
    services: frozenset[Key]  # Whose originals it has.
    selection: Selection
    task: asyncio.Task[None]


class _Need(NamedTuple):
    uid: str
    tiers: tuple[Tier, ...]
    here: Place
    peers: frozenset[str]


def _originals_of(services: Collection[Key]) -> Query:
    namespaces, named = ({key[part] for key in services} for part in (0, 1))
    values = f" in ({','.join(sorted(named))})" if len(named) <= _MAX_NAMED_SERVICES else ""
    namespace = namespaces.pop() if len(namespaces) == 1 else ""
    return Query(SLICES, names.SERVICE_NAME + values, namespace=namespace, may_be_empty=True)


class SliceWatches:
    def __init__(self, context: State, link: Link, follow: Follow) -> None:
        self._store, self._problems, self._policy = context.store, context.problems, context.config.policy
        self._status, self._timings, self._follow = link.status, link.timings, follow
        self._findings = context.findings
        self._wakeup, self._settled = Wakeup(), asyncio.Condition()
        self.ordinary = OrdinarySlices(self._store, self._mark)
        self._group: _Watch | None = None
        self._originals: _Watch | None = None
        self._next_originals: _Watch | None = None  # It takes over once it is listed.
        self._apart: dict[Key, frozenset[str]] = {}  # The Services, with the peers that their slice has had.
        self._dirty: set[Key] = set()
        self._due: dict[Key, float] = {}  # From when each needs its originals.
        self._unserved: set[Key] = set()
        self._wanted: frozenset[Key] = frozenset()
        self._narrow_at = 0.0
        self._gated: dict[tuple[Kind, Key], Any] = {}
        self._peers: dict[tuple[str, bool], frozenset[str]] = {}
        self._blocked = False
        # If the cache has a Service's originals, an earlier agent may have found its group slice stale.
        cached = {each.service_key for each in self._store.slices.values() if is_original(each.name)}
        self._staleness = {key: Staleness(self._timings.stale_check, stale=True) for key in cached}
        for record in (*self._store.table(Service).values(), *self._store.table(EndpointSlice).values()):
            self._object_changed(None, record)

    async def run(self) -> None:
        self._store.observers.append(self._object_changed)
        self._findings.observers.append(self._findings_changed)
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    began = now()
                    await self._reconcile(tasks)
                    later = [at - now() for at in (*self._due.values(), self._narrow_at) if at > began]
                    await self._wakeup.wait(min(later, default=None))
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            self._store.observers.remove(self._object_changed)
            self._findings.observers.remove(self._findings_changed)
            self._status.forget(self)

    @asynccontextmanager
    async def gate(self, records: Iterable[Record]) -> AsyncIterator[None]:
        """Holds Services, Namespaces and Nodes back until the endpoints that they ask for are stored."""
        news = {
            (type(each), each.key): each
            for each in (records if self._apart and self._store.synced else ())
            if (each.key in self._apart or not isinstance(each, Service))
            and each != self._store.table(type(each)).get(each.key)
        }
        try:
            if news:
                self._gated, self._blocked = self._gated | news, True
                self._mark()
                async with self._settled:
                    await self._settled.wait_for(lambda: not self._blocked)
            yield
        finally:
            if news or not self._store.synced:
                self._gated = {key: each for key, each in self._gated.items() if key not in news}
                self._mark()

    def after(self, first: Gate) -> Gate:
        """Both gates, this one last."""

        @asynccontextmanager
        async def both(records: Iterable[Record]) -> AsyncIterator[None]:
            listed = list(records)
            async with first(listed), self.gate(listed):
                yield

        return both

    def _object_changed(self, old: Record | None, new: Record | None) -> None:
        record = new or old
        if isinstance(record, Service | EndpointSlice):
            key = record.key if isinstance(record, Service) else record.service_key
            if new and (is_per_group(record) if isinstance(record, Service) else is_stand_in(record.name)):
                self._apart.setdefault(key, frozenset())
            if key in self._apart:
                self._mark(key)
        elif self._apart:
            self._mark()

    def _findings_changed(self, old: Findings, new: Findings) -> None:
        for key in changed_keys(old.probes, new.probes) if self._apart else ():
            self._mark(key)

    def _mark(self, service: Key | None = None) -> None:
        if service is None:
            self._dirty.update(self._apart)
            self._peers = {}
        elif service in self._apart:
            self._dirty.add(service)
        self._wakeup()

    async def _reconcile(self, tasks: asyncio.TaskGroup) -> None:
        needed = {"Service", "Namespace", "Node"} if self._apart else {"Service"}
        if not self.ordinary.listed or needed.intersection(self._store.unlisted):
            return
        await self._follow_group(tasks)
        if self._next_originals and self._next_originals.selection.listed:
            await _stop(self._originals)
            self._originals, self._next_originals = self._next_originals, None
            self._mark()
        self._dirty.update(key for key, each in self._staleness.items() if each.is_due(now()))
        gated, pacer = self._gated, Pacer()
        for key in list(self._dirty):
            self._serve(key)
            self._dirty.discard(key)
            await pacer.step()
        await self._follow_originals(tasks)
        if self._unserved:
            self._status.behind(self)
        elif not self._dirty:
            self._store.mark_listed(EndpointSlice)
            self._status.caught_up(self)
        if self._blocked and gated is self._gated:
            self._blocked = any(self._need(key, True) != self._need(key, False) for key in self._unserved)
            async with self._settled:
                self._settled.notify_all()

    def _serve(self, key: Key) -> None:
        service = self._store.services.get(key)
        labelled = service is not None and is_per_group(service)
        if service is None or self.ordinary.legacy:
            self._hold(key, ())
            self._due.pop(key, None)
            self._note(key, served=True, is_done=not labelled)
        elif not labelled:
            self._ask_for_originals(key, patience=0)
            self._serve_originals(key, labelled)
        elif self._group and self._group.selection.listed:
            self._serve_group_slice(key)
        else:
            self._serve_originals(key, labelled)

    def _serve_group_slice(self, key: Key) -> None:
        parts, fault = self._from_the_hub(key)
        if parts is None or self._is_stale(key, parts):
            self._ask_for_originals(key, self._timings.hub_patience if self._store.synced else 0)
            self._serve_originals(key, True, fault if parts is None else "its group slice is out of date")
            return
        self._hold(key, parts)
        self._note(key, served=True)
        self._due.pop(key, None)
        if (check_at := self._staleness[key].check_at) is not None:
            self._due[key] = check_at

    def _ask_for_originals(self, key: Key, patience: float) -> None:
        self._due[key] = min(self._due.get(key, float("inf")), now() + patience)

    def _serve_originals(self, key: Key, labelled: bool, fault: str = "") -> None:
        if not (self._originals and key in self._originals.services):
            self._note(key, served=False)
            return
        slices = self._originals.selection.of(key)
        stand_ins = [stand_in_for(each) for each in slices if each.key not in self._store.slices]
        # KubeEdge may already filter the originals for the group that this node is about to join.
        is_changing = self._need(key, True) != self._need(key, False)
        self._hold(key, stand_ins, keep_others=is_changing)
        self._note(key, True, not (labelled or stand_ins or is_changing), "" if is_changing else fault)

    def _from_the_hub(self, key: Key) -> tuple[tuple[EndpointSlice, ...] | None, str]:
        """The parts of the group slice, or None. With None, also the fault, if it is one."""
        assert self._group
        found = min(self._group.selection.of(key), key=lambda each: each.name, default=None)
        if not isinstance(found, GroupSlice):
            return None, "it has no group slice for this node"
        present, coming = self._need(key, False), self._need(key, True)
        if present is None or coming is None or present.here.group != coming.here.group:
            return None, ""
        if self._group.query != _slices_for(present.here.group):
            return None, ""
        # A peer that the slice has had, and now lacks, has left: the hub was the first to hear of it.
        had = self._apart[key] = present.peers & self._apart[key].union(found.coverage.nodes or ())
        for need in (present, coming):
            if fault := shortfall(found.coverage, need.uid, need.tiers, need.here, need.peers - had):
                return None, f"its group slice {fault}"
        return found.parts, ""

    def _is_stale(self, key: Key, parts: tuple[EndpointSlice, ...]) -> bool:
        found, staleness = self._findings.latest, self._staleness.get(key)
        if staleness is None:
            staleness = self._staleness[key] = Staleness(self._timings.stale_check)
        results = found.results(key)
        failing = {each for each in (*results.dead_ports, *results.gone) if not found.is_dead(each[0])}
        staleness.observe(parts, failing, now())
        if self._originals and key in self._originals.services:
            staleness.compare(self._originals.selection.of(key), now())
        return staleness.stale

    def _need(self, key: Key, gated: bool) -> _Need | None:
        """As things are, or as they will be when what waits at the gate has passed."""

        def find(kind: type[_R], key: Key) -> _R | None:
            return (gated and self._gated.get((kind, key))) or self._store.table(kind).get(key)  # type: ignore[return-value]

        service, namespace = find(Service, key), find(Namespace, ("", key[0]))
        if service is None or namespace is None:
            return None
        here = self._place_of(find(Node, ("", self._store.node_name)))
        if (here.group, gated) not in self._peers:
            coming = (each for each in self._gated.values() if gated and isinstance(each, Node))
            places = map(self._place_of, (*self._store.nodes.values(), *coming) if here.group else ())
            self._peers[here.group, gated] = frozenset(p.node for p in places if p.group == here.group)
        tiers = scope_of(service, namespace, self._policy, bool(here.group)).tiers
        return _Need(service.uid, tiers, here, self._peers[here.group, gated])

    def _place_of(self, node: Node | None) -> Place:
        if node is None:
            return Place(self._store.node_name)
        return Place(node.name, group_of(node.labels, self._policy.group_labels), node.labels)

    def _hold(self, key: Key, stand_ins: Collection[EndpointSlice], keep_others: bool = False) -> None:
        """Make these the Service's stand-ins, in one step."""
        gone = {each.key for each in self._store.slices_of(key) if is_stand_in(each.name)}
        for each in stand_ins:
            gone.discard(each.key)
            self._store.put(each)
        for stale in () if keep_others else gone:
            self._store.delete(EndpointSlice, stale)

    def _note(self, key: Key, served: bool, is_done: bool = False, fault: str = "") -> None:
        """`is_done`: the Service is an ordinary one again, or is gone."""
        (self._unserved.discard if served else self._unserved.add)(key)
        for table in (self._apart, self._staleness, self._due) if is_done else ():
            table.pop(key, None)
            self._wakeup()
        advice = "so every site's endpoints are read; check that the hub runs, with the agents' scope flags"
        self._problems.set("NoGroupSlice", f"Service {'/'.join(key)}", fault and f"{fault}, {advice}")

    async def _follow_group(self, tasks: asyncio.TaskGroup) -> None:
        services, query = self._store.services, None
        if not self.ordinary.legacy and any(is_per_group(services[k]) for k in self._apart if k in services):
            query = _slices_for(self._place_of(self._store.own_node).group)
        if query != (self._group and self._group.query):
            old, self._group = self._group, self._start(tasks, query, frozenset()) if query else None
            self._apart = dict.fromkeys(self._apart, frozenset())
            self._mark()
            await _stop(old)

    async def _follow_originals(self, tasks: asyncio.TaskGroup) -> None:
        """A watch for more Services starts at once. One for fewer costs a list, so it waits for a lull."""
        wanted = frozenset(key for key, at in self._due.items() if at <= now())
        if wanted != self._wanted:
            self._wanted, self._narrow_at = wanted, now() + self._timings.narrow_originals
        if not wanted:
            old = self._originals, self._next_originals
            self._originals = self._next_originals = None
            for watch in filter(None, old):
                self._mark()
                await _stop(watch)
        elif not self._next_originals:
            have = self._originals.services if self._originals else frozenset()
            if wanted - have or (wanted != have and now() >= self._narrow_at):
                self._next_originals = self._start(tasks, _originals_of(wanted), wanted)

    def _start(self, tasks: asyncio.TaskGroup, query: Query, services: frozenset[Key]) -> _Watch:
        selection = Selection(self._mark)
        task = tasks.create_task(self._follow(query, selection), name=f"watch slices {query.labels[:80]}")
        return _Watch(query, services, selection, task)


def _slices_for(group: str) -> Query:
    return Query(GROUP_SLICES, f"{names.FOR_GROUP}={group}", may_be_empty=True)


async def _stop(watch: _Watch | None) -> None:
    if watch:
        watch.task.cancel()
        await asyncio.wait([watch.task])
