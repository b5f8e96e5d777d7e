"""Follows the gateway Services, and decides which addresses this node serves and may hold."""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress

from edgeproxy.cluster.records import Key, Node, Record, Service
from edgeproxy.dataplane.progress import Progress
from edgeproxy.host.facts import Link
from edgeproxy.host.monitor import HostMonitor
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.problems import ObjectRef
from edgeproxy.runtime.tasks import Wakeup, run_together
from edgeproxy.scope.choice import ScopedService
from edgeproxy.scope.findings import Origin, Publisher
from edgeproxy.site.gateway import hearing
from edgeproxy.site.gateway.claims import Claims, claims_of, is_gateway, router_ids
from edgeproxy.site.gateway.election import Election, Router, priority, while_silent
from edgeproxy.site.gateway.eligibility import Candidacy, Standing, link_obstacle, obstacle
from edgeproxy.site.gateway.holder import Holder
from edgeproxy.site.gateway.link_reports import LinkReports, Report
from edgeproxy.site.gateway.placement import Placement, Reach, place, reserved_addresses
from edgeproxy.site.gateway.watch import Sighting, Watch
from edgeproxy.site.members import Roster
from edgeproxy.site.status import GatewayStatus

_LOOK_SECONDS = 4  # Between looks at the LAN, at least. A large group looks less often.
_ELECTION_SECONDS = 2  # After news, there may be a new holder by then.
_FIRST_LOOK_TIMES = 3  # As in RFC 5227.
_RETRY_SECONDS = 0.25


