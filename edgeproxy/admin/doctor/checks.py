"""The doctor's judgement: evidence in, findings out."""

from collections.abc import Callable
from ipaddress import ip_address, ip_network

from edgeproxy.admin.doctor import firewall, pod_paths, wireguard
from edgeproxy.admin.doctor.evidence import AgentEvidence, HostEvidence
from edgeproxy.admin.doctor.findings import Finding, Result, Results
from edgeproxy.admin.doctor.member_port import member_port
from edgeproxy.scope.dns_addresses import DNS_PORT

_CONNTRACK_FULL = 0.8
# Problems that leave pods without some Service, or without DNS.
_OUTAGES = ("RulesFailed", "ServiceSkipped", "DnsPortUnavailable")
_NO_CLUSTER: tuple[Result, str, str] = (
    "skipped",
    "There is no cluster state to check.",
    "Run this beside an agent that has some, or give a source such as --kubeconfig.",
)


def diagnose(host: HostEvidence, agent: AgentEvidence) -> list[Finding]:
    """Every check gives at least one finding."""
    findings = []
    for name, check in (CHECKS | (wireguard.CHECKS if agent.config.wireguard.enabled else {})).items():
        findings += [Finding(name, *found) for found in check(host, agent)] or [Finding(name, "ok")]
    return findings


def _agent(host: HostEvidence, agent: AgentEvidence) -> Results:
    if not agent.running:
        message = f"No agent answers in {agent.config.state_dir}."
        yield "skipped", message, "Start one, or name its folder with --state-dir."
    elif not (agent.cluster or agent.problems):
        yield "error", "The agent has no cluster state yet.", "Wait, or see its source in `edgeproxy status`."
    unrouted = agent.config.proxy.pod_network == "unrouted"
    for problem in agent.problems:
        if problem.reason == "DnsBlocked":
            continue  # The check `dns-path` says more.
        if wireguard.covers(problem, agent):
            continue
        # Without cluster state the agent serves nothing, so any problem is an error. With it, only these are.
        is_outage = (
            problem.reason in _OUTAGES
            or (problem.reason, problem.subject) == ("AddressFailed", "DNS addresses")
            or (problem.reason == "TunnelFailed" and unrouted)
        )
        yield (
            "warning" if agent.cluster and not is_outage else "error",
            f"{problem.subject}: {problem.message}",
            f"See {problem.reason} in docs/troubleshooting.md.",
        )


def _permissions(host: HostEvidence, agent: AgentEvidence) -> Results:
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


def _forwarding(host: HostEvidence, agent: AgentEvidence) -> Results:
    ipv6 = agent.cluster is not None and agent.cluster.has_ipv6_pods
    for key in ("net.ipv4.ip_forward", *["net.ipv6.conf.all.forwarding"] * ipv6):
        if not host.sysctls.get(key):
            yield "error", f"{key} is off, so pods cannot reach Services.", _set_sysctl(key, 1)


def _route(host: HostEvidence, agent: AgentEvidence) -> Results:
    address = agent.cluster.cluster_ip if agent.cluster else ""
    if host.routes is None:
        yield "skipped", "The node's routes could not be read.", "Install iproute2."
    elif address and not any(ip_address(address) in ip_network(each, strict=False) for each in host.routes):
        yield (
            "warning",
            f"No route covers ClusterIPs such as {address}, so programs on the host network cannot use them.",
            "Add a static route for the Service CIDR over any link, or a default route.",
        )


def _bridge_netfilter(host: HostEvidence, agent: AgentEvidence) -> Results:
    ipv6 = agent.cluster is not None and agent.cluster.has_ipv6_pods
    pod_bridges = [name for name in host.pod_bridges if name not in host.lan_bridges]
    for program in ("iptables", *["ip6tables"] * ipv6):
        key = f"net.bridge.bridge-nf-call-{program}"
        unfiltered = [
            name
            for name in pod_bridges
            if key not in host.sysctls or (name, program) not in host.filtered_bridges
        ]
        if unfiltered and not host.sysctls.get(key):
            load = "" if key in host.sysctls else "Load the module br_netfilter at each boot. "
            yield (
                "error",
                f"{key} is off, so a pod on {unfiltered[0]} cannot use an endpoint on the same bridge.",
                load + _set_sysctl(key, 1),
            )
        elif host.lan_bridges and host.sysctls.get(key):
            commands = [f"ip link set {name} type bridge nf_call_{program} 1" for name in pod_bridges]
            yield (
                "warning",
                f"{key} is on, so clients on {host.lan_bridges[0]} cannot use an endpoint that is routed"
                " across that same bridge.",
                f"If pods are routed so, run `{'; '.join([*commands, f'sysctl -w {key}=0'])}` at each boot.",
            )


def _conntrack(host: HostEvidence, agent: AgentEvidence) -> Results:
    key = "net.netfilter.nf_conntrack_max"
    used, limit = host.sysctls.get("net.netfilter.nf_conntrack_count", 0), host.sysctls.get(key, 0)
    if limit and used >= _CONNTRACK_FULL * limit:
        message = f"The conntrack table holds {used} of {limit} flows. When it is full, new ones are dropped."
        yield "error" if used >= limit else "warning", message, _set_sysctl(key, 2 * limit)
    if agent.running and agent.cluster and agent.config.proxy.enabled and host.unmet_sysctls:
        settings = " ".join(f"{key}={value}" for key, value in host.unmet_sysctls.items())
        yield (
            "warning",
            f"The agent could not give these the values that it needs: {', '.join(host.unmet_sysctls)}.",
            f"Run `sysctl -w {settings}` on the node, and keep that in /etc/sysctl.d."
            " Or give the chart setSysctls=true.",
        )


def _ports(host: HostEvidence, agent: AgentEvidence) -> Results:
    for flag, port in host.taken_ports:
        if flag == "--dns-address":
            yield "error", f"{port} is taken.", "Stop what holds it, or move that to another port."
        else:
            yield "warning", f"{port} is taken.", f"Stop what holds it, most often kube-proxy, or set {flag}."
    for problem in agent.problems:
        if problem.reason in ("PortTaken", "DnsPortUnavailable"):
            result: Result = "warning" if problem.reason == "PortTaken" else "error"
            remedy = "Find what holds the port with `ss -lntup`. The agent takes it once it is free."
            yield result, f"{problem.subject}: {problem.message}", remedy


def _resolver(host: HostEvidence, agent: AgentEvidence) -> Results:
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


def _group(host: HostEvidence, agent: AgentEvidence) -> Results:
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


def _pod_addresses(host: HostEvidence, agent: AgentEvidence) -> Results:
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


CHECKS: dict[str, Callable[[HostEvidence, AgentEvidence], Results]] = {
    "agent": _agent,
    "permissions": _permissions,
    "forwarding": _forwarding,
    "service-route": _route,
    "service-path": pod_paths.service_path,
    "dns-path": pod_paths.dns_path,
    "forward-policy": firewall.forward_policy,
    "docker": firewall.docker,
    "bridge-netfilter": _bridge_netfilter,
    "conntrack": _conntrack,
    "kube-proxy": firewall.kube_proxy,
    "edgemesh": firewall.edgemesh,
    "ports": _ports,
    "resolver": _resolver,
    "group": _group,
    "pod-addresses": _pod_addresses,
    "member-port": member_port,
}
