"""The chains that limit what WireGuard's peers reach, and keep encrypted hops from leaking. No I/O.

The limits are in the mangle table: ahead of any NAT, and where no firewall's ACCEPT passes them by.
"""

from edgeproxy.cluster.records import Family
from edgeproxy.dataplane.iptables.chains import HOST_PREFIX, Chains
from edgeproxy.dataplane.iptables.hooks import Hook, Table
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
from edgeproxy.scope.findings import FarRules, Opening

_ARRIVE, _FROM_HOP, _FROM_WIREGUARD, _INSIDE, _DEPART, _CLAMP = (
    f"{HOST_PREFIX}FAR-{name}" for name in ("ARRIVE", "HOP", "WG", "INSIDE", "DEPART", "CLAMP")
)
_FROM_MEMBER, _TRANSLATE = f"{HOST_PREFIX}FAR-MEMBER", f"{HOST_PREFIX}FAR-NAT"

_SYN = "-p tcp -m tcp --tcp-flags SYN,RST SYN"
_KNOWN = "-m conntrack --ctstate RELATED,ESTABLISHED"
_TO_NODE = "-m addrtype --dst-type LOCAL"


def tables(family: Family, far: FarRules, marks: Marks) -> dict[str, Table]:
    hooks = [Hook("PREROUTING", _ARRIVE, first=True), Hook("POSTROUTING", _DEPART, first=True)]
    translate = [f"-s {member} -j RETURN" for member in far.members_in(family)] + [
        f"{_to(each)} -j DNAT --to-destination {each.leads_to}"
        for each in far.openings_in(family)
        if each.leads_to
    ]
    return {
        "mangle": Table(_guards(family, far, marks), hooks),
        "nat": Table({_TRANSLATE: translate}, [Hook("PREROUTING", _TRANSLATE)]),
    }


def _guards(family: Family, far: FarRules, marks: Marks) -> Chains:
    own, peers, openings = far.own[family == 6], FAR_RANGES[family], far.openings_in(family)
    made = {
        _CLAMP: [
            f"{_SYN} -m connmark --mark {marks.of_hop(hop):#x}/{marks.hop_mask:#x}"
            f" -j TCPMSS --set-mss {max_segment(mtu, family)}"
            for hop, mtu in far.narrow
        ],
        _ARRIVE: [f"-i {FAR_LINK} -g {_FROM_HOP}", f"-i {WIREGUARD_LINK} -g {_FROM_WIREGUARD}"],
        _FROM_HOP: [
            f"{_SYN} -j {_CLAMP}",
            f"-d {own} {_KNOWN} --ctdir REPLY -j RETURN",
            # Only with such a source can a packet not pass for part of a connection on the LAN.
            f"! -s {peers} -j DROP",
            f"{_KNOWN} -j RETURN",
            *(f"{_to(each)} -j RETURN" for each in openings if not each.only_members),
            *(f"-s {member} -g {_FROM_MEMBER}" for member in far.members_in(family)),
            "-j DROP",
        ],
        _FROM_MEMBER: [*(f"{_to(each)} -j RETURN" for each in openings if each.only_members), "-j DROP"],
        _FROM_WIREGUARD: ["-j DROP"],
        _DEPART: [
            f"-o {FAR_LINK} {_SYN} -j {_CLAMP}",
            *(f"-o {link} -j RETURN" for link in (FAR_LINK, "lo")),
            # A link or a route is missing, so these would follow the default route, unencrypted.
            f"-d {peers} -j DROP",
            f"-m conntrack --ctrepldst {own} --ctdir ORIGINAL -j DROP",
        ],
    }
    if family == 4:
        for inside in WIREGUARD_RANGES:
            made[_ARRIVE].append(f"-d {inside} ! -i lo -j DROP")
            made[_FROM_WIREGUARD].insert(0, f"-d {inside} -g {_INSIDE}")
            made[_DEPART].append(f"-d {inside} ! -o {WIREGUARD_LINK} -j DROP")
        made[_ARRIVE].append(f"{_udp(FAR_PORT)} -m addrtype --dst-type LOCAL,BROADCAST,MULTICAST -j DROP")
        # A rendezvous can forge the source of what it passes on, so that may only be WireGuard's own packets.
        passed_on, to = f"! -s {END_RANGE} ! -d {END_RANGE}", "" if far.is_rendezvous else _TO_NODE
        made[_INSIDE] = [
            *(f"-s {END_RANGE} {_udp(port)} {_TO_NODE} -j RETURN" for port in (FAR_PORT, *far.agent_ports)),
            *(f"{passed_on} {_udp(port)} {to} -j RETURN" for port in far.device_ports),
            f"{_KNOWN} -j RETURN",
            f"-p icmp -m icmp --icmp-type 8 {_TO_NODE} -j RETURN",
            "-j DROP",
        ]
    return made


def _udp(port: int) -> str:
    return f"-p udp -m udp --dport {port}"


def _to(opening: Opening) -> str:
    protocol = opening.protocol
    return f"-d {opening.address} -i {FAR_LINK} -p {protocol} -m {protocol} --dport {opening.port}"
