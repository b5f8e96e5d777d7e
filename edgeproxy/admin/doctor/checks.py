"""The doctor's judgement: evidence in, findings out."""

import re
from collections.abc import Callable, Iterator
from ipaddress import ip_address, ip_network
from typing import Literal, TypeAlias

from msgspec import Struct

from edgeproxy.admin.doctor.evidence import AgentEvidence, HostEvidence
from edgeproxy.scope.dns_addresses import DNS_PORT

Result: TypeAlias = Literal["ok", "skipped", "warning", "error"]
_Findings: TypeAlias = Iterator[tuple[Result, str, str]]  # (result, message, remedy)

_CONNTRACK_FULL = 0.8
_EDGEMESH_RULE = re.compile(r"^-A (KUBE-(?:PORTALS|NODEPORT)-(?:CONTAINER|HOST|NON-LOCAL)) ", re.MULTILINE)
_ACCEPTS_SERVICES = re.compile(r"^-A FORWARD -m conntrack --ctstate \S*DNAT\S* -j ACCEPT$", re.MULTILINE)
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
_NO_CLUSTER: tuple[Result, str, str] = (
    "skipped",
    "There is no cluster state to check.",
    "Run this beside an agent that has some, or give a source such as --kubeconfig.",
)


class Finding(Struct, frozen=True):
    check: str
    result: Result
    message: str = ""
    remedy: str = ""


def diagnose(host: HostEvidence, agent: AgentEvidence) -> list[Finding]:
    """Every check gives at least one finding."""
    findings = []
    for name, check in CHECKS.items():
        findings += [Finding(name, *found) for found in check(host, agent)] or [Finding(name, "ok")]
    return findings


def _agent(host: HostEvidence, agent: AgentEvidence) -> _Findings:
    if not agent.running:
        message = f"No agent answers in {agent.config.state_dir}."
        yield "skipped", message, "Start one, or name its folder with --state-dir."
    for problem in agent.problems:
        # An agent without state serves nothing. Otherwise it has kept all that the fault does not touch.
        yield (
            "warning" if agent.cluster else "error",
            f"{problem.subject}: {problem.message}",
            f"See {problem.reason} in docs/troubleshooting.md.",
        )


def _permissions(host: HostEvidence, agent: AgentEvidence) -> _Findings:
    who = "The agent" if agent.running else "This user"
    if missing := agent.process.missing_capabilities:
        yield (
            "error",
            f"{who} lacks the capabilities {', '.join(missing)}.",
            "Run as root, and in a pod add them to securityContext.capabilities.",
        )
    if not agent.process.state_dir_writable:
        yield (
            "error",
            f"{who} cannot write to {agent.config.state_dir}, so nothing would survive an offline reboot.",
            "Make that folder writable, or choose another with --state-dir.",
        )


def _forwarding(host: HostEvidence, agent: AgentEvidence) -> _Findings:
    ipv6 = agent.cluster is not None and agent.cluster.has_ipv6_pods
    for key in ("net.ipv4.ip_forward", *["net.ipv6.conf.all.forwarding"] * ipv6):
        if not host.sysctls.get(key):
            yield "error", f"{key} is off, so pods cannot reach Services.", _set_sysctl(key, 1)


def _route(host: HostEvidence, agent: AgentEvidence) -> _Findings:
    address = agent.cluster.cluster_ip if agent.cluster else ""
    if host.routes is None:
        yield "skipped", "The node's routes could not be read.", "Install iproute2."
    elif address and not any(ip_address(address) in ip_network(each, strict=False) for each in host.routes):
        yield (
            "warning",
            f"No route covers ClusterIPs such as {address}, so programs on the host network cannot use them.",
            "Add a static route for the Service CIDR over any link, or a default route.",
        )


def _forward_policy(host: HostEvidence, agent: AgentEvidence) -> _Findings:
    if host.firewall is None:
        yield _NO_RULES
        return
    if host.firewall.nft_failed:
        yield _NO_NFT
    effect = "Service traffic that no other rule accepts is lost."
    for program, dump in host.firewall.iptables.items():
        if "\n:FORWARD DROP " in dump and not _ACCEPTS_SERVICES.search(dump):
            yield (
                "warning",
                f"The FORWARD policy of {program} is DROP. {effect}",
                f"Run `{program} -I FORWARD -m conntrack --ctstate DNAT -j ACCEPT` at each boot.",
            )
    for chain in host.firewall.nft_chains:
        judged_above = chain.name == "FORWARD" and f"{chain.family}tables-nft" in host.firewall.iptables
        if chain.drops_forwarded and not judged_above and '"dnat"' not in chain.rules:
            yield (
                "warning",
                f"The nftables chain {chain.family} {chain.table} {chain.name} has the policy drop. {effect}",
                "Add the rule `ct status dnat accept` to that chain.",
            )


