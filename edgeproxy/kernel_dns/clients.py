"""Whom the program serves. No I/O."""

from collections.abc import Iterable
from typing import NamedTuple

from edgeproxy.dataplane.pod_path.entrances import Entrance
from edgeproxy.host.facts import HostFacts


class Client(NamedTuple):
    """The queries that arrive on one pod's link for one DNS address."""

    link: int
    dns_address: str
    gateway: bytes  # The MAC address that they are sent to. Other frames are only passing through a bridge.
    mtu: int


def clients_of(facts: HostFacts, open_paths: Iterable[tuple[Entrance, str]]) -> set[Client]:
    """Only those for whom a check has shown that Python answers too.

    On a bridge the program sits on each port, which spares a query the way through the bridge.
    """
    by_index = {link.index: link for link in facts.links}
    clients = set()
    for entrance, address in open_paths:
        if (gateway := by_index.get(entrance.link_index)) is None or gateway.master:
            continue
        ports = (each for each in facts.links if each.master == gateway.index)
        for link in ports if gateway.kind == "bridge" else [gateway]:
            # A reply is put straight into the namespace of the veth's other end.
            if link.kind == "veth" and link.peer_is_elsewhere:
                clients.add(Client(link.index, address, gateway.mac, min(link.mtu, gateway.mtu)))
    return clients
