"""The rules that limit what WireGuard's peers reach, and keep encrypted hops from leaking. No I/O.

A key proves which node a peer is, and not that it means well.
"""

from collections.abc import Iterable

from edgeproxy.cluster.records import PROTOCOLS, Family
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.model import (
    END_RANGE,
    FAR_LINK,
    FAR_PORT,
    FAR_RANGES,
    WIREGUARD_LINK,
    WIREGUARD_RANGES,
    max_segment,
)
from edgeproxy.dataplane.nftables.layout import nft_family
from edgeproxy.scope.findings import FarRules, Opening

HOOKS = {
    "far-arrive": "filter hook prerouting priority -198",  # After connection tracking, and ahead of any NAT.
    "far-translate": "nat hook prerouting priority -120",  # Ahead of the Services' rules.
    "far-depart": "filter hook postrouting priority 299",
}


def rules(family: Family, far: FarRules, marks: Marks) -> dict[str, list[str]]:
    ip, own, peers = nft_family(family), far.own[family == 6], FAR_RANGES[family]
    openings, members = far.openings_in(family), far.members_in(family)
    outsiders = f"{ip} saddr != {_set(members)}" if members else ""
    clamps = [
        f"ct mark & {marks.hop_mask:#x} == {marks.of_hop(hop):#x}"
        f" tcp option maxseg size set {max_segment(mtu, family)}"
        for hop, mtu in far.narrow
    ]
    clamp = ["tcp flags & syn == syn jump far-clamp"] if clamps else []
    chains = {
        "far-clamp": clamps,
        "far-from-hop": [
            *clamp,
            f"{ip} daddr {own} ct direction reply accept",
            # Only with such a source can a packet not pass for part of a connection on the LAN.
            f"{ip} saddr != {peers} drop",
            "ct state established,related accept",
            *_accept(ip, "", [each for each in openings if not each.only_members]),
            *_accept(
                ip,
                f"{ip} saddr {_set(members)}",
                [each for each in openings if each.only_members and members],
            ),
            "drop",
        ],
        "far-translate": [
            f'iifname "{FAR_LINK}" {outsiders} {ip} daddr {each.address} {each.protocol} dport {each.port}'
            f" dnat to {each.leads_to}"
            for each in openings
            if each.leads_to
        ],
        "far-from-wireguard": _from_wireguard(far) if family == 4 else ["drop"],
        "far-arrive": [
            f'iifname "{FAR_LINK}" goto far-from-hop',
            f'iifname "{WIREGUARD_LINK}" goto far-from-wireguard',
        ],
        "far-depart": [
            *(f'oifname "{FAR_LINK}" {rule}' for rule in clamp),
            f'oifname {{ "{FAR_LINK}", "lo" }} accept',
            # A link or a route is missing, so these would follow the default route, unencrypted.
            f"{ip} daddr {peers} drop",
            f"{ip} saddr {own} drop",
        ],
    }
    if family == 4:
        inside = _set(WIREGUARD_RANGES)
        chains["far-arrive"] += [
            f'ip daddr {inside} iifname != "lo" drop',
            f"udp dport {FAR_PORT} fib daddr type {{ local, broadcast, multicast }} drop",
        ]
        chains["far-depart"].append(f'ip daddr {inside} oifname != "{WIREGUARD_LINK}" drop')
    return chains


def _accept(ip: str, sources: str, openings: list[Opening]) -> Iterable[str]:
    for protocol in map(str.lower, PROTOCOLS):
        if ports := {f"{each.address} . {each.port}" for each in openings if each.protocol == protocol}:
            yield f"{sources} {ip} daddr . {protocol} dport {_set(sorted(ports))} accept"


def _from_wireguard(far: FarRules) -> list[str]:
    ours = "fib daddr type local"
    # A rendezvous can forge the source of what it passes on, so that may only be WireGuard's own packets.
    passed_on = f"ip saddr != {END_RANGE} ip daddr != {END_RANGE} udp dport {_set(far.device_ports)}"
    return [
        f"ip daddr != {_set(WIREGUARD_RANGES)} drop",
        f"ip saddr {END_RANGE} udp dport {_set((FAR_PORT, *far.agent_ports))} {ours} accept",
        f"{passed_on} {'' if far.is_rendezvous else ours} accept",
        "ct state established,related accept",
        f"icmp type echo-request {ours} accept",
        "drop",
    ]


def _set(members: Iterable[object]) -> str:
    return f"{{ {', '.join(map(str, members))} }}"
