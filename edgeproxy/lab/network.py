"""A lab: sites with a LAN each, joined to one another and to a cloud by a router.

    cloud 172.30.0.2 ── router ── site S: LAN 192.168.S.0/24, fd00:S::/64, the router at .1
                                    ├─ node N at .(10+N), its pods on a bridge: 10.244.N.0/24, fd44:N::/64
                                    └─ outsiders from .200

Everything is dual stack. Whatever the router has no route for vanishes there.
`nat.py` adds sites that have a router of their own.
"""

import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from edgeproxy.lab.netns import Netns, Process
from edgeproxy.lab.traffic import Server, Servers

CLOUD_ADDRESS = "172.30.0.2"
CLUSTER_CIDRS = ("10.244.0.0/16", "fd44::/16")
POD_PORT = 8080

_FORWARDING = {"net.ipv4.ip_forward": 1, "net.ipv6.conf.all.forwarding": 1}
_NO_ICMP_LIMITS = {"net.ipv4.icmp_ratelimit": 0, "net.ipv6.icmp.ratelimit": 0}
_link_numbers = itertools.count()


class Host(Netns):
    """A namespace with one link, `eth0`, plugged into a bridge of another namespace."""

    def __init__(
        self, lab: "Lab", name: str, parent: Netns, bridge: str, prefixes: tuple[str, str], number: int
    ):
        super().__init__(name, lab.folder)
        self.lab, self.parent, self.bridge = lab, parent, bridge
        self.prefixes = prefixes
        self.ip4, self.ip6 = (f"{prefix}{number}" for prefix in prefixes)
        self.port = f"veth{next(_link_numbers)}"  # The far end of eth0.
        lab.namespaces.append(self)
        self._plug_in()

    def _plug_in(self) -> None:
        self.parent.ip(
            f"link add {self.port} master {self.bridge} up type veth peer name eth0 netns {self.id}",
            *([f"link set {self.port} type bridge_slave hairpin on"] if isinstance(self, Pod) else []),
        )
        self.ip(
            f"address add {self.ip4}/24 dev eth0",
            f"address add {self.ip6}/64 dev eth0 nodad",
            "link set eth0 up",
            *(f"route add default via {prefix}1" for prefix in self.prefixes),
        )

    def address(self, family: int) -> str:
        return self.ip6 if family == 6 else self.ip4

    def serve(self, port: int = POD_PORT, name: str = "") -> Server:
        return self.lab.servers.start(self, name or self.name, port)

    def unplug(self) -> None:
        self.parent.ip(f"link set {self.port} nomaster")

    def replug(self) -> None:
        self.parent.ip(f"link set {self.port} master {self.bridge}")


class Pod(Host):
    def __init__(self, node: "Node", name: str, number: int) -> None:
        self.node = node
        super().__init__(node.lab, name, node, "cni0", node.pod_prefixes, number)
        if not Path("/proc/sys/net/bridge").exists():
            self._route_through_node()
        self.server = self.serve()

    def _route_through_node(self) -> None:
        """Without br_netfilter, a reply from a pod on the same bridge would miss the node's NAT.

        The lab may not load that module: it would change how the machine's own bridges filter.
        """
        self.sysctl({f"net.{ip}.conf.eth0.accept_redirects": 0 for ip in ("ipv4", "ipv6")})
        self.sysctl({"net.ipv4.conf.all.accept_redirects": 0})
        for prefix, cidr in zip(self.prefixes, self.node.pod_cidrs, strict=True):
            self.ip(f"route add {prefix}1 dev eth0", f"route delete {cidr}")

    def delete(self) -> None:
        self.lab.servers.stop(self.server)
        self.parent.ip(f"link delete {self.port}")
        self.close()
        self.node.pods.remove(self)


