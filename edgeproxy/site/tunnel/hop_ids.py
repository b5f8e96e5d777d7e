"""Gives each node the id that marks the flows to it. No I/O."""

from collections.abc import Mapping

from edgeproxy.site.members import Member

# Ids up to this leave the default mask's bits 0xf00 clear. Cilium, NetBird, Istio and mwan3 all set some of
# those, so their rules match no such hop, and no such hop's rule matches their packets.
_LAST_PLAIN_ID = 0xFF
# Of the higher ids, these equal bits that the same programs set, so they are given out last.
_CONTESTED_IDS = (*range(0x200, 0x300), *range(0xA00, 0xF00), 0x337, *range(0x100, 0x1000, 0x100))


def assign_hops(members: Mapping[str, Member], earlier: Mapping[str, int], most: int) -> dict[str, int]:
    """Running flows carry these ids, so a node keeps its own. Nodes past the first `most` get none."""
    hops = {name: hop for name, hop in earlier.items() if name in members and hop <= most}
    waiting = [name for name in members if name not in hops]
    if not waiting:
        return hops
    free = set(range(1, most + 1)).difference(hops.values())
    plain = {hop for hop in free if hop <= _LAST_PLAIN_ID}
    contested = free.intersection(_CONTESTED_IDS)
    tiers = [sorted(tier) for tier in (plain, free - plain - contested, contested)]
    for name in waiting[: len(free)]:
        tier = next(filter(None, tiers))
        hops[name] = tier.pop(members[name].identity.number % len(tier))
    return hops
