"""A stand-in for the kubelets: each scheduled pod becomes a lab pod that answers with its name."""

from edgeproxy.lab import objects


class Kubelets:
    def __init__(self, cloud, nodes):
        self.cloud, self.nodes = cloud, {node.name: node for node in nodes}
        self.pods = {}  # Lab pods, by name.

    def register(self, name, labels):
        manifest = objects.node(self.nodes[name], labels=labels)
        room = {"cpu": "4", "memory": "4Gi", "pods": "50"}
        manifest["status"] |= {
            "allocatable": room,
            "capacity": room,
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        self.cloud.apply(manifest)

    def sync(self):
        """One pass. The test calls it while it waits, so nothing starts behind the test's back."""
        for pod in self.cloud.request("GET", "/api/v1/pods?fieldSelector=spec.nodeName!=")["items"]:
            name = pod["metadata"]["name"]
            path = f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{name}"
            if "deletionTimestamp" in pod["metadata"]:
                if name in self.pods:
                    self.pods.pop(name).delete()
                self.cloud.request("DELETE", f"{path}?gracePeriodSeconds=0")
            elif name not in self.pods:
                started = self.pods[name] = self.nodes[pod["spec"]["nodeName"]].pod(name)
                status = {
                    "phase": "Running",
                    "podIP": started.ip4,
                    "podIPs": [{"ip": started.ip4}, {"ip": started.ip6}],
                    "conditions": [
                        {"type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"}
                    ],
                }
                self.cloud.request("PATCH", f"{path}/status", {"status": status})

    def named(self, prefix):
        return {name for name in self.pods if name.startswith(prefix)}
