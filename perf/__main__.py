"""`make perf`: measures edgeproxy beside kube-proxy and CoreDNS, and writes docs/performance.md."""

import argparse
import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path

from edgeproxy.lab import pace, sandbox
from perf import (
    disk,
    endurance,
    faults,
    group_slices,
    hub,
    input_limits,
    kernel_dns,
    large,
    member_pods,
    members,
    queries,
    report,
    scale,
    services,
    standby,
    sweeps,
    thin_links,
    traffic,
    uplink,
    wireguard,
)
from perf.bench import Bench, Results

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "build/perf.json"
PARTS = (
    "nftables",
    "iptables",
    "dns",
    "kernel",
    "uplink",
    "idle",
    "relist",
    "churn",
    "scoping",
    "unrouted",
    "sweeps",
    "members",
    "pods",
    "faults",
    "wireguard",
    "large",
    "scale",
    "hub",
    "slices",
    "limits",
    "disk",
    "standby",
    "thin",
)


def _nftables(bench):
    services.start_and_change(bench, "nftables")
    traffic.new_connections(bench)
    if bench.size == report.sizes(bench.quick).large:
        traffic.throughput(bench)


def measure(results, quick, parts):
    sizes = report.sizes(quick)
    stages = {
        sizes.small: {
            "nftables": _nftables,
            "idle": endurance.idle,
            "sweeps": sweeps.measure,
            "unrouted": traffic.unrouted_throughput,
        },
        sizes.medium: {
            "nftables": _nftables,
            "iptables": lambda bench: services.start_and_change(bench, "iptables"),
            "dns": queries.rates_and_latency,
            "kernel": kernel_dns.measure,
            "uplink": uplink.measure,
        },
        sizes.large: {
            "nftables": _nftables,
            "scoping": services.scoping,
            "idle": endurance.idle,
            "churn": endurance.churn,
            "relist": queries.during_a_relist,
        },
    }
    if "limits" in parts:  # First, as it minds least that the thin links' agents are starting meanwhile.
        input_limits.measure(results, quick)
    bench = Bench(results, quick)
    try:
        traffic.create_services(bench)
        for size, steps in stages.items():
            for name in (name for name in steps if name in parts):
                if bench.size < size:
                    bench.grow(size)
                results.say(f"{name}, at {size} Services")
                steps[name](bench)
    finally:
        bench.close()
    if "members" in parts:
        results.say("members, in a group of three")
        members.measure(results, quick)
    if "pods" in parts:
        results.say("renumbered pods, in groups of two and of 200")
        member_pods.measure(results, quick)
    if "disk" in parts:
        disk.measure(results)
    if "standby" in parts:
        standby.measure(results)
    if "large" in parts:
        large.measure(results, quick)
    if "faults" in parts:
        results.say("faults, in a group of two")
        faults.measure(results, quick)
    if "wireguard" in parts:
        results.say("wireguard, between sites behind NAT")
        wireguard.measure(results, quick)
    if "scale" in parts:
        scale.measure(results, quick, (sizes.large, sizes.huge))
    if "slices" in parts:
        group_slices.measure(results, quick)
    if "hub" in parts:
        results.say(f"hub, with {sizes.groups} groups")
        for _ in range(bench.rounds):
            results.add(hub.converge_seconds(sizes.groups), "hub")


def main():
    parser = argparse.ArgumentParser(prog="python -m perf", description=__doc__)
    parser.add_argument(
        "--quick", action="store_true", help="small sizes and one round; writes build/performance.md"
    )
    parser.add_argument(
        "--only", nargs="*", choices=PARTS, help="measure these again, and keep the last run's others"
    )
    options = parser.parse_args()
    if not sandbox.inside():
        os.environ[pace.VARIABLE] = "1"  # A longer wait would count a late answer as a good one.
        sandbox.reenter([sys.executable, "-m", "perf", *sys.argv[1:]])
    samples = SAMPLES.with_stem("perf-quick") if options.quick else SAMPLES
    samples.parent.mkdir(exist_ok=True)
    earlier = json.loads(samples.read_text()) if options.only is not None and samples.exists() else {}
    results = Results()
    try:
        if options.only != []:
            parts = options.only or PARTS
            with thin_links.meanwhile(results, options.quick) if "thin" in parts else nullcontext():
                measure(results, options.quick, parts)
    finally:
        samples.write_text(json.dumps(earlier | dict(results), indent=1))
    page = report.write(earlier | dict(results), options.quick, ROOT / ("build" if options.quick else "docs"))
    results.say(f"Wrote {page}")


main()
