"""What the cluster and this node's links say of the gateway addresses, before any LAN is asked. No I/O."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from edgeproxy.cluster.records import Key, Node
from edgeproxy.host.facts import HostFacts, Link
from edgeproxy.runtime.config import ProxyConfig
from edgeproxy.scope.choice import ScopedService
from edgeproxy.site.gateway.claims import claims_of, router_ids
from edgeproxy.site.gateway.placement import Placement, place, reserved_addresses
from edgeproxy.site.members import Roster


class Plan(Struct, frozen=True):
    roster: Roster = Roster()
    refusals: dict[Key, list[str]] = {}
    services: dict[str, list[ScopedService]] = {}  # By address, oldest first.
    ids: dict[str, int] = {}  # Of each address's VRRP router.
    placements: dict[str, Placement] = {}
    own_link: Link | None = None  # The election is held on it.
    node_link: str = ""  # The link that has the Node's address, or last had it.
    cut_off: bool = False  # That link has lost its carrier or that address, so there is no election.
    macs: frozenset[bytes] = frozenset()  # Of all this node's links.

    @property
    def links(self) -> dict[str, Link]:
        """Where each address can be asked about."""
        return {address: each.link for address, each in self.placements.items() if each.link}


def make_plan(
    earlier: Plan,
    services: Mapping[Key, ScopedService],
    roster: Roster,
    nodes: Iterable[Node],
    facts: HostFacts,
    config: ProxyConfig,
) -> Plan:
    reserved = reserved_addresses(facts)
    for node in nodes:
        reserved |= dict.fromkeys(node.addresses, f"the address of Node {node.name}")
    wanted = [scoped.service for scoped in services.values() if roster.group]
    claims = claims_of(wanted, roster.group, config.gateway_cidrs, reserved)
    link = next((each for each in facts.links if roster.own and roster.own.address in each.addresses), None)
    own_link = link or next((each for each in facts.links if each.default_routers), None)
    known = {address for address, each in earlier.placements.items() if each.known}
    return Plan(
        roster,
        claims.refusals,
        {address: [services[each.key] for each in sharing] for address, sharing in claims.by_address.items()},
        router_ids(claims.by_address),
        {
            each: place(each, facts, own_link, config.gateway_link, each in known)
            for each in claims.by_address
        },
        own_link,
        node_link=link.name if link else earlier.node_link,
        cut_off=bool(roster.peers) and not (link and facts.has_carrier(link)),
        macs=frozenset(each.mac for each in facts.links),
    )
