"""What the site reports to `status`, `explain` and the metrics."""

from typing import Literal, TypeAlias

from msgspec import Struct

# "unknown" has never answered, which a firewall may explain: its endpoints stay in use.
Liveness: TypeAlias = Literal["alive", "dead", "unknown"]
# "direct" is the pod network, "tunnel" a hop straight to the peer, and "relay" a hop through a third member.
Path: TypeAlias = Literal["direct", "tunnel", "relay"]
# Of a member's word on its pods. "silent" has given none, and "doubted" may have rebooted since it did.
PodsState: TypeAlias = Literal["silent", "believed", "doubted"]


class PeerStatus(Struct, frozen=True):
    """Another member of this node's group."""

    name: str
    address: str
    health: Liveness
    path: Path
    relay: str = ""  # The member in between, if the path is "relay".
    pods: PodsState = "silent"
    asks: bool = False  # Whether a question of its agent has reached this one in the last minute.


class GatewayStatus(Struct, frozen=True):
    address: str
    services: tuple[str, ...]  # As "namespace/name", oldest first.
    # "checking" waits to see whether the LAN already answers it. "ineligible" may not hold it just now.
    state: Literal["holding", "standby", "ineligible", "checking", "refused"]
    holder: str = ""  # The member that last answered for it, if known.
    reason: str = ""  # Why it is "ineligible" or "refused".


class TlsServerStatus(Struct, frozen=True):
    listening: bool = False
    nodes: int = 0  # Connections that WireGuard has answered.
    strangers: int = 0  # The other open connections.
    turned_away: int = 0  # Since the agent began to lead.


class RendezvousStatus(Struct, frozen=True):
    """This node's path to one rendezvous."""

    name: str
    address: str  # The IP address and port in use. Empty while its host name has no address.
    path: Literal["udp", "tls", "none", "self"]
    why: str
    # "silent" answers on neither UDP nor TCP. "starting" has not had time to answer.
    fault: Literal["", "starting", "no-device", "no-key", "unresolved", "silent"] = ""
    udp_blocked: bool = False  # It answers over TLS, and has not over UDP since.
    mtu: int = 0  # The largest packet that crosses inside the tunnel, if full-size ones do not.
    key_fault: str = ""  # A reason of `wireguard.keyring`, such as "WireGuardKeyMissing".


# Why a far peer's path is what it is, in one word.
Reason: TypeAlias = Literal[
    # Direct.
    "lan",
    "punched",
    "rendezvous",
    # Relayed. "over-tls" is also a direct path to a rendezvous.
    "idle",
    "punching",
    "punch-failed",
    "direct-lost",
    "over-tls",
    # None.
    "absent",
    "silent",
    "no-rendezvous",
    "no-key",
    "no-device",
]


class FarPeerStatus(Struct, frozen=True):
    """The path to a node that this one reaches through WireGuard."""

    name: str
    path: Literal["direct", "relayed", "none"]
    why: str
    rendezvous: str = ""  # The one in between, if the path is "relayed".
    endpoint: str = ""  # The address and port, if it is "direct".
    in_use: bool = False  # Only a path with traffic is checked.
    mtu: int = 0  # As for a rendezvous.
    key_fault: str = ""
    reason: Reason = "idle"


class WireGuardStatus(Struct, frozen=True):
    device: Literal["kernel", "wireguard-go", ""] = ""
    device_fault: str = ""  # Why there is no device, with the remedy.
    device_reason: str = ""  # The same in one word, as in a Problem: "WireGuardTunMissing".
    public_key: str = ""
    address: str = ""  # This node's end address.
    port: int = 0
    rendezvous: tuple[RendezvousStatus, ...] = ()
    peers: tuple[FarPeerStatus, ...] = ()  # With the rendezvous among them.
    tls_server: TlsServerStatus | None = None


class SiteStatus(Struct, frozen=True):
    peers: tuple[PeerStatus, ...] = ()
    gateways: tuple[GatewayStatus, ...] = ()
    probed_ports: int = 0  # TCP ports of endpoints.
    dead_ports: int = 0
    unprobed_services: int = 0  # Left out, because the bound on probed ports is reached.
    reprieved_endpoints: int = 0  # In use, although the cluster calls them unready.
    probes_sent: int = 0  # To nodes and endpoints, since the agent started.
    wireguard: WireGuardStatus | None = None  # None while the feature is off.
