"""Every query of the Grafana dashboard, on a real Prometheus that scrapes real agents and a hub."""

import json
import time
from functools import partial
from pathlib import Path
from unittest.mock import ANY
from urllib.parse import urlencode

import pytest

from edgeproxy.lab import objects
from edgeproxy.lab.pace import scaled
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.admin.operating import get, resolve
from tests.lab.site.group import peer_of, wait_until_ready

DASHBOARD = json.loads((Path(__file__).parents[3] / "daemonset/chart/dashboard.json").read_text())
PANELS = {each["title"]: each for each in DASHBOARD["panels"] if each["type"] != "row"}
GATEWAY = {"type": "LoadBalancer", "loadBalancerClass": "edgeproxy.io/gateway"}


class Where:
    """Equal to whatever passes the test."""

    def __init__(self, passes):
        self.passes = passes

    def __eq__(self, other):
        return self.passes(other)


class Viewer:
    """It asks what Grafana would, and for a table joins and names the columns as the panel says."""

    def __init__(self, lab):
        self.lab, self.site = lab, ".*"

    def start_prometheus(self, targets):
        """`targets` are addresses with their labels. It scrapes each second."""
        static = [{"targets": [address], "labels": labels} for address, labels in targets]
        config = {
            "global": {"scrape_interval": "1s"},
            "scrape_configs": [{"job_name": "edgeproxy", "static_configs": static}],
        }
        (self.lab.folder / "prometheus.json").write_text(json.dumps(config))
        flags = (
            f"--config.file={self.lab.folder / 'prometheus.json'}",
            f"--storage.tsdb.path={self.lab.folder / 'tsdb'}",
        )
        self.prometheus = self.lab.cloud.start(
            "prometheus", "prometheus", *flags, "--web.listen-address=127.0.0.1:9090"
        )

    def api(self, path, **query):
        status, body = get(self.lab.cloud, f"/api/v1/{path}?{urlencode(query)}", 9090)
        assert status in (200, 503, None), body  # The others are while it starts.
        return json.loads(body)["data"] if status == 200 else {"result": []}

    def series(self, target):
        """The labels and the last value of each."""
        query = target["expr"]
        for name, value in (("$site", self.site), ("$__range", "86400s"), ("$__rate_interval", "4m")):
            query = query.replace(name, value)
        if target.get("instant"):
            return [
                (each["metric"], float(each["value"][1])) for each in self.api("query", query=query)["result"]
            ]
        found = self.api("query_range", query=query, start=time.time() - 120, end=time.time(), step=1)
        return [(each["metric"], float(each["values"][-1][1])) for each in found["result"]]

    def panel(self, title):
        return {"stat": self.stat, "timeseries": self.graph, "table": self.table}[PANELS[title]["type"]](
            title
        )

    def stat(self, title):
        (target,) = PANELS[title]["targets"]
        return next((value for labels, value in self.series(target) if not labels), None)

    def graph(self, title):
        (target,) = PANELS[title]["targets"]
        label = target["legendFormat"].strip("{}")
        return {labels.get(label, label): value for labels, value in self.series(target)}

    def table(self, title):
        panel, rows = PANELS[title], {}
        options = panel["transformations"][-1]["options"]
        for target in panel["targets"]:
            column = "Value" if len(panel["targets"]) == 1 else f"Value #{target['refId']}"
            for labels, value in self.series(target):
                rows.setdefault(tuple(sorted(labels.items())), labels)[column] = value
        shown = {
            old: new for old, new in options["renameByName"].items() if old not in options["excludeByName"]
        }
        assert all(row.keys() <= options["renameByName"].keys() for row in rows.values())
        return sorted(tuple(row.get(column, "-") for column in shown) for row in rows.values())


@pytest.fixture
def hub(api):
    flags = (f"--kubeconfig={api.kubeconfig}", "--metrics-address=127.0.0.1:8080")
    process = api.netns.start("hub", "edgeproxy", "hub", *flags)
    yield "127.0.0.1:8080", {"job": "edgeproxy-hub"}
    process.stop()


