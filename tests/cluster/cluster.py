"""Three real nodes and a whole control plane, with no service proxy and no DNS until a test installs one.

For failures there are `machines[name].power_off` and `power_on`, `kill_agent`, and `sites[name].cut_uplink`.
"""

import json
from contextlib import ExitStack, closing
from pathlib import Path

from edgeproxy.lab.network import CLUSTER_CIDRS, Lab
from edgeproxy.lab.waiting import wait_for
from tests.cluster.machine import BUILT, UPSTREAM, Machine
from tests.lab.control_plane import API_URL, SERVICE_CIDRS, ControlPlane
from tests.lab.dns.upstream import Upstream

SITES = {"a": ("a1", "a2"), "b": ("b1",)}  # Each has a LAN of its own.
NODES = [name for names in SITES.values() for name in names]
AGENTS = "app.kubernetes.io/name=edgeproxy"

# kubeadm's, less what CoreDNS 1.8 cannot read.
_COREFILE = """.:53 {
    errors
    health {
        lameduck 5s
    }
    ready
    kubernetes cluster.local in-addr.arpa ip6.arpa
    forward . /etc/resolv.conf
}"""


class _ControlPlane(ControlPlane):
    disabled_admission = ""


class Cluster:
    def __init__(self):
        assert (BUILT / "images.tar").exists(), "run tests/cluster/images/build.sh"
        with ExitStack() as stack:
            self.api = api = _ControlPlane(
                *("--allow-privileged", "--kubelet-preferred-address-types=InternalIP"),
                *("--authorization-mode=Node", "--enable-admission-plugins=NodeRestriction"),
                users=[(f"system:node:{name}", "system:nodes") for name in NODES],
            )
            stack.callback(api.close)
            self.lab = lab = stack.enter_context(Lab(api.netns))
            records = {("example.com", "A"): ["192.0.2.1"]}
            stack.enter_context(closing(Upstream(lab.router, UPSTREAM, records=records)))
            self.sites = {name: lab.site(name) for name in SITES}
            nodes = [self.sites[site].node(name) for site, names in SITES.items() for name in names]
            self.machines = {node.name: self._join(node) for node in nodes}
            for machine in self.machines.values():
                stack.callback(machine.power_off)
                machine.power_on()
            self._add_coredns_with_no_pod()
            api.start_controller_manager("*", f"--root-ca-file={api.ca_file}")
            flags = (f"--kubeconfig={api.kubeconfig}", "--leader-elect=false", "--secure-port=0")
            api.netns.start("scheduler", "kube-scheduler", *flags)
            self.until(self._nodes_ready, "the nodes to be ready", 180)
            self.until(lambda: api.find("/api/v1/namespaces/default/serviceaccounts/default"), "controllers")
            self.close = stack.pop_all().close

    def _join(self, node):
        spec = {"podCIDR": node.pod_cidrs[0], "podCIDRs": node.pod_cidrs}
        self.api.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node.name}, "spec": spec})
        authority = self.api.ca_file
        path = self.api.write_kubeconfig(node.name, self.api.tokens[f"system:node:{node.name}"])
        machine = Machine(node, path.read_text().replace(str(authority), "/etc/node/ca.crt"))
        (machine.disk / "etc/node/ca.crt").write_text(authority.read_text())
        return machine

    def _nodes_ready(self):
        for machine in self.machines.values():
            machine.check_running()
        nodes = self.api.request("GET", "/api/v1/nodes")["items"]
        return all(is_ready(node) and not node["spec"].get("taints") for node in nodes)

    def until(self, condition, what, seconds=90):
        return wait_for(condition, what, seconds, every=0.3)

    def pods(self, selector="", node=None):
        """Of every namespace, with those that are being deleted."""
        on_node = f"&fieldSelector=spec.nodeName={node}" if node else ""
        return self.api.request("GET", f"/api/v1/pods?labelSelector={selector}{on_node}")["items"]

    def ready_pod(self, selector, node):
        """Waits until that node has one such pod, and it is ready."""

        def only():
            pods = self.pods(selector, node)
            settled = len(pods) == 1 and is_ready(pods[0]) and "deletionTimestamp" not in pods[0]["metadata"]
            return settled and pods[0]

        return self.until(only, f"one ready pod of {selector} on {node}")

    def agent_on(self, node):
        return self.ready_pod(AGENTS, node)

    def kill_agent(self, node):
        """With SIGKILL, behind the kubelet's back."""
        self.machines[node].task("kill --signal=KILL", self.agent_on(node))

    def ask_agent(self, node, *command):
        return json.loads(self.exec(self.agent_on(node), "edgeproxy", *command, "-ojson"))

    def network_of(self, pod):
        return self.machines[pod["spec"]["nodeName"]].network_of(pod)

    def exec(self, pod, *command):
        names = pod["metadata"]
        return self.api.kubectl("exec", f"--namespace={names['namespace']}", names["name"], "--", *command)

    def add_kube_proxy(self, mode):
        """Called again, it changes the mode of the pods that start afterwards."""
        self._add_on("kube-proxy", mode)

    def _add_coredns_with_no_pod(self):
        self._add_on("coredns")
        self.api.kubectl("scale", "--namespace=kube-system", "deployment/coredns", "--replicas=0")
        path = "/api/v1/namespaces/kube-system/configmaps/coredns"
        self.api.request("PATCH", path, {"data": {"Corefile": _COREFILE}})

    def _add_on(self, name, mode=""):
        """From kubeadm's own manifests."""
        kubeadm = {
            "apiVersion": "kubeadm.k8s.io/v1beta4",
            "kind": "ClusterConfiguration",
            "kubernetesVersion": "v1.34.3",
            "controlPlaneEndpoint": API_URL.removeprefix("https://"),
            "dns": {"imageTag": "v1.8.4"},
            "networking": {"serviceSubnet": ",".join(SERVICE_CIDRS)},
        }
        kube_proxy = {
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "mode": mode,
            "clusterCIDR": ",".join(CLUSTER_CIDRS),
            "conntrack": {"maxPerCore": 0},  # The table's size is the whole machine's.
            "oomScoreAdj": 0,
        }
        config = self.lab.folder / "kubeadm.yaml"
        config.write_text(f"{json.dumps(kubeadm)}\n---\n{json.dumps(kube_proxy)}\n")
        flags = (f"--config={config}", f"--kubeconfig={self.api.kubeconfig}")
        self.api.netns.run("kubeadm", "init", "phase", "addon", name, *flags)

    def traces(self):
        """What is left of edgeproxy in the nodes' network state and state folders."""
        script = "nft list ruleset; iptables-legacy-save; ip address; ip rule; ip route show table all"
        return [
            f"{name}: {line}"
            for name, machine in self.machines.items()
            for line in (
                *machine.node.run("sh", "-c", script).lower().splitlines(),
                *(f"edgeproxy/{path.name}" for path in machine.disk.glob("lib/edgeproxy/*")),
                *(path.name for path in machine.static_pods.iterdir()),
            )
            if "edgeproxy" in line or "169.254.96.16" in line
        ]

    def describe(self):
        """(title, text) for the report of a test that failed."""
        yield "pods", self.api.kubectl("get", "nodes,pods,daemonsets,services", "-A", "--output=wide")
        yield "warnings", self.api.kubectl("events", "--all-namespaces", "--types=Warning")[-6000:]
        for machine in self.machines.values():
            errors = [line for line in machine.log("kubelet").splitlines() if line.startswith(("E", "F"))]
            yield f"{machine.name}: the kubelet's errors", "\n".join(errors[-5:])
            for log in sorted(Path(machine.disk, "log/pods").glob("kube-system_*/*/*.log")):
                yield f"{machine.name}: {log.parts[-3]}", log.read_text(errors="replace")[-2000:]


def restarts(pod):
    return pod["status"]["containerStatuses"][0]["restartCount"]


def is_ready(pod_or_node):
    conditions = pod_or_node["status"].get("conditions", ())
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)
