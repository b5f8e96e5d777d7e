"""What the kernel should do, in terms that every back end shares."""

from enum import Enum
from typing import NamedTuple, TypeAlias

from msgspec import Struct

from edgeproxy.cluster.records import Family, Key, with_port
from edgeproxy.scope.findings import HopRules

MAX_HOP_ID = 0x0FFF
HOP_LINK = "edgeproxy-hop"
HOP_PORT = 4793  # UDP. Clear of the 4789 and 8472 that network plugins use for VXLAN.
# Nodes' addresses inside the tunnel: a reserved range, which no LAN uses, and a unique local one (RFC 4193).
TUNNEL_RANGES: dict[Family, str] = {4: "240.0.0.0/5", 6: "fd65:6467:6570::/48"}

# An encrypted hop is a second VXLAN link, whose frames travel inside WireGuard. Its port is its own, so that
# no frame from WireGuard can land on the first link, nor one from the LAN on this.
FAR_LINK, FAR_PORT = "edgeproxy-far", 4792
FAR_RANGES: dict[Family, str] = {4: "254.0.0.0/8", 6: "fd65:6467:6570:1::/64"}  # Nodes' addresses on it.
WIREGUARD_LINK = "edgeproxy-wg"
# Nodes' addresses on that link. The frames go between those of the first range.
END_RANGE, WIREGUARD_RANGES = "248.0.0.0/8", ("248.0.0.0/6", "252.0.0.0/7")

DNS_LINK = "edgeproxy0"
# The source ports of our checks of pods' paths. They are privileged, so no resolver picks one.
CHECK_PORTS = range(512, 768)

# How NodePorts on 127.0.0.1 reach their endpoints, as dataplane/localhost.py explains.
LOCALHOST, LOCALHOST_LINK = "127.0.0.1", "edgeproxy-lo0"
LOCALHOST_CLIENT, LOCALHOST_SERVER = "169.254.96.253", "169.254.96.254"

ANY_LOCAL = ""  # The address of a NodePort: any of this node's, other than loopback and gateways.


class Vip(NamedTuple):
    """A virtual IP address, with its protocol and port: what a client connects to."""

    family: Family
    address: str
    protocol: str  # In lower case.
    port: int

    def __str__(self) -> str:
        address = self.address or ("::" if self.family == 6 else "0.0.0.0")
        return f"{with_port(address, self.port)}/{self.protocol}"


class Target(Struct, frozen=True, gc=False, order=True):
    address: str
    port: int
    hop: int = 0  # 0: delivered by the host's own routes.
    local: bool = False  # It may be a pod of this node, which may reach itself: a hairpin.


class Masquerade(Enum):
    NEVER = "never"
    ALWAYS = "always"
    UNLESS_POD = "unless-pod"
    FROM_NODE = "from-node"


class Balance(Struct, frozen=True, gc=False):
    """Send each new flow to one of the targets."""

    targets: tuple[Target, ...]  # Never empty, and none twice. Sorted, or slice by slice if there are many.
    masquerade: Masquerade
    affinity_seconds: int = 0


class Verdict(Enum):
    REFUSE = "refuse"
    DROP = "drop"
    IGNORE = "ignore"  # Leave the packet as it is.


Action: TypeAlias = Balance | Verdict


class Frontend(Struct, frozen=True, gc=False):
    vip: Vip
    service: Key
    port_name: str
    action: Action
    outside: Action | None = None  # In place of `action`, for clients other than pods and this node.
    allowed_sources: tuple[str, ...] | None = None  # CIDRs that do not overlap. None: anyone.
    is_cluster_ip: bool = False  # Its address then refuses the ports that it does not define.
    is_gateway: bool = False  # Its address may be this node's, but serves no NodePort.
    ignores_node: bool = False  # This node's own traffic is left as it is.
    lingering: tuple[Target, ...] = ()  # They get no new flows, but may keep the UDP flows that they have.
    created: str = ""  # The Service's age, which settles who gets a VIP that two of them claim.

    def action_for(self, outside: bool) -> Action | None:
        return self.outside if outside else self.action

    def balances(self) -> list[Balance]:
        return [action for action in (self.action, self.outside) if isinstance(action, Balance)]


Change: TypeAlias = tuple[Frontend | None, Frontend | None]  # (old, new) at one VIP.


class DnsListener(Struct, frozen=True):
    vip: Vip  # At port 53.
    port: int  # Where the agent's socket is.
    tracked: bool  # Its queries are translated to `filtered_port`. Otherwise they skip conntrack and NAT.
    rewritten: bool  # The port is changed in each packet, unknown to firewalls and conntrack.
    links: tuple[str, ...] | None = None  # Whose queries it gets, besides our checks. None: all pods'.
    for_node: bool = True  # Whether it gets this node's own.

    @property
    def filtered_port(self) -> int:
        """The port that the node's firewall sees."""
        return self.vip.port if self.rewritten else self.port


class DnsRules(Struct, frozen=True):
    """A query that no listener gets goes on to the Services' rules."""

    listeners: tuple[DnsListener, ...] = ()
    outside_links: tuple[str, ...] = ()  # No listener ever gets a query that arrives on these.

    def of_family(self, family: Family) -> list[DnsListener]:
        return [each for each in self.listeners if each.vip.family == family]

    def addresses(self, family: Family) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each.vip.address for each in self.of_family(family)))


class HostRules(Struct, frozen=True):
    """The rules that belong to the node, and to no Service."""

    dns: DnsRules = DnsRules()
    health_check_ports: tuple[int, ...] = ()
    localhost_node_ports: bool = False
    hops: HopRules | None = None  # None: hops are off.


def hop_links(hops: HopRules, family: Family) -> dict[str, str]:
    """The links that hops leave by, with this node's address on each."""
    owns = {HOP_LINK: hops.own, FAR_LINK: hops.far.own if hops.far else None}
    return {link: own[family == 6] for link, own in owns.items() if own}


def max_segment(mtu: int, family: Family) -> int:
    return mtu - (60 if family == 6 else 40)
