"""A cluster as a new user has it."""

import threading
from contextlib import ExitStack, closing, contextmanager

from edgeproxy.lab import objects
from edgeproxy.lab.network import CLUSTER_CIDRS, Lab
from edgeproxy.lab.traffic import Flow, ask
from edgeproxy.lab.waiting import wait_equal
from tests.lab.admin.operating import resolve
from tests.lab.deploy.kubelet import Kubelet, ProcessPod
from tests.lab.deploy.manual import Reader
from tests.lab.dns.upstream import Upstream

WEB, KUBE_DNS, UPSTREAM = "10.96.0.20", "10.96.0.10", "172.30.0.1"
WEB_NAME = "web.default.svc.cluster.local"


def workload(kind, namespace, name, command, **spec):
    labels = {"app": name}
    container = {"name": name, "image": f"localhost/{name}", "command": [str(word) for word in command]}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    return {
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": {"namespace": namespace, "name": name},
        "spec": {"selector": {"matchLabels": labels}, "template": template, **spec},
    }


class Shop:
    """The node shop-1 has a client and a web server. The factory has another server, and CoreDNS."""

    def __init__(self, api, pod_class=ProcessPod):
        self.api, self._closing = api, ExitStack()
        self.lab = lab = self._closing.enter_context(Lab(api.netns))
        self._closing.callback(self._forget)
        self._closing.enter_context(
            closing(Upstream(lab.router, UPSTREAM, records={("example.com", "A"): ["192.0.2.1"]}))
        )
        (lab.folder / "resolv.conf").write_text(f"nameserver {UPSTREAM}\n")
        self.node, factory = lab.site("shop").node("shop-1"), lab.site("factory").node("factory-1")
        self.client, self._dns_pod, self._coredns = self.node.pod("client"), factory.pod("coredns"), None
        api.apply(
            *(
                objects.node(self.node, labels={"kubernetes.io/os": "linux"}),
                objects.node("shop-2"),
                objects.node(factory, "factory"),
            ),
            objects.service("web", WEB),
            objects.endpoint_slice("web", [self.node.pod("near"), factory.pod("far")]),
            objects.service("kube-dns", KUBE_DNS, namespace="kube-system", ports=objects.ports(53)),
        )
        self.kubelet = Kubelet(api, self.node, pod_class)
        self.reader = Reader(api, self.kubelet, self._scale_coredns)

    def start_kube_proxy_and_coredns(self, mode):
        kube_proxy = (
            *("kube-proxy", f"--kubeconfig={self.api.kubeconfig}", f"--proxy-mode={mode}"),
            *("--hostname-override=shop-1", f"--cluster-cidr={','.join(CLUSTER_CIDRS)}"),
            *("--conntrack-max-per-core=0", "--oom-score-adj=0"),
        )
        self.api.apply(
            workload("DaemonSet", "kube-system", "kube-proxy", kube_proxy),
            workload("Deployment", "kube-system", "coredns", ["coredns"], replicas=2),
        )
        self.reader.sync()
        self.wait_served()

    def _scale_coredns(self):
        deployment = self.api.find("/apis/apps/v1/namespaces/kube-system/deployments/coredns")
        wanted = bool(deployment and deployment["spec"]["replicas"])
        if wanted == bool(self._coredns):
            return
        if wanted:
            corefile = self.lab.folder / "Corefile"
            corefile.write_text(
                f". {{\n kubernetes cluster.local {{\n kubeconfig {self.api.kubeconfig} lab\n }}\n}}\n"
            )
            self._coredns = self._dns_pod.start("coredns", "coredns", "-conf", corefile)
            wait_equal(lambda: resolve(self.client, WEB_NAME, self._dns_pod.ip4), [WEB], seconds=60)
        else:
            self._coredns = self._coredns.kill()
        pods = [self._dns_pod] * wanted
        self.api.apply(
            objects.endpoint_slice("kube-dns", pods, namespace="kube-system", slice_ports=objects.ports(53))
        )

    def wait_served(self, resolver=KUBE_DNS):
        wait_equal(lambda: resolve(self.client, WEB_NAME, resolver, timeout=0.5), [WEB], seconds=60)
        wait_equal(lambda: ask(self.client, WEB, 80).server in ("near", "far"), True)

    @contextmanager
    def losing_nothing(self):
        """Meanwhile every query and new connection must succeed, and one old connection must last."""
        seen, done = [], threading.Event()

        def keep_asking():
            while not done.wait(0.02):
                step = self.reader.last_command
                addresses = resolve(self.client, WEB_NAME, KUBE_DNS, timeout=10)
                server = ask(self.client, WEB, 80, timeout=10).server
                seen.append((step, addresses, server))

        asking = threading.Thread(target=keep_asking)
        with Flow(self.client, WEB, 80) as lasting:
            first = lasting.ask(10)
            asking.start()
            try:
                yield
            finally:
                done.set()
                asking.join()
            assert lasting.ask(10) == first
        lost = [each for each in seen if each[1] != [WEB] or each[2] not in ("near", "far")]
        assert seen and not lost, lost

    def traces(self):
        """Lines of the node's network state that name edgeproxy or its DNS address."""
        script = "nft list ruleset; iptables-legacy-save; ip address; ip rule; ip route show table all"
        lines = self.node.run("sh", "-c", script).lower().splitlines()
        return [line for line in lines if "edgeproxy" in line or "169.254.96.16" in line]

    def _forget(self):
        for each in self.kubelet.pods.values():
            each.stop()
        self.api.kubectl("delete", "--all-namespaces", "--all", "daemonsets,deployments,secrets")
        ours = "--selector=app.kubernetes.io/instance=edgeproxy"
        self.api.kubectl(
            "delete", "--all-namespaces", ours, "serviceaccounts,clusterroles,clusterrolebindings"
        )

    def close(self):
        self._closing.close()
