"""DNS from the kernel, beside CoreDNS and Unbound.

The kernel's work for an answer is charged to the client, so every side's figure has the client's CPU in it.
"""

import socket

from edgeproxy.lab.lookups import DNS_ADDRESS
from edgeproxy.lab.network import CLOUD_ADDRESS
from edgeproxy.lab.waiting import wait_for
from perf import queries, usage, workload
from perf.bench import OURS, PEER

_AT_ONCE = {"pairs": 2, "load": 64}
_TURNS, _TURN_SECONDS = 3, 0.3  # In each round.
_FLOOD_TURNS, _FLOOD_PACKETS, _DISCARD_PORT = 60, 5000, 9  # Single turns differ by more than the target.

# The cluster's names are local data, which is Unbound's fastest path.
_UNBOUND = f"""forward-zone:
    name: "."
    forward-addr: {CLOUD_ADDRESS}
server:
    interface: {DNS_ADDRESS}
    access-control: 0.0.0.0/0 allow
    module-config: "iterator"
    do-daemonize: no
    use-syslog: no
    chroot: ""
    username: ""
    pidfile: ""
    local-zone: "cluster.local." static
    local-data: "cluster.local. 30 SOA ns.dns.cluster.local. hostmaster.cluster.local. 1 7200 1800 86400 30"
"""


def _start_unbound(bench):
    records = (
        f'    local-data: "svc-{each}.default.svc.cluster.local. 30 A {workload.cluster_ip(each)}"\n'
        for each in range(bench.size)
    )
    (path := bench.lab.folder / "unbound.conf").write_text(_UNBOUND + "".join(records))
    unbound = bench.nodes[PEER].start("unbound", "unbound", "-d", "-c", path)
    bench.until_resolving(PEER)
    return unbound


def _ask(bench, client, server, label, asks):
    for _ in range(2):  # The kernel gets an outside name at its second query.
        client.run(*asks, "2", "0")
    for _ in range(_TURNS):
        for manner, at_once in _AT_ONCE.items():
            before = usage.cpu_seconds(server)
            count, cpu, wait = map(float, client.run(*asks, str(at_once), str(_TURN_SECONDS)).split())
            bench.results.add((cpu + usage.cpu_seconds(server) - before) / count, f"kernel-{manner}", label)
            if manner == "pairs":
                bench.results.add(wait, "kernel-wait", label)


def _other_traffic(bench):
    """The worst case: the smallest packets, to a pod on the same bridge. The agent must be dead by now."""
    node, flood = bench.nodes[OURS], bench.compile("flood")
    senders, sink = {"filtered": bench.clients[OURS], "plain": node.pod("plain", 3)}, node.pod("sink", 4)
    with sink.socket(socket.AF_INET, socket.SOCK_DGRAM) as unread:
        unread.bind(("", _DISCARD_PORT))
        for turn in range(bench.rounds * _FLOOD_TURNS):
            for label in sorted(senders, reverse=turn % 2):
                rate = senders[label].run(flood, sink.ip4, str(_DISCARD_PORT), str(_FLOOD_PACKETS))
                bench.results[f"kernel-bystander/{label}"].append(float(rate))


def measure(bench):
    asks = (bench.compile("asks"), DNS_ADDRESS, queries.as_a_pod_asks(bench))
    agent, client = bench.running_agent(), bench.clients[OURS]
    filters = ("tc", "filter", "show", "dev", client.port, "ingress")
    wait_for(lambda: "edgeproxy" in client.node.run(*filters), "the kernel's DNS program, which needs root")
    bench.wipe(PEER)
    for _ in range(bench.rounds):
        _ask(bench, client, agent, OURS, asks)
        for label, start in (("coredns", bench.start_coredns), ("unbound", lambda: _start_unbound(bench))):
            server = start()
            _ask(bench, bench.clients[PEER], server, label, asks)
            server.kill()
    agent.kill()
    _other_traffic(bench)


def rows(table):
    def against(what, name, peer, times=None):
        ours, theirs = f"kernel-{name}/{OURS}", f"kernel-{name}/{peer.lower()}"
        table.compare(what, "µs", ours, theirs, peer, times=times, faster=True)

    against("In pairs: CPU for each query", "pairs", "CoreDNS", times=10)
    against("The same", "pairs", "Unbound", times=3)
    against("64 at a time: CPU for each query", "load", "CoreDNS", times=10)
    against("The same", "load", "Unbound")
    against("The wait for a pair", "wait", "CoreDNS", times=8)
    against("The same", "wait", "Unbound")
    sides = ("kernel-bystander/filtered", "kernel-bystander/plain")
    table.compare("Other packets, per CPU second", "k/s", *sides, "with no filter", times=0.98, paired=True)
