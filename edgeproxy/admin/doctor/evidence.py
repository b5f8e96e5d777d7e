"""The facts that the doctor's checks read."""

from msgspec import Struct

from edgeproxy.dataplane.pod_path.trial import Trial
from edgeproxy.runtime.config import Config
from edgeproxy.runtime.problems import Problem
from edgeproxy.site.status import PeerStatus, WireGuardStatus


class NftChain(Struct, frozen=True):
    family: str
    table: str
    name: str
    drops_forwarded: bool = False  # By its policy.
    rules: str = ""  # Read only for a chain that drops.
    shuts: str = ""  # "input" or "output", for a chain at that hook that drops or rejects.


class Firewall(Struct, frozen=True):
    nft_chains: tuple[NftChain, ...] = ()
    nft_failed: bool = False  # nft 1.0.6 cannot list some sets that a later release has made.
    iptables: dict[str, str] = {}  # A program, such as iptables-legacy, and what its -save prints.


class HostEvidence(Struct, frozen=True):
    sysctls: dict[str, int] = {}  # One that the kernel lacks is absent.
    links: tuple[str, ...] = ()
    pod_bridges: tuple[str, ...] = ()
    lan_bridges: tuple[str, ...] = ()  # Those with a route, other than a default one, through a neighbour.
    filtered_bridges: tuple[tuple[str, str], ...] = ()  # (bridge, program), if its nf_call_* option is on.
    routes: tuple[str, ...] | None = None  # IPv4 destinations, as CIDRs. None: they could not be read.
    firewall: Firewall | None = None  # None: it could not be read.
    taken_ports: tuple[tuple[str, str], ...] = ()  # (the flag that moves it, what could not be bound)
    unmet_sysctls: dict[str, int] = {}  # Conntrack's, with the values that the agent wants.
    unserved_dns: tuple[str, ...] = ()  # Addresses of the agent's link on which nothing listens.
    wireguard_lacks: tuple[str, ...] = ()  # What wireguard-go would need, if the kernel's is not loaded.
    closed_rendezvous: dict[str, str] = {}  # A rendezvous, and how a connection to its TCP port failed.


class ProcessEvidence(Struct, frozen=True):
    """Describes the agent's process, or the doctor's own if no agent runs."""

    missing_capabilities: tuple[str, ...] = ()
    state_dir_writable: bool = True
    nameservers: tuple[str, ...] = ()  # Of its --resolv-conf.


class ClusterEvidence(Struct, frozen=True):
    node_found: bool
    group: str
    has_ipv6_pods: bool
    dns_addresses: tuple[str, ...]
    repeated: dict[str, tuple[str, ...]]  # A pod address, and the nodes that have it.
    cluster_ip: str = ""  # Any IPv4 ClusterIP. The doctor checks that a route covers it.


class AgentEvidence(Struct, frozen=True):
    """What a running agent tells the doctor, or what one would find if it were started."""

    running: bool
    config: Config
    process: ProcessEvidence = ProcessEvidence()
    cluster: ClusterEvidence | None = None  # None: there is no cluster state.
    problems: tuple[Problem, ...] = ()
    paths: Trial | None = None  # None: no agent has tried them.
    wireguard: WireGuardStatus | None = None
    peers: tuple[PeerStatus, ...] = ()
