"""The bytes that one node pulls from the API server, in a cluster of many Nodes that report status."""

import json
import re
import time
from datetime import UTC, datetime, timedelta
from statistics import mean

from edgeproxy.lab import objects
from edgeproxy.sources.timings import DEFAULTS
from perf import workload
from perf.bench import OURS, PEER, SIDES
from tests.lab.control_plane import API_PORT
from tests.lab.hub.sliced import per_group

SLICE_CHANGES = 10
_CONDITIONS = ("MemoryPressure", "DiskPressure", "PIDPressure", "Ready")


def _conditions(seconds=0):
    now = (datetime.now(UTC) + timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")
    return [{"type": each, "status": str(each == "Ready"), "lastHeartbeatTime": now} for each in _CONDITIONS]


def node_status():
    images = [
        {"names": [f"example.com/app-{each}@sha256:{each:064x}"], "sizeBytes": 10**8} for each in range(20)
    ]
    return {"status": {"conditions": _conditions(), "images": images}}


def measure(bench):
    """Groups have four Nodes, and every Node reports once in the minute."""
    count, seconds = (100, 10) if bench.quick else (1000, 60)
    bench.group_holders(2)
    near = [*(node.name for node in bench.nodes.values()), *workload.HOLDERS]
    for name in near:
        bench.api.request("PATCH", f"/api/v1/nodes/{name}/status", node_status())
    far = [
        objects.node(f"far-{number}", f"site-{number // 4}") | node_status()
        for number in range(count - len(near))
    ]
    workload.create(bench.api, far)
    sliced = per_group("sliced")  # With no hub, it costs the agent both of its further watches on slices.
    bench.api.apply(sliced)
    for side in SIDES:
        bench.wipe(side)
    counters = "; ".join(f"ip daddr {node.ip4} tcp sport {API_PORT} counter" for node in bench.nodes.values())
    bench.lab.router.nft(
        f"table ip uplink {{ chain forward {{ type filter hook forward priority 0; {counters}; }}; }}"
    )

    def kib():
        listing = bench.lab.router.run("nft", "list", "table", "ip", "uplink")
        return [int(each) / 1024 for each in re.findall(r"bytes (\d+)", listing)]

    running = [*(bench.start_proxy(side) for side in SIDES), bench.start_coredns()]
    for side in SIDES:
        bench.until_served(side, bench.size - 1)
    bench.settle()
    at_start = kib()
    for name in near:
        bench.api.request(
            "PATCH", f"/api/v1/nodes/{name}/status", {"status": {"conditions": _conditions(-1)}}
        )
    time.sleep(1)
    # Our watches on Nodes begin with column headings and a list of this one. They last far longer than a
    # minute, so each minute is charged its share of that, and of this whole round of reports.
    warm, began = kib(), time.monotonic()
    own = json.dumps(bench.api.find(f"/api/v1/nodes/{bench.nodes[OURS].name}"))
    renewal = (warm[0] - at_start[0] + len(own) / 1024) * 60 / mean(DEFAULTS.node_watch)
    for number, name in enumerate(near + [each["metadata"]["name"] for each in far]):
        bench.api.request("PATCH", f"/api/v1/nodes/{name}/status", {"status": {"conditions": _conditions()}})
        time.sleep(max(0, began + (number + 1) * seconds / count - time.monotonic()))
    after_a_minute = kib()
    for farm in ("fresh", "usual") * (SLICE_CHANGES // 2):
        bench.time_a_change(PEER, 0, farm)
    for side, start, before, quiet, busy in zip(SIDES, at_start, warm, after_a_minute, kib(), strict=True):
        bench.results.add(start, "uplink-start", side)
        bench.results.add(quiet - before + renewal * (side == OURS), "uplink-minute", side)
        bench.results.add((busy - quiet) / SLICE_CHANGES, "uplink-change", side)
    bench.api.delete(sliced)
    bench.group_holders(len(workload.HOLDERS))
    for process in running:
        process.kill()
    bench.lab.router.nft("delete table ip uplink")
    bench.api.request(
        "DELETE", "/api/v1/nodes?labelSelector=apps.kubeedge.io/belonging-to+notin+(shop,depot)"
    )
