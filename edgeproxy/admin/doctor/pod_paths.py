"""The doctor's checks that pods reach DNS and Services, with commands for the node's kind of firewall."""

import re
import shlex
from collections.abc import Collection

from edgeproxy.admin.doctor.evidence import AgentEvidence, Firewall, HostEvidence, NftChain
from edgeproxy.admin.doctor.findings import Results
from edgeproxy.cluster.records import family_of
from edgeproxy.dataplane.pod_path.samples import LostPath
from edgeproxy.scope.dns_addresses import DNS_PORT

_Vip = tuple[str, int]  # A DNS address, and the port that the firewall sees.

_ASK_AGAIN = "Run this on a node that has pods, beside an agent that does not report DnsPathUnchecked."
_SAFE = "This opens nothing to the LAN, whose queries the agent drops itself."


def dns_path(host: HostEvidence, agent: AgentEvidence) -> Results:
    firewall, paths = host.firewall or Firewall(), agent.paths
    if not agent.config.dns.enabled:
        return
    if not agent.running and host.unserved_dns:
        yield (
            "error",
            f"Queries to {', '.join(host.unserved_dns)} are delivered to this node, where no agent answers.",
            "Start the agent, or remove what it left with `edgeproxy cleanup`.",
        )
    elif paths and paths.blocked_dns:
        links = ", ".join(sorted({each.link for each in paths.blocked_dns}))
        vips = sorted({(each.address, each.port) for each in paths.blocked_dns})
        yield (
            "error",
            f"Pods on {links} get no answer from the agent at {', '.join(dict(vips))}."
            " Those that ask kube-dns are sent on to its pods, if it has any, and so depend on the uplink.",
            _dns_remedy(firewall, vips)
            or "Accept port 53 to those addresses, and the replies, in this node's firewall and network"
            " policies. A policy that admits only replies to tracked flows needs --dns-conntrack.",
        )
    elif not paths or paths.failure:
        addresses = agent.cluster.dns_addresses if agent.cluster else agent.config.dns.addresses
        untried = f"A pod's path to DNS was not tried: {paths.failure if paths else 'only an agent can'}."
        if remedy := _dns_remedy(firewall, [(address, DNS_PORT) for address in addresses]):
            yield "warning", f"{untried} This node has a firewall, which may drop their queries.", remedy
        else:
            yield "skipped", untried, _ASK_AGAIN


def service_path(host: HostEvidence, agent: AgentEvidence) -> Results:
    firewall, paths = host.firewall or Firewall(), agent.paths
    if not agent.config.proxy.enabled:
        return
    if not paths or paths.failure:
        untried = (
            f"A pod's path to Services was not tried: {paths.failure if paths else 'only an agent can'}."
        )
        yield "skipped", untried, _ASK_AGAIN
    elif lost := paths.lost_services:
        # A network policy (kube-router's or Calico's) may refuse our test packet as it would any other pod's.
        policy = all(each.local for each in lost) and _in_iptables(firewall, ":(KUBE-POD-FW-|cali-pi-)")
        links = ", ".join(sorted({link for each in lost for link in each.links}))
        services = ", ".join(service for each in lost for service in each.services)
        yield (
            "warning" if policy else "error",
            f"A pod's connections from {links} to {services} are lost on this node"
            + (", unless it is their network policies that turn this one away." if policy else "."),
            _routing_remedy(firewall, lost, paths.pod_cidrs)
            or "Mend what the checks forwarding and forward-policy report. Otherwise, this node has no"
            " working route to the endpoints, which edgeproxy explain lists.",
        )


def _dns_remedy(firewall: Firewall, vips: Collection[_Vip]) -> str:
    commands = []
    if has_ufw(firewall):
        commands += [f"ufw allow to {address} port {port}" for address, port in vips]
        if any(shuts("OUTPUT", dump) for dump in firewall.iptables.values()):
            commands += [f"ufw allow out from {address} port {port}" for address, port in vips]
    if has_firewalld(firewall):
        rules = (
            f"rule family=ipv{family_of(address)} destination address={address}"
            f" port port={port} protocol={each}"
            for address, port in vips
            for each in ("udp", "tcp")
        )
        options = " ".join(f"--add-rich-rule='{rule} accept'" for rule in rules)
        commands += [f"firewall-cmd --permanent {options}", "firewall-cmd --reload"]
    lasting = len(commands)  # ufw and firewalld keep their rules over a reboot, unlike those below.
    for program, dump in firewall.iptables.items() if not commands else ():
        commands += [
            f"{program} -I {chain} -{end} {address} -p {protocol} --{end}port {port} -j ACCEPT"
            for chain, end in (("INPUT", "d"), ("OUTPUT", "s"))
            if shuts(chain, dump)
            for address, port in vips
            if (family_of(address) == 6) == program.startswith("ip6")
            for protocol in ("udp", "tcp")
        ]
    for chain in firewall.nft_chains:
        if chain.shuts in ("input", "output") and not is_managed(chain):
            commands += _nft_commands(chain, vips)
    if not commands:
        return ""
    return f"Run `{'; '.join(commands)}`{'' if lasting == len(commands) else ' at each boot'}. {_SAFE}"


def _nft_commands(chain: NftChain, vips: Collection[_Vip]) -> list[str]:
    end, place = "d" if chain.shuts == "input" else "s", shlex.join((chain.family, chain.table, chain.name))
    return [
        f"nft insert rule {place} {ip} {end}addr {address} th {end}port {port} accept"
        for address, port in vips
        if chain.family in ("inet", ip := "ip6" if family_of(address) == 6 else "ip")
    ]


def _routing_remedy(firewall: Firewall, lost: Collection[LostPath], pod_cidrs: Collection[str]) -> str:
    links = sorted({link for each in lost for link in each.links})
    commands = []
    if has_ufw(firewall) and _in_iptables(firewall, ":FORWARD DROP "):
        ways = [f"{end} {cidr}" for cidr in pod_cidrs for end in ("from", "to")]
        ways = ways or [f"{end} on {link}" for link in links for end in ("in", "out")]
        commands += [f"ufw route allow {way}" for way in ways]
    if has_firewalld(firewall):
        options = [f"--add-source={cidr}" for cidr in pod_cidrs] or [
            f"--add-interface={each}" for each in links
        ]
        commands += [f"firewall-cmd --permanent --zone=trusted {' '.join(options)}", "firewall-cmd --reload"]
    return f"Run `{'; '.join(commands)}`." if commands else ""


def has_ufw(firewall: Firewall) -> bool:
    """It looks for a rule, because `ufw disable` leaves its chains in place, empty."""
    return _in_iptables(firewall, "-A ufw6?-before-input ")


def has_firewalld(firewall: Firewall) -> bool:
    in_nftables = any(chain.table == "firewalld" for chain in firewall.nft_chains)
    return in_nftables or _in_iptables(firewall, ":INPUT_ZONES ")


def _in_iptables(firewall: Firewall, line_start: str) -> bool:
    return any(re.search(f"^{line_start}", dump, re.MULTILINE) for dump in firewall.iptables.values())


def shuts(chain: str, dump: str) -> bool:
    """Whether the chain drops by its policy, or by a rule for all packets."""
    return bool(re.search(f"^(:{chain} DROP |-A {chain} -j (DROP|REJECT))", dump, re.MULTILINE))


def is_managed(chain: NftChain) -> bool:
    """Whether the chain belongs to firewalld or to iptables, whose own commands must change it."""
    return chain.table == "firewalld" or (chain.family != "inet" and chain.name in ("INPUT", "OUTPUT"))
