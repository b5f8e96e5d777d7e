"""Follows the gateway Services, and decides which addresses this node serves and may hold."""

from collections.abc import Callable
from contextlib import suppress

from edgeproxy.cluster.records import Key, Node, Record, family_of
from edgeproxy.dataplane.progress import Progress
from edgeproxy.host.monitor import HostMonitor
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.problems import ObjectRef
from edgeproxy.runtime.tasks import Wakeup, run_together
from edgeproxy.scope.choice import ScopedService
from edgeproxy.scope.findings import Findings, Origin, Publisher, values_of
from edgeproxy.site.gateway.addresses import Addresses
from edgeproxy.site.gateway.claims import is_gateway
from edgeproxy.site.gateway.election import Election, Router, last_resort, priority
from edgeproxy.site.gateway.eligibility import Candidacy, Standing, obstacle
from edgeproxy.site.gateway.holder import Holder, Wanted
from edgeproxy.site.gateway.plan import Plan, make_plan
from edgeproxy.site.gateway.survey import Sighting, Survey
from edgeproxy.site.gateway.timings import Timings
from edgeproxy.site.members import roster_of
from edgeproxy.site.status import GatewayStatus


class Gateways:
    def __init__(
        self,
        context: Context,
        publisher: Publisher,
        host: HostMonitor,
        progress: Progress,
        accepted_changed: Callable[[], None],
        timings: Timings = Timings(),  # noqa: B008
    ) -> None:
        self.accepted: frozenset[str] = frozenset()  # Claimed, and answered by no stranger.
        self._context, self._publisher, self._host, self._progress = context, publisher, host, progress
        self._accepted_changed, self._timings, self._wakeup = accepted_changed, timings, Wakeup()
        self._services: dict[Key, ScopedService] = {}
        self._plan, self._plan_is_stale = Plan(), True
        self._ineligible: dict[str, str] = {}  # Why, by address.
        self._warned: set[ObjectRef] = set()
        self._survey = Survey(context.problems, timings, self._wakeup)
        self._addresses = Addresses(timings, lambda: self._plan.macs)
        self._holder = Holder(context.problems, timings, self._wakeup, self._addresses)
        if context.config.proxy.enabled and not context.config.policy.node_local_only:
            context.store.observers.append(self._object_changed)
            context.view.observers.append(self._service_changed)
            context.findings.observers.append(self._findings_changed)
            context.view.on_settled.append(lambda: self._wakeup() if self._plan_is_stale else None)
            progress.observers.append(self._wakeup)
            host.observers.append(self._mark_stale)

    def adopt(self, accepted: frozenset[str]) -> None:
        """Publish at once what an earlier agent had accepted, so that the first rules go on serving it."""
        self._make_plan()
        self.accepted = accepted
        with suppress(OSError):  # Also what is on the links: a full disk may have kept it from saving.
            self.accepted |= self._addresses.present(self._plan.services).keys()
        self._accept()

    async def run(self) -> None:
        try:
            await run_together({"gateway-survey": self._survey.run(), "gateway-holder": self._keep_holding()})
        finally:
            self._holder.step_aside()

    async def close(self) -> None:
        await self._holder.close()

    def status(self) -> tuple[GatewayStatus, ...]:
        return tuple(map(self._describe, sorted(self._plan.services)))

    def _describe(self, address: str) -> GatewayStatus:
        names = tuple("/".join(each.service.key) for each in self._plan.services[address])
        seen = self._survey.sightings.get(address, Sighting())
        if seen.stranger:
            return GatewayStatus(address, names, "refused", reason=_answered(address, seen))
        if address in self._holder.held:
            return GatewayStatus(address, names, "holding", self._context.config.node_name)
        if reason := self._ineligible.get(address):
            return GatewayStatus(address, names, "ineligible", seen.member, reason)
        return GatewayStatus(
            address, names, "standby" if address in self.accepted else "checking", seen.member
        )

    def _mark_stale(self) -> None:
        self._plan_is_stale = True
        self._wakeup()

    def _object_changed(self, old: Record | None, new: Record | None) -> None:
        if self._services and isinstance(new or old, Node):
            self._mark_stale()

    def _service_changed(self, old: ScopedService | None, new: ScopedService | None) -> None:
        if old and self._services.pop(old.service.key, None):
            self._mark_stale()
        if new and is_gateway(new.service):
            self._services[new.service.key] = new
            self._mark_stale()

    def _findings_changed(self, old: Findings, new: Findings) -> None:
        if self._services and old.members is not new.members:
            self._wakeup()

    async def _keep_holding(self) -> None:
        while True:
            # A view that is catching up may lack the Service that takes over an address from another.
            if self._plan_is_stale and self._context.view.settled:
                self._make_plan()
            self._accept()
            try:
                seconds = await self._holder.update(self._wanted())
            except OSError as error:
                seconds, failure = self._timings.renew, f"cannot put them on this node: {error.strerror}"
                self._context.problems.report("AddressFailed", "gateway addresses", failure)
            self._survey.follow(self._plan, self._silent_members(), self._holder.held)
            await self._wakeup.wait(seconds)

    def _make_plan(self) -> None:
        config, store, earlier = self._context.config, self._context.store, self._plan
        self._plan, self._plan_is_stale = Plan(), False
        if self._services:
            nodes = store.nodes.values()
            roster = roster_of(store.own_node, nodes, config.policy.group_labels, whole=False)
            self._plan = make_plan(earlier, self._services, roster, nodes, self._host.facts, config.proxy)

    def _accept(self) -> None:
        """Publish the addresses that no stranger answers for, and warn of the rest."""
        self._survey.follow(self._plan, self._silent_members(), self._holder.held)
        served: dict[Key, tuple[str, ...]] = {}
        refusals = {key: list(told) for key, told in self._plan.refusals.items()}
        for address, services in self._plan.services.items():
            seen = self._survey.sightings.get(address)
            for key in (each.service.key for each in services):
                if seen and seen.stranger:
                    refusals.setdefault(key, []).append(_answered(address, seen))
                elif seen or address in self.accepted:
                    served[key] = (*served.get(key, ()), address)
        if (accepted := frozenset[str]().union(*served.values())) != self.accepted:
            self.accepted = accepted
            self._accepted_changed()
        self._publisher.set_gateways(served, Origin.LAN)
        warnings = {
            ObjectRef("Service", *key, self._services[key].service.uid): "; ".join(told)
            for key, told in refusals.items()
            if key in self._services
        }
        for subject in sorted(self._warned | warnings.keys(), key=lambda each: each in warnings):
            self._context.problems.set("GatewayRefused", subject, warnings.get(subject))
        self._warned = set(warnings)

    def _silent_members(self) -> frozenset[str]:
        """Those that VRRP cannot reach. It uses the Nodes' addresses, so answers from pods do not count."""
        states = values_of(self._context.findings.latest.members)
        return frozenset(
            name for name, each in states.items() if each.liveness == "dead" or each.only_by_pods
        )

    def _wanted(self) -> Wanted:
        plan, survey, silent = self._plan, self._survey, self._silent_members()
        own, peers, present = plan.roster.own, plan.roster.peers, self._addresses.present(plan.services)
        members = self._context.findings.latest.members
        relayed = frozenset(name for name, fact in members.items() if fact.value.relay) - silent
        isolated = plan.own_link is not None and plan.own_link.index in survey.hearing.silent
        standing = Standing(plan.roster, relayed, plan.node_link, plan.cut_off, isolated)
        self._ineligible = {each: obstacle(self._candidacy(each), standing) for each in plan.services}
        links, routers = {}, []
        for address, link in sorted(plan.links.items()):
            # An address draws traffic, so a new one waits for the rules. It also waits for a look at the LAN,
            # since what an earlier agent accepted may be days old.
            is_safe = address in present or (
                self._progress.programmed.is_set() and address in survey.sightings
            )
            if own and is_safe and address in self.accepted and not self._ineligible[address]:
                rank = priority(own, plan.services[address], address)
                hears = link == plan.own_link or survey.hearing.hears(
                    link.index, link.index in present.values()
                )
                links[address] = link
                routers.append(Router(address, plan.ids[address], rank if hears else last_resort(rank)))
        election = None
        if own and plan.own_link and peers and not plan.cut_off:
            others = tuple(sorted({peer.address for peer in peers.values()}))
            election = Election(plan.own_link.name, own.address, others, tuple(routers))
        faulty = {address: self._has_fault(address) for address in plan.services}
        return Wanted(election, links, faulty, contested=bool(peers.keys() - silent or plan.cut_off))

    def _has_fault(self, address: str) -> bool:
        """Whether this node's link or its rules would fail the address's clients."""
        plan, progress = self._plan, self._progress
        skipped = any(each.service.key in progress.skipped for each in plan.services[address])
        return bool(
            plan.placements[address].obstacle
            or plan.cut_off
            or skipped
            or family_of(address) in progress.failing
        )

    def _candidacy(self, address: str) -> Candidacy:
        plan, survey = self._plan, self._survey
        return Candidacy(
            address,
            plan.services[address],
            plan.placements[address],
            survey.reports.reaches(plan.ids[address]),
            survey.sightings.get(address, Sighting()).member,
            survey.unheard.get(address, 0),
        )


def _answered(address: str, seen: Sighting) -> str:
    return f"{address} is already answered on the LAN by {seen.stranger}, which is not a member of the group"
