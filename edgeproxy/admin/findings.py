"""Puts this node's findings into words, for `explain`."""

from collections.abc import Iterator
from typing import Any

from edgeproxy.admin.reports import FindingReport
from edgeproxy.cluster.records import Key
from edgeproxy.scope.findings import GONE, Fact, Findings, Listing
from edgeproxy.scope.view import ViewReader


def path_to(found: Findings, node: str) -> str | None:
    """None unless the node is another member of the group."""
    if (member := found.members.get(node)) is None:
        return None
    if member.value.relay:
        return f"relay:{member.value.relay}"
    return "tunnel" if found.hops and node in found.hops.value.by_node else "direct"


def bearing_on(view: ViewReader, service: Key, now: float) -> Iterator[FindingReport]:
    """The findings about a Service that differ from what the cluster says."""

    def report(subject: str, finding: str, fact: Fact[Any]) -> FindingReport:
        return FindingReport(subject, finding, fact.origin.value, now - fact.since)

    found = view.findings.latest
    endpoints = [each for owner in view.store.slices_of(service) for each in owner.endpoints]
    for node in sorted({each.node for each in endpoints} & found.members.keys()):
        member = found.members[node]
        if found.is_dead(node):
            yield report(f"Node {node}", "does not answer", member)
        elif member.value.relay:
            yield report(f"Node {node}", f"reached through {member.value.relay}", member)
    for each in endpoints:
        pod = found.pod_addresses.get((service[0], each.pod))
        if pod and each.node == view.store.node_name and each.address not in pod.value:
            yield report(f"Pod {each.pod}", f"is at {' and '.join(pod.value)}", pod)
    for node, fact in sorted(found.corrections.items()):
        listed = {Listing(service[0], each.pod, each.address) for each in endpoints if each.node == node}
        corrected = sorted(listed.intersection(fact.value.addresses))
        if corrected and fact.value.doubted:
            yield report(f"Node {node}", "may have rebooted, and has not said where its pods are", fact)
            continue
        for listing in corrected:
            address = fact.value.addresses[listing]
            finding = f"is gone from {listing.address}" if address == GONE else f"is at {address}"
            yield report(f"Pod {listing.pod} on {node}", finding, fact)
    if probes := found.probes.get(service):
        for (node, address), ports in sorted(probes.value.dead_ports.items()):
            numbers = ", ".join(map(str, sorted(ports)))
            yield report(f"{address} on {node or 'no node'}", f"TCP port {numbers} does not answer", probes)
        for each in endpoints:
            if not each.ready and (each.node, each.address) in probes.value.vouched:
                yield report(f"{each.address} on {each.node or 'no node'}", "answers, though unready", probes)
    if gateways := found.gateways.get(service):
        yield from (report(address, "served as a gateway address", gateways) for address in gateways.value)
