"""The cluster's groups as `edgeproxy group` reports them: as the agents see them, by the nodes' labels."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations
from typing import NamedTuple

from msgspec import Struct

from edgeproxy.cluster import names
from edgeproxy.cluster.records import Service
from edgeproxy.cluster.store import Store
from edgeproxy.hub.plan.membership import Membership, readiness
from edgeproxy.hub.plan.objects import FieldError, annotations_of, dig, labels_of, some
from edgeproxy.hub.plan.pools import Pool, pool_of
from edgeproxy.scope.choice import is_usable
from edgeproxy.scope.policy import Policy, Scope, scope_of
from edgeproxy.scope.tiers import CLUSTER, Place, Tier, admits, format_tiers, group_of
from edgeproxy.site.gateway import claims
from edgeproxy.sources.platforms.kubeedge.filters import is_filtered


class Summary(Struct, rename="camel"):
    name: str
    node_group: bool  # False for a group that only labels make.
    nodes: list[str]
    ready: int
    match_labels: dict[str, str] | None
    gateway_pool: str


class Member(Struct):
    name: str
    status: str
    roles: list[str]


class Gateway(Struct):
    service: str
    address: str
    ports: list[str]


class Route(Struct, rename="camel"):
    service: str
    scope: str
    tiers: list[str]  # The winning one. There are several where the group's nodes differ.
    endpoints: int
    unreachable_from: list[str]


class Finding(Struct):
    reason: str
    subject: str
    message: str


class Detail(Struct):
    group: Summary
    nodes: list[Member]
    gateways: list[Gateway]
    services: list[Route]
    findings: list[Finding]


class _Served(NamedTuple):
    service: Service
    scope: Scope
    endpoints: dict[str, Place]  # The usable ones, by a name that is unique in the Service.


class Survey:
    def __init__(self, membership: Membership, store: Store, policy: Policy) -> None:
        """The store holds Namespaces, Services and slices, which only `detail` and `findings` need."""
        self._membership, self._store, self._policy = membership, store, policy
        self._places: dict[str, Place] = {}
        self.members: dict[str, list[Place]] = defaultdict(list, {name: [] for name in membership.groups})
        for name, node in sorted(membership.nodes.items()):
            labels = labels_of(node)
            place = self._places[name] = Place(name, group_of(labels, policy.group_labels), labels)
            if place.group:
                self.members[place.group].append(place)

    def summary(self, name: str) -> Summary:
        group, nodes = self._membership.groups.get(name), [place.node for place in self.members[name]]
        ready = sum(readiness(self._membership.nodes[node]) == "Ready" for node in nodes)
        pool = annotations_of(group).get(names.GATEWAY_POOL, "") if group else ""
        return Summary(name, group is not None, nodes, ready, dig(group, "spec", "matchLabels"), pool)

    def detail(self, name: str) -> Detail:
        served = list(self._served())
        routes = [self._route(each, name) for each in served] if self.members[name] else []
        gateways = [gateway for each in served for gateway in _gateways(each.service, name)]
        members = [self._member(place) for place in self.members[name]]
        return Detail(self.summary(name), members, gateways, routes, list(self._group_findings(name)))

    def findings(self) -> list[Finding]:
        found = [finding for name in sorted(self.members) for finding in self._group_findings(name)]
        found += self._overlapping_pools()
        for served in self._served():
            subject = f"Service {_name(served.service)}"
            found += [Finding("UnreadableScope", subject, warning) for warning in served.scope.warnings]
            found += self._without_node_name(served.service)
            scoped = served.scope.annotated or CLUSTER not in served.scope.tiers
            if scoped and (cut_off := list(self._cut_off(served))):
                message = (
                    f"scope {format_tiers(served.scope.tiers)} leaves no endpoint for {some(cut_off, 20)}"
                )
                found.append(Finding("Unreachable", subject, message))
        return found

    def _member(self, place: Place) -> Member:
        labels = {"gateway": names.GATEWAY, "relay": names.RELAY}
        roles = [role for role, label in labels.items() if (place.labels or {}).get(label) == "true"]
        return Member(place.node, readiness(self._membership.nodes[place.node]), roles)

    def _group_findings(self, name: str) -> Iterator[Finding]:
        membership, subject = self._membership, f"NodeGroup {name}"
        if name not in membership.groups:
            return
        for fault in membership.faults(name):
            yield Finding(fault.reason, subject, fault.message)
        owned = sorted(node for node in membership.selected[name] if membership.owners.get(node) == name)
        if not owned:
            yield Finding("EmptyGroup", subject, "it has no node")
        elif unlabelled := [node for node in owned if self._places[node].group != name]:
            yield Finding(
                "NotLabelled", subject, f"no label says so on {some(unlabelled)}: is the hub running?"
            )

    def _without_node_name(self, service: Service) -> Iterator[Finding]:
        for owner in self._store.slices_of(service.key) if is_filtered(service) else ():
            if addresses := [each.address for each in owner.endpoints if not each.node]:
                message = (
                    f"{some(addresses)} has no nodeName, and its Service is range-nodegroup. KubeEdge's"
                    " cloudcore crashes when an edge node reads such a slice: set nodeName, or use"
                    f" {names.SCOPE} in place of {names.KUBEEDGE_TOPOLOGY}"
                )
                yield Finding("NoNodeName", f"EndpointSlice {owner.namespace}/{owner.name}", message)

    def _overlapping_pools(self) -> Iterator[Finding]:
        pools: dict[str, Pool] = {}
        for name, group in sorted(self._membership.groups.items()):
            with suppress(FieldError):  # Among the group's own faults.
                if pool := pool_of(group):
                    pools[name] = pool
        rivals: dict[str, list[str]] = defaultdict(list)
        for first, second in combinations(pools, 2):
            if pools[first].overlaps(pools[second]):
                rivals[second].append(first)
        for name, others in sorted(rivals.items()):
            message = f"its gateway pool overlaps that of {some(others)}, and an address is given only once"
            yield Finding("PoolsOverlap", f"NodeGroup {name}", message)

    def _served(self) -> Iterator[_Served]:
        for key, service in sorted(self._store.services.items()):
            namespace = self._store.namespace(service.namespace)
            if namespace is None or service.type == "ExternalName":
                continue
            endpoints = {
                f"{each.node}/{each.pod or each.address}": (
                    self._places.get(each.node, Place(each.node)) if each.node else Place("", owner.group)
                )
                for owner in self._store.slices_of(key)
                for each in owner.endpoints
                if is_usable(each)
            }
            yield _Served(service, scope_of(service, namespace, self._policy, in_group=True), endpoints)

    def _route(self, served: _Served, group: str) -> Route:
        tiers: dict[str, None] = {}
        reached: set[str] = set()
        unreachable = []
        for here in self.members[group]:
            if tier := _first_tier(served.scope.tiers, here, served.endpoints.values()):
                tiers[str(tier)] = None
                reached |= {name for name, there in served.endpoints.items() if admits(tier, here, there)}
            else:
                unreachable.append(here.node)
        return Route(
            _name(served.service), format_tiers(served.scope.tiers), list(tiers), len(reached), unreachable
        )

    def _cut_off(self, served: _Served) -> Iterator[str]:
        tiers, endpoints = served.scope.tiers, served.endpoints.values()
        for name, places in sorted(self.members.items()):
            if nodes := [here.node for here in places if not _first_tier(tiers, here, endpoints)]:
                yield name if len(nodes) == len(places) else f"{name} (from {some(nodes)})"


def _first_tier(tiers: Sequence[Tier], here: Place, endpoints: Iterable[Place]) -> Tier | None:
    return next((tier for tier in tiers if any(admits(tier, here, there) for there in endpoints)), None)


def _name(service: Service) -> str:
    return f"{service.namespace}/{service.name}"


def _gateways(service: Service, group: str) -> list[Gateway]:
    if not claims.is_gateway(service):
        return []
    addresses, _ = claims.entries_for(service.annotations.get(names.GATEWAY_ADDRESSES, ""), group)
    ports = [f"{port.port}/{port.protocol}" for port in service.ports]
    return [Gateway(_name(service), address, ports) for address in addresses]
