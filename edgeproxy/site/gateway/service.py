"""Follows the gateway Services, and decides which addresses this node serves and may hold."""

import ipaddress
import random
from collections.abc import Callable

from edgeproxy.cluster.records import Key, Node, Record, Service
from edgeproxy.dataplane.service import Dataplane
from edgeproxy.host.facts import Link
from edgeproxy.host.links import read_default_routes
from edgeproxy.host.monitor import HostMonitor
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.problems import ObjectRef
from edgeproxy.runtime.tasks import Wakeup, run_together
from edgeproxy.scope.choice import ScopedService
from edgeproxy.site.gateway.claims import Claims, claims_of, is_gateway, router_ids
from edgeproxy.site.gateway.election import Election, Router, priority
from edgeproxy.site.gateway.holder import Holder
from edgeproxy.site.gateway.watch import Sighting, Watch
from edgeproxy.site.kernel import addresses
from edgeproxy.site.members import Roster
from edgeproxy.site.status import GatewayStatus

_LOOK_SECONDS = 4  # Between looks at the LAN, at least. A large group looks less often.
_ELECTION_SECONDS = 2  # After news, there may be a new holder by then.
_FIRST_LOOK_TIMES = 3  # As in RFC 5227.
_RETRY_SECONDS = 0.25


class Gateways:
    def __init__(
        self, context: Context, host: HostMonitor, dataplane: Dataplane, changed: Callable[[], None]
    ) -> None:
        self.accepted: frozenset[str] = frozenset()  # Claimed, and answered by no stranger.
        self._context, self._host, self._dataplane, self._changed = context, host, dataplane, changed
        self._enabled = context.config.proxy.enabled and not context.config.policy.node_local_only
        self._roster = Roster()
        self._dead: frozenset[str] = frozenset()
        self._relayed: frozenset[str] = frozenset()
        self._services: dict[Key, ScopedService] = {}
        self._stale = False
        self._claims = Claims()
        self._links: dict[str, Link] = {}
        self._sightings: dict[str, Sighting] = {}
        self._ineligible: dict[str, str] = {}
        self._served: dict[Key, tuple[str, ...]] = {}
        self._warned: set[ObjectRef] = set()
        self._wakeup, self._look_now = Wakeup(), Wakeup()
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
            await run_together({"gateway-lan": self._keep_looking(), "gateway-holder": self._keep_holding()})
        finally:
            self._holder.step_aside()
            self._watch.keep_only(())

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
        if claims.by_address.keys() != self._claims.by_address.keys():
            self._look_now()
        self._claims = claims
        self._links = {each: link for each in claims.by_address if (link := self._link_for(each))}
        self._accept()

    def _reserved(self) -> dict[str, str]:
        """The router is known even while it is off, as it may be for minutes after a power cut."""
        reserved = {route.router: "this node's default router" for route in read_default_routes()}
        reserved |= dict.fromkeys(addresses.hosts_own(), "this node's own address")
        for link in self._host.facts.links:
            for network in (ipaddress.ip_network(each, strict=False) for each in link.prefixes):
                if network.num_addresses > 2:
                    ends = (network.network_address, network.broadcast_address)
                    reserved |= {str(each): f"one end of the subnet {network}" for each in ends}
        for node in self._context.store.nodes.values():
            reserved |= dict.fromkeys(node.addresses, f"the address of Node {node.name}")
        return reserved

    def _link_for(self, address: str) -> Link | None:
        """The link whose subnet has the address, or else the one that the node's own address is on."""
        wanted, own = ipaddress.ip_address(address), self._own_link()
        for link in (*([own] if own else []), *self._host.facts.links):
            networks = (ipaddress.ip_network(each, strict=False) for each in link.prefixes)
            if any(wanted in network for network in networks if network.num_addresses > 1):
                return link
        return own

    def _own_link(self) -> Link | None:
        links, own = self._host.facts.links, self._roster.own
        holding = (link for link in links if own and own.address in link.addresses)
        return next(holding, None) or next((link for link in links if link.has_default_route), None)

    def _accept(self) -> None:
        claimed = self._claims.by_address
        self._sightings = {address: seen for address, seen in self._sightings.items() if address in claimed}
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
        if served != self._served:
            self._served = served
            self._dataplane.set_gateways(served)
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
            self._watch.keep_only(self._links.values())
            failure = None
            try:
                if self._links:
                    times = 1 if self._links.keys() <= self._sightings.keys() else _FIRST_LOOK_TIMES
                    self._sightings |= await self._watch.look(self._links, self._roster.peers, times)
                    self._accept()
            except OSError as error:
                failure = f"cannot ask the LAN whether they are free: {error.strerror}"
            self._context.problems.set("GatewayFailed", "gateway addresses", failure)
            # The jitter also parts two groups that were given one address, and gave way to each other.
            pause = max(_LOOK_SECONDS, len(self._roster.peers) / 4) * random.uniform(1, 2)
            news = await self._look_now.wait((_ELECTION_SECONDS if news else pause) if self._links else None)

    async def _keep_holding(self) -> None:
        while True:
            seconds: float | None = _RETRY_SECONDS
            failure, held = None, set(self._holder.held)
            try:
                # An address draws traffic, so it waits for the rules, unless it is here already.
                if self._context.view.settled and (self._dataplane.programmed or addresses.held()):
                    seconds = self._hold()
            except OSError as error:
                seconds, failure = _LOOK_SECONDS, f"cannot put them on this node: {error.strerror}"
            self._context.problems.set("AddressFailed", "gateway addresses", failure)
            if held - self._holder.held.keys():
                self._look_now()
            await self._wakeup.wait(seconds)

    def _hold(self) -> float | None:
        own, link, peers = self._roster.own, self._own_link(), self._roster.peers
        ids, routers = router_ids(self._claims.by_address), []
        self._ineligible = {}
        # What an earlier agent accepted may be days old, so nothing is newly taken without a look.
        checked = self._sightings.keys() | addresses.held()
        for address in sorted(self.accepted & self._links.keys() & checked):
            if not own or not link or (peers and own.address not in link.addresses):
                # The others would neither hear this node nor be heard by it.
                self._ineligible[address] = "this host does not have the address that its Node gives"
                continue
            services = [self._services[each.key] for each in self._claims.by_address[address]]
            rank = priority(own, services, address)
            # Two members that cannot hear each other would both win.
            rivals = [(priority(peers[name], services, address), name) for name in self._relayed]
            if not rank:
                self._ineligible[address] = "externalTrafficPolicy is Local, and no endpoint is ready here"
            elif rivals and max(rivals) > (rank, own.name):
                self._ineligible[address] = f"this node cannot hear {max(rivals)[1]}, which may hold it"
            else:
                routers.append(Router(address, ids[address], rank))
        election = None
        if own and link and peers:
            others = tuple(sorted({peer.address for peer in peers.values()}))
            election = Election(link.name, own.address, others, tuple(routers))
        links = {router.address: self._links[router.address] for router in routers}
        return self._holder.update(election, links, contested=bool(peers.keys() - self._dead))


def _answered(address: str, seen: Sighting) -> str:
    return f"{address} is already answered on the LAN by {seen.stranger}, which is not a member of the group"
