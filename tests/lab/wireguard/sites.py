"""Sites whose keys are in a folder of manifests, each with a pod behind a Service of its own."""

import os
import signal
import socket
import struct
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from edgeproxy.dataplane.model import WIREGUARD_LINK
from edgeproxy.lab.manifest_folder import ManifestFolder
from edgeproxy.lab.traffic import Flow
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.site.group import site_of
from tests.lab.wireguard.keys import keyed_node
from tests.lab.wireguard.world import World


class Sites(World):
    def __init__(self, lab, **settings):
        self.pods, self.services = {}, {}
        super().__init__(lab, ManifestFolder(lab.folder / "manifests"), **settings)

    def node(self, site, name, backend="nftables"):
        node = super().node(site, name, backend or "nftables")
        self.source.apply(keyed_node(node, site.name))
        self.pods[node] = node.pod(f"pod-{name}")
        return node

    def serve(self, *nodes):
        for node in nodes:
            self.services[node] = self.service(self.pods[node])

    def flow(self, client, server):
        return Flow(self.pods[client], self.services[server].ip4, 80)

    def answers(self, flow, server, seconds=10, size=1):
        """How long the answer took."""
        began = time.monotonic()
        assert flow.ask(seconds, size).server == self.pods[server].name
        return time.monotonic() - began

    def wait_for_path(self, client, server, flow, *expected, seconds=20):
        """Its kind and its reason, with traffic on the flow meanwhile."""

        def path():
            self.answers(flow, server, seconds)
            return (found := path_of(client, server)).path, found.reason

        wait_equal(path, expected, seconds)

    def wait_until_introduced(self, *nodes):
        for node in nodes or self.agents:
            wait_for(lambda: is_introduced(node), f"{node.name} to know its peers", 30, 0.1)  # noqa: B023


def wireguard_of(node):
    return site_of(node).wireguard


def is_introduced(node):
    peers = wireguard_of(node).peers
    return peers and all(peer.path != "none" for peer in peers)


def path_of(node, other):
    return next(peer for peer in wireguard_of(node).peers if peer.name == other.name)


def wireguard_go_of(node):
    """The id of the process that runs in this node's network namespace."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "comm").read_text() == "wireguard-go\n" and (process / "ns/net").samefile(
                node.path
            ):
                return int(process.name)
    return None


@contextmanager
def frozen(*agents):
    for agent in agents:
        os.kill(agent.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for agent in agents:
            os.kill(agent.pid, signal.SIGCONT)


@contextmanager
def captured(node):
    """Gives a list that, afterwards, has each packet that crossed the node's WireGuard link."""
    packets = []
    with node.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as tap:
        tap.bind((WIREGUARD_LINK, 3))
        yield packets
        with suppress(BlockingIOError):
            while True:
                packets.append(tap.recv(2048))


def is_forwarded(packet):
    return struct.unpack_from("B3xB", packet, 12) == (249, 249)
