"""Follows the view, and works out which frontends have changed since the back ends were last told."""

import time
from collections.abc import Callable

from msgspec import structs

from edgeproxy.cluster.records import FAMILIES, EndpointSlice, Family, Key, Record
from edgeproxy.dataplane.claims import Claims
from edgeproxy.dataplane.frontends import frontends_for, listens_in_pool, setup_of
from edgeproxy.dataplane.health_checks import Check, check_for
from edgeproxy.dataplane.model import Frontend, Vip
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.problems import ObjectRef
from edgeproxy.scope.choice import ScopedService


class Planner:
    def __init__(self, context: Context, on_change: Callable[[], None]) -> None:
        self.claims = Claims()
        self.checks: dict[Key, Check] = {}
        self.setup = setup_of(context.config, context.view)
        self.dirty: set[Key] = set(context.view.services)
        self._context = context
        self._changed: set[Vip] = set()
        self._started_at = time.time()
        self._triggers: dict[Key, float] = {}  # When each Service's endpoints changed in the cloud.
        context.view.observers.append(self._service_changed)
        context.view.on_settled.append(on_change)
        context.store.observers.append(self._note_trigger)

    def follow_setup(self) -> None:
        """Mark the Services that a change of this node, or of its hops and gateways, touches."""
        old, new = self.setup, setup_of(self._context.config, self._context.view)
        locality = structs.replace(new.locality, hops=old.locality.hops)
        if structs.replace(new, locality=locality, gateways=old.gateways) != old:
            self.dirty.update(self._context.view.services)
        for node, _ in old.locality.hops.items() ^ new.locality.hops.items():
            self.dirty |= self._context.store.services_on_node(node)
        self.dirty.update(key for key, _ in old.gateways.items() ^ new.gateways.items())
        self.setup = new

    def plan(self, limit: int) -> None:
        """Work through up to `limit` dirty Services."""
        for _ in range(min(limit, len(self.dirty))):
            key = self.dirty.pop()
            scoped = self._context.view.services.get(key)
            frontends = frontends_for(scoped, self.setup) if scoped else ()
            vips, rivals = self.claims.claim(key, frontends)
            self._changed |= vips
            for contender in (key, *rivals) if rivals else ():
                self._report_conflict(contender)
            if vips and not rivals:
                self._context.problems.clear("AddressConflict", ObjectRef("Service", *key))
            self.checks.pop(key, None)
            listens = scoped and listens_in_pool(scoped.service, self.setup.node_pool)
            serves_others = frontends and listens and not self.setup.node_local_only
            if scoped and serves_others and (check := check_for(scoped, self.setup.locality.node)):
                self.checks[key] = check
        if not self.dirty:
            self.dirty = set()  # An emptied set keeps its memory.

    def take_changes(self) -> dict[Family, dict[Vip, Frontend | None]]:
        changes: dict[Family, dict[Vip, Frontend | None]] = {family: {} for family in FAMILIES}
        for vip in self._changed:
            changes[vip.family][vip] = self.claims.holders.get(vip)
        self._changed = set()
        return changes

    def take_trigger_times(self) -> list[float]:
        times, self._triggers = list(self._triggers.values()), {}
        return times

    def _service_changed(self, old: ScopedService | None, new: ScopedService | None) -> None:
        if scoped := new or old:
            self.dirty.add(scoped.service.key)

    def _note_trigger(self, old: Record | None, new: Record | None) -> None:
        fresh = isinstance(new, EndpointSlice) and new.changed_at > self._started_at
        if fresh and isinstance(new, EndpointSlice) and new.changed_at != getattr(old, "changed_at", 0):
            self._triggers.setdefault(new.service_key, new.changed_at)

    def _report_conflict(self, key: Key) -> None:
        service = self._context.store.services.get(key)
        lost = [
            f"{holder.vip} belongs to Service {'/'.join(holder.service)}"
            for holder in self.claims.lost_by(key)
        ]
        message = f"{lost[0]}, whose claim comes first; choose another address or port" if lost else None
        self._context.problems.set(
            "AddressConflict", ObjectRef("Service", *key, service.uid if service else ""), message
        )
