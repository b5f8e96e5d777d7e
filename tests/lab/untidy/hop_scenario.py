"""Three nodes, one on each back end, whose pods all have the same address and reach one another by hops."""

import socket
from itertools import product

from edgeproxy.lab import objects
from edgeproxy.lab.traffic import Flow
from edgeproxy.lab.waiting import wait_equal
from tests.lab.site.group import BACKENDS, Group

STRICT = {"net.ipv4.conf.all.rp_filter": 1, "net.ipv4.conf.default.rp_filter": 1}


class Ring(Group):
    """Each node's Service has only the next node's pod, so a packet that misses its hop finds another."""

    def __init__(self, lab, *flags):
        super().__init__(lab, "shop", "a b c", *flags, routed=False)
        self.till = self.site.outsider("till")
        self.pods = [node.pod(f"pod-{node.name}") for node in self.nodes]
        self.servers = self.pods[1:] + self.pods[:1]
        self.services = [
            self.service(server, type="NodePort", ports=objects.ports(80, nodePort=30080 + index))
            for index, server in enumerate(self.servers)
        ]
        for node, backend in zip(self.nodes, BACKENDS, strict=True):
            node.backend = backend
            node.sysctl(STRICT)

    def ways(self):
        """Each as (client, address, port, protocol), with the name of the right server."""
        for index, (pod, service, server) in enumerate(
            zip(self.pods, self.services, self.servers, strict=True)
        ):
            for (family, cluster_ip), protocol in product(
                ((4, service.ip4), (6, service.ip6)), ("tcp", "udp")
            ):
                yield (pod, cluster_ip, 80, protocol), server.name
                yield (pod.node, cluster_ip, 80, protocol), server.name
                yield (self.till, pod.node.address(family), 30080 + index, protocol), server.name

    def wait_until_hops_work(self):
        """For a flow's later packets too, and with no answer from a wrong pod meanwhile."""
        for way, server in self.ways():

            def converse(way=way, server=server):
                with Flow(*way) as flow:
                    answers = [flow.ask(0.3).server]
                    answers += [flow.ask(0.3).server for _ in range(2) if answers == [server]]
                assert {name for name in answers if name.startswith("pod")} <= {server}, (
                    way[0].name,
                    *way[1:],
                )
                return way[0].name, *way[1:], answers

            wait_equal(converse, (way[0].name, *way[1:], [server] * 3), 15)


def ask_plain_udp_server(client, address, host, port):
    """Whether the client hears from a server that leaves its reply's source to the kernel, as most do."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with host.socket(family, socket.SOCK_DGRAM) as server, client.socket(family, socket.SOCK_DGRAM) as sock:
        server.bind(("", port))
        for each in (server, sock):
            each.settimeout(0.5)
        try:
            sock.connect((address, port))
            sock.send(b"?")
            server.sendto(b"!", server.recvfrom(1)[1])
            return sock.recv(1) == b"!"
        except OSError:
            return False
