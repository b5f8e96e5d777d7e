"""Why each endpoint is kept or dropped. It reads the view's decision and adds only the words."""

from collections.abc import Sequence

from edgeproxy.admin.findings import path_to
from edgeproxy.admin.reports import EndpointVerdict, Route, State
from edgeproxy.cluster.records import Endpoint, EndpointSlice, family_of
from edgeproxy.dataplane.model import Action, Balance, Frontend, Verdict
from edgeproxy.dataplane.targets import Locality
from edgeproxy.scope.choice import ScopedService, is_usable
from edgeproxy.scope.dns_addresses import DNS_PORT, KUBE_DNS
from edgeproxy.scope.findings import GONE, Hops
from edgeproxy.scope.tiers import Place, Reach
from edgeproxy.scope.view import ViewReader


def state_of(view: ViewReader, scoped: ScopedService, dns_addresses: tuple[str, ...]) -> State:
    if scoped.service.key == KUBE_DNS and set(scoped.service.cluster_ips) & set(dns_addresses):
        return "taken-over"
    if scoped.service.type == "ExternalName":
        return "external-name"
    if winners := scoped.winners():
        # A node in no group has no nearer tier to fall back from.
        earlier = scoped.scope.tiers[: winners[0].tier]
        skipped = [tier for tier in earlier if view.here.group or tier.reach != Reach.GROUP or tier.names]
        return "fallback" if skipped else "first-tier"
    slices = view.store.slices_of(scoped.service.key)
    found, own = view.findings.latest, view.store.node_name
    usable = any(is_usable(found.corrected(owner, each, own)) for owner in slices for each in owner.endpoints)
    return "out-of-scope" if usable else "no-endpoints"


def judge_endpoints(
    view: ViewReader, scoped: ScopedService, frontends: Sequence[Frontend]
) -> list[EndpointVerdict]:
    """One verdict for each endpoint, however many slices list it.

    If the Service has frontends, their targets decide: traffic policies and hints apply after the scope.
    """
    judge = _Judge(view, scoped, frontends)
    verdicts: dict[tuple[str, str, str], EndpointVerdict] = {}
    for owner in view.store.slices_of(scoped.service.key):
        for endpoint in owner.endpoints:
            verdict = judge.verdict(owner, endpoint)
            identity = (endpoint.node, verdict.address, endpoint.pod)
            if verdict.kept or identity not in verdicts:
                verdicts[identity] = verdict
    return list(verdicts.values())


