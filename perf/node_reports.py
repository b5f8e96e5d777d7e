"""`python -m perf.node_reports`: what other Nodes' status reports cost one node whose pods are unrouted."""

import os
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

from edgeproxy.cluster import names
from edgeproxy.lab import objects, sandbox
from edgeproxy.runtime.config import ProxyConfig
from perf.uplink import node_status
from tests.lab.control_plane import ControlPlane
from tests.lab.sources.relay import Relay
from tests.lab.sources.running import RunningFeed
from tests.lab.wireguard.keys import RunningDirectory, add_peer

ROOT = Path(__file__).parent.parent
SIZES = (30, 300)
_DRAIN_SECONDS = 2
# KubeEdge's annotation makes the agent watch whole Nodes, as it needs their labels.
_NEEDS_LABELS = objects.service("web", annotations={names.KUBEEDGE_TOPOLOGY: "range-nodegroup"})


def report_all(api, nodes):
    for number, name in enumerate(nodes):
        address = {"type": "InternalIP", "address": f"10.1.{number // 250}.{number % 250 + 1}"}
        status = node_status()["status"] | {"addresses": [address], "nodeInfo": {"bootID": str(time.time())}}
        api.request("PATCH", f"/api/v1/nodes/{name}/status", {"status": status})
    time.sleep(_DRAIN_SECONDS)


def bytes_of_a_round(api, nodes, kind):
    with ExitStack() as stack:
        relay = stack.enter_context(closing(Relay(api)))
        feed = kind(api.netns, relay.source, api.folder / "state", proxy=ProxyConfig(pod_network="unrouted"))
        stack.callback(feed.stop)
        feed.wait_connected()
        report_all(api, nodes)  # A watch's first row comes with its columns.
        before = relay.received["nodes"]
        report_all(api, nodes)
        return relay.received["nodes"] - before


def main():
    if not sandbox.inside():
        os.chdir(ROOT)
        os.environ["PATH"] += f":{ROOT / '.tools/bin'}"
        sandbox.reenter([sys.executable, "-m", "perf.node_reports"])
    with closing(ControlPlane()) as api:
        api.apply(objects.node("here", "shop"))
        for size in SIZES:
            nodes = ["cloud", *(f"till-{number}" for number in range(1, size))]
            for name in nodes:
                add_peer(api, name, group=name)
            report_all(api, nodes)
            costs = {"WireGuard": bytes_of_a_round(api, nodes, RunningDirectory)}
            costs["rows"] = bytes_of_a_round(api, nodes, RunningFeed)
            api.apply(_NEEDS_LABELS)
            costs["whole"] = bytes_of_a_round(api, nodes, RunningFeed)
            api.delete(_NEEDS_LABELS)
            print(f"{size} Nodes:", ", ".join(f"{what} {cost / 1000:.1f} KB" for what, cost in costs.items()))


if __name__ == "__main__":
    main()
