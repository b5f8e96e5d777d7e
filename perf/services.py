"""Starting, following a change, and the memory that they take."""

import http.client
import time

from perf import queries, usage, workload
from perf.bench import OURS, PEER, SIDES
from tests.lab.restarts import supervised

_KUBE_PROXY_MIN_SYNC_SECONDS = 1
_PROXY_METRICS, _COREDNS_METRICS = 10249, 9153
_FLOODED_UP_TO = 100  # Services. What the caches add does not depend on their number.


def start_and_change(bench, backend):
    """It leaves each side's rules in its kernel."""
    add, where = bench.results.add, (backend, bench.size)
    for _ in range(bench.rounds):
        for side in SIDES:
            process, peak, seconds = bench.time_a_start(side, backend, program=supervised.PROGRAM)
            add(seconds, "start", *where, side)
            for farm in ("fresh", "usual") * (1 if side == PEER and bench.size > 1000 else 2):
                # Each change comes alone, so that no rate limit holds it back.
                time.sleep(_KUBE_PROXY_MIN_SYNC_SECONDS if side == PEER else 0.3)
                bench.settle()
                add(bench.time_a_change(side, 0, farm), "change", *where, side)
            if backend == "nftables":
                _memory_in_use(bench, side, peak)
            peak.stop()
            process.kill()


def _memory_in_use(bench, side, proxy_peak):
    """Under queries, and then scraped. The peers are two programs, whose peaks are summed."""
    peaks, ports = [proxy_peak], [_PROXY_METRICS]
    if side == PEER:
        coredns = bench.start_coredns()
        peaks.append(usage.PeakMemory(coredns))
        ports.append(_COREDNS_METRICS)
    bench.until_resolving(side)
    for label, ask in (("memory", queries.load), ("flooded-memory", queries.flood)):
        if ask is queries.load or bench.size <= _FLOODED_UP_TO:
            ask(bench, side)
            for port in ports:
                _scrape(bench.nodes[side], port)
            bench.results.add(sum(each.mib for each in peaks), label, bench.size, side)
            bench.results.add(sum(each.own_mib for each in peaks), f"own-{label}", bench.size, side)
    if side == PEER:
        peaks[-1].stop()
        coredns.kill()
        bench.nodes[PEER].nft("delete table ip local-dns")


def _scrape(node, port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    with node.entered():
        connection.connect()
    connection.request("GET", "/metrics")
    if b"process_resident_memory_bytes" not in connection.getresponse().read():
        raise RuntimeError(f"no metrics on port {port} of {node.name}")
    connection.close()


def start_alone(bench, label):
    for _ in range(bench.rounds):
        process, peak, seconds = bench.time_a_start(OURS, program=supervised.PROGRAM)
        bench.until_resolving(OURS)
        queries.load(bench, OURS)
        _scrape(bench.nodes[OURS], _PROXY_METRICS)
        bench.settle()
        bench.results.add(seconds, f"{label}-start", bench.size, OURS)
        bench.results.add(peak.mib, f"{label}-memory", bench.size, OURS)
        peak.stop()
        process.kill()


def scoping(bench):
    """The same cluster, with one endpoint in ten in the node's group."""
    bench.group_holders(1)
    start_alone(bench, "scoped")
    bench.group_holders(len(workload.HOLDERS))
