"""How long the hub takes to bring many groups, with an application each, into being.

Each group has two nodes. Each application has a Deployment and a Service. All of them exist before the hub
starts, and the time runs from that start until every node is labelled, every object made, and every status
written. No pods run: that would measure Kubernetes' own controllers.
"""

import json
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from edgeproxy.cluster.names import KUBEEDGE_GROUP
from edgeproxy.lab import objects
from edgeproxy.lab.objects import Manifest
from tests.lab.control_plane import ControlPlane, path_of

CRDS = Path(__file__).parent.parent / "daemonset/crds"
NODES_PER_GROUP = 2

_API = "apps.kubeedge.io/v1alpha1"
_GIVE_UP_SECONDS = 600


def converge_seconds(groups: int) -> float:
    """Runs inside the lab's sandbox, on a control plane of its own."""
    api = ControlPlane()
    try:
        api.kubectl("apply", "-f", CRDS)
        api.kubectl("wait", "--for=condition=Established", "--timeout=60s", "-f", CRDS)
        for number in range(groups):
            for manifest in _site(f"site-{number}"):
                api.request("POST", path_of(manifest).rpartition("/")[0], manifest)
        started = time.monotonic()
        hub = api.netns.start(
            "hub", sys.executable, "-m", "edgeproxy", "hub", f"--kubeconfig={api.kubeconfig}"
        )
        for path, count, done in (
            (f"/api/v1/nodes?labelSelector={KUBEEDGE_GROUP}", groups * NODES_PER_GROUP, lambda _: True),
            ("/api/v1/services?labelSelector=edgeproxy.io/application", groups, lambda _: True),
            ("/apis/apps/v1/deployments?", groups, lambda _: True),
            (f"/apis/{_API}/nodegroups?", groups, _group_is_available),
            (f"/apis/{_API}/edgeapplications?", groups, _application_awaits_only_pods),
        ):
            _watch_until(api, path, count, done)
        seconds = time.monotonic() - started
        if not hub.running:
            raise RuntimeError(f"the hub ended:\n{hub.output()[-2000:]}")
        return seconds
    finally:
        api.close()


def _watch_until(api: ControlPlane, path: str, count: int, done: Callable[[Manifest], bool]) -> None:
    """A watch, since polling lists of this size would take a good part of the processors."""
    finished, deadline = set(), time.monotonic() + _GIVE_UP_SECONDS
    while time.monotonic() < deadline:  # The server ends a watch that falls behind.
        with closing(api.connect()) as connection:
            query = "&watch=true&resourceVersion=0&timeoutSeconds=60"
            connection.request("GET", path + query, headers={"Authorization": f"Bearer {api.token}"})
            for line in connection.getresponse():
                item = json.loads(line)["object"]
                if item["kind"] != "Status" and done(item):
                    finished.add(item["metadata"]["name"])
                if len(finished) == count:
                    return
    raise RuntimeError(f"only {len(finished)} of {count} converged in {path}")


def _group_is_available(group: Manifest) -> bool:
    return bool(group.get("status", {}).get("phase") == "Available")


def _application_awaits_only_pods(application: Manifest) -> bool:
    return str(application.get("status", {}).get("message")).startswith("not available: Deployment")


def _site(name: str) -> list[Manifest]:
    ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
    nodes = [
        objects.node(f"{name}-{index}", labels={"site": name}) | ready for index in range(NODES_PER_GROUP)
    ]
    labels = {"app": name}
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "web", "image": "web:1"}]}}
    deployment = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "web"},
        "spec": {"selector": {"matchLabels": labels}, "template": pod},
    }
    application = {
        "workloadTemplate": {"manifests": [deployment, objects.service(name, selector=labels)]},
        "workloadScope": {"targetNodeGroups": [{"name": name, "overriders": {"replicas": 2}}]},
    }
    head = {"apiVersion": _API, "metadata": {"name": name}}
    return [
        *nodes,
        head | {"kind": "NodeGroup", "spec": {"matchLabels": {"site": name}}},
        head | {"kind": "EdgeApplication", "spec": application},
    ]
