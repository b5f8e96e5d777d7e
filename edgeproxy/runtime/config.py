"""The agent's settings, already checked. `cli/flags.py` describes each of them."""

from pathlib import Path
from typing import TypeAlias

from msgspec import Struct

from edgeproxy.scope.policy import Policy

HostPort: TypeAlias = tuple[str, int]  # An IP address in canonical form, and a port.

STATE_DIR = Path("/var/lib/edgeproxy")
CACHE_FILE = "cache.db"  # In the state folder.
MARK_MASK = 0x5FFF
MAX_RENDEZVOUS = 4


class SourceConfig(Struct, frozen=True):
    """At most one of `kubeconfig`, `api_servers` and `manifests` is set. None means in-cluster."""

    kubeconfig: Path | None = None
    api_servers: tuple[str, ...] = ()
    token_file: Path | None = None
    ca_file: Path | None = None
    manifests: Path | None = None
    service_account: Path = Path("/var/run/secrets/kubernetes.io/serviceaccount")  # A pod's own files.
    platform: str = "auto"  # auto, kubernetes, kubeedge or openyurt: whose quirks the API source has.
    memory_limit: int = 256  # MiB, as in the chart.


class DnsConfig(Struct, frozen=True):
    enabled: bool = True
    cluster_domain: str = "cluster.local"  # Lower case, with no trailing dot.
    addresses: tuple[str, ...] = ("169.254.96.16",)
    upstreams: tuple[HostPort, ...] = ()  # Empty: those of `resolv_conf`.
    resolv_conf: Path = Path("/etc/resolv.conf")
    stub_domains: dict[str, tuple[HostPort, ...]] = {}  # Suffixes in the form of `cluster_domain`.
    kube_dns_takeover: bool = True
    conntrack: bool = False
    records: tuple[Path, ...] = ()
    hosts: tuple[Path, ...] = ()
    log_queries: bool = False
    kernel: str = "auto"  # Or "on" or "off".


class ProxyConfig(Struct, frozen=True):
    enabled: bool = True
    backend: str = "auto"
    cluster_cidrs: tuple[str, ...] = ()
    manage: str = "all"
    edgemesh_filter: str = "skip-labelled"  # Or "only-labelled".
    pod_network: str = "routed"
    gateway_cidrs: tuple[str, ...] = ()
    gateway_link: str = ""
    localhost_node_ports: bool = False
    mark_mask: int = MARK_MASK


class Rendezvous(Struct, frozen=True, order=True):
    """A node that all the others can reach, and where."""

    node: str
    host: str  # An IP address in canonical form, or a host name in lower case.
    port: int  # On UDP and on TCP.


class WireGuardConfig(Struct, frozen=True):
    mode: str = "off"  # Or "between-groups" or "all".
    rendezvous: tuple[Rendezvous, ...] = ()  # Sorted by node, so that all nodes number them alike.

    @property
    def enabled(self) -> bool:
        return self.mode != "off"


class Config(Struct, frozen=True):
    node_name: str
    state_dir: Path = STATE_DIR
    policy: Policy = Policy()
    source: SourceConfig = SourceConfig()
    dns: DnsConfig = DnsConfig()
    proxy: ProxyConfig = ProxyConfig()
    wireguard: WireGuardConfig = WireGuardConfig()
    cni_results: Path = Path("/var/lib/cni/results")
    health_address: HostPort = ("0.0.0.0", 10256)
    metrics_address: HostPort = ("127.0.0.1", 10249)
    probe_dir: Path | None = None
    sysctl_dir: Path | None = None
    standby: bool = False
    standby_pod: str = ""
