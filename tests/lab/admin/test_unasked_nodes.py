"""Why `--all-nodes` cannot ask a node, in a real API server's words. tests/cluster has nodes that answer."""

import json
import socket

import pytest

from edgeproxy.lab import objects
from edgeproxy.lab.network import CLOUD_ADDRESS

PODS = "/api/v1/namespaces/kube-system/pods"


def add_node(api, name, kubelet_port, ready="True", running=True):
    status = {
        "addresses": [{"type": "InternalIP", "address": CLOUD_ADDRESS}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet_port}},
        "conditions": [{"type": "Ready", "status": ready, "lastTransitionTime": "2026-03-01T08:00:00Z"}],
    }
    api.apply(objects.node(name, "shop", {"name": name}) | {"status": status})
    container = {"name": "edgeproxy", "image": "edgeproxy"}
    pod = {"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [container]}}
    pod["metadata"] = {
        "name": name,
        "namespace": "kube-system",
        "labels": {"app.kubernetes.io/name": "edgeproxy"},
    }
    if running:
        pod["spec"]["nodeName"] = name
        pod["status"] = {"containerStatuses": [container | {"state": {"running": {}}}]}
    else:  # As a DaemonSet leaves it to the scheduler.
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        pod["spec"]["affinity"] = {"nodeAffinity": required}
    api.apply(pod)


@pytest.fixture
def viewer(api):
    """The kubeconfig of someone who may list Nodes, and the pods of kube-system."""
    commands = (
        "serviceaccount viewer",
        "role viewer --verb=list --resource=pods",
        "rolebinding viewer --role=viewer --serviceaccount=kube-system:viewer",
        "clusterrolebinding viewer --clusterrole=system:node-proxier --serviceaccount=kube-system:viewer",
    )
    for command in commands:
        api.kubectl("--namespace=kube-system", "create", *command.split())
    yield api.write_kubeconfig(
        "viewer", api.kubectl("--namespace=kube-system", "create", "token", "viewer").strip()
    )
    api.kubectl(
        "--namespace=kube-system", "delete", "serviceaccount,role,rolebinding,clusterrolebinding", "viewer"
    )
    api.request("DELETE", f"{PODS}?gracePeriodSeconds=0")


def test_each_node_that_cannot_be_asked_is_listed_with_its_reason(api, viewer):
    def ask(kubeconfig, *flags):
        return api.netns.attempt(
            "kubectl-edgeproxy", "status", "--all-nodes", f"--kubeconfig={kubeconfig}", *flags
        )

    with (
        api.netns.socket(socket.AF_INET, socket.SOCK_STREAM) as hung,
        api.netns.socket(socket.AF_INET, socket.SOCK_STREAM) as closed,
    ):
        hung.bind((CLOUD_ADDRESS, 0))
        closed.bind((CLOUD_ADDRESS, 0))
        hung.listen()
        add_node(api, "hung", hung.getsockname()[1])
        add_node(api, "away", hung.getsockname()[1], ready="Unknown")
        add_node(api, "closed", closed.getsockname()[1], ready="False")
        add_node(api, "full", closed.getsockname()[1], running=False)
        api.apply(objects.node("cloud"))

        done = ask(api.kubeconfig, "--selector=name=hung", "--timeout=1")
        assert done.returncode == 3 and "timed-out on hung" in done.stdout

        done = ask(api.kubeconfig, "--selector=name!=hung", "-ojson")
        unasked = {each["node"]: each for each in json.loads(done.stdout)["unasked"]}
        assert done.returncode == 3 and {node: each["reason"] for node, each in unasked.items()} == {
            "away": "node-offline",
            "closed": "unreachable",
            "full": "agent-not-running",
            "cloud": "no-agent-pod",
        }
        assert (
            "connection refused" in unasked["closed"]["detail"] and "2026-03-01" in unasked["away"]["detail"]
        )

        done = ask(viewer, "--selector=name in (hung,closed)")
        assert done.returncode == 3 and done.stdout.splitlines()[1].split()[:3] == ["shop", "0/2", "-"]
        assert "denied on 2 nodes: closed, hung" in done.stdout and done.stdout.count("is forbidden") == 1
