"""The flags that commands share, and how they become a Config."""

import os
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import click
from msgspec import Struct

from edgeproxy.cli import values
from edgeproxy.dataplane.marks import Marks
from edgeproxy.runtime.config import (
    MARK_MASK,
    MAX_RENDEZVOUS,
    STATE_DIR,
    Config,
    DnsConfig,
    ProxyConfig,
    SourceConfig,
    WireGuardConfig,
)
from edgeproxy.scope.policy import Policy

Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]
_Config = TypeVar("_Config", bound=Struct)

# Every other field of the configuration has its flag's name.
_FLAG_OF_FIELD = {
    "default_tiers": "default_scope",
    "group_labels": "group_label",
    "api_servers": "api_server",
    "cluster_cidrs": "cluster_cidr",
    "upstreams": "upstream",
    "addresses": "dns_address",
} | {name: f"dns_{name}" for name in ("records", "hosts", "log_queries", "conntrack", "kernel")}
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_PATH = click.Path(path_type=Path)


def flag(name: str, description: str, *aliases: str, **settings: Any) -> Decorator:
    """A flag that also reads EDGEPROXY_<NAME>. In a variable, spaces separate repeated values."""
    variable = "EDGEPROXY_" + name.removeprefix("--").upper().replace("-", "_")
    return click.option(*aliases, name, envvar=variable, help=description, **settings)