@pytest.fixture
def viewer(lab):
    made = Viewer(lab)
    yield made
    made.prometheus.kill()  # The cloud's namespace outlives the lab.


def test_the_dashboard_shows_each_site_as_it_is(lab, manifests, hub, viewer):
    shop, mill, yard = (lab.site(name) for name in ("shop", "mill", "yard"))
    a1, a2, b1, mover = members = shop.node("a1"), shop.node("a2"), mill.node("b1"), yard.node("mover")
    unready, printer = yard.node("unready"), shop.outsider("printer")
    # In an upgrade, a node is scraped once for each of its two pods. Nothing ever answers for `new`.
    targets = [(f"{each.ip4}:10249", {"instance": each.name}) for each in lab.nodes]
    targets += (f"{a1.ip4}:10249", {"instance": "a1", "pod": "next"}), (f"{a1.ip4}:1", {"instance": "new"})
    viewer.start_prometheus([*targets, hub])
    far, client = b1.pod("far"), a1.pod("client")
    one_is_taken = {"edgeproxy.io/gateway-addresses": f"shop=192.168.1.100, shop={printer.ip4}"}
    manifests.apply(
        *(objects.node(each, each.site.name) for each in members),
        objects.service("door", "10.96.0.20", annotations=one_is_taken, **GATEWAY),
        objects.endpoint_slice("door", [client, a2.pod("near")]),
    )
    flags = ("--metrics-address=0.0.0.0:10249", "--gateway-cidr=192.168.1.0/24", "--upstream=172.30.0.1")
    unready.start_agent(*flags, "--api-server=http://172.30.0.1:1")
    wait_until_ready(*[each.start_agent(*flags, *manifests.agent_flags) for each in members])
    wait_for(lambda: len(viewer.graph("CPU")) == 4 and viewer.stat("Silent agents") == 1, "scrapes", 60, 0.3)
    wait_for(lambda: peer_of(a1, a2).health == "alive", "a1 to hear a2")
    assert viewer.stat("Silent sites") == 0

    manifests.apply(objects.node(mover))
    for name, address, scope in (("plc", "10.96.0.21", "group"), ("backup", "10.96.0.22", "group,cluster")):
        manifests.apply(objects.service(name, address, scope=scope), objects.endpoint_slice(name, [far]))
    mill.cut_uplink()
    a2.unplug()
    assert resolve(client, "example.com", timeout=scaled(10)) == []  # No upstream listens.

    in_all = {
        "Agents": 6,
        "Silent agents": 3,
        "Silent sites": 1,
        "Not ready": 1,
        "With problems": 3,
        "Versions": 1,
        "Sites": [
            ("(none)", 2, 0, 1, ANY, 0, "-", 1, 0, ANY),
            ("(unknown)", 1, 1, *"-------"),
            ("mill", 1, 1, *"-------"),
            ("shop", 2, 1, 0, 0, 1, 1, 1, 1, 3),
        ],
    }
    in_the_shop = {
        "Silent nodes": [("shop", "a2")],
        "Problems": [
            ("shop", "a1", each, 1) for each in ("GatewayRefused", "PeerUnreachable", "UpstreamUnreachable")
        ],
        "Services off their first tier": [
            ("shop", "default/backup", "fallback", 1),
            ("shop", "default/plc", "out-of-scope", 1),
        ],
        **{
            title: {"shop": Where(lambda rate: 0 < rate < 1)}
            for title in ("DNS queries", "DNS failures", "CPU")
        },
        "Dead endpoint ports": {"shop": ANY},
        "Time to write a change": {"shop": Where(lambda seconds: seconds > 0)},
        "Memory": {"shop": Where(lambda size: 2**24 < size < 2**28)},
        "Leading replicas": {"leading": 1},
        "Oldest unfinished work": Where(lambda found: found.get("NodeGroup") is not None),
    }
    assert in_all.keys() | in_the_shop.keys() == PANELS.keys()
    for viewer.site, panels in ((".*", in_all), ("shop", in_the_shop)):
        for title, expected in panels.items():
            wait_equal(partial(viewer.panel, title), expected, 60)