def _bridge_netfilter(host: HostEvidence, agent: AgentEvidence) -> _Findings:
    ipv6 = agent.cluster is not None and agent.cluster.has_ipv6_pods
    for program in ("iptables", *["ip6tables"] * ipv6) if host.pod_bridges else ():
        key = f"net.bridge.bridge-nf-call-{program}"
        if not host.sysctls.get(key):
            load = "" if key in host.sysctls else "Load the module br_netfilter at each boot. "
            yield (
                "error",
                f"{key} is off, so a pod on {host.pod_bridges[0]} cannot use an endpoint on the same bridge.",
                load + _set_sysctl(key, 1),
            )


def _conntrack(host: HostEvidence, agent: AgentEvidence) -> _Findings:
    key = "net.netfilter.nf_conntrack_max"
    used, limit = host.sysctls.get("net.netfilter.nf_conntrack_count", 0), host.sysctls.get(key, 0)
    if limit and used >= _CONNTRACK_FULL * limit:
        message = f"The conntrack table holds {used} of {limit} flows. When it is full, new ones are dropped."
        yield "warning", message, _set_sysctl(key, 2 * limit)


def _kube_proxy(host: HostEvidence, agent: AgentEvidence) -> _Findings:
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


def _edgemesh(host: HostEvidence, agent: AgentEvidence) -> _Findings:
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


def _ports(host: HostEvidence, agent: AgentEvidence) -> _Findings:
    for flag, port in host.taken_ports:
        if flag == "--dns-address":
            remedy = "Stop EdgeMesh, or make the resolver that listens on all addresses bind only its own."
            yield "error", f"{port} is taken.", remedy
        else:
            yield "warning", f"{port} is taken.", f"Stop what holds it, most often kube-proxy, or set {flag}."


def _resolver(host: HostEvidence, agent: AgentEvidence) -> _Findings:
    dns = agent.config.dns
    if not dns.enabled:
        return
    own = {
        (address, DNS_PORT) for address in (agent.cluster.dns_addresses if agent.cluster else dns.addresses)
    }
    upstreams = dns.upstreams or tuple((address, DNS_PORT) for address in agent.process.nameservers)
    origin = "--upstream" if dns.upstreams else str(dns.resolv_conf)
    remedy = "Name the site's real resolvers with --upstream."
    if not upstreams:
        yield "warning", f"{origin} names no resolver, so outside names fail.", remedy
    for where, servers in (
        (origin, upstreams),
        *((f"--stub-domain {k}", v) for k, v in dns.stub_domains.items()),
    ):
        if looping := [address for address, port in servers if (address, port) in own]:
            yield (
                "error" if own.issuperset(servers) else "warning",
                f"{where} names {looping[0]}, which is the agent itself: a resolver loop.",
                remedy if where == origin else "Name that suffix's real resolvers.",
            )


def _group(host: HostEvidence, agent: AgentEvidence) -> _Findings:
    name, labels = agent.config.node_name, agent.config.policy.group_labels
    if agent.cluster is None:
        yield _NO_CLUSTER
    elif not agent.cluster.node_found:
        yield "error", f"The cluster has no Node {name}.", "Give the Node's name with --node-name."
    elif not agent.cluster.group:
        yield (
            "warning",
            f"Node {name} is in no group, so the tier `group` admits nothing here.",
            f"Run `kubectl label node {name} {labels[0]}=GROUP`, or name your own label with --group-label."
            " A cloud node needs no group.",
        )


def _pod_addresses(host: HostEvidence, agent: AgentEvidence) -> _Findings:
    if agent.cluster is None:
        yield _NO_CLUSTER
    elif agent.cluster.repeated and agent.config.proxy.pod_network == "routed":
        examples = "; ".join(f"{ip} on {' and '.join(nodes)}" for ip, nodes in agent.cluster.repeated.items())
        yield (
            "error",
            f"Pod addresses repeat across nodes ({examples}), so traffic can reach the wrong pod.",
            "Use --pod-network unrouted on every node, or give each node a pod range of its own.",
        )


def _set_sysctl(key: str, value: int) -> str:
    return f"Run `sysctl -w {key}={value}` on the node, and keep it in /etc/sysctl.d."


CHECKS: dict[str, Callable[[HostEvidence, AgentEvidence], _Findings]] = {
    "agent": _agent,
    "permissions": _permissions,
    "forwarding": _forwarding,
    "service-route": _route,
    "forward-policy": _forward_policy,
    "bridge-netfilter": _bridge_netfilter,
    "conntrack": _conntrack,
    "kube-proxy": _kube_proxy,
    "edgemesh": _edgemesh,
    "ports": _ports,
    "resolver": _resolver,
    "group": _group,
    "pod-addresses": _pod_addresses,
}
