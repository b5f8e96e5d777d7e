"""The doctor's checks of other programs' rules."""

import re

from edgeproxy.admin.doctor.evidence import AgentEvidence, HostEvidence
from edgeproxy.admin.doctor.findings import Result, Results
from edgeproxy.dataplane.iptables import accepts
from edgeproxy.dataplane.iptables.host_rules import ACCEPT_CHAIN
from edgeproxy.dataplane.model import FAR_LINK, HOP_LINK, WIREGUARD_LINK

_EDGEMESH_RULE = re.compile(r"^-A (KUBE-(?:PORTALS|NODEPORT)-(?:CONTAINER|HOST|NON-LOCAL)) ", re.MULTILINE)
# From release 28, Docker shuts its bridges to other links: in the filter table, and in the raw one.
_DOCKER_SHUTS_BRIDGE = re.compile(r"^-A DOCKER ! -i (\S+) -o \1 -j DROP$", re.MULTILINE)
_DOCKER_SHUTS_ADDRESS = re.compile(r"^-A PREROUTING -d \S+ ! -i (\S+) (?:-p .* )?-j DROP$", re.MULTILINE)
_DOCKER_USER = "DOCKER-USER"  # Docker moves itself to the top of FORWARD, but keeps this chain ahead.
# The chains that every forwarded packet passes.
_OPEN = f"(?:FORWARD|{_DOCKER_USER}|{ACCEPT_CHAIN}|{re.escape(accepts.PREFIX)}FORWARD)"

_TRANSLATED = "-m conntrack --ctstate DNAT"
_TO_POD = "-m addrtype ! --dst-type LOCAL"  # Not to the node: our DNS filter must see that.

_NO_RULES: tuple[Result, str, str] = (
    "skipped",
    "The node's rules could not be read.",
    "Run this as root, with nft or iptables installed, or in the agent's pod.",
)
_NO_NFT: tuple[Result, str, str] = (
    "skipped",
    "nft is missing or cannot list this node's chains, so only iptables' rules were read.",
    "Run this on the node itself, with its own release of nft.",
)


def forward_policy(host: HostEvidence, agent: AgentEvidence) -> Results:
    if host.firewall is None:
        yield _NO_RULES
        return
    if host.firewall.nft_failed:
        yield _NO_NFT
    links = _hop_links(host, agent)
    if agent.config.node_name in (each.node for each in agent.config.wireguard.rendezvous):
        passed_on = {f'"{WIREGUARD_LINK}"': f"iifname {WIREGUARD_LINK} oifname {WIREGUARD_LINK} accept"}
    else:
        passed_on = {}
    effect = "Service traffic that no other rule accepts is lost."
    needed = (_TRANSLATED, *(f"{way} {link}" for link in links for way in ("-i", "-o")))
    for program, dump in host.firewall.iptables.items():
        if "\n:FORWARD DROP " in dump and (missing := _unaccepted(dump, _OPEN, *needed)):
            place = _DOCKER_USER if f"\n:{_DOCKER_USER} " in dump else "FORWARD"
            yield (
                "warning",
                f"The FORWARD policy of {program} is DROP. The agent lets clients from outside pass, but"
                " pods lose their Services unless the network plugin's rules accept them.",
                _at_each_boot([f"{program} -I {place} {match} -j ACCEPT" for match in missing]),
            )
    wanted = {'"dnat"': "ct status dnat accept"}  # By a word of the rule's JSON.
    wanted |= {f'"{link}"': f"iifname {link} accept; oifname {link} accept" for link in links} | passed_on
    for chain in host.firewall.nft_chains:
        judged_above = chain.name == "FORWARD" and f"{chain.family}tables-nft" in host.firewall.iptables
        missing = [rule for word, rule in wanted.items() if word not in chain.rules]
        if chain.drops_forwarded and not judged_above and missing:
            yield (
                "warning",
                f"The nftables chain {chain.family} {chain.table} {chain.name} has the policy drop. {effect}",
                f"Add `{'; '.join(missing)}` to that chain.",
            )


