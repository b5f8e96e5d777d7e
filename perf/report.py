"""Turns samples into the page of figures."""

import os
import platform
import re
import subprocess
from operator import truediv
from pathlib import Path
from statistics import median
from string import Template
from typing import NamedTuple

from perf import group_slices, kernel_dns, member_pods, wireguard
from perf import large as large_services
from perf.bench import OURS, PEER
from perf.thin_links import LINKS

_UNITS = {"s": 1, "ms": 1000, "µs": 1e6, "k/s": 1e-3}


class Sizes(NamedTuple):
    small: int
    medium: int
    large: int
    huge: int
    groups: int


def sizes(quick):
    return Sizes(100, 300, 600, 3000, 50) if quick else Sizes(100, 1000, 5000, 50_000, 500)


def _number(value):
    return f"{value:,.0f}" if abs(value) >= 99.5 else f"{value:.3g}"


class _Table:
    def __init__(self, samples):
        self._samples = samples
        self.rows = [
            "| What | edgeproxy | Compared with | Ratio | Target | Met |",
            "|---|---|---|---|---|---|",
        ]

    def _cell(self, name, unit):
        values = [value * _UNITS.get(unit, 1) for value in self._samples[name]]
        if median(values) == float("inf"):
            return "never"
        spread = f" ({_number(min(values))} to {_number(max(values))})" if len(values) > 1 else ""
        return f"{_number(median(values))} {unit}{spread}"

    def compare(
        self, what, unit, ours, other, label, *, times=None, at_most=None, faster=False, paired=False
    ):
        """The ratio is ours over theirs; or, for `faster`, theirs over ours."""
        if ours in self._samples and other in self._samples:
            first, second = self._samples[ours], self._samples[other]
            ratio = median(map(truediv, first, second)) if paired else median(first) / median(second)
            ratio **= -1 if faster else 1
            target = f"at least {times:g}" if times else f"at most {at_most:g}" if at_most else ""
            met = ratio >= times if times else ratio <= at_most if at_most else None
            shown = f"{_number(ratio)}{' times faster' if faster else ''}" if 0 < ratio < float("inf") else ""
            self._add(what, self._cell(ours, unit), f"{label}: {self._cell(other, unit)}", shown, target, met)

    def peer(self, what, unit, name, label, **target):
        self.compare(what, unit, f"{name}/{OURS}", f"{name}/{PEER}", label, **target)

    def alone(self, what, unit, name, under=None, over=None):
        """Every sample must meet the target."""
        if name in self._samples:
            values = [value * _UNITS.get(unit, 1) for value in self._samples[name]]
            target = f"under {under:g} {unit}" if under else f"over {over:g} {unit}"
            self._add(
                what,
                self._cell(name, unit),
                "",
                "",
                target,
                max(values) < under if under else min(values) > over,
            )

    def _add(self, what, ours, other, ratio, target, met):
        verdict = {True: "yes", False: "**no**", None: ""}[met]
        self.rows.append(f"| {what} | {ours} | {other} | {ratio} | {target} | {verdict} |")

    def __str__(self):
        return "\n".join(self.rows)


def _dns(table, size):
    table.peer("Queries per CPU second, as a pod asks", "k/s", "dns-mixed", "CoreDNS", times=3)
    table.compare("The same", "k/s", f"dns-mixed/{OURS}", "dns-mixed/echo", "UDP echo in C", times=0.85)
    table.peer("Names never seen before", "k/s", "dns-new", "CoreDNS", times=2)
    table.peer("Positive answers never asked before", "k/s", "dns-positive", "CoreDNS")
    table.peer("Cached outside names", "k/s", "dns-outside", "CoreDNS", times=2)
    table.peer("Queries per second by the wall clock, at full speed", "k/s", "dns-rate", "CoreDNS")
    table.peer("Mean wait at full speed", "µs", "dns-full-wait", "CoreDNS")
    table.peer("p99 at 2,000 queries a second", "µs", "dns-p99", "CoreDNS", at_most=1)
    table.peer("p99 at 15,000 queries a second", "µs", "dns-loaded-p99", "CoreDNS")
    table.alone("Lost in a sample of either p99", "queries", f"dns-lost/{OURS}", 1)
    table.alone(f"From a kill to the next answer, {size.large:,} Services", "s", f"dns-crash/{OURS}", 2)
    table.alone(
        f"Slowest answer in a relist and rewrite of {size.large:,} Services", "ms", f"dns-relist/{OURS}", 50
    )


