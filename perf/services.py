"""Starting, following a change, and the memory that they take."""

import time

from perf import usage, workload
from perf.bench import OURS, PEER, SIDES

_KUBE_PROXY_MIN_SYNC_SECONDS = 1


def start_and_change(bench, backend):
    """It leaves each side's rules in its kernel."""
    add, where = bench.results.add, (backend, bench.size)
    for _ in range(bench.rounds):
        for side in SIDES:
            process, peak, seconds = bench.time_a_start(side, backend)
            add(seconds, "start", *where, side)
            for farm in ("fresh", "usual") * (1 if side == PEER and bench.size > 1000 else 2):
                # Each change comes alone, so that no rate limit holds it back.
                time.sleep(_KUBE_PROXY_MIN_SYNC_SECONDS if side == PEER else 0.3)
                bench.settle()
                add(bench.time_a_change(side, 0, farm), "change", *where, side)
            if side == OURS:
                bench.until_resolving(side)
            peak.stop()
            process.kill()
            if backend == "nftables":
                dns_mib = _coredns_mib(bench) if side == PEER else 0
                add(peak.mib + dns_mib, "memory", bench.size, side)
                add(peak.own_mib + dns_mib, "own-memory", bench.size, side)


def _coredns_mib(bench):
    coredns = bench.start_coredns()
    peak = usage.PeakMemory(coredns)
    bench.settle()
    peak.stop()
    coredns.kill()
    bench.nodes[PEER].nft("delete table ip local-dns")
    return peak.mib


def start_alone(bench, label):
    for _ in range(bench.rounds):
        process, peak, seconds = bench.time_a_start(OURS)
        bench.until_resolving(OURS)
        bench.settle()
        peak.stop()
        process.kill()
        bench.results.add(seconds, f"{label}-start", bench.size, OURS)
        bench.results.add(peak.mib, f"{label}-memory", bench.size, OURS)


def scoping(bench):
    """The same cluster, with one endpoint in ten in the node's group."""
    bench.group_holders(1)
    start_alone(bench, "scoped")
    bench.group_holders(len(workload.HOLDERS))
