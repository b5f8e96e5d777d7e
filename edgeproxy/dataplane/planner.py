"""Follows the view, and works out which frontends have changed since the back ends were last told."""

import time
from collections.abc import Callable, Iterator

from msgspec import structs

from edgeproxy.cluster.records import FAMILIES, EndpointSlice, Family, Key, Record
from edgeproxy.dataplane.claims import Claims
from edgeproxy.dataplane.frontends import (
    each_frontend,
    listens_in_pool,
    setup_of,
    target_limit,
    why_cut_short,
)
from edgeproxy.dataplane.health_checks import Check, check_for
from edgeproxy.dataplane.model import Frontend, Vip
from edgeproxy.dataplane.slots import BLOCK
from edgeproxy.dataplane.targets import Selector
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.problems import ObjectRef
from edgeproxy.scope.choice import ScopedService
from edgeproxy.scope.findings import Findings, recorrected

# Work is counted in units of one endpoint, which takes about a microsecond. `plan` pauses after _STEP_COST.
_FRONTEND_COST, _CLAIM_COST, _STEP_COST = 20, 7, 3000


class Planner:
    def __init__(self, context: Context, on_change: Callable[[], None]) -> None:
        self.claims = Claims()
        self.checks: dict[Key, Check] = {}
        self.setup = setup_of(context.config, context.view)
        self.dirty: set[Key] = set(context.view.services)
        self._context = context
        self._changed: set[Vip] = set()
        self._batch: Iterator[int] = iter(())  # The work that `plan` has begun.
        self._selectors: dict[Key, Selector] = {}  # Only of Services that are large enough to be worth it.
        self._started_at = time.time()
        self._triggers: dict[Key, float] = {}  # When each Service's endpoints changed in the cloud.
        self._recorrected: set[Key] = set()
        context.findings.observers.append(self._note_corrections)
        context.view.observers.append(self._service_changed)
        context.view.on_settled.append(on_change)
        context.store.observers.append(self._note_trigger)

    def follow_setup(self) -> None:
        """Mark the Services that a change of this node, or of its hops and gateways, touches."""
        old, new = self.setup, setup_of(self._context.config, self._context.view)
        locality = structs.replace(
            new.locality, hops=old.locality.hops, far_addresses=old.locality.far_addresses
        )
        if (before := old.locality.in_clear) is not None and locality.in_clear is not None:
            for node in before ^ locality.in_clear:
                self.dirty |= self._context.store.services_on_node(node)
            locality = structs.replace(locality, in_clear=before)
        if structs.replace(new, locality=locality, gateways=old.gateways) != old:
            self.dirty.update(self._context.view.services)
        for node, _ in old.locality.hops.items() ^ new.locality.hops.items():
            self.dirty |= self._context.store.services_on_node(node)
        for node, _ in old.locality.far_addresses.items() ^ new.locality.far_addresses.items():
            self.dirty |= self._context.store.services_on_node(node)
        self.dirty.update(key for key, _ in old.gateways.items() ^ new.gateways.items())
        self.setup = new

    def plan(self) -> Iterator[None]:
        """Work through the Services that are dirty now, pausing every few milliseconds for DNS's sake.

        Services that turn dirty meanwhile wait for the next call, so that steady churn cannot put off the
        write. If the caller stops early, the next call first finishes what was begun.
        """
        spent = 0
        for next_batch in (self._plan_dirty(), iter(())):  # The rest of the last batch, and then a new one.
            for cost in self._batch:
                if (spent := spent + cost) >= _STEP_COST:
                    spent = 0
                    yield
            self._batch = next_batch

    def _plan_dirty(self) -> Iterator[int]:
        keys, self.dirty = self.dirty, set()
        for key in keys:
            yield from self._plan_service(key)
            yield _FRONTEND_COST

    def _plan_service(self, key: Key) -> Iterator[int]:
        """Yields the cost of each piece of work that it has done."""
        scoped, setup = self._context.view.services.get(key), self.setup
        selector, cut_short = self._selectors.pop(key, None), None
        frontends: dict[Vip, Frontend] = {}
        if scoped:
            limit = target_limit(scoped.service, setup)
            if not selector or (selector.locality, selector.limit) != (setup.locality, limit):
                selector = Selector(setup.locality, limit)
            endpoints = sum(len(pool.endpoints) for pool in scoped.pools)
            for frontend in each_frontend(scoped, setup, selector):
                frontends[frontend.vip] = frontend
                yield _FRONTEND_COST + endpoints
            if endpoints > BLOCK and len(scoped.pools) > 1:
                self._selectors[key] = selector
            cut_short = why_cut_short(scoped.service, setup, selector) if frontends else None
        self._context.problems.set("ServiceTooLarge", self._reference(key), cut_short)

        claimants: set[Key] = set()
        for vip, rivals in self.claims.claim(key, frontends):
            self._changed.add(vip)
            claimants.update((key, *rivals))
            yield _CLAIM_COST
        for claimant in claimants:
            self._report_conflict(claimant)

        self.checks.pop(key, None)
        listens = scoped and listens_in_pool(scoped.service, setup.node_pool)
        serves_others = frontends and listens and not setup.node_local_only
        if scoped and serves_others and (check := check_for(scoped, setup.locality.node)):
            self.checks[key] = check

    def take_changes(self) -> dict[Family, dict[Vip, Frontend | None]]:
        changes: dict[Family, dict[Vip, Frontend | None]] = {family: {} for family in FAMILIES}
        for vip in self._changed:
            changes[vip.family][vip] = self.claims.holders.get(vip)
        self._changed = set()
        return changes

    def take_trigger_times(self) -> list[float]:
        """When each change that has been planned since the last call was made in the cloud."""
        times = [at for key, at in self._triggers.items() if key not in self.dirty]
        self._triggers = {key: at for key, at in self._triggers.items() if key in self.dirty}
        return times

    def take_recorrected(self) -> list[Vip]:
        """The VIPs, planned by now, of the Services with a pod that was found to have moved or gone."""
        planned, self._recorrected = self._recorrected - self.dirty, self._recorrected & self.dirty
        return [frontend.vip for key in planned for frontend in self.claims.held_by(key)]

    def _note_corrections(self, old: Findings, new: Findings) -> None:
        self._recorrected.update(owner.service_key for owner in recorrected(old, new, self._context.store))

    def _service_changed(self, old: ScopedService | None, new: ScopedService | None) -> None:
        if scoped := new or old:
            self.dirty.add(scoped.service.key)

    def _note_trigger(self, old: Record | None, new: Record | None) -> None:
        before = old.changed_at if isinstance(old, EndpointSlice) else 0
        if isinstance(new, EndpointSlice) and new.changed_at > self._started_at and new.changed_at != before:
            self._triggers.setdefault(new.service_key, new.changed_at)

    def _report_conflict(self, key: Key) -> None:
        message = None
        if holder := self.claims.lost_by(key):
            message = (
                f"{holder.vip} belongs to Service {'/'.join(holder.service)}, whose claim comes first;"
                " choose another address or port"
            )
        self._context.problems.set("AddressConflict", self._reference(key), message)

    def _reference(self, key: Key) -> ObjectRef:
        service = self._context.store.services.get(key)
        return ObjectRef("Service", *key, service.uid if service else "")
