"""The chart's DaemonSet under the real controller. The test stands in for the scheduler and the kubelets."""

from datetime import UTC, datetime, timedelta

import pytest

from edgeproxy.lab import objects
from edgeproxy.lab.waiting import wait_equal
from tests.lab.control_plane import path_of
from tests.quick.admin.test_chart import API, render

PODS = "/api/v1/namespaces/default/pods"
# How much later than the first each node says that its pod became ready. The last one's clock is wrong.
SECONDS_LATER = {"prompt": 0, "slow": 5, "ahead": 3600}


@pytest.fixture
def daemon_set(api):
    made = render(API, "maxSurge=100%")["DaemonSet", "edgeproxy"]
    api.apply(*(objects.node(name, labels={"kubernetes.io/os": "linux"}) for name in SECONDS_LATER))
    api.apply(made)
    controller = api.start_controller_manager("daemonset")
    yield made
    controller.kill()
    api.delete(made)
    for path in (PODS, "/apis/apps/v1/namespaces/default/controllerrevisions"):
        api.request("DELETE", f"{path}?labelSelector=app.kubernetes.io/name=edgeproxy")


def test_a_rollout_ends_whenever_its_pods_become_ready(api, daemon_set):
    def pods():
        found = api.request("GET", f"{PODS}?labelSelector=app.kubernetes.io/name=edgeproxy")["items"]
        return {pod["metadata"]["name"]: node_of(pod) for pod in found}

    def set_ready(name, since):
        ready = {"type": "Ready", "status": "True", "lastTransitionTime": f"{since:%FT%TZ}"}
        api.request("PATCH", f"{PODS}/{name}/status", {"status": {"phase": "Running", "conditions": [ready]}})

    wait_equal(lambda: len(pods()), len(SECONDS_LATER))
    old = pods()
    for name in old:
        set_ready(name, datetime.now(UTC) - timedelta(days=1))
    restarted = {"spec": {"template": {"metadata": {"annotations": {"restarted": "once"}}}}}
    api.request("PATCH", path_of(daemon_set), restarted)
    wait_equal(lambda: len(pods()), 2 * len(old))

    new = {name: node for name, node in pods().items() if name not in old}
    for name, node in new.items():
        set_ready(name, datetime.now(UTC) + timedelta(seconds=SECONDS_LATER[node]))
    wait_equal(pods, new)


def node_of(pod):
    required = pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    return required["nodeSelectorTerms"][0]["matchFields"][0]["values"][0]
