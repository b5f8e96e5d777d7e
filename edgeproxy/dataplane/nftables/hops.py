"""The rules that carry a flow to another node, as nft text. No I/O.

The Services' rules put the hop into a flow's connection mark. These rules copy it to each packet's mark while
the packet is routed. Linux before 6.13 cannot merge two marks in one step, so the copy goes bit by bit.
"""

from edgeproxy.cluster.records import Family, family_of
from edgeproxy.dataplane.marks import Marks, all_but, bits_of
from edgeproxy.dataplane.model import HOP_PORT, hop_links
from edgeproxy.dataplane.nftables.layout import nft_family
from edgeproxy.scope.findings import HopRules

# Other programs set, save and restore marks at -150, and firewalld checks the reverse path at 10.
# A chain cannot change its priority in place: give it another name then, or an upgrade leaves a gap.
HOOKS = {
    "hop-reply": "filter hook prerouting priority -199",
    "hop-after-nat": "filter hook prerouting priority -99",
    "hop-before-routing": "filter hook prerouting priority 300",
    "hop-from-node": "route hook output priority -101",  # Ahead of NAT, which routes the packet anew.
    "hop-input": "filter hook input priority -10",
    "hop-forward": "filter hook forward priority -10",
    "hop-source": "nat hook postrouting priority 80",  # Ahead of anybody's masquerade.
    "hop-depart": "filter hook postrouting priority 300",
}


def rules(family: Family, hops: HopRules, marks: Marks) -> dict[str, list[str]]:
    ip, links = nft_family(family), hop_links(hops, family)
    flagged = f"ct mark & {marks.hop_flag:#x} != 0"
    in_use = ", ".join(hex(marks.of_hop(hop)) for hop in hops.ids or (0,))  # A set cannot be empty.
    hopping = f"{flagged} ct status dnat ct mark & {marks.hop_mask:#x} == {{ {in_use} }}"
    outbound = f"{hopping} ct direction original"
    unmark = f"meta mark set meta mark & {all_but(marks.hop_mask):#x}"
    chains = {
        "hop-copy": [
            f"meta mark 0 meta mark set ct mark & {marks.hop_mask:#x} return",
            unmark,
            *(
                f"ct mark & {bit:#x} != 0 meta mark set meta mark | {bit:#x}"
                for bit in bits_of(marks.hop_mask)
            ),
        ],
        # The reverse-path check looks up the route back to a packet's source. For a reply that route is the
        # hop, so a reply gets the mark; for a request it is not, so "hop-after-nat" clears the mark. A reply
        # also inherits the outer packet's mark, which another program might otherwise save over ours.
        "hop-reply": [f'{flagged} ct direction reply iifname "{link}" goto hop-copy' for link in links],
        "hop-after-nat": [f"meta mark & {marks.hop_flag:#x} != 0 {outbound} {unmark}"],
        "hop-before-routing": [f"{outbound} goto hop-copy"],
        "hop-from-node": [f"{outbound} goto hop-copy"],
        "hop-input": [f"{outbound} drop"],
        "hop-source": [
            f'oifname "{link}" ct status dnat meta mark set meta mark & {all_but(marks.masquerade):#x}'
            f" snat to {own} fully-random"
            for link, own in links.items()
        ],
        "hop-depart": [
            *(rule for link in links for rule in _leaving(link, unmark, marks)),
            # Any other way would lead to a stranger that has the endpoint's address. The second rule holds
            # even if another program has overwritten the connection mark.
            f"{outbound} drop",
            *(
                f'ct direction original ct reply {ip} daddr {own} oifname != "lo" drop'
                for own in links.values()
            ),
            f"{hopping} {unmark}",
        ],
    }
    if hops.own:
        peers = ", ".join(each for each in hops.peers if family_of(each) == family)
        strangers = f"{ip} saddr != {{ {peers} }}" if peers else ""
        chains["hop-input"].insert(0, f"udp dport {HOP_PORT} {strangers} drop")
        # A pod's packet would leave with this node's address, and pass for one of the node's own.
        chains["hop-forward"] = [f"udp dport {HOP_PORT} ct state new {strangers} drop"]
    return chains


def _leaving(link: str, unmark: str, marks: Marks) -> list[str]:
    leaving = f'oifname "{link}"'
    return [
        # A probe is marked by its socket, and its answer needs the mark too.
        f"{leaving} ct state new ct mark 0 ct mark set meta mark & {marks.hop_mask:#x}",
        f"{leaving} tcp flags & syn == syn tcp option maxseg size set rt mtu",
        f"{leaving} {unmark} accept",
    ]
