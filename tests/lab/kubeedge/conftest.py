"""These tests run against a stand-in, or against the real programs if $KUBEEDGE names their folder."""

import os
from functools import partial

import pytest
from msgspec import structs

from edgeproxy.lab import objects
from edgeproxy.runtime.config import SourceConfig
from edgeproxy.sources.timings import Timings
from tests.lab.kubeedge.asking import start_slice_filter
from tests.lab.kubeedge.cloud import KubeEdgeCloud
from tests.lab.kubeedge.real import RealKubeEdge
from tests.lab.kubeedge.stand_in import StandIn
from tests.lab.sources.running import RunningFeed

# For feeds in the test's process. Whole agents keep the real figures.
QUICK = Timings(
    max_backoff=0.5,
    cloud_check=1,
    denied_retry=0.5,
    recount=0.3,
    node_poll=0.5,
    least_node_poll=0.2,
    replay=0.3,
    first_round=0.3,
    longest_round=(2, 3),
)


@pytest.fixture(scope="session")
def kubeedge_cloud():
    made = KubeEdgeCloud()
    yield made
    made.close()


@pytest.fixture
def api(kubeedge_cloud):
    kubeedge_cloud.reset()
    return kubeedge_cloud


@pytest.fixture
def node(api, lab):
    made = lab.site("shop").node("here")
    api.apply(objects.node(made, "shop", {"node-role.kubernetes.io/edge": ""}))
    return made


@pytest.fixture
def start_kubeedge(api, node):
    binaries, started = os.environ.get("KUBEEDGE"), []

    def start(**modes):
        started.append((partial(RealKubeEdge, binaries) if binaries else StandIn)(api, node, **modes))
        if not modes:
            start_slice_filter(started[-1])
        return started[-1]

    yield start
    for each in started:
        each.close()


@pytest.fixture
def kubeedge(api, start_kubeedge):
    """With the roles of our chart."""
    api.install_chart()
    return start_kubeedge()


@pytest.fixture
def start_feed(node, tmp_path):
    """Feeds of one test share a cache."""
    feeds = []

    def start(kubeedge, waits=(), **more):
        timings = structs.replace(QUICK, **dict(waits))
        config = SourceConfig(api_servers=(kubeedge.url,), ca_file=kubeedge.api.ca_file, **more)
        feeds.append(RunningFeed(node, config, tmp_path / "state", leader=True, timings=timings))
        return feeds[-1]

    yield start
    for feed in feeds:
        feed.stop()
