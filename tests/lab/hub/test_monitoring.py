"""The hub's ports, as the chart opens them."""

import json
import re
import subprocess

import pytest

from tests.lab.admin.operating import get, metric
from tests.lab.hub.cloud import NAMESPACE, ROOT, until, until_equal
from tests.quick.hub.samples import node, node_group

pytestmark = pytest.mark.xdist_group("hub")

HEALTH, METRICS = 8081, 8080


def readiness(cloud, port=HEALTH):
    status, body = get(cloud.netns, "/readyz", port)
    return status, json.loads(body or "{}")


def test_the_leader_counts_its_work_and_the_manual_names_what_it_serves(cloud):
    def value(name, **labels):
        return metric(cloud.netns, f"hub_{name}", METRICS, **labels)

    until_equal(lambda: readiness(cloud), (200, {"ready": True, "leading": True, "waitingFor": []}))
    assert [get(cloud.netns, path, HEALTH)[0] for path in ("/livez", "/metrics")] == [200, 404]
    before = value("reconciles_total", controller="NodeGroup")
    cloud.put(node("n1"))
    cloud.put(node_group("a", nodes=["n1"]))
    until(lambda: cloud.status(node_group("a")), "a status")
    until_equal(lambda: (value("pending", controller="NodeGroup"), value("objects", kind="Node")), (0, 1))
    assert value("reconciles_total", controller="NodeGroup") > before and value("leading") == 1

    text = get(cloud.netns, "/metrics", METRICS)[1]
    lint = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert lint.returncode == 0, lint.stdout + lint.stderr
    served = dict(re.findall(r"^# TYPE edgeproxy_(\w+) (\w+)", text, re.M))
    page = (ROOT / "docs/reference.md").read_text()
    assert dict(re.findall(r"^\| `(hub_\w+)[^|]*` \| (gauge|counter|histogram) ", page, re.M)) == served
    alerts = (ROOT / "daemonset/chart/alerts-hub.yaml").read_text()
    assert set(re.findall(r"edgeproxy_(\w+)", alerts)) <= set(served)


def test_a_standby_is_ready_and_a_replica_that_may_not_read_the_lease_is_not(cloud):
    leader = cloud.hub
    standby = cloud.start_hub("--health-address=127.0.0.1:8082")  # The leader has its metrics port.
    denied = cloud.start_hub(
        "--health-address=127.0.0.1:8083",
        "--metrics-address=127.0.0.1:8083",
        f"--lease-namespace=not-{NAMESPACE}",
    )
    cloud.hub = leader
    try:
        until_equal(
            lambda: readiness(cloud, 8082), (200, {"ready": True, "leading": False, "waitingFor": []})
        )
        assert "Address already in use" in standby.output()
        until(lambda: "is forbidden" in denied.output(), "a refusal")
        assert metric(cloud.netns, "hub_problems", 8083, reason="CannotElect") == 1
        assert readiness(cloud, 8083) == (
            503,
            {"ready": False, "leading": False, "waitingFor": ["the Lease"]},
        )
        assert get(cloud.netns, "/livez", 8083)[0] == 200
    finally:
        assert (standby.stop(), denied.stop()) == (0, 0)
