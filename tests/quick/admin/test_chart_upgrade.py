"""The chart as an upgrade and an uninstall meet it. tests/cluster does both for real."""

import shutil
import subprocess

import pytest

from tests.lab.release import COMMIT
from tests.quick.admin.test_chart import API, DAEMONSET, pod_of, render

HUB_CLEANUP = "hub.enabled=true,cleanup=true"


@pytest.mark.parametrize(
    "settings", [API, f"{API},platform=kubeedge,hub.enabled=true", f"{API},{HUB_CLEANUP}"]
)
def test_a_value_that_the_last_release_lacks_falls_back_to_its_default(tmp_path, settings):
    """`helm upgrade --reuse-values` puts that release's values in place of today's."""

    def rendered(chart):
        return subprocess.check_output(
            ["helm", "template", "edgeproxy", chart, f"--set={settings}"], text=True
        )

    reused = shutil.copytree(DAEMONSET / "chart", tmp_path / "chart")
    released = ("git", "-c", "safe.directory=*", "show", f"{COMMIT}:daemonset/chart/values.yaml")
    (reused / "values.yaml").write_bytes(subprocess.check_output(released, cwd=DAEMONSET))
    assert rendered(reused) == rendered(DAEMONSET / "chart")


def test_no_probe_is_left_with_the_default_timeout():
    (container,) = pod_of(render(API))["containers"]
    assert [probe["timeoutSeconds"] for key, probe in container.items() if key.endswith("Probe")] == [10, 10]


@pytest.mark.parametrize(
    ("settings", "address"),
    [
        (API, ["192.0.2.1", "6443"]),
        ("apiServers={https://api.example/,https://192.0.2.2}", ["api.example", "443"]),
        ("apiServers={https://[2001:db8::1]:6443}", ["2001:db8::1", "6443"]),
        ("apiServers={https://api.example/clusters/shop}", []),
        ("apiServers={https://169.254.2.1:10268},platform=openyurt", []),
        ("platform=kubernetes", []),
    ],
)
def test_the_hubs_cleanup_goes_round_the_cluster_ip_where_it_can(settings, address):
    job = render(HUB_CLEANUP, settings)["Job", "edgeproxy-hub-cleanup"]
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert [each["value"] for each in container.get("env", ())] == address


def test_gateway_addresses_that_another_controller_writes_are_left_alone():
    settings = API, HUB_CLEANUP, "hub.controllers.gatewayAddresses=false"
    (container,) = render(*settings)["Job", "edgeproxy-hub-cleanup"]["spec"]["template"]["spec"]["containers"]
    assert "--no-gateway-addresses" in container["args"]
    kinds = {kind for kind, _ in render(*settings, "hub.controllers.groupSlices=false")}
    assert not kinds & {"Job", "Deployment"}