class Gateways:
    def __init__(
        self,
        context: Context,
        publisher: Publisher,
        host: HostMonitor,
        progress: Progress,
        changed: Callable[[], None],
    ) -> None:
        self.accepted: frozenset[str] = frozenset()  # Claimed, and answered by no stranger.
        self._context, self._host, self._progress, self._changed = context, host, progress, changed
        self._publisher = publisher
        self._enabled = context.config.proxy.enabled and not context.config.policy.node_local_only
        self._roster = Roster()
        self._dead: frozenset[str] = frozenset()
        self._relayed: frozenset[str] = frozenset()
        self._services: dict[Key, ScopedService] = {}
        self._stale = False
        self._claims = Claims()
        self._ids: dict[str, int] = {}
        self._placements: dict[str, Placement] = {}
        self._links: dict[str, Link] = {}  # Where each address can be asked about.
        self._own_link: Link | None = None  # The election's.
        self._cut_off = False  # That link has lost its carrier, or the Node's address.
        self._had_own_address = ""  # The name of the link that last did.
        self._unheard: dict[str, int] = {}  # Looks in a row at which a member that is not heard answered.
        self._sightings: dict[str, Sighting] = {}
        self._ineligible: dict[str, str] = {}
        self._warned: set[ObjectRef] = set()
        self._wakeup, self._look_now, self._listen_now = Wakeup(), Wakeup(), Wakeup()
        self._hearing = hearing.Hearing()
        self._reports = LinkReports(self._own_report, self._wakeup, self._report_arrived_by)
        self._watch = Watch()
        self._holder = Holder(context, self._wakeup, lambda what, link: self._watch.lan(link).announce(what))
        context.store.observers.append(self._object_changed)
        context.view.observers.append(self._service_changed)
        context.view.on_settled.append(self._settled)
        host.observers.append(self._host_changed)

    def adopt(self, accepted: frozenset[str]) -> None:
        self.accepted = accepted

    def follow(self, roster: Roster, dead: frozenset[str], relayed: frozenset[str]) -> None:
        self._roster, self._dead, self._relayed = roster, dead, relayed
        self._plan()
        self._look_now()

    async def run(self) -> None:
        try:
            await run_together(
                {
                    "gateway-lan": self._keep_looking(),
                    "gateway-hearing": self._keep_listening(),
                    "gateway-holder": self._keep_holding(),
                }
            )
        finally:
            self._holder.step_aside()
            self._watch.keep_only(())
            self._reports.close()

    async def close(self) -> None:
        await self._holder.close()

    def status(self) -> tuple[GatewayStatus, ...]:
        return tuple(self._describe(*each) for each in sorted(self._claims.by_address.items()))

    def _describe(self, address: str, services: tuple[Service, ...]) -> GatewayStatus:
        names, seen = tuple("/".join(each.key) for each in services), self._sightings.get(address, Sighting())
        if seen.stranger:
            return GatewayStatus(address, names, "refused", reason=_answered(address, seen))
        if address in self._holder.held:
            return GatewayStatus(address, names, "holding", self._context.config.node_name)
        if reason := self._ineligible.get(address):
            return GatewayStatus(address, names, "ineligible", seen.member, reason)
        return GatewayStatus(
            address, names, "standby" if address in self.accepted else "checking", seen.member
        )

    def _object_changed(self, old: Record | None, new: Record | None) -> None:
        self._stale |= isinstance(new or old, Node)

    def _service_changed(self, old: ScopedService | None, new: ScopedService | None) -> None:
        if old and self._services.pop(old.service.key, None):
            self._stale = True
        if new and self._enabled and is_gateway(new.service):
            self._services[new.service.key], self._stale = new, True

    def _settled(self) -> None:
        if self._stale:
            self._plan()

    def _host_changed(self) -> None:
        if self._context.view.complete:
            self._plan()

    def _plan(self) -> None:
        self._stale, claims = False, Claims()
        if self._services and self._roster.group:
            services = [scoped.service for scoped in self._services.values()]
            cidrs = self._context.config.proxy.gateway_cidrs
            claims = claims_of(services, self._roster.group, cidrs, self._reserved())
        earlier = self._placements, self._cut_off
        self._claims, self._ids = claims, router_ids(claims.by_address)
        self._find_own_link()
        self._placements = {address: self._place(address) for address in claims.by_address}
        self._links = {address: each.link for address, each in self._placements.items() if each.link}
        if (self._placements, self._cut_off) != earlier:
            self._look_now()
            self._listen_now()
        self._accept()

    def _reserved(self) -> dict[str, str]:
        reserved = reserved_addresses(self._host.facts)
        for node in self._context.store.nodes.values():
            reserved |= dict.fromkeys(node.addresses, f"the address of Node {node.name}")
        return reserved

    def _find_own_link(self) -> None:
        facts, own = self._host.facts, self._roster.own
        link = next((link for link in facts.links if own and own.address in link.addresses), None)
        if link:
            self._had_own_address = link.name
        self._cut_off = bool(self._roster.peers) and not (link and facts.has_carrier(link))
        self._own_link = link or next((link for link in facts.links if link.has_default_route), None)

    def _place(self, address: str) -> Placement:
        was_known = self._placements.get(address, Placement()).known
        named = self._context.config.proxy.gateway_link
        return place(address, self._host.facts, self._own_link, named, was_known)

    def _own_report(self) -> Report:
        routers = {}
        for address, each in self._placements.items():
            at_home = not each.obstacle and each.link == self._own_link
            lan = (Reach.OWN_LAN if at_home else Reach.OTHER_LAN) if each.known else Reach(0)
            hindered = link_obstacle(each, self._reports.reaches(self._ids[address]), self._roster.peers)
            routers[self._ids[address]] = lan if hindered else lan | Reach.SERVES
        return Report(frozenset(link.mac for link in self._links.values()), routers)

    def _report_arrived_by(self, index: int) -> None:
        """Two links on one LAN both answer ARP, but keepalived hears only the one with the Node's address.

        A member that sends to the other is told better, or this node would win beside the true holder.
        """
        own, link = self._roster.own, self._own_link
        if own and link and link.mac and link.index != index and not self._cut_off:
            with suppress(OSError):
                self._watch.lan(link).announce(own.address)

    def _reported_macs(self) -> dict[bytes, str]:
        theirs = {mac: name for name, report in self._reports.by_member.items() for mac in report.macs}
        # A node with two links on one LAN hears its own answers.
        return theirs | {link.mac: "" for link in self._host.facts.links}

    def _is_current(self, address: str, seen: Sighting) -> bool:
        return address in self._links and self._links[address].index == seen.link

    def _accept(self) -> None:
        claimed = self._claims.by_address
        self._sightings = {
            address: seen
            for address, seen in self._sightings.items()
            if address in claimed and (seen.stranger or self._is_current(address, seen))
        }
        taken = {address for address, seen in self._sightings.items() if seen.stranger}
        accepted = frozenset(((self.accepted | self._sightings.keys()) & claimed.keys()) - taken)
        if accepted != self.accepted:
            self.accepted = accepted
            self._changed()
        served: dict[Key, tuple[str, ...]] = {}
        refusals = {key: list(told) for key, told in self._claims.refusals.items()}
        for address, services in claimed.items():
            for key in (service.key for service in services):
                if address in accepted:
                    served[key] = (*served.get(key, ()), address)
                elif address in taken:
                    refusals.setdefault(key, []).append(_answered(address, self._sightings[address]))
        self._publisher.set_gateways(served, Origin.LAN)
        self._warn(refusals)
        self._wakeup()

    def _warn(self, refusals: dict[Key, list[str]]) -> None:
        warnings = {
            ObjectRef("Service", *key, self._services[key].service.uid): "; ".join(told)
            for key, told in refusals.items()
            if key in self._services
        }
        for subject in sorted(self._warned | warnings.keys(), key=lambda each: each in warnings):
            self._context.problems.set("GatewayRefused", subject, warnings.get(subject))
        self._warned = set(warnings)

    async def _keep_looking(self) -> None:
        news = True
        while True:
            self._watch.keep_only(
                [*self._links.values(), *filter(None, [self._own_link])] if self._links else ()
            )
            if self._placements and self._roster.own and self._roster.peers:
                self._reports.exchange(self._roster.own, self._roster.peers)
            else:
                self._reports.close()
            failure = None
            try:
                if self._links:
                    await self._look()
            except OSError as error:
                failure = f"cannot ask the LAN whether they are free: {error.strerror}"
            self._context.problems.set("GatewayFailed", "gateway addresses", failure)
            # The jitter also parts two groups that were given one address, and gave way to each other.
            pause = max(_LOOK_SECONDS, len(self._roster.peers) / 4) * random.uniform(1, 2)
            if self._cut_off or self._unheard:
                pause = random.uniform(0.5, 1.5)  # The looks stand in for the election.
            elif news:
                pause = _ELECTION_SECONDS
            news = await self._look_now.wait(pause if self._placements else None)

    async def _look(self) -> None:
        routine = self._links.keys() <= self._sightings.keys() and not (self._cut_off or self._unheard)
        times = 1 if routine else _FIRST_LOOK_TIMES
        self._sightings |= await self._watch.look(self._links, self._roster.peers, self._reported_macs, times)
        self._unheard = {
            address: self._unheard.get(address, 0) + 1
            for address, seen in self._sightings.items()
            if seen.member in self._dead and seen.member in self._roster.peers
        }
        self._accept()

    async def _keep_listening(self) -> None:
        while True:
            own, members = self._own_link, [peer.address for peer in self._roster.peers.values()]
            questions = {link.index: address for address, link in self._links.items() if link != own}
            if not (questions and own and members):
                self._hearing = hearing.Hearing()
                await self._listen_now.wait(_LOOK_SECONDS if questions else None)
                continue
            earlier = self._hearing.silent
            with suppress(OSError):  # A link has just gone.
                lans = {link.index: self._watch.lan(link) for link in (own, *self._links.values())}
                await hearing.listen(self._hearing, lans, questions, members, set(self._holder.held.values()))
            if self._hearing.silent != earlier:
                self._wakeup()
            await asyncio.sleep(hearing.ROUND_SECONDS)

    async def _keep_holding(self) -> None:
        while True:
            seconds: float | None = _RETRY_SECONDS
            failure, held = None, set(self._holder.held)
            try:
                # An address draws traffic, so it waits for the rules, unless it is here already.
                if self._context.view.settled and (
                    self._progress.programmed.is_set() or self._holder.present(self._ids)
                ):
                    seconds = self._hold()
            except OSError as error:
                seconds, failure = _LOOK_SECONDS, f"cannot put them on this node: {error.strerror}"
            self._context.problems.set("AddressFailed", "gateway addresses", failure)
            if held - self._holder.held.keys():
                self._look_now()
            await self._wakeup.wait(seconds)

    def _hold(self) -> float | None:
        own, own_link, peers = self._roster.own, self._own_link, self._roster.peers
        isolated = own_link is not None and own_link.index in self._hearing.silent
        standing = Standing(self._roster, self._relayed, self._had_own_address, self._cut_off, isolated)
        candidacies = {address: self._candidacy(address) for address in self._placements}
        self._ineligible = {
            key: why for key, each in candidacies.items() if (why := obstacle(each, standing))
        }
        present, routers = self._holder.present(self._ids), []
        # What an earlier agent accepted may be days old, so nothing is newly taken without a look.
        checked = (self._sightings.keys() | present.keys()) & self.accepted & self._links.keys()
        for address in sorted(checked - self._ineligible.keys()):
            assert own
            rank, link = priority(own, candidacies[address].services, address), self._links[address]
            if link != own_link and not self._hearing.hears(link.index, link.index in present.values()):
                rank = while_silent(rank)
            routers.append(Router(address, self._ids[address], rank))
        election = None
        if own and own_link and peers and not self._cut_off:
            others = tuple(sorted({peer.address for peer in peers.values()}))
            election = Election(own_link.name, own.address, others, tuple(routers))
        links = {router.address: self._links[router.address] for router in routers}
        contested = bool(peers.keys() - self._dead or self._cut_off)
        return self._holder.update(election, links, contested)

    def _candidacy(self, address: str) -> Candidacy:
        return Candidacy(
            address,
            [self._services[each.key] for each in self._claims.by_address[address]],
            self._placements[address],
            self._reports.reaches(self._ids[address]),
            self._sightings.get(address, Sighting()).member,
            self._unheard.get(address, 0),
        )


def _answered(address: str, seen: Sighting) -> str:
    return f"{address} is already answered on the LAN by {seen.stranger}, which is not a member of the group"
