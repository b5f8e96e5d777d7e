"""A lab node that runs a real kubelet, containerd and the standard CNI plugins."""

import json
import shutil
from pathlib import Path

from edgeproxy.lab.netns import Netns
from tests.cluster import cgroups

ROOT = Path(__file__).parents[2]
BUILT = ROOT / "build/cluster"  # By images/build.sh.
KUBE_DNS, UPSTREAM = "10.96.0.10", "172.30.0.1"

AGNHOST = "registry.k8s.io/e2e-test-images/agnhost:2.53"
_IMAGE_NAMES = {
    "edgeproxy": "localhost/edgeproxy:0.1.0",
    "release": "localhost/edgeproxy:released",
    "agnhost": AGNHOST,
    "kube-proxy": "registry.k8s.io/kube-proxy:v1.34.3",
    "coredns": "registry.k8s.io/coredns/coredns:v1.8.4",
}

_CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]  # It would write to /opt.
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/edgeproxy-lab/pause:latest"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {bin_dir = "/usr/lib/cni", conf_dir = "/etc/node/cni"}
"""

_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "clusterDNS": [KUBE_DNS],
    "clusterDomain": "cluster.local",
    "staticPodPath": "/etc/kubernetes/manifests",
    # Nothing outside the lab can reach its port.
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    # The rest keeps it from judging, or changing, the machine that it shares.
    "cgroupDriver": "cgroupfs",
    "failCgroupV1": False,
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "evictionHard": {"memory.available": "0%"},
    "imageGCHighThresholdPercent": 100,
    "localStorageCapacityIsolation": False,
    "volumePluginDir": "/var/lib/kubelet/volume-plugins",
}


class Machine:
    """`node` is its network, for the lab's own tools. Its disk is in memory, and outlasts `power_off`."""

    def __init__(self, node, kubeconfig):
        self.node, self.name = node, node.name
        self.disk = node.lab.folder / f"{node.name}-disk"
        self.static_pods = self.disk / "manifests"
        self._init = self._cgroup = None
        for folder in (
            "etc/node/cni",
            "etc/kubernetes/manifests",
            "manifests",
            "work",
            "lib",
            "log",
            "sysctls",
        ):
            (self.disk / folder).mkdir(parents=True)
        files = {
            "resolv.conf": f"nameserver {UPSTREAM}\n",
            "node/containerd.toml": _CONTAINERD,
            "node/kubelet.json": json.dumps(_KUBELET),
            "node/kubeconfig": kubeconfig,
            "node/cni/10-lab.conflist": json.dumps(_pod_network(node)),
            "node/image-names": "".join(
                f"localhost/edgeproxy-lab/{built}:latest {name}\n" for built, name in _IMAGE_NAMES.items()
            ),
        }
        for name, content in files.items():
            (self.disk / "etc" / name).write_text(content)
        for log in ("kubelet.log", "containerd.log"):
            (self.disk / "log" / log).touch()

    def power_on(self):
        # Conntrack's size is the whole machine's. Go on only if the kernel keeps it from this node's pods.
        sizes = (f"/proc/sys/net/netfilter/nf_conntrack_{name}" for name in ("max", "buckets"))
        assert self.node.run("stat", "--format=%a", *sizes).split() == ["444", "444"], "the kernel is too old"
        self.node.replug()
        self.node.sysctl({f"net.bridge.bridge-nf-call-{name}": 1 for name in ("iptables", "ip6tables")})
        variables = {
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            "TMPDIR": "/run",
            "NODE_NAME": self.name,
            "NODE_IPS": f"{self.node.ip4},{self.node.ip6}",
            "KUBELET": shutil.which("kubelet"),
            "IMAGES": BUILT / "images.tar",
            "CGROUP_V1": " ".join(cgroups.v1_hierarchies()),
        }
        self._cgroup = cgroups.Cgroup()
        command = self._cgroup.around(
            *("env", "-i", *(f"{key}={value}" for key, value in variables.items())),
            *("unshare", "--mount", "--uts", "--ipc", "--cgroup", "--pid", "--fork", "--kill-child"),
            *("--mount-proc", Path(__file__).with_name("boot.sh"), self.disk),
        )
        self._init = self.node.start("boot", *command)

    def power_off(self):
        """As when the plug is pulled: no process is warned, and only files stay."""
        if self._cgroup:
            self.node.unplug()
            self._init.kill()
            self._cgroup.close()
            self._cgroup = None
            self.node.reboot()
            self.node.unplug()

    def check_running(self):
        assert self._init.running, f"{self.name} has halted:\n{self._init.output()}"

    def log(self, daemon):
        return (self.disk / f"log/{daemon}.log").read_text(errors="replace")

    def run(self, *command):
        """As root on the node, where its files and processes are seen."""
        return self.node.run("nsenter", f"--target={self._pid()}", "--mount", "--pid", "--uts", *command)

    def task(self, action, pod, *arguments):
        """Runs `ctr tasks` on the pod's container."""
        task = pod["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
        return self.run("ctr", "--namespace=k8s.io", "tasks", *action.split(), task, *arguments)

    def network_of(self, pod):
        """A running pod's network, to send from with the lab's own tools."""
        files = sorted(self.disk.glob("lib/cni/results/lab-*"), key=lambda path: path.stat().st_mtime)
        *_, newest = (text for text in map(Path.read_text, files) if pod["metadata"]["uid"] in text)
        links = json.loads(newest)["result"]["interfaces"]
        (name,) = (Path(each["sandbox"]).name for each in links if "sandbox" in each)
        return _PodNetwork(pod["metadata"]["name"], Path(f"/proc/{self._pid()}/root/run/netns/{name}"))

    def _pid(self):
        """Of its process 1, which is the one child of `unshare`."""
        return int(self.node.run("pgrep", "--parent", str(self._init.pid)))


class _PodNetwork(Netns):
    def __init__(self, name, path):
        self.name, self.path = name, path


def _pod_network(node):
    """As flannel's host-gw sets it up. The lab has made the routes between nodes."""
    addresses = {
        "type": "host-local",
        "ranges": [[{"subnet": cidr}] for cidr in node.pod_cidrs],
        "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
    }
    bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "hairpinMode": True, "ipam": addresses}
    portmap = {"type": "portmap", "capabilities": {"portMappings": True}}
    return {"cniVersion": "1.0.0", "name": "lab", "plugins": [bridge, portmap]}