class Node(Host):
    def __init__(self, site: "Site", name: str, routed: bool) -> None:
        lab = site.lab
        self.site, self.routed = site, routed
        number = len(lab.nodes) + 1
        # Unrouted nodes all use the same pod addresses, as under Docker's default bridge.
        self.pod_prefixes = (f"10.244.{number}.", f"fd44:{number}::") if routed else ("172.17.0.", "fd17::")
        self.pod_cidrs = (f"{self.pod_prefixes[0]}0/24", f"{self.pod_prefixes[1]}/64")
        self.pods: list[Pod] = []
        self.state_dir = lab.folder / f"{name}-state"
        self._pod_numbers = itertools.count(2)
        super().__init__(lab, name, site.router, site.bridge, site.prefixes, site.next_node_number())
        lab.nodes.append(self)
        self._boot()
        if routed:
            for other in (site.router, *self._lan_peers()):
                other.ip(*self._routes_to_pods())

    def _lan_peers(self) -> list["Node"]:
        return [node for node in self.lab.nodes if node.site is self.site and node is not self]

    def _routes_to_pods(self) -> list[str]:
        return [
            f"route add {cidr} via {via}"
            for cidr, via in zip(self.pod_cidrs, (self.ip4, self.ip6), strict=True)
        ]

    def _boot(self) -> None:
        self.sysctl(_FORWARDING | _NO_ICMP_LIMITS)
        self.ip(
            *_bridge("cni0", self.pod_prefixes),
            *(route for peer in self._lan_peers() if peer.routed for route in peer._routes_to_pods()),
        )

    def pod(self, name: str, number: int | None = None) -> Pod:
        """A pod that serves its name on POD_PORT. `number` is the last part of its addresses."""
        self.pods.append(Pod(self, name, number or next(self._pod_numbers)))
        return self.pods[-1]

    def reboot(self) -> None:
        """Lose every process, pod and rule. Only files stay."""
        for pod in list(self.pods):
            pod.delete()
        self.parent.ip(f"link delete {self.port}")
        self.close()
        self._create()
        self._plug_in()
        self._boot()
        for other in (self.site.router, *self._lan_peers()):
            other.ip(f"neigh flush to {self.ip4}", f"neigh flush to {self.ip6}")

    def start_agent(
        self,
        *flags: str | Path,
        env: Mapping[str, str] | None = None,
        program: Sequence[str | Path] = (sys.executable, "-m", "edgeproxy"),
    ) -> Process:
        """The agent gets an empty resolv.conf and CNI folder of the lab's, never the machine's."""
        own = ("--node-name", self.name, "--state-dir", self.state_dir)
        defaults = {
            "EDGEPROXY_RESOLV_CONF": str(self.lab.folder / "resolv.conf"),
            "EDGEPROXY_CNI_RESULTS": str(self.lab.folder / f"{self.name}-cni"),
        }
        command = (*program, "run", *own, *flags)
        return self.start("agent", *command, env={**defaults, **(env or {})})


class Site:
    def __init__(
        self, lab: "Lab", name: str, prefixes: tuple[str, str] | None = None, router: Netns | None = None
    ) -> None:
        self.lab, self.name = lab, name
        self.router = router or lab.router  # It has the LAN's switch too.
        lab.sites.append(self)
        self.number = len(lab.sites)
        self.bridge = f"lan{self.number}"
        self.prefixes = prefixes or (f"192.168.{self.number}.", f"fd00:{self.number}::")
        self._outsider_numbers = itertools.count(200)
        self.router.ip(*_bridge(self.bridge, self.prefixes))

    def next_node_number(self) -> int:
        """The last part of the next node's addresses."""
        return 11 + len(self.lab.nodes)

    def node(self, name: str, routed: bool = True) -> Node:
        return Node(self, name, routed)

    def outsider(self, name: str) -> Host:
        """A machine on the LAN that is no part of the cluster."""
        return Host(self.lab, name, self.router, self.bridge, self.prefixes, next(self._outsider_numbers))

    def cut_uplink(self) -> None:
        """Silently drop everything between this LAN and the rest."""
        self.router.nft(
            f"table inet cut-{self.bridge} {{ chain forward {{ type filter hook forward priority 0;"
            f" iifname {self.bridge} oifname != {self.bridge} drop;"
            f" oifname {self.bridge} iifname != {self.bridge} drop; }}; }}"
        )

    def restore_uplink(self) -> None:
        self.router.nft(f"delete table inet cut-{self.bridge}")


class Lab:
    def __init__(self, cloud: Netns | None = None) -> None:
        """`cloud` is an existing namespace to use as the cloud, such as one with a control plane in it."""
        self.folder = Path(tempfile.mkdtemp(prefix=f"lab{os.getpid()}-", dir="/run"))
        (self.folder / "resolv.conf").touch()
        self.servers = Servers()
        self.sites: list[Site] = []
        self.nodes: list[Node] = []
        self.router = new_router("router", self.folder)
        self.cloud = cloud or Netns("lab-cloud", self.folder)  # A node may be named "cloud".
        self.namespaces = [self.router] if cloud else [self.router, self.cloud]
        self.router.ip(
            f"link add cloud up type veth peer name eth0 netns {self.cloud.id}",
            "address add 172.30.0.1/24 dev cloud",
            "route add blackhole 0.0.0.0/0",
            "route add blackhole ::/0",
        )
        self.cloud.ip(
            f"address add {CLOUD_ADDRESS}/24 dev eth0", "link set eth0 up", "route add default via 172.30.0.1"
        )

    def site(self, name: str) -> Site:
        return Site(self, name)

    def close(self) -> None:
        self.servers.close()
        self.router.ip("link delete cloud")
        for namespace in reversed(self.namespaces):
            namespace.close()
        shutil.rmtree(self.folder)

    def __enter__(self) -> "Lab":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def new_router(name: str, folder: Path) -> Netns:
    router = Netns(name, folder)
    router.sysctl(_FORWARDING)
    with suppress(FileNotFoundError):  # Its bridges are plain switches, which filter nothing.
        router.sysctl({f"net.bridge.bridge-nf-call-{tool}": 0 for tool in ("iptables", "ip6tables")})
    return router


def _bridge(name: str, prefixes: tuple[str, str]) -> list[str]:
    # Without an address of its own, a bridge changes it as ports come and go, and ARP caches go stale.
    mac = "02:" + os.urandom(5).hex(":")
    return [
        f"link add {name} address {mac} up type bridge mcast_snooping 0",
        f"address add {prefixes[0]}1/24 dev {name}",
        f"address add {prefixes[1]}1/64 dev {name} nodad",
    ]
