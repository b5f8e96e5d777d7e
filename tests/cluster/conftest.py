"""These tests need root, and what images/build.sh makes. Each has a new cluster."""

import re
import time
from contextlib import closing
from pathlib import Path

import pytest

from edgeproxy.lab.pace import scaled
from tests.cluster.cluster import Cluster
from tests.cluster.stock import Stock
from tests.lab.deploy.manual import Reader

# What a kubelet, kube-proxy or the agent would set for the whole kernel.
_MACHINE_WIDE = (
    *("vm/overcommit_memory", "vm/panic_on_oom", "kernel/panic", "kernel/panic_on_oops"),
    *("kernel/keys/root_maxkeys", "kernel/keys/root_maxbytes"),
    *("net/netfilter/nf_conntrack_max", "net/netfilter/nf_conntrack_buckets"),
)


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.timeout(scaled(600)))


@pytest.fixture
def cluster():
    def settings():
        return {name: Path("/proc/sys", name).read_text() for name in _MACHINE_WIDE}

    before = settings()
    with closing(Cluster()) as made:
        yield made
    assert settings() == before


@pytest.fixture
def stock(cluster):
    return Stock(cluster)


class _Reader(Reader):
    """Its nodes have the tutorial's names, so it types those where a page has others."""

    def type(self, command):
        command, began = re.sub(r"\bshop-(\d)\b", r"a\1", command), time.monotonic()
        printed = super().type(command)
        print(f"$ {command.strip()}  # {time.monotonic() - began:.0f} s\n{printed}")
        return printed


@pytest.fixture
def reader(cluster):
    return _Reader(cluster.api)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.when != "teardown" and "cluster" in getattr(item, "funcargs", {}):
        report.sections.extend(item.funcargs["cluster"].describe())
    return report
