"""A cloud with rendezvous, and sites behind NAT. Each site is a group, and so is the cloud."""

from edgeproxy.lab import objects
from edgeproxy.lab.nat import NatSite, public_site
from edgeproxy.lab.network import CLUSTER_CIDRS
from tests.lab.site.group import BACKENDS, Service, start_confined, wait_until_ready

PORT = 4795


class World:
    """`source` is a ControlPlane or a ManifestFolder. Agents are told of the rendezvous at their `family`.

    Unless `routed`, every node has the same pod addresses. The nodes take turns at the back ends.
    """

    def __init__(self, lab, source, rendezvous="cloud", family=4, mode="between-groups", routed=False):
        self.lab, self.source, self.routed = lab, source, routed
        self.agents, self.backends = {}, {}
        self.public = public_site(lab, "cloud")
        self.rendezvous = [self.node(self.public, name) for name in rendezvous.split()]
        self.cloud = self.rendezvous[0]
        self.flags = ["--wireguard", mode]
        self.flags += ["--cluster-cidr", ",".join(CLUSTER_CIDRS)] if routed else ["--pod-network", "unrouted"]
        for node in self.rendezvous:
            host = f"[{node.ip6}]" if family == 6 else node.ip4
            self.flags += ["--rendezvous", f"{node.name}={host}:{PORT}"]

    def node(self, site, name, backend=None):
        node = site.node(name, self.routed)
        self.backends[node] = backend or BACKENDS[len(self.backends) % len(BACKENDS)]
        self.source.apply(objects.node(node, site.name))
        return node

    def behind_nat(self, name, backend=None, **nat):
        """A node in a new NatSite of its name. `node(that.site, ...)` adds another."""
        return self.node(NatSite(self.lab, name, **nat), name, backend)

    def start(self, *nodes, flags=(), env=None):
        """Start these nodes' agents, or all. A node's second agent takes over from its first."""
        nodes = nodes or tuple(self.backends)
        for node in nodes:
            every_flag = (*self.source.agent_flags, *self.flags, *flags)
            self.agents[node] = start_confined(node, self.backends[node], *every_flag, env=env)
        wait_until_ready(*(self.agents[node] for node in nodes))

    def service(self, *pods, **settings):
        return Service(self.source, pods, headless=False, **settings)
