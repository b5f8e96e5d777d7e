"""A cloud and two shops, one node on each back end, and what tests of Services between them share.

Both shops are behind NATs with random ports, and have the same LAN and node address. Every node's pod has
the same address too, so a packet that misses its hop finds another server.
"""

import json
import os
import socket
import threading
from contextlib import suppress
from itertools import permutations, product

from edgeproxy.lab import objects
from edgeproxy.lab.network import POD_PORT
from edgeproxy.lab.pace import scaled_for_reply
from edgeproxy.lab.traffic import Flow
from edgeproxy.lab.waiting import wait_equal
from tests.lab.untidy.hop_scenario import STRICT
from tests.lab.wireguard.world import PORT

BULK_PORT = 9090
_IN_CLEAR = f"{{ {POD_PORT}, {BULK_PORT}, 4792, 4793 }}"


class Shops:
    def __init__(self, world):
        self.world, self.lab, self.cloud = world, world.lab, world.cloud
        self.a, self.b = (world.behind_nat(name, random_ports=True) for name in "ab")
        self.nodes = [self.cloud, self.a, self.b]
        self.pods = {node: node.pod(f"pod-{node.name}") for node in self.nodes}
        self.services = {node: world.service(pod) for node, pod in self.pods.items()}
        for node in self.nodes:
            node.backend = world.backends[node]
            node.sysctl(STRICT)
            watch_for_plaintext(node.site)

    def ways(self, *nodes):
        """Each as (client, address, port, protocol), with the name of the right server."""
        for here, there in permutations(nodes or self.nodes, 2):
            service = self.services[there]
            for client, address, protocol in product(
                (self.pods[here], here), (service.ip4, service.ip6), ("tcp", "udp")
            ):
                yield (client, address, 80, protocol), self.pods[there].name

    def wait_until_served(self, *nodes, seconds=30):
        for way, server in self.ways(*nodes):
            converses(way, server, seconds)

    def plaintext(self):
        return {node.name: count for node in self.nodes if (count := plaintext_at(node.site))}


def converses(way, server, seconds=30):
    """For a flow's later packets too, and with no answer from a wrong pod meanwhile."""

    def converse():
        with Flow(*way) as flow:
            replies = [flow.ask(0.3)]
            replies += [flow.ask(0.3) for _ in range(2) if replies[0].client]
        assert {each.server for each in replies if each.client} <= {server}, (way[0].name, *way[1:])
        return way[0].name, *way[1:], [each.server for each in replies]

    wait_equal(converse, (way[0].name, *way[1:], [server] * 3), seconds)


def watch_for_plaintext(site):
    """The LAN's switch counts the packets of Services and of bare VXLAN."""
    counting = f"meta l4proto {{ tcp, udp }} th sport != {PORT} th dport != {PORT}"
    rules = "".join(f"{counting} th {end} {_IN_CLEAR} counter;" for end in ("sport", "dport"))
    site.router.nft(
        f"table bridge clear {{ chain seen {{ type filter hook prerouting priority 0; {rules} }}; }}"
    )


def plaintext_at(site):
    listed = json.loads(site.router.run("nft", "-j", "list", "table", "bridge", "clear"))["nftables"]
    return sum(each["rule"]["expr"][-1]["counter"]["packets"] for each in listed if "rule" in each)


def on_host(world, node, port):
    """A Service whose endpoint is on the node's own network."""
    service = world.service(ports=objects.ports(port))
    for family in (4, 6):
        endpoint = {"addresses": [node.address(family)], "nodeName": node.name}
        world.source.apply(
            objects.endpoint_slice(service.name, [endpoint], family, slice_ports=objects.ports(port))
        )
    return service


def bulk_service(world, pod):
    service = world.service()
    for family in (4, 6):
        world.source.apply(
            objects.endpoint_slice(service.name, [pod], family, slice_ports=objects.ports(BULK_PORT))
        )
    return service


def echoes(client, address, server, size=200_000, seconds=10):
    """Send that much through a `bulk_service` and back. Return the segment size, or 0 if any is lost."""
    data, family = os.urandom(size), socket.AF_INET6 if ":" in address else socket.AF_INET

    def receive(sock):
        return sock.makefile("rb").read(size)

    def echo():
        with suppress(OSError), listener.accept()[0] as connection:
            connection.settimeout(scaled_for_reply(seconds))
            connection.sendall(receive(connection))

    with (
        server.socket(family, socket.SOCK_STREAM) as listener,
        client.socket(family, socket.SOCK_STREAM) as sock,
    ):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("", BULK_PORT))
        listener.listen()
        for each in (listener, sock):
            each.settimeout(scaled_for_reply(seconds))
        thread = threading.Thread(target=echo)
        thread.start()
        try:
            sock.connect((address, 80))
            sock.sendall(data)
            return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) if receive(sock) == data else 0
        except OSError:
            return 0
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()
