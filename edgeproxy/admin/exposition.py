"""Prometheus's text format, version 0.0.4. prometheus_client would cost every scraped node 2.3 MiB."""

import os
import resource
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Values = Mapping[tuple[str, ...], float]  # By the values of the labels.

_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


class Metric(NamedTuple):
    name: str
    kind: str
    description: str
    samples: Iterable[tuple[str, Mapping[str, str], float]]  # Each is a suffix, labels, and a value.


def gauge(name: str, description: str, values: float | Values, *labels: str) -> Metric:
    rows = values.items() if isinstance(values, Mapping) else [((), values)]
    samples = [("", dict(zip(labels, row, strict=True)), value) for row, value in rows]
    return Metric(f"edgeproxy_{name}", "gauge", description, samples)


def counter(name: str, description: str, values: float | Values, *labels: str) -> Metric:
    return gauge(f"{name}_total", description, values, *labels)._replace(kind="counter")


def render(metrics: Iterable[Metric]) -> bytes:
    lines: list[str] = []
    for name, kind, description, samples in metrics:
        lines += f"# HELP {name} {description}\n", f"# TYPE {name} {kind}\n"
        for suffix, labels, value in samples:
            pairs = ",".join(f'{key}="{text.translate(_ESCAPES)}"' for key, text in sorted(labels.items()))
            lines.append(f"{name}{suffix}{pairs and f'{{{pairs}}}'} {float(value)}\n")
    return "".join(lines).encode(errors="replace")


def process_metrics() -> Iterator[Metric]:
    """Those that every Prometheus client library offers."""
    # By their numbers in proc_pid_stat(5). The first two are cut off, since a name may have spaces.
    stat = dict(enumerate(Path("/proc/self/stat").read_text().rpartition(")")[2].split(), 3))
    booted = int(Path("/proc/stat").read_text().partition("\nbtime ")[2].split()[0])
    ticks, page = os.sysconf("SC_CLK_TCK"), resource.getpagesize()
    for name, description, value in (
        ("virtual_memory_bytes", "Virtual memory size in bytes.", int(stat[23])),
        ("resident_memory_bytes", "Resident memory size in bytes.", int(stat[24]) * page),
        ("start_time_seconds", "When the process started, in Unix time.", booted + int(stat[22]) / ticks),
        ("cpu_seconds_total", "User and system CPU time.", (int(stat[14]) + int(stat[15])) / ticks),
        ("open_fds", "Open file descriptors.", len(list(Path("/proc/self/fd").iterdir()))),
        ("max_fds", "The limit on open file descriptors.", resource.getrlimit(resource.RLIMIT_NOFILE)[0]),
    ):
        kind = "counter" if name.endswith("_total") else "gauge"
        yield Metric(f"process_{name}", kind, description, [("", {}, value)])
