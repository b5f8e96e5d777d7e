"""Large Services, and many with affinity. kube-proxy takes part at a smaller size: it would need minutes."""

import itertools
import re
import signal
import time
from functools import partial
from ipaddress import IPv4Address

from edgeproxy.lab import objects
from edgeproxy.lab.lookups import DNS_ADDRESS
from edgeproxy.lab.waiting import wait_for
from perf import scale, usage, workload
from perf.bench import OURS, PEER, SIDES, Bench

_WITNESS = (
    0  # A small Service. Changes arrive in order, so once it has moved, an earlier one is in place too.
)
_LARGE = 60_000  # The number of the large Service, which gives it its name and address.
_SLICE_SIZE, _STICKY_ENDPOINTS = 100, 50


def sizes(quick):
    """For each case: the size for both sides, and the size for edgeproxy alone."""
    full = {"endpoints": (2000, 20_000), "ports": (500, 5000), "affinity": (40, 2000)}
    return {case: tuple(each // 10 if quick else each for each in both) for case, both in full.items()}


def _endpoints(number, first, count):
    """As the workload's, but any number of them."""
    (sample,) = workload.endpoint_slice(number, count=1)["endpoints"]
    return [
        sample
        | {
            "addresses": [str(IPv4Address("10.160.0.1") + index)],
            "nodeName": workload.HOLDERS[index % len(workload.HOLDERS)],
            "targetRef": sample["targetRef"] | {"name": f"svc-{number}-6d4b75cb6d-{index:05x}"},
        }
        for index in range(first, first + count)
    ]


def _large_service(endpoints, ports):
    listed = [{"name": f"p{each}", "protocol": "TCP", "port": 80 + each} for each in range(ports)]
    service = objects.service(f"svc-{_LARGE}", workload.cluster_ip(_LARGE), ports=listed)
    slices = [
        objects.endpoint_slice(
            f"svc-{_LARGE}",
            _endpoints(_LARGE, first, min(_SLICE_SIZE, endpoints)),
            name=f"large-{first:05}",
            slice_ports=[each | {"port": 8080} for each in listed],
        )
        for first in range(0, endpoints, _SLICE_SIZE)
    ]
    return service, *slices


def _sticky(count, number):
    service, endpoints = workload.service(number), workload.endpoint_slice(number)
    service["spec"]["sessionAffinity"] = "ClientIP"
    endpoints["endpoints"] = _endpoints(number, number * _STICKY_ENDPOINTS, count)
    return service, endpoints


def _until_idle(process):
    """After the rules, an agent still lists, writes its cache and sets up its probes."""

    def idle():
        before = usage.cpu_seconds(process)
        time.sleep(0.5)
        return usage.cpu_seconds(process) - before < 0.02

    wait_for(idle, "the process to be idle", 120)


def _changes(bench, side, owner):
    """Each step takes one pod out of the slice or puts it back, and waits until the kernel has that."""
    for skipped, farm in itertools.cycle(((1, "fresh"), (0, "usual"))):
        workload.replace(bench.api, owner | {"endpoints": owner["endpoints"][skipped:]})
        bench.time_a_change(side, _WITNESS, farm)
        time.sleep(1 if side == PEER else 0.3)  # kube-proxy's rate limit; the agent's cache and probes.
        yield


def _slowest_answer(bench, changes):
    queries = bench.lab.folder / "large.queries"
    queries.write_text(f"svc-{_WITNESS}.default.svc.cluster.local SRV\n")
    flags = ("-s", DNS_ADDRESS, "-d", queries, "-t", "2", "-l", "300", "-Q", "1000", "-v")
    asking = bench.clients[OURS].start("dnsperf", "stdbuf", "-oL", "dnsperf", *flags)
    wait_for(lambda: "> NOERROR" in asking.output(), "the first answer")
    next(changes), next(changes)
    asking.popen.send_signal(signal.SIGINT)
    asking.popen.wait()
    output = asking.output()
    asking.log.unlink()  # The next client has the same name, and would append to it.
    if "\n> T " in output or "[Timeout]" in output:
        return 2.0
    return max(map(float, re.findall(r"^> \w+ \S+ \w+ ([\d.]+)$", output, re.MULTILINE)))


def one_pod(bench, case, size, sides, backend="nftables", *flags):
    manifests = _large_service(size, 1) if case == "endpoints" else _large_service(3, size)
    workload.create(bench.api, manifests)
    for side in sides:
        bench.wipe(side)
        process = bench.start_proxy(side, backend, *flags)
        bench.until_served(side, _LARGE)
        _until_idle(process)
        changes = _changes(bench, side, manifests[len(manifests) // 2])
        for _ in range(2):
            before = usage.cpu_seconds(process)
            next(changes)
            bench.results.add(usage.cpu_seconds(process) - before, f"one-pod-{case}", backend, size, side)
        if sides == (OURS,):
            bench.results.add(_slowest_answer(bench, changes), f"one-pod-{case}-dns", backend, size, side)
        process.kill()
    bench.api.delete(*manifests)


def restart(bench, size, sides, endpoints=_STICKY_ENDPOINTS):
    """A restart has ended when a change that was made meanwhile is served."""
    scale.grow(bench, size + 1, partial(_sticky, endpoints))
    for side in sides:
        process, peak, seconds = bench.time_a_start(side)
        for kind in ("start", "restart"):
            _until_idle(process)
            peak.stop()
            process.stop()
            bench.results.add(seconds, f"affinity-{kind}", size, side)
            bench.results.add(peak.mib, f"affinity-{kind}-memory", size, side)
            if kind == "start":
                workload.replace(bench.api, workload.endpoint_slice(_WITNESS, "fresh"))
                began, process = time.monotonic(), bench.start_proxy(side)
                peak = usage.PeakMemory(process)
                seconds = bench.until_served(side, _WITNESS, "fresh", began)
        workload.replace(bench.api, workload.endpoint_slice(_WITNESS))


def measure(results, quick):
    bench, size = Bench(results, quick), sizes(quick)
    try:
        bench.grow(1)
        for case in ("endpoints", "ports"):
            for each, sides in zip(size[case], (SIDES, (OURS,)), strict=True):
                results.say(f"One pod, of a Service with {each} {case}")
                one_pod(bench, case, each, sides)
        for each, sides in zip(size["affinity"], (SIDES, (OURS,)), strict=True):
            restart(bench, each, sides)
        restart(
            bench, 5 * size["affinity"][1], (OURS,), endpoints=6
        )  # The largest cluster of docs/limits.md.
    finally:
        bench.close()


def rows(tables, quick):
    rules, resources, size, peer = tables["rules"], tables["resources"], sizes(quick), "kube-proxy nftables"
    for case, target in (("endpoints", 100), ("ports", 1000)):
        both, alone = size[case]
        what = "Processor time for one pod's change, in a Service of {:,} " + case
        rules.peer(what.format(both), "ms", f"one-pod-{case}/nftables/{both}", peer, faster=True)
        rules.alone(what.format(alone), "ms", f"one-pod-{case}/nftables/{alone}/{OURS}", target)
        rules.alone(
            "The slowest DNS answer meanwhile", "ms", f"one-pod-{case}-dns/nftables/{alone}/{OURS}", 50
        )
    both, alone = size["affinity"]
    what = "{}, {:,} affinity Services of 50 endpoints"
    rules.peer(what.format("Restart", both), "s", f"affinity-restart/{both}", peer, faster=True)
    for kind in ("start", "restart"):
        rules.alone(what.format(kind.title(), alone), "s", f"affinity-{kind}/{alone}/{OURS}", 5)
    resources.peer(
        what.format("Peak memory in a restart", both), "MiB", f"affinity-restart-memory/{both}", peer
    )
    memories = (f"affinity-{kind}-memory/{alone}/{OURS}" for kind in ("restart", "start"))
    resources.compare(
        what.format("Peak memory in a restart", alone), "MiB", *memories, "its first start", at_most=1
    )
    what = f"The same, with {5 * alone:,} of them and {74 * alone:,} endpoints"
    resources.alone(what, "MiB", f"affinity-restart-memory/{5 * alone}/{OURS}", 192)
