"""What the site reports to `status`, `explain` and the metrics."""

from typing import Literal, TypeAlias

from msgspec import Struct

# "unknown" has never answered, which a firewall may explain: its endpoints stay in use.
Liveness: TypeAlias = Literal["alive", "dead", "unknown"]
# "direct" is the pod network, "tunnel" a hop straight to the peer, and "relay" a hop through a third member.
Path: TypeAlias = Literal["direct", "tunnel", "relay"]


class PeerStatus(Struct, frozen=True):
    """Another member of this node's group."""

    name: str
    address: str
    health: Liveness
    path: Path
    relay: str = ""  # The member in between, if the path is "relay".


class GatewayStatus(Struct, frozen=True):
    address: str
    services: tuple[str, ...]  # As "namespace/name", oldest first.
    # "checking" waits to see whether the LAN already answers it. "ineligible" may not hold it just now.
    state: Literal["holding", "standby", "ineligible", "checking", "refused"]
    holder: str = ""  # The member that last answered for it, if known.
    reason: str = ""  # Why it is "ineligible" or "refused".


class SiteStatus(Struct, frozen=True):
    peers: tuple[PeerStatus, ...] = ()
    gateways: tuple[GatewayStatus, ...] = ()
    probed_ports: int = 0  # TCP ports of endpoints.
    dead_ports: int = 0
    unprobed_services: int = 0  # Left out, because the bound on probed ports is reached.
    reprieved_endpoints: int = 0  # In use, although the cluster calls them unready.
    probes_sent: int = 0  # To nodes and endpoints, since the agent started.
