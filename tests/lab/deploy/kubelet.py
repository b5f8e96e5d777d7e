"""A stand-in for the DaemonSet controller and the kubelet, which runs containers as plain processes.

A process gets its container's arguments, environment and capabilities, and a real ServiceAccount token.
Paths under its mounts are rewritten. tests/image runs the same pods as real containers.
"""

import itertools
import re
import shutil
import subprocess

from edgeproxy.lab.waiting import wait_for

ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_pod_numbers = itertools.count()


class ProcessPod:
    def __init__(self, api, node, namespace, spec):
        self.node, self.spec = node, spec
        self.name = f"pod{next(_pod_numbers)}"
        self.folder = node.lab.folder / self.name
        self.volumes = {each["name"]: self._volume(each) for each in spec.get("volumes", ())}
        self.account = None
        if spec.get("automountServiceAccountToken"):
            self.account = self.folder / "account"
            self.account.mkdir(parents=True)
            path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{spec['serviceAccountName']}/token"
            (self.account / "token").write_text(api.request("POST", path, {"spec": {}})["status"]["token"])
            shutil.copy(api.ca_file, self.account / "ca.crt")
        for container in spec.get("initContainers", ()):
            process = self.start(container)
            assert process.popen.wait(60) == 0, process.output()
        self.container = spec["containers"][0]
        self.process = self.start(self.container)

    def _volume(self, volume):
        host_path = volume.get("hostPath", {})
        if host_path.get("path") == "/var/lib/edgeproxy":
            path = self.node.state_dir
        elif host_path:
            path = self.node.lab.folder / f"{self.node.name}-root{host_path['path']}"
        else:
            path = self.folder / volume["name"]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch() if host_path.get("type") == "FileOrCreate" else path.mkdir(exist_ok=True)
        return path

    def mounts(self, container):
        """(on the node, in the container, read-only)"""
        declared = container.get("volumeMounts", ())
        mounts = [(self.volumes[each["name"]], each["mountPath"], each.get("readOnly")) for each in declared]
        return mounts + ([(self.account, ACCOUNT, True)] if self.account else [])

    def environment(self, container):
        variables = container.get("env", ())
        assert all(each["valueFrom"]["fieldRef"]["fieldPath"] == "spec.nodeName" for each in variables)
        return {each["name"]: self.node.name for each in variables}

    def start(self, container):
        command = [*container.get("command", ["edgeproxy"]), *container.get("args", ())]
        return self.node.start(container["name"], *self._as_in(container, command))

    def exec(self, *command) -> subprocess.CompletedProcess:
        return self.node.attempt(*self._as_in(self.container, command))

    def _as_in(self, container, command):
        for source, target, _ in self.mounts(container):
            command = [re.sub(f"(^|=){target}", rf"\g<1>{source}", word) for word in command]
        variables = self.environment(container) | {
            "EDGEPROXY_STATE_DIR": self.node.state_dir,
            "EDGEPROXY_CNI_RESULTS": self.folder / "no-cni",
            "EDGEPROXY_RESOLV_CONF": self.node.lab.folder / "resolv.conf",
        }
        added = container.get("securityContext", {}).get("capabilities", {}).get("add")
        confine = ["setpriv", f"--bounding-set=-all,+{',+'.join(added).lower()}"] if added else []
        return ["env", *(f"{key}={value}" for key, value in variables.items()), *confine, *command]

    def probe(self, kind):
        return self.exec(*self.container[kind]["exec"]["command"]).returncode == 0

    def wait_ready(self):
        def ready():
            assert self.process.running, self.process.output()
            return "readinessProbe" not in self.container or self.probe("readinessProbe")

        wait_for(ready, f"{self.name} to be ready", seconds=60, every=0.2)

    def stop(self):
        self.process.stop()
        self.process.kill()


class Kubelet:
    """`sync` makes the node run what the DaemonSets in the API say."""

    def __init__(self, api, node, pod_class=ProcessPod):
        self.api, self.node, self._pod_class = api, node, pod_class
        self.pods = {}

    def sync(self):
        labels = self.api.request("GET", f"/api/v1/nodes/{self.node.name}")["metadata"]["labels"]
        daemon_sets = self.api.request("GET", "/apis/apps/v1/daemonsets")["items"]
        wanted = {each["metadata"]["name"]: each for each in daemon_sets if _fits(each, labels)}
        for name in self.pods.keys() - wanted.keys():
            self.pods.pop(name).stop()
        for name, daemon_set in wanted.items():
            old, spec = self.pods.get(name), daemon_set["spec"]["template"]["spec"]
            strategy = daemon_set["spec"]["updateStrategy"]
            if old and (old.spec == spec or strategy["type"] == "OnDelete"):
                continue
            surges = strategy.get("rollingUpdate", {}).get("maxSurge")
            if old and not surges:
                old.stop()
            self.pods[name] = self._pod_class(self.api, self.node, daemon_set["metadata"]["namespace"], spec)
            self.pods[name].wait_ready()
            if old and surges:
                old.stop()


def _fits(daemon_set, labels):
    spec = daemon_set["spec"]["template"]["spec"]
    affinity = spec.get("affinity", {}).get("nodeAffinity", {})
    for term in affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {}).get(
        "nodeSelectorTerms", ()
    ):
        for rule in term["matchExpressions"]:
            if (labels.get(rule["key"]) in rule["values"]) != (rule["operator"] == "In"):
                return False
    return spec.get("nodeSelector", {}).items() <= labels.items()
