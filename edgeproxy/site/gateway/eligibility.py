"""Whether this node may stand for election as the holder of one address. No I/O."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from edgeproxy.cluster.records import family_of
from edgeproxy.scope.choice import ScopedService
from edgeproxy.site.gateway.election import priority
from edgeproxy.site.gateway.placement import NO_LINK, Placement, Reach, subnet_length
from edgeproxy.site.members import Member, Roster

NO_NODE_ADDRESS = "this host does not have the address that its Node gives"

# Two members that both hold an address, and cannot hear each other, must not both give it up. So each waits
# extra looks at the LAN: the first number if its link still receives packets, the second if it ranks higher.
_LOOKS_FOR_HEARING, _LOOKS_FOR_RANK = 4, 2


class Standing(Struct, frozen=True):
    """This node's place in its group."""

    roster: Roster
    relayed: frozenset[str] = frozenset()  # Members that it reaches only through a third.
    node_link: str = ""  # The link that has its Node's address, or last had it.
    cut_off: bool = False  # That link has lost its carrier or that address, so there is no election.
    isolated: bool = False  # That link looks well, but receives nothing.


class Candidacy(Struct, frozen=True):
    """What this node knows of one address."""

    address: str
    services: Sequence[ScopedService]
    placement: Placement
    reaches: Mapping[str, Reach] = {}  # What members have reported of it.
    answering: str = ""  # The member that answered for it at the last look.
    unheard_looks: int = 0  # Looks in a row at which that was a member that is taken for dead.


def obstacle(candidacy: Candidacy, standing: Standing) -> str:
    """Why this node may not hold the address just now, or ""."""
    own, link, family = standing.roster.own, candidacy.placement.link, family_of(candidacy.address)
    if why := link_obstacle(candidacy.placement, candidacy.reaches, standing.roster.peers):
        return why
    if not own or not link or (standing.cut_off and standing.node_link in ("", link.name)):
        return NO_NODE_ADDRESS  # The others would neither hear this node nor be heard by it.
    if not any(family_of(ip) == family for each in candidacy.services for ip in each.service.cluster_ips):
        return f"no Service on it has a ClusterIP in IPv{family}"
    if not priority(own, candidacy.services, candidacy.address):
        return "externalTrafficPolicy is Local, and no endpoint is ready here"
    if rival := _unheard_rival(own, candidacy, standing):
        return f"this node cannot hear {rival}, which may hold it"
    return ""


def link_obstacle(placement: Placement, reaches: Mapping[str, Reach], peers: Mapping[str, Member]) -> str:
    if placement.obstacle or placement.known or not placement.link:
        return placement.obstacle
    # The link is only a guess, and a member may know better.
    for name in reaches.keys() & peers.keys():
        shares_lan = subnet_length(placement.link, peers[name].address)
        if Reach.OTHER_LAN in reaches[name] or (Reach.OWN_LAN in reaches[name] and not shares_lan):
            return NO_LINK
    return ""


def _unheard_rival(own: Member, candidacy: Candidacy, standing: Standing) -> str:
    """Two members that cannot hear each other would both win. Return the one to yield to, if any."""
    peers, answering = standing.roster.peers, candidacy.answering

    def rank(member: Member) -> tuple[int, str]:
        return priority(member, candidacy.services, candidacy.address), member.name

    if standing.cut_off:
        return answering
    if answering in peers:
        patience = _LOOKS_FOR_HEARING * (not standing.isolated)
        if candidacy.unheard_looks > patience + _LOOKS_FOR_RANK * (rank(own) > rank(peers[answering])):
            return answering
    for name in sorted(standing.relayed & peers.keys()):
        if Reach.SERVES in candidacy.reaches.get(name, Reach.SERVES) and rank(peers[name]) > rank(own):
            return name
    return ""
