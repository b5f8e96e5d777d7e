"""What the rules cost a packet."""

import json

from edgeproxy.lab import objects
from edgeproxy.lab.manifest_folder import ManifestFolder
from edgeproxy.lab.network import Lab
from edgeproxy.lab.traffic import ask
from edgeproxy.lab.waiting import wait_for
from perf import workload
from perf.bench import OURS, SIDES

_CONNECTS_PORT, IPERF_PORT = 8081, 5201
_TURNS = 10  # In each round. Single samples differ by a tenth or more.
CONNECTS_SERVICE, IPERF_SERVICE = 60_000, 60_001  # Numbers beyond the workload's.


def create_services(bench):
    farm = bench.farms["usual"]
    farm.start("connects", bench.compile("connects"), str(_CONNECTS_PORT))
    farm.start("iperf", "iperf3", "--server")
    bench.api.apply(
        workload.service(CONNECTS_SERVICE, _CONNECTS_PORT),
        workload.endpoint_slice(CONNECTS_SERVICE, port=_CONNECTS_PORT),
        workload.service(IPERF_SERVICE, IPERF_PORT),
        workload.endpoint_slice(IPERF_SERVICE, port=IPERF_PORT, count=1),
    )


def new_connections(bench):
    """Over the rules that `services.start_and_change` has left."""
    service = ("80", workload.cluster_ip(CONNECTS_SERVICE))
    direct = (str(_CONNECTS_PORT), _first_endpoint(CONNECTS_SERVICE))
    runs = [*((side, side, service) for side in SIDES), ("direct", OURS, direct)]
    bench.settle()
    for _ in range(bench.rounds * _TURNS):
        rates = {}
        for label, side, destination in runs:
            for node in (bench.nodes[side], bench.holder):
                node.attempt("conntrack", "--flush")
            rates[label] = float(bench.clients[side].run(bench.lab.folder / "connects", *destination, "0.3"))
        for side in SIDES:
            bench.results.add(rates[side], "connections", bench.size, side)
        # Sizes are measured minutes apart, over which the machine's own speed drifts.
        bench.results.add(100 * rates[OURS] / rates["direct"], "connections", bench.size, "share")


def _first_endpoint(number):
    return workload.endpoint_slice(number)["endpoints"][0]["addresses"][0]


def gigabits(client, address, port, seconds=1):
    def attempt():  # The server takes a moment between clients.
        done = client.attempt("iperf3", "--json", f"--time={seconds}", "--client", address, f"--port={port}")
        return json.loads(done.stdout).get("end", {}).get("sum_received")

    return wait_for(attempt, "iperf3")["bits_per_second"] / 1e9


def throughput(bench):
    endpoint = _first_endpoint(IPERF_SERVICE)
    for _ in range(bench.rounds * _TURNS // 2):
        client = bench.clients[OURS]
        bench.results.add(gigabits(client, workload.cluster_ip(IPERF_SERVICE), 80), "throughput", "service")
        bench.results.add(gigabits(client, endpoint, IPERF_PORT), "throughput", "direct")


def unrouted_throughput(bench):
    """Two pairs of nodes, of which one has no pod network."""
    with Lab() as lab:
        clients = {}
        for mode in ("routed", "unrouted"):
            site, cluster = lab.site(mode), ManifestFolder(lab.folder / mode)
            near, far = (site.node(f"{mode}-{name}", routed=mode == "routed") for name in ("near", "far"))
            clients[mode], server = near.pod(f"{mode}-client"), far.pod(f"{mode}-server")
            server.start("iperf", "iperf3", "--server")
            ports = [{"name": name, "port": port} for name, port in (("iperf", IPERF_PORT), ("name", 8080))]
            cluster.apply(
                *(objects.node(node, mode) for node in (near, far)),
                objects.service("bulk", "10.96.0.20", ports=ports),
                objects.endpoint_slice("bulk", [server], slice_ports=ports),
            )
            for node in (near, far):
                node.start_agent(*cluster.agent_flags, "--pod-network", mode)
            wait_for(
                lambda mode=mode: ask(clients[mode], "10.96.0.20", 8080, timeout=0.2).client, "the Service"
            )
        bench.settle()
        for _ in range(bench.rounds * _TURNS * 2):
            for mode, client in clients.items():
                bench.results.add(gigabits(client, "10.96.0.20", IPERF_PORT), "throughput", mode)