def _rules(table, size):
    small, medium, large = size[:3]
    nftables, iptables = "kube-proxy nftables", "kube-proxy iptables"
    table.peer(
        f"API write to first packet, {large:,} Services",
        "ms",
        f"change/nftables/{large}",
        nftables,
        times=100,
        faster=True,
    )
    table.compare(
        "The same",
        "ms",
        *(f"change/nftables/{each}/{OURS}" for each in (large, small)),
        f"itself at {small}",
        at_most=2,
    )
    table.peer(
        f"Start to all working, {large:,} Services",
        "s",
        f"start/nftables/{large}",
        nftables,
        times=10,
        faster=True,
    )
    table.peer(
        f"Start to all working, {small} Services",
        "s",
        f"start/nftables/{small}",
        nftables,
        times=1,
        faster=True,
    )
    table.peer(
        f"On iptables: write to first packet, {medium:,} Services",
        "ms",
        f"change/iptables/{medium}",
        iptables,
        times=3,
        faster=True,
    )
    table.peer(
        f"On iptables: start, {medium:,} Services",
        "s",
        f"start/iptables/{medium}",
        iptables,
        times=3,
        faster=True,
    )
    table.alone("Churn: endpoint changes sent", "a second", f"churn-rate/{OURS}", over=195)
    table.alone("Churn: write to first packet meanwhile", "ms", f"churn-delay/{OURS}", 1000)
    table.compare(
        "Start, with a tenth of the endpoints in scope",
        "s",
        f"scoped-start/{large}/{OURS}",
        f"start/nftables/{large}/{OURS}",
        "all in scope",
        faster=True,
    )
    table.compare(
        f"Start, {size.huge:,} Services",
        "s",
        *(f"scale-start/{each}/{OURS}" for each in (size.huge, large)),
        f"itself at {large:,}",
        at_most=size.huge / large,
    )
    table.peer("A stale UDP flow moves, beside 30,000 others", "ms", "sweep-one", nftables)
    table.alone("The same", "ms", f"sweep-one/{OURS}", 1000)
    table.peer("30,000 stale UDP flows are cleared", "s", "sweep-all", nftables)
    table.alone("Slowest DNS answer in an upgrade meanwhile", "ms", f"sweep-upgrade/{OURS}", 1000)
    table.alone("Flows left when the new agent took over", "flows", f"sweep-left/{OURS}", over=1000)
    table.alone(f"The hub converges {size.groups} groups and applications", "s", "hub", 60)


def _packets(table, size):
    table.alone("A dead member leaves DNS", "s", "member-death", 3)
    table.alone("A cut link is bridged by a relay", "s", "relay", 5)
    table.alone("A live member is out of use, at 20% loss each way", "%", "member-out/20", 0.1)
    table.alone("The same, at 30%", "%", "member-out/30", 1)
    member_pods.rows(table)
    table.alone("A gateway address leaves a dead holder", "s", "gateway-death", 3)
    table.alone("The same, when the holder's agent hangs", "s", "gateway-hang", 5)
    table.alone("An upgrade with 5% of a core", "s", "starved-upgrade", 60)
    table.alone("Slowest DNS answer meanwhile", "ms", "starved-upgrade-dns", 1000)
    for each in (size.small, size.large):
        table.peer(
            f"New connections, {each:,} Services",
            "k/s",
            f"connections/{each}",
            "kube-proxy nftables",
            times=0.95,
            paired=True,
        )
    table.compare(
        f"As a share of pod to pod, {size.large:,} Services",
        "%",
        *(f"connections/{each}/share" for each in (size.large, size.small)),
        f"itself at {size.small}",
        times=0.95,
    )
    table.compare(
        "Throughput through a Service",
        "Gbit/s",
        "throughput/service",
        "throughput/direct",
        "pod to pod",
        times=0.95,
        paired=True,
    )
    table.compare(
        "With `--pod-network unrouted`",
        "Gbit/s",
        "throughput/unrouted",
        "throughput/routed",
        "routed",
        times=0.7,
        paired=True,
    )


