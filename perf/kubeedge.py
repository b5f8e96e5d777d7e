"""What the agent costs a node through real KubeEdge, beside the last release."""

import argparse
import os
import re
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

from edgeproxy.lab import objects, sandbox
from edgeproxy.lab.network import Lab
from edgeproxy.lab.waiting import wait_for
from edgeproxy.sources.timings import DEFAULTS
from perf import group_slices, uplink, workload
from tests.lab import release
from tests.lab.hub.sliced import LABEL
from tests.lab.kubeedge import asking
from tests.lab.kubeedge.cloud import SYNCS, KubeEdgeCloud
from tests.lab.kubeedge.real import RealKubeEdge

ROOT = Path(__file__).parent.parent
SERVICES = 300
REPORT_SECONDS = 300  # How often a kubelet reports an unchanged Node.
SETTLE_SECONDS = 180  # The agent's rounds have reached their full length by then.
SYNC_SECONDS = 6  # cloudcore pushes what a node lacks every 5 s.
DAY = 86400


class Side:
    def __init__(self, kubeedge, environment):
        self.kubeedge, self.node, self._environment = kubeedge, kubeedge.node, environment
        self.figures = {}

    def start(self):
        self._began, self._bytes = time.monotonic(), self.kubeedge.uplink_bytes
        self._asked = len(self.kubeedge.requests)
        self.agent = self.node.start_agent(env=self._environment | {"KUBERNETES_SERVICE_HOST": ""})

    def note(self, what):
        gets = sum(verb == "get" for verb, _, _ in self.kubeedge.requests[self._asked :])
        kilobytes = (self.kubeedge.uplink_bytes - self._bytes) / 1000
        self.figures[what] = f"{time.monotonic() - self._began:.1f} s, {gets} GETs, {kilobytes:,.0f} KB"

    def is_current(self):
        metrics = self.node.attempt("curl", "-s", "--noproxy", "*", "http://127.0.0.1:10249/metrics").stdout
        return "\nedgeproxy_source_connected 1" in metrics


def fill(api, with_endpoints):
    slices = [workload.endpoint_slice(number, count=2) for number in range(SERVICES)]
    legacy = map(asking.legacy_of, slices) if with_endpoints else ()
    workload.create(api, [*map(workload.service, range(SERVICES)), *slices, *legacy])
    return slices


def measure_starts(side, slices):
    side.start()
    wait_for(lambda: f"ready: {SERVICES + 1} Services" in side.agent.output(), "the agent", 120)
    side.note("First start, until ready")
    asking.wait_pushed(side.kubeedge, *slices, *map(workload.service, range(SERVICES)))
    side.note("First start, until cloudcore has pushed everything")
    time.sleep(30)  # The rounds that take in those pushes.
    side.agent.stop()
    side.start()
    wait_for(side.is_current, "the restart", 120, every=0.2)
    side.note("A restart, until current")


