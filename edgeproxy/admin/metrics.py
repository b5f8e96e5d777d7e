"""The metrics, read from the parts' plain counters at each scrape."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import get_args

from edgeproxy.admin import exposition
from edgeproxy.admin.exposition import Metric, Values, counter, gauge
from edgeproxy.admin.reports import State, Status
from edgeproxy.dataplane.service import Dataplane
from edgeproxy.dns.stats import DnsStats
from edgeproxy.runtime.histogram import BOUNDS, Histogram
from edgeproxy.site.status import Liveness, Path, SiteStatus


def collect(
    status: Status, degraded: list[tuple[str, State]], dataplane: Dataplane, dns: DnsStats | None
) -> Iterator[Metric]:
    yield from _agent(status, degraded)
    yield from _rules(dataplane)
    yield from _dns(dns, status) if dns else ()
    yield from _site(status.site) if status.site else ()
    yield from exposition.process_metrics()


def _agent(status: Status, degraded: list[tuple[str, State]]) -> Iterator[Metric]:
    source = status.source
    identity = (status.version, status.group or "", status.backend or "", source.platform)
    yield gauge("info", "Always 1.", {identity: 1}, "version", "group", "backend", "platform")
    yield gauge("ready", "Whether rules and names are being served.", status.ready)
    yield gauge("problems", "What is wrong now.", _count(each.reason for each in status.problems), "reason")
    yield gauge("source_connected", "Whether the source is being followed.", source.connected)
    age: float | Values = {} if source.age_seconds is None else source.age_seconds
    yield gauge("state_age_seconds", "Time since the cluster state was last known to be current.", age)
    yield gauge(
        "objects", "Objects held.", {(kind,): count for kind, count in status.objects.items()}, "kind"
    )
    by_state: Values = {(state,): count for state, count in status.services.items()}
    yield gauge("services", "Services, by how their scope is served.", by_state, "state")
    yield gauge(
        "service_degraded",
        "1 for a Service with an annotated scope that its first tier does not serve.",
        dict.fromkeys(degraded, 1),
        "name",
        "state",
    )


def _rules(dataplane: Dataplane) -> Iterator[Metric]:
    stats = dataplane.stats
    yield gauge("frontends", "Addresses and ports that are programmed.", dataplane.frontend_count)
    yield _histogram("sync_duration_seconds", "Time to write one batch of changes.", stats.sync_seconds)
    yield counter("sync_failures", "Writes that the kernel refused.", stats.failures)
    yield counter("refused_updates", "Updates that failed, and became rewrites.", dataplane.refused_updates)
    yield gauge("sync_pending_seconds", "How long the oldest change has waited.", dataplane.stuck_seconds())
    yield gauge("last_sync_timestamp_seconds", "When the kernel was last known to be right.", stats.last_sync)
    yield _histogram(
        "network_programming_duration_seconds",
        "Time from a change of endpoints in the cloud to the kernel.",
        stats.programming_seconds,
    )
    yield counter("drift_repairs", "Times that someone else changed the rules.", stats.drift_repairs)
    yield counter("conntrack_deleted_flows", "Stale UDP flows that were cleared.", dataplane.flows_deleted)


def _dns(stats: DnsStats, status: Status) -> Iterator[Metric]:
    in_kernel = status.dns_kernel.answers if status.dns_kernel else 0
    queries: Values = {("udp",): stats.udp_queries + in_kernel, ("tcp",): stats.tcp_queries}
    yield counter("dns_queries", "Queries.", queries, "protocol")
    yield counter("dns_kernel_answers", "UDP queries that the kernel answered.", in_kernel)
    yield counter("dns_malformed", "Packets that got FORMERR or no reply.", stats.malformed)
    yield counter("dns_failures", "SERVFAIL replies.", stats.failures)
    yield counter("dns_overloads", "Queries and connections turned away at a limit.", stats.overloads)
    yield counter("dns_forwarded", "Questions sent upstream.", stats.forwarded)
    yield counter("dns_upstream_failures", "Questions that no upstream answered.", stats.upstream_failures)
    yield counter("dns_stale_answers", "Replies from expired records.", stats.stale_answers)


def _site(site: SiteStatus) -> Iterator[Metric]:
    by_health = _count((peer.health for peer in site.peers), get_args(Liveness))
    yield gauge("peers", "Other nodes of the group.", by_health, "health")
    by_path = _count((peer.path for peer in site.peers if peer.health != "dead"), get_args(Path))
    yield gauge("peer_paths", "Peers that are not dead, by the path to them.", by_path, "path")
    yield counter("probes", "Probes sent to nodes and endpoints.", site.probes_sent)
    ports: Values = {("alive",): site.probed_ports - site.dead_ports, ("dead",): site.dead_ports}
    yield gauge("probed_ports", "TCP ports of endpoints.", ports, "health")
    yield gauge("unprobed_services", "Services past the bound on probes.", site.unprobed_services)
    yield gauge(
        "reprieved_endpoints", "In use, though the cluster calls them unready.", site.reprieved_endpoints
    )
    gateways: Values = {(each.address, each.state, each.holder): 1 for each in site.gateways}
    yield gauge("gateway", "1 for each gateway address of the group.", gateways, "address", "state", "holder")
    if site.wireguard:
        from edgeproxy.admin import wireguard

        yield from wireguard.metrics(site.wireguard)


def _count(words: Iterable[str], always: Iterable[str] = ()) -> Values:
    return {(word,): count for word, count in (dict.fromkeys(always, 0) | Counter(words)).items()}


def _histogram(name: str, description: str, histogram: Histogram) -> Metric:
    buckets = zip([*map(str, BOUNDS), "+Inf"], accumulate(histogram.counts), strict=True)
    samples: list[tuple[str, dict[str, str], float]] = [("_bucket", {"le": le}, n) for le, n in buckets]
    samples += ("_count", {}, sum(histogram.counts)), ("_sum", {}, histogram.total)
    return Metric(f"edgeproxy_{name}", "histogram", description, samples)
