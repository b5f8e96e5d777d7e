"""Whole SCTP associations, through Services."""

import socket
import threading
from contextlib import ExitStack, closing, suppress
from itertools import product

import pytest

from edgeproxy.lab import objects
from edgeproxy.lab.manifest_folder import ManifestFolder
from edgeproxy.lab.network import Lab
from edgeproxy.lab.traffic import REFUSED, Flow
from edgeproxy.lab.waiting import wait_equal
from tests.lab.services.scenarios import ETP, EVERY
from tests.lab.services.world import BACKENDS, PATIENT, World
from tests.lab.site.group import Group

SCTP, PORT = {"name": "sctp", "protocol": "SCTP"}, 9999
RECEIVE_ERRORS = {4: (socket.IPPROTO_IP, 11), 6: (socket.IPPROTO_IPV6, 25)}  # IP_RECVERR, IPV6_RECVERR


class Association(Flow):
    def __init__(self, host, address, port):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self.socket = host.socket(family, socket.SOCK_STREAM, socket.IPPROTO_SCTP)
        # NAT cannot follow an association that lists further addresses, so a client must have only one.
        self.socket.bind((host.address(6 if ":" in address else 4), 0))
        self._unconnected = (address, port)


class Server:
    """Answers each line with the pod's name and the client's address, on one address of each family."""

    def __init__(self, pod):
        self.name, self.listeners = pod.name, []
        for family, address in ((socket.AF_INET, pod.ip4), (socket.AF_INET6, pod.ip6)):
            self.listeners.append(listener := pod.socket(family, socket.SOCK_STREAM, socket.IPPROTO_SCTP))
            listener.bind((address, PORT))
            listener.listen()
            listener.settimeout(1)  # Closing it does not end an accept that is under way.
            threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def _accept(self, listener):
        while listener.fileno() >= 0:
            with suppress(OSError):
                threading.Thread(target=self._answer, args=listener.accept(), daemon=True).start()

    def _answer(self, connection, client):
        with suppress(OSError), connection, connection.makefile("rb") as lines:
            for _ in lines:
                connection.send(f"{self.name} {client[0]}\n".encode())

    def close(self):
        for listener in self.listeners:
            listener.close()


def ask(host, vip, size=1):
    with Association(host, *vip) as association:
        return association.ask(PATIENT, size)


def slices(name, pods):
    return [
        objects.endpoint_slice(name, pods, family, slice_ports=[SCTP | {"port": PORT}]) for family in (4, 6)
    ]


def sctp_service(world, pods, **spec):
    service = world.service("", **spec)
    service.change(ports=[SCTP | {"port": 80, "nodePort": service.node_port}])
    world.source.apply(*slices(service.name, [world.hosts[name] for name in pods.split()]))
    return service


@pytest.fixture(scope="module", params=BACKENDS)
def world(request):
    with Lab() as lab, ExitStack() as stack:
        made = World(lab, ManifestFolder(lab.folder / "manifests"))
        for name in ("local1", "remote1", "remote2"):
            stack.enter_context(closing(Server(made.hosts[name])))
        made.remote, made.empty = sctp_service(made, "remote1"), sctp_service(made, "")
        made.local = sctp_service(made, "local1 remote1", **ETP)
        made.sticky = sctp_service(made, "local1 remote1 remote2", sessionAffinity="ClientIP")
        made.moving = sctp_service(made, "remote1")
        made.start(request.param)
        yield made


def test_every_client_reaches_every_kind_of_address(world):
    for client, kind, family in product(("pod", "node", "outsider"), EVERY.split(), (4, 6)):
        # To its own address, the node sizes its packets for the loopback link, and SCTP has no MSS to clamp.
        size = 1 if client == kind == "node" else 20_000
        reply = ask(world.hosts[client], world.remote.vip(kind, family), size)
        assert reply.server == "remote1", (client, kind, family)


@pytest.mark.parametrize("family", [4, 6])
def test_the_source_is_kept_or_masked_as_for_tcp(world, family):
    pod, node, outsider = (each.address(family) for each in (world.pod, world.node, world.outsider))
    assert ask(world.pod, world.remote.vip("cluster", family)) == ("remote1", pod)
    assert ask(world.outsider, world.remote.vip("node", family)) == ("remote1", node)
    assert ask(world.outsider, world.local.vip("node", family)) == ("local1", outsider)


def test_associations_spread_unless_there_is_affinity(world):
    assert {ask(world.pod, world.local.vip("cluster")).server for _ in range(24)} == {"local1", "remote1"}
    (only,) = {ask(world.pod, world.sticky.vip("cluster")).server for _ in range(12)}
    assert only in ("local1", "remote1", "remote2")


@pytest.mark.parametrize("family", [4, 6])
def test_no_endpoint_means_a_refusal(world, family):
    """SCTP takes an ICMP port-unreachable for a passing error, and reports it only to a socket that asks."""
    with Association(world.pod, *world.empty.vip("cluster", family)) as association:
        association.socket.setsockopt(*RECEIVE_ERRORS[family], 1)
        assert association.ask(2 * PATIENT).server == REFUSED


def test_an_association_outlives_its_endpoint(world):
    vip = world.moving.vip("cluster")
    with Association(world.pod, *vip) as held:
        assert held.ask(PATIENT).server == "remote1"
        world.source.apply(*slices(world.moving.name, [world.hosts["remote2"]]))
        wait_equal(lambda: ask(world.pod, vip).server, "remote2")
        assert held.ask(PATIENT).server == "remote1"


def test_an_association_takes_a_hop(lab):
    group = Group(lab, "shop", "a b", routed=False)
    pods = [node.pod(f"pod-{node.name}") for node in group.nodes]
    services = [group.service(ports=[SCTP | {"port": 80}]) for _ in pods]
    with ExitStack() as stack:
        for service, pod in zip(services, pods, strict=True):
            stack.enter_context(closing(Server(pod)))
            group.source.apply(*slices(service.name, [pod]))
        group.start()
        group.wait_until_acquainted()
        for size in (1, 20_000):  # The second is more than the tunnel takes in one packet.
            ways = zip(reversed(pods), services, strict=True)
            answers = [ask(client, (service.ip4, 80), size).server for client, service in ways]
            assert answers == ["pod-a", "pod-b"], size