def measure_day(api, sides, names, seconds):
    time.sleep(SETTLE_SECONDS)
    before = [side.kubeedge.uplink_bytes for side in sides]
    for name in names * (seconds // REPORT_SECONDS):
        api.request("PATCH", f"/api/v1/nodes/{name}/status", uplink.node_status())
        time.sleep(REPORT_SECONDS / len(names))
    daily = [
        (side.kubeedge.uplink_bytes - was) * DAY / seconds for side, was in zip(sides, before, strict=True)
    ]
    # Today's agent lists too rarely for that to fall into the time measured, so its lists are added.
    today, was = sides[0].kubeedge, sides[0].kubeedge.uplink_bytes
    for path in ("/api/v1/namespaces", asking.SERVICES, asking.SLICES):
        asking.get(today, path)
    daily[0] += (today.uplink_bytes - was) * DAY / (sum(DEFAULTS.relist) / 2)
    for side, total in zip(sides, daily, strict=True):
        side.figures["A quiet day"] = f"{total / 1e6:.0f} MB"


def measure(options, api, lab):
    released = release.environment(lab)
    subprocess.run([sys.executable, "-m", "compileall", "-q", released["PYTHONPATH"]], check=True)
    site = lab.site("shop")
    nodes = [site.node("today"), site.node("earlier")]
    names = [*(node.name for node in nodes), *workload.HOLDERS[:2]]
    for each in (*nodes, *workload.HOLDERS[:2]):
        api.apply(objects.node(each, "shop", {"node-role.kubernetes.io/edge": ""}))
    for name in names:
        api.request("PATCH", f"/api/v1/nodes/{name}/status", uplink.node_status())
    api.install_chart()
    slices = fill(api, not options.no_endpoints)
    first = RealKubeEdge(options.binaries, api, nodes[0], heartbeat=15)
    second = RealKubeEdge(options.binaries, api, nodes[1], heartbeat=15, beside=first)
    asking.start_slice_filter(first)
    sides = [Side(first, {}), Side(second, released)]
    for side in sides:
        measure_starts(side, slices)
    if options.minutes:
        measure_day(api, sides, names, options.minutes * 60)
    print(f"| | edgeproxy | {release.COMMIT} |\n|---|---|---|")
    for what in sides[0].figures:
        print(f"| {what} | {' | '.join(side.figures[what] for side in sides)} |")


def record_writes(api):
    counters = (
        r'^apiserver_request_total{[^}]*resource="objectsyncs"[^}]*verb="(?:POST|PUT|PATCH)"[^}]*} (\d+)'
    )
    return sum(map(int, re.findall(counters, api.request("GET", "/metrics"), re.M)))


def measure_fleet(options, api, lab):
    api.install_chart()
    fleet = group_slices.Fleet(api, lab)
    api.apply(objects.node(fleet.node, "site-0", {"node-role.kubernetes.io/edge": ""}))
    side = Side(RealKubeEdge(options.binaries, api, fleet.node, heartbeat=15), {})
    print("| Sites | | Sync records | Writes to them | Uplink |\n|---|---|---|---|---|")
    for number, (sites, label) in enumerate(product((30, 300), group_slices.SIDES)):
        fleet.grow(sites)
        (app,) = fleet.deploy([number], LABEL if label == "labelled" else {})
        fleet.wait_for_hub(label == "labelled")
        side.start()
        wait_for(side.is_current, "the agent", 120, every=0.2)
        time.sleep(SYNC_SECONDS)
        before = record_writes(api), side.kubeedge.uplink_bytes
        app.roll_out(api)
        time.sleep(SYNC_SECONDS)
        records = api.request("GET", f"{SYNCS}/objectsyncs")["items"]
        count = sum(each["spec"]["objectName"].startswith(f"{app.name}-") for each in records)
        writes, size = record_writes(api) - before[0], side.kubeedge.uplink_bytes - before[1]
        print(
            f"| {sites} | {group_slices.SIDES[label]} | {count} | {writes} | {size / 1000:,.0f} KB |",
            flush=True,
        )
        fleet.remove(app)
        time.sleep(SYNC_SECONDS)
        side.agent.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path, help="the folder with cloudcore and edgecore")
    parser.add_argument(
        "--minutes", type=int, choices=range(0, 51, 5), default=30, help="of quiet to measure"
    )
    parser.add_argument("--no-endpoints", action="store_true", help="slices alone, as if written by hand")
    parser.add_argument("--fleet", action="store_true", help="instead, other sites' rollouts")
    options = parser.parse_args()
    if not sandbox.inside():
        os.chdir(ROOT)
        sandbox.reenter([sys.executable, "-m", "perf.kubeedge", *sys.argv[1:]])
    api = KubeEdgeCloud()
    try:
        with Lab(api.netns) as lab:
            (measure_fleet if options.fleet else measure)(options, api, lab)
    finally:
        api.close()


if __name__ == "__main__":
    main()