class _Judge:
    def __init__(self, view: ViewReader, scoped: ScopedService, frontends: Sequence[Frontend]) -> None:
        self._view, self._scoped = view, scoped
        hops, own = view.findings.latest.hops, view.store.own_node
        self._hops = hops.value if hops else Hops()
        self._locality = Locality(
            view.store.node_name,
            own_addresses=own.addresses if own else (),
            far_addresses=self._hops.encrypted,
        )
        winners = scoped.winners()
        self._winning_tier = winners[0].tier if winners else None
        self._all_look_dead = any(pool.looks_dead() for pool in winners)
        self._any_ready = any(endpoint.ready for pool in winners for endpoint in pool.endpoints)
        self._winning_addresses = {endpoint.address for pool in winners for endpoint in pool.endpoints}
        self._has_frontends = bool(frontends)
        self._taken_over = any(each.is_cluster_ip and each.action is Verdict.IGNORE for each in frontends)
        balances = [balance for frontend in frontends for balance in frontend.balances()]
        self._targets = {(target.address, target.local) for each in balances for target in each.targets}

    def verdict(self, owner: EndpointSlice, listed: Endpoint) -> EndpointVerdict:
        view, tiers = self._view, self._scoped.scope.tiers
        endpoint = view.findings.latest.corrected(owner, listed, view.store.node_name)
        place = view.place_of_endpoint(owner, endpoint)
        tier = view.tier_of(tiers, place)
        dead, dead_ports = view.findings.latest.failures(owner, endpoint)
        objection = _outside_scope(place) if tier is None else self._objection(endpoint, tier, dead)
        moved_to = view.findings.latest.present_address(owner, listed, view.store.node_name)
        if tier is not None and moved_to == GONE and is_usable(listed):
            objection = self._why_gone(listed.node)
        kept, reason = self._after_policies(owner, endpoint, objection, admitted=tier is not None)
        notes = [reason]
        if kept and dead:
            notes.append("it looks dead, but so does every other")
        elif kept and dead_ports:
            notes.append(f"TCP port {', '.join(map(str, sorted(dead_ports)))} fails its probes")
        if endpoint.ready and not listed.ready:
            notes.append("the cluster calls it unready, but it answers probes")
        if endpoint.address != listed.address:
            notes.append(f"renumbered from {listed.address}")
        return EndpointVerdict(
            endpoint.address,
            endpoint.pod or None,
            endpoint.node or None,
            place.group or None,
            None if tier is None else str(tiers[tier]),
            kept,
            "; ".join(notes),
            path_to(view.findings.latest, endpoint.node),
        )

    def _why_gone(self, node: str) -> str:
        found = self._view.findings.latest
        if not (node in found.corrections and found.corrections[node].value.doubted):
            return "its pod is gone"
        if found.is_dead(node):
            return "its node does not answer probes"
        return "its node may have rebooted, and has not said where its pods are"

    def _objection(self, endpoint: Endpoint, tier: int, dead: bool) -> str | None:
        if not is_usable(endpoint):
            return "terminating" if endpoint.terminating else "not ready"
        if dead and not self._all_look_dead:
            node_is_dead = self._view.findings.latest.is_dead(endpoint.node)
            return "its node does not answer probes" if node_is_dead else "it does not answer probes"
        if not endpoint.ready and self._any_ready:
            return "terminating, and others are ready"
        if self._winning_tier is not None and tier != self._winning_tier:
            return f"the tier {self._scoped.scope.tiers[self._winning_tier]} wins"
        return None

    def _lacks_encrypted_hop(self, node: str) -> bool:
        """Its address may still be a target, as that of another node's pod."""
        hops = self._hops
        needs_one = hops.in_clear is not None and node not in hops.in_clear
        return needs_one and node not in ("", self._view.store.node_name) and node not in hops.by_node

    def _after_policies(
        self, owner: EndpointSlice, endpoint: Endpoint, objection: str | None, admitted: bool
    ) -> tuple[bool, str]:
        service = self._scoped.service
        fine = "ready" if endpoint.ready else "terminating, but none is ready"
        local = endpoint.node == self._view.store.node_name
        lacks_hop, address = self._lacks_encrypted_hop(endpoint.node), self._locality.address_of(endpoint)
        used = not lacks_hop and (address, local or not endpoint.node) in self._targets
        if self._taken_over and not used:
            return False, "the agent answers DNS in its place"
        if not self._has_frontends:
            if not objection and service.headless and not endpoint.ready:
                return False, "terminating, so DNS leaves it out"
            return not objection, objection or fine
        if objection and used and admitted and is_usable(endpoint):
            if local and (service.internal_local or service.external_local):
                return True, "on this node, and a traffic policy is Local"
            if endpoint.address not in self._winning_addresses:  # Addresses may repeat across nodes.
                return True, "the only choice for some port or address family"
        if objection or used:
            return not objection, objection or fine
        if service.internal_local and not local:
            return False, "internalTrafficPolicy is Local"
        if lacks_hop:
            return False, "its node has no key that is believed, or is not among those that this one calls"
        offered = {(port.name, port.protocol) for port in owner.ports}
        if not any((port.name, port.protocol) in offered for port in service.ports):
            return False, "its slice has no port with the name and protocol of one of the Service's"
        if owner.family not in map(family_of, service.cluster_ips):
            return False, f"the Service has no IPv{owner.family} address"
        if endpoint.zone_hints or endpoint.node_hints:
            return False, "its topology hints are for elsewhere"
        return False, "there is no path to its node"


def _outside_scope(place: Place) -> str:
    if not place.node and not place.group:
        return "outside the scope: it has no nodeName, and its slice no group"
    return "outside the scope"


def routes_of(frontends: Sequence[Frontend], dns_addresses: tuple[str, ...]) -> list[Route]:
    routes = []
    for frontend in sorted(frontends, key=lambda each: (not each.is_cluster_ip, each.vip)):
        if frontend.vip.port == DNS_PORT and frontend.vip.address in dns_addresses:
            routes.append(Route(str(frontend.vip), "cluster", "answer"))
            if isinstance(frontend.action, Balance):
                routes.append(_route(frontend, frontend.action, outside=True))
            continue
        routes.append(_route(frontend, frontend.action, outside=False))
        if frontend.outside is not None:
            routes.append(_route(frontend, frontend.outside, outside=True))
    return routes


def _route(frontend: Frontend, action: Action, outside: bool) -> Route:
    balance = action if isinstance(action, Balance) else None
    return Route(
        str(frontend.vip),
        "outside" if outside else "all" if frontend.outside is None else "cluster",
        "balance" if isinstance(action, Balance) else action.value,
        tuple(
            f"[{each.address}]:{each.port}" if ":" in each.address else f"{each.address}:{each.port}"
            for each in (balance.targets if balance else ())
        ),
        balance.affinity_seconds if balance else 0,
        frontend.allowed_sources,
    )
