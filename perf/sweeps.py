"""Clearing stale UDP flows on a node that tracks very many."""

import signal
import threading
import time
from pathlib import Path

from edgeproxy.lab import objects
from edgeproxy.lab.lookups import lookup
from edgeproxy.lab.traffic import Flow
from edgeproxy.lab.waiting import wait_for
from perf import usage, workload
from perf.bench import OURS, PEER, SIDES
from tests.lab.services.flows import MANY, start_flows, tracked

_ADDRESS, _PORT = "10.96.7.1", 5000
_FARMS = {"usual": "10.128.0.1", "fresh": "10.192.0.1"}
_KUBE_PROXY_MIN_SYNC_SECONDS = 1.1


def _slice(farm):
    endpoint = {"addresses": [_FARMS[farm]], "nodeName": workload.HOLDERS[0]}
    return objects.endpoint_slice("udp", [endpoint], slice_ports=objects.ports(8080)[1:])


def measure(bench):
    service = objects.service("udp", _ADDRESS, ports=objects.ports(_PORT)[1:])
    bench.api.apply(service)
    for _ in range(min(bench.rounds, 2)):
        for side in SIDES:
            bench.api.apply(_slice("usual"))
            node = bench.wipe(side)
            process = bench.start_proxy(side)
            bench.until_served(side, bench.size - 1)
            node.sysctl({"net.netfilter.nf_conntrack_udp_timeout": 600})
            _one_among_many(bench, side, process)
            _all_stale(bench, side)
            if side == OURS:
                _upgrade(bench)
            for each in node.processes:
                each.kill()
    bench.api.delete(service, _slice("usual"))


def _one_among_many(bench, side, process):
    """A TCP Service comes, and then a UDP Service's endpoint changes."""
    client, tcp = bench.clients[side], objects.service("tcp", "10.96.7.2", ports=objects.ports(_PORT)[:1])
    with Flow(client, _ADDRESS, _PORT, "udp") as flow:
        wait_for(lambda: flow.ask(0.05).server == "usual", "the flow")
        start_flows(client, "192.0.2.1", _PORT)
        bench.settle()
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # The kernel forgets the peak of its start.
        before, peak = usage.resident_mib(process), usage.PeakMemory(process)
        bench.api.apply(tcp)
        time.sleep(_KUBE_PROXY_MIN_SYNC_SECONDS if side == PEER else 0.02)
        began = time.monotonic()
        workload.replace(bench.api, _slice("fresh"))
        wait_for(lambda: flow.ask(0.01).server == "fresh", "the flow to move", 120, every=0.005)
        bench.results.add(time.monotonic() - began, "sweep-one", side)
        peak.stop()
        bench.results.add(peak.mib - before, "sweep-growth", side)
    bench.api.delete(tcp)


def _make_stale(bench, side, farm):
    """Return when the endpoint changed."""
    bench.nodes[side].run("conntrack", "-F")
    start_flows(bench.clients[side], _ADDRESS, _PORT)
    time.sleep(_KUBE_PROXY_MIN_SYNC_SECONDS)
    began = time.monotonic()
    workload.replace(bench.api, _slice(farm))
    return began


def _until_swept(node):
    wait_for(lambda: tracked(node) < MANY / 100, "the sweep to end", 120)


def _all_stale(bench, side):
    began = _make_stale(bench, side, "usual")
    _until_swept(bench.nodes[side])
    bench.results.add(time.monotonic() - began, "sweep-all", side)


def _upgrade(bench):
    """The new agent is held back until the sweep has begun. A lost query counts as its timeout, of 5 s."""
    node, waits, done = bench.nodes[OURS], [], threading.Event()

    def query():
        while not done.wait(0.002):
            began = time.monotonic()
            answered = lookup(bench.clients[OURS], "udp") == _ADDRESS
            waits.append(time.monotonic() - began if answered else 5)

    new = bench.start_proxy(OURS)
    wait_for(lambda: "back end:" in new.output(), "the new agent", every=0.001)
    new.popen.send_signal(signal.SIGSTOP)
    _make_stale(bench, OURS, "fresh")
    asking = threading.Thread(target=query)
    asking.start()
    try:
        wait_for(lambda: tracked(node) < MANY, "the sweep to begin", every=0.001)
        new.popen.send_signal(signal.SIGCONT)
        wait_for(lambda: "took over" in new.output(), "the handover", every=0.005)
        bench.results.add(tracked(node), "sweep-left", OURS)
        _until_swept(node)
        wait_for(lambda: "ready:" in new.output(), "the new agent to be ready")
    finally:
        done.set()
        asking.join()
    bench.results.add(max(waits), "sweep-upgrade", OURS)
