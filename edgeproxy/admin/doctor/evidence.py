"""What the doctor goes by."""

from msgspec import Struct

from edgeproxy.cluster.records import Key, family_of
from edgeproxy.dataplane.pod_path.trial import Trial
from edgeproxy.runtime.config import Config
from edgeproxy.runtime.problems import Problem
from edgeproxy.scope.dns_addresses import KUBE_DNS
from edgeproxy.scope.view import ViewReader

MAX_REPEATS = 3  # Enough to show the pattern.


class NftChain(Struct, frozen=True):
    family: str
    table: str
    name: str
    drops_forwarded: bool = False  # By its policy.
    rules: str = ""  # Read only for a chain that drops.
    shuts: str = ""  # "input" or "output", for a chain at that hook that drops or rejects.


class Firewall(Struct, frozen=True):
    nft_chains: tuple[NftChain, ...] = ()
    nft_failed: bool = False  # As nft 1.0.6 does on some sets that a later release has made.
    iptables: dict[str, str] = {}  # A program, such as iptables-legacy, and what its -save prints.


class HostEvidence(Struct, frozen=True):
    sysctls: dict[str, int] = {}  # One that the kernel lacks is absent.
    links: tuple[str, ...] = ()
    pod_bridges: tuple[str, ...] = ()
    lan_bridges: tuple[str, ...] = ()  # Those with a route, other than a default one, through a neighbour.
    filtered_bridges: tuple[tuple[str, str], ...] = ()  # Each with iptables or ip6tables, by its own option.
    routes: tuple[str, ...] | None = None  # IPv4 destinations, as CIDRs. None: they could not be read.
    firewall: Firewall | None = None  # None: it could not be read.
    taken_ports: tuple[tuple[str, str], ...] = ()  # (the flag that moves it, what could not be bound)
    unmet_sysctls: dict[str, int] = {}  # Conntrack's, with the values that the agent wants.
    unserved_dns: tuple[str, ...] = ()  # Addresses of the agent's link on which nothing listens.


class ProcessEvidence(Struct, frozen=True):
    """Of the agent, or else of the doctor in its place."""

    missing_capabilities: tuple[str, ...] = ()
    state_dir_writable: bool = True
    nameservers: tuple[str, ...] = ()  # Of its --resolv-conf.


class ClusterEvidence(Struct, frozen=True):
    node_found: bool
    group: str
    has_ipv6_pods: bool
    dns_addresses: tuple[str, ...]
    repeated: dict[str, tuple[str, ...]]  # A pod address, and the nodes that have it.
    cluster_ip: str = ""  # Of some IPv4 Service, to look for a route to.


class AgentEvidence(Struct, frozen=True):
    """What a running agent tells the doctor, or what one would find if it were started."""

    running: bool
    config: Config
    process: ProcessEvidence = ProcessEvidence()
    cluster: ClusterEvidence | None = None  # None: there is no cluster state.
    problems: tuple[Problem, ...] = ()
    paths: Trial | None = None  # None: no agent has tried them.


class AddressCensus:
    """Finds pod addresses that are ready on two nodes at once. Fed piecemeal, since clusters are large."""

    def __init__(self, view: ViewReader) -> None:
        self._view = view
        self._cluster_ip = ""
        self._first_node: dict[str, str] = {}
        self._repeated: dict[str, tuple[str, ...]] = {}

    def count(self, service: Key) -> None:
        if not self._cluster_ip and service != KUBE_DNS:
            addresses = self._view.services[service].service.cluster_ips
            self._cluster_ip = next((each for each in addresses if family_of(each) == 4), "")
        for owner in self._view.store.slices_of(service):
            for endpoint in owner.endpoints:
                if endpoint.node and endpoint.ready and not endpoint.terminating:
                    first = self._first_node.setdefault(endpoint.address, endpoint.node)
                    if first != endpoint.node and len(self._repeated) < MAX_REPEATS:
                        self._repeated[endpoint.address] = tuple(sorted((first, endpoint.node)))

    def evidence(self, dns_addresses: tuple[str, ...]) -> ClusterEvidence:
        node = self._view.store.own_node
        return ClusterEvidence(
            node_found=node is not None,
            group=self._view.here.group,
            has_ipv6_pods=node is not None and 6 in map(family_of, node.pod_cidrs),
            dns_addresses=dns_addresses,
            repeated=self._repeated,
            cluster_ip=self._cluster_ip,
        )
