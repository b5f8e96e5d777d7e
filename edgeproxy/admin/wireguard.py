"""WireGuard's paths, for `explain` and the metrics. It is imported only when the feature is on."""

from collections import Counter
from collections.abc import Container, Iterator

from msgspec import structs

from edgeproxy.admin.exposition import Metric, Values, counter, gauge
from edgeproxy.admin.reports import Explanation
from edgeproxy.site.status import WireGuardStatus

MAX_NAMED_PEERS = 100  # In the metrics. A rendezvous has every node as a peer.

_WORST_FIRST = ("none", "relayed", "direct")


def with_paths(report: Explanation, status: WireGuardStatus, encrypted: Container[str]) -> Explanation:
    """`encrypted` names the nodes whose hop is WireGuard's. A peer that only calls this node has none."""
    nodes = {each.node for each in report.endpoints}
    peers = {
        each.name: each
        for each in status.peers
        if each.name in nodes and (each.name in encrypted or each.path == "none")
    }
    endpoints = [
        structs.replace(each, path=f"wireguard:{peers[each.node].path}") if each.node in peers else each
        for each in report.endpoints
    ]
    # A peer with no path depends on all of the rendezvous.
    stranded = any(each.path == "none" for each in peers.values())
    used = {*peers, *(each.rendezvous for each in peers.values())}
    rendezvous = tuple(each for each in status.rendezvous if stranded or each.name in used)
    return structs.replace(
        report, endpoints=endpoints, far_peers=tuple(peers.values()), rendezvous=rendezvous
    )


def metrics(status: WireGuardStatus) -> Iterator[Metric]:
    device: Values = {(status.device or "none",): 1}
    yield gauge("wireguard_device", "1 for the kind of device in use.", device, "kind")
    rendezvous: Values = {
        (each.name, each.path, "udp-blocked" if each.udp_blocked and not each.fault else each.fault): 1
        for each in status.rendezvous
    }
    yield gauge("wireguard_rendezvous", "1 for each rendezvous.", rendezvous, "name", "path", "reason")
    counts = Counter(each.path for each in status.peers)
    by_path: Values = {(path,): count for path, count in (dict.fromkeys(_WORST_FIRST, 0) | counts).items()}
    yield gauge("wireguard_peers", "Nodes that are reached through WireGuard, by path.", by_path, "path")
    named = sorted(status.peers, key=lambda each: (_WORST_FIRST.index(each.path), not each.in_use, each.name))
    peers: Values = {(p.name, p.path, p.rendezvous, p.reason): 1 for p in named[:MAX_NAMED_PEERS]}
    yield gauge("wireguard_peer", "1 for each such node.", peers, "name", "path", "rendezvous", "reason")
    if server := status.tls_server:
        connections: Values = {("node",): server.nodes, ("stranger",): server.strangers}
        yield gauge("wireguard_tls_connections", "Open at this rendezvous's TCP port.", connections, "kind")
        yield counter("wireguard_tls_turned_away", "Connections that ended as strangers.", server.turned_away)
