"""The doctor's check that the other members of the group can reach this node's agent."""

import shlex

from edgeproxy.admin.doctor.evidence import AgentEvidence, Firewall, HostEvidence
from edgeproxy.admin.doctor.findings import Results
from edgeproxy.admin.doctor.pod_paths import has_firewalld, has_ufw, is_managed, shuts
from edgeproxy.cluster.records import family_of
from edgeproxy.site.ip import MEMBER_PORT


def member_port(host: HostEvidence, agent: AgentEvidence) -> Results:
    """Each agent asks some member every few seconds, and one question is proof that the port is open."""
    peers = [peer for peer in agent.peers if peer.health != "dead"]
    if not (host.firewall and peers) or any(peer.asks for peer in agent.peers):
        return
    if agent.config.wireguard.mode != "all" and (
        remedy := _remedy(host.firewall, family_of(peers[0].address))
    ):
        yield (
            "warning",
            f"This node has a firewall, and no member reaches its agent on UDP port {MEMBER_PORT}. They"
            " cannot learn where its pods are after a reboot. Release 0.1 never asks.",
            remedy,
        )


def _remedy(firewall: Firewall, family: int) -> str:
    commands = [f"ufw allow {MEMBER_PORT}/udp"] * has_ufw(firewall)
    if has_firewalld(firewall):
        commands += [f"firewall-cmd --permanent --add-port={MEMBER_PORT}/udp", "firewall-cmd --reload"]
    lasting = len(commands)  # ufw and firewalld keep their rules over a reboot, unlike those below.
    for program, dump in firewall.iptables.items() if not commands else ():
        if shuts("INPUT", dump) and (family == 6) == program.startswith("ip6"):
            commands.append(f"{program} -I INPUT -p udp --dport {MEMBER_PORT} -j ACCEPT")
    for chain in firewall.nft_chains:
        applies = chain.family in ("inet", "ip6" if family == 6 else "ip")
        if chain.shuts == "input" and applies and not is_managed(chain):
            place = shlex.join((chain.family, chain.table, chain.name))
            commands.append(f"nft insert rule {place} udp dport {MEMBER_PORT} accept")
    if not commands:
        return ""
    return f"Run `{'; '.join(commands)}`{'' if lasting == len(commands) else ' at each boot'}."