def docker(host: HostEvidence, agent: AgentEvidence) -> Results:
    """Only unrouted pods live on Docker's bridges."""
    if agent.config.proxy.pod_network != "unrouted":
        return
    if host.firewall is None:
        yield _NO_RULES
        return
    bridges, from_hops = set(host.pod_bridges), [f"-i {link}" for link in _hop_links(host, agent)]
    for program, dump in host.firewall.iptables.items():
        rules = []
        if bridges.intersection(_DOCKER_SHUTS_BRIDGE.findall(dump)):
            shut_out = _unaccepted(dump, _DOCKER_USER, _TRANSLATED, *from_hops)
            rules += [f"-I {_DOCKER_USER} {match}" for match in shut_out]
        if bridges.intersection(_DOCKER_SHUTS_ADDRESS.findall(dump)):
            shut_out = _unaccepted(dump, "PREROUTING", *(f"{each} {_TO_POD}" for each in from_hops))
            rules += [f"-t raw -I PREROUTING {match}" for match in shut_out]
        if rules:
            yield (
                "error",
                f"Docker's rules in {program} keep Service traffic from other machines away from the pods.",
                _at_each_boot([f"{program} {rule} -j ACCEPT" for rule in rules]),
            )


def kube_proxy(host: HostEvidence, agent: AgentEvidence) -> Results:
    if agent.config.proxy.manage == "scoped" or not agent.config.proxy.enabled:
        return
    if host.firewall is None:
        yield _NO_RULES
        return
    if host.firewall.nft_failed:
        yield _NO_NFT
    places = [name for name, dump in host.firewall.iptables.items() if "\n-A KUBE-SERVICES " in dump]
    places += ["nftables"] * any(chain.table == "kube-proxy" for chain in host.firewall.nft_chains)
    places += ["IPVS"] * ("kube-ipvs0" in host.links)
    if places:
        yield (
            "warning",
            f"kube-proxy has rules in {', '.join(places)}. Once it stops they go stale, but still act.",
            "Stop kube-proxy and run `kube-proxy --cleanup`, as docs/migrate-kube-proxy.md shows, or reboot."
            " To keep kube-proxy, use --manage scoped.",
        )


def edgemesh(host: HostEvidence, agent: AgentEvidence) -> Results:
    if host.firewall is None:
        yield _NO_RULES
    commands = ["ip link delete edgemesh0"] * ("edgemesh0" in host.links)
    for program, dump in host.firewall.iptables.items() if host.firewall else ():
        for chain in dict.fromkeys(_EDGEMESH_RULE.findall(dump)):
            commands.append(f"{program} -t {'filter' if chain.endswith('NON-LOCAL') else 'nat'} -F {chain}")
    if commands:
        yield (
            "warning",
            "EdgeMesh has rules or a link here. Its rules send traffic to a port that closes when it stops.",
            f"Stop EdgeMesh, and run `{'; '.join(commands)}` on the node or in the agent's pod.",
        )


def _hop_links(host: HostEvidence, agent: AgentEvidence) -> list[str]:
    """They need rules of their own, because the node at a hop's far end translates nothing."""
    in_clear = agent.config.proxy.pod_network == "unrouted" or HOP_LINK in host.links
    return [HOP_LINK] * in_clear + [FAR_LINK] * agent.config.wireguard.enabled


def _unaccepted(dump: str, chains: str, *matches: str) -> list[str]:
    """The matches that no rule accepts. `chains` is a pattern."""
    missing = []
    for match in matches:
        pattern = re.escape(match).replace("DNAT", r"\S*DNAT\S*")  # A rule may accept other states too.
        if not re.search(f"^-A {chains} {pattern} -j ACCEPT$", dump, re.MULTILINE):
            missing.append(match)
    return missing


def _at_each_boot(commands: list[str]) -> str:
    return f"Run `{'; '.join(commands)}` at each boot."