def _resources(table, size):
    both, large = "kube-proxy and CoreDNS", size.large
    table.peer(f"Peak memory, {size.small} Services", "MiB", f"memory/{size.small}", both, at_most=0.35)
    table.peer("The same, after 40,000 different queries", "MiB", f"flooded-memory/{size.small}", both)
    table.peer(f"Peak memory, {large:,} Services", "MiB", f"memory/{large}", both, at_most=0.25)
    table.peer("The same, without child processes", "MiB", f"own-memory/{large}", both, at_most=0.25)
    table.compare(
        "With a tenth of the endpoints in scope",
        "MiB",
        f"scoped-memory/{large}/{OURS}",
        f"memory/{large}/{OURS}",
        "all in scope",
    )
    table.compare(
        f"Peak memory, {size.huge:,} Services",
        "MiB",
        *(f"scale-memory/{each}/{OURS}" for each in (size.huge, large)),
        f"itself at {large:,}",
        at_most=size.huge / large,
    )
    table.peer("Growth in a sweep beside 30,000 UDP flows", "MiB", "sweep-growth", "kube-proxy nftables")
    table.alone("Churn: growth over its second half", "MiB", f"churn-growth/{OURS}", 2)
    for each in (size.small, large):
        table.alone(f"Idle, {each:,} Services", "% of a core", f"idle/{each}/{OURS}", 0.5)
    for what, name, most in (
        ("A standby that sleeps", "resident", None),
        ("The same, less shared files", "own", 0.1),
    ):
        table.compare(
            what, "MiB", f"standby-{name}/asleep", f"standby-{name}/agent", "the agent", at_most=most
        )
    table.alone("From the agent's end until the standby answers", "s", "standby-wakes", 10)
    table.peer("Uplink bytes at start", "KiB", "uplink-start", both, at_most=1)
    table.peer("Uplink bytes a minute, with no change", "KiB", "uplink-minute", both, at_most=1)
    table.peer("Uplink bytes for each change of a slice", "KiB", "uplink-change", both, at_most=1)


def _strain(table, size):
    for link in LINKS:
        ours = f"thin/{link}/{OURS}"
        table.compare(
            f"First start over {link}", "s", ours, f"thin/{link}/transfer", "the transfer", at_most=1.5
        )
        table.peer("The same", "s", f"thin/{link}", "kube-proxy's lists")
    table.alone("Peak memory, a YAML List of 6 MiB", "MiB", "limits/yaml-list/memory", 256)
    table.alone("Peak memory, manifests that are just within a limit", "MiB", "limits/within/memory", 256)
    table.alone(
        "Peak memory, manifests and replies that are far past one", "MiB", "limits/refused/memory", 256
    )
    table.alone("Processor time to start and refuse those", "s", "limits/refused/cpu", 5)
    table.alone("The hub's peak memory, with nine oversized applications", "MiB", "limits/hub/memory", 512)
    table.alone("An ordinary application that follows them is made in", "s", "limits/hub/wait", 5)
    table.alone("Slowest DNS answer while the disk hangs", "ms", "disk-hang", 50)
    table.alone("The cache catches up after a full disk", "s", "disk-room", 11)


def _plot(samples, size, path):
    from matplotlib.figure import Figure

    panels = {
        "start/nftables": "Start (s)",
        "change/nftables": "Write to first packet (s)",
        "memory": "Peak memory (MiB)",
    }
    figure = Figure(figsize=(10, 3), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for side, label in ((OURS, "edgeproxy"), (PEER, "kube-proxy" + " and CoreDNS" * (name == "memory"))):
            found = {each: samples[key] for each in size[:3] if (key := f"{name}/{each}/{side}") in samples}
            axes.plot(list(found), [median(each) for each in found.values()], "o-", label=label)
            axes.fill_between(
                list(found), *([end(each) for each in found.values()] for end in (min, max)), alpha=0.2
            )
        axes.set(title=title, xlabel="Services", xscale="log", yscale="log")
        axes.set_xticks(size[:3], [f"{each:,}" for each in size[:3]])
        axes.legend()
    figure.savefig(path, dpi=90)


def _versions():
    def version(*command):
        return re.search(r"\d+\.\d+\.\d+", subprocess.run(command, capture_output=True, text=True).stdout)[0]

    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return ", ".join(
        (
            f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}",
            f"Linux {platform.release().partition('-')[0]}",
            f"Python {platform.python_version()}",
            f"nft {version('nft', '--version')}",
            f"iptables {version('iptables', '--version')}",
            f"Kubernetes and kube-proxy {version('kube-proxy', '--version')}",
            f"and CoreDNS {version('coredns', '-version')}",
        )
    )


def write(samples, quick, folder):
    size, tables = sizes(quick), {}
    for name, fill in (
        ("kernel", lambda table, _: kernel_dns.rows(table)),
        ("dns", _dns),
        ("rules", _rules),
        ("packets", _packets),
        ("wireguard", lambda table, _: wireguard.rows(table)),
        ("resources", _resources),
        ("fleet", lambda table, _: group_slices.rows(table, quick)),
        ("strain", _strain),
    ):
        tables[name] = _Table(samples)
        fill(tables[name], size)
    large_services.rows(tables, quick)
    if f"memory/{size.small}/{OURS}" in samples:
        _plot(samples, size, folder / "performance.png")
    group_slices.plot(samples, quick, folder / "fleet.png")
    template = Template(Path(__file__).with_name("page.md").read_text())
    page = folder / "performance.md"
    page.write_text(template.substitute(tables, versions=_versions()))
    return page