def together(*decorators: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _choice(*words: str) -> dict[str, Any]:
    return {"type": click.Choice(words), "default": words[0]}


node_name = flag(
    "--node-name", "This Node's name. By default $NODE_NAME, else the host name.", metavar="NAME"
)
state_dir = flag("--state-dir", "Holds the cache and the local sockets.", type=_PATH, default=STATE_DIR)
output = flag("--output", "A table for people, or JSON for programs.", "-o", **_choice("table", "json"))
kubeconfig = flag("--kubeconfig", "Read the cluster that this file names.", type=_FILE)

logs = together(
    flag("--log-format", "How log lines are written.", **_choice("text", "json")),
    flag("--log-level", "The least level that is logged.", **_choice("info", "debug", "warning")),
)

source = together(
    kubeconfig,
    flag("--api-server", "Read this API server. Repeat it for failover.", type=values.URL, multiple=True),
    flag("--token-file", "The bearer token for --api-server.", type=_FILE),
    flag("--ca-file", "The CA certificate for --api-server.", type=_FILE),
    flag(
        "--manifests",
        "Read this file or folder of YAML or JSON.",
        type=click.Path(exists=True, path_type=Path),
    ),
    flag("--platform", "Whose API the source is.", **_choice("auto", "kubernetes", "kubeedge", "openyurt")),
    flag(
        "--memory-limit",
        "The memory that the agent may use. Above 256, it accepts more cluster state in proportion.",
        type=click.IntRange(min=0),
        default=SourceConfig().memory_limit,
        metavar="MIB",
    ),
)

grouping = together(
    flag(
        "--default-scope",
        "The scope where no annotation sets one.",
        type=values.SCOPE,
        default="group,cluster",
    ),
    flag(
        "--group-label",
        "A node label that names its group, in place of KubeEdge's and OpenYurt's. Repeatable.",
        type=values.LABEL,
        multiple=True,
    ),
)
scope = together(
    grouping,
    flag(
        "--node-local-only", "Keep all Service traffic on this node, and serve no other host.", is_flag=True
    ),
)

proxy = together(
    flag("--no-proxy", "Program no Services: answer DNS only.", is_flag=True),
    flag(
        "--backend", "What programs the kernel.", **_choice("auto", "nftables", "iptables", "iptables-legacy")
    ),
    flag("--cluster-cidr", "The pods' addresses. By default this Node's podCIDRs.", type=values.CIDRS),
    flag("--manage", "All Services, or only those given a scope by annotation.", **_choice("all", "scoped")),
    flag(
        "--edgemesh-filter",
        "What EdgeMesh's service-proxy-name label means.",
        **_choice("skip-labelled", "only-labelled"),
    ),
    flag(
        "--pod-network",
        "Whether pods on other nodes can be reached directly.",
        **_choice("routed", "unrouted"),
    ),
    flag(
        "--mark-mask",
        "The bits of packet and connection marks that the agent may use.",
        type=values.Value("mask", lambda text: Marks.parse(text).mask),
        default=hex(MARK_MASK),
    ),
    flag(
        "--gateway-cidr", "Gateway addresses must lie in here. Repeatable.", type=values.CIDRS, multiple=True
    ),
    flag(
        "--gateway-link",
        "The link for gateway addresses, where the subnet does not settle it.",
        type=values.LINK,
    ),
    flag("--localhost-node-ports", "Also serve NodePorts on 127.0.0.1, to this node only.", is_flag=True),
)

wireguard = together(
    flag(
        "--wireguard",
        "Which flows to other nodes are encrypted, and so cross NAT.",
        **_choice("off", "between-groups", "all"),
    ),
    flag(
        "--rendezvous",
        "A node that all can reach, and where: that port, on UDP and TCP. Repeatable.",
        type=values.RENDEZVOUS,
        multiple=True,
    ),
)

dns = together(
    flag("--no-dns", "Answer no DNS: program Services only.", is_flag=True),
    flag(
        "--cluster-domain", "The cluster's DNS zone.", type=values.DOMAIN, default=DnsConfig().cluster_domain
    ),
    flag(
        "--dns-address",
        "Where to answer DNS. The agent sets the address up. Repeatable.",
        type=values.OWN_ADDRESS,
        multiple=True,
        default=DnsConfig().addresses,
    ),
    flag(
        "--upstream",
        "Resolves outside names, in place of --resolv-conf. Repeatable.",
        type=values.UPSTREAM,
        multiple=True,
    ),
    flag("--resolv-conf", "The file that names the upstreams.", type=_PATH, default=DnsConfig().resolv_conf),
    flag("--stub-domain", "Upstreams for one suffix. Repeatable.", type=values.STUB_DOMAIN, multiple=True),
    flag(
        "--dns-records",
        "The site's own names, in zone-file syntax. {group} stands for the node's group. Repeatable.",
        type=_PATH,
        multiple=True,
    ),
    flag("--dns-hosts", "The same, in the syntax of /etc/hosts. Repeatable.", type=_PATH, multiple=True),
    flag("--dns-log-queries", "Log every DNS query. It is slow: use it for troubleshooting.", is_flag=True),
    flag("--no-kube-dns-takeover", "Leave the ClusterIP of kube-system/kube-dns to its pods.", is_flag=True),
    flag("--dns-conntrack", "Track DNS queries, for network policies that need it.", is_flag=True),
    flag(
        "--dns-kernel",
        "Answer pods from an eBPF program. With on, the agent exits if it cannot.",
        **_choice("auto", "on", "off"),
    ),
)

agent = together(
    node_name,
    state_dir,
    source,
    scope,
    proxy,
    wireguard,
    dns,
    flag(
        "--cni-results",
        "The CNI's result files, to follow renumbered pods.",
        type=_PATH,
        default=Config("").cni_results,
    ),
    flag(
        "--health-address", "For /healthz, /livez and /readyz.", type=values.LISTEN, default="0.0.0.0:10256"
    ),
    flag("--metrics-address", "For /metrics.", type=values.LISTEN, default="127.0.0.1:10249"),
    flag(
        "--sysctl-dir",
        "A writable mount of /proc/sys/net, through which to tune conntrack and switch IPv4 forwarding on.",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
    ),
    flag(
        "--probe-dir", "Keep the files `ready` and `live` here, for probes of this very process.", type=_PATH
    ),
    flag(
        "--standby", "Serve only while no other agent runs, from the cache. No source is read.", is_flag=True
    ),
    flag(
        "--standby-pod",
        "The chart sets it, to say which standby pod goes with this agent. Without it, that pod is removed.",
        metavar="DIGEST",
    ),
)


def to_config(given: Mapping[str, Any]) -> Config:
    """From the values of any of the flags above. Those that a command lacks keep their defaults."""

    def build(kind: type[_Config], **fields: Any) -> _Config:
        """A field that is not passed takes the value of its flag, unless that is missing or empty."""
        flagged = {name: given.get(_FLAG_OF_FIELD.get(name, name)) for name in kind.__struct_fields__}
        return kind(**{name: value for name, value in flagged.items() if value} | fields)

    if sum(bool(given.get(name)) for name in ("kubeconfig", "api_server", "manifests")) > 1:
        raise click.UsageError("give only one of --kubeconfig, --api-server and --manifests")
    if (given.get("token_file") or given.get("ca_file")) and not given.get("api_server"):
        raise click.UsageError("--token-file and --ca-file need --api-server")
    if given.get("no_dns") and given.get("no_proxy"):
        raise click.UsageError("--no-dns with --no-proxy leaves nothing to do")
    if given.get("dns_kernel") == "on" and any(
        map(given.get, ("no_dns", "dns_conntrack", "dns_log_queries"))
    ):
        raise click.UsageError(
            "--dns-kernel on cannot go with --no-dns, --dns-conntrack or --dns-log-queries"
        )
    return build(
        Config,
        node_name=given.get("node_name") or os.environ.get("NODE_NAME") or socket.gethostname().lower(),
        policy=build(Policy),
        source=build(SourceConfig),
        dns=build(
            DnsConfig,
            enabled=not given.get("no_dns"),
            stub_domains=dict(given.get("stub_domain", ())),
            kube_dns_takeover=not given.get("no_kube_dns_takeover") and given.get("manage") != "scoped",
        ),
        proxy=build(
            ProxyConfig,
            enabled=not given.get("no_proxy"),
            gateway_cidrs=sum(given.get("gateway_cidr", ()), ()),
        ),
        wireguard=_wireguard(given),
    )


def _wireguard(given: Mapping[str, Any]) -> WireGuardConfig:
    config = WireGuardConfig(given.get("wireguard") or "off", tuple(sorted(set(given.get("rendezvous", ())))))
    nodes = [each.node for each in config.rendezvous]
    if nodes and not config.enabled:
        raise click.UsageError("--rendezvous needs --wireguard between-groups or --wireguard all")
    if config.enabled and not nodes:
        raise click.UsageError("--wireguard needs --rendezvous NODE=HOST:PORT, a node that all can reach")
    if config.enabled and given.get("no_proxy"):
        raise click.UsageError("--wireguard carries Services' traffic, so it cannot go with --no-proxy")
    if repeated := next((node for node in nodes if nodes.count(node) > 1), None):
        raise click.UsageError(f"--rendezvous gives {repeated} two addresses; give one, or a host name")
    if len({(each.host, each.port) for each in config.rendezvous}) < len(nodes):
        raise click.UsageError("--rendezvous gives two nodes the same host and port")
    if len(nodes) > MAX_RENDEZVOUS:
        raise click.UsageError(f"give --rendezvous at most {MAX_RENDEZVOUS} times")
    return config
