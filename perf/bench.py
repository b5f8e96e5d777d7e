"""The lab that every measurement shares: one API server, and one node for each contender."""

import shutil
import subprocess
import time
from collections import defaultdict
from pathlib import Path

from edgeproxy.lab import objects
from edgeproxy.lab.lookups import DNS_ADDRESS, lookup
from edgeproxy.lab.network import CLOUD_ADDRESS, CLUSTER_CIDRS, Lab
from edgeproxy.lab.traffic import ask
from edgeproxy.lab.waiting import wait_equal, wait_for
from perf import usage, workload
from tests.lab.control_plane import ControlPlane

OURS, PEER = "edgeproxy", "peer"
SIDES = (OURS, PEER)

# kubeadm's, less what 1.8.4 lacks. Unlike kubeadm's, it caches cluster names too, which favours CoreDNS.
_COREFILE = """.:53 {{
    bind {address}
    errors
    kubernetes cluster.local in-addr.arpa ip6.arpa {{
        kubeconfig {kubeconfig} lab
        pods insecure
        fallthrough in-addr.arpa ip6.arpa
        ttl 30
    }}
    prometheus 127.0.0.1:9153
    forward . {upstream} {{
        max_concurrent 1000
    }}
    cache 30
    loadbalance
}}
"""
_UPSTREAM = """.:53 {
    template IN A {
        answer "{{ .Name }} 300 IN A 192.0.2.1"
    }
    template IN AAAA {
        answer "{{ .Name }} 300 IN AAAA 2001:db8::1"
    }
}
"""
# As NodeLocal DNSCache has it, so that neither side pays for conntrack.
_UNTRACKED = f"""table ip local-dns {{
    chain prerouting {{ type filter hook prerouting priority raw; ip daddr {DNS_ADDRESS} notrack; }}
    chain output {{ type filter hook output priority raw; ip saddr {DNS_ADDRESS} notrack; }}
}}"""


class Results(defaultdict):
    """Lists of samples, by names such as `start/5000/edgeproxy`."""

    def __init__(self):
        super().__init__(list)
        self._began = time.monotonic()

    def add(self, value, *name):
        self["/".join(map(str, name))].append(value)
        self.say(f"  {'/'.join(map(str, name))}: {value:.4g}")

    def say(self, text):
        minutes, seconds = divmod(int(time.monotonic() - self._began), 60)
        print(f"[{minutes:2}:{seconds:02}] {text}", flush=True)


class Bench:
    def __init__(self, results, quick):
        self.results, self.quick = results, quick
        self.rounds = 1 if quick else 3
        self.size = 0
        self.api = ControlPlane()
        self.lab = Lab(self.api.netns)
        self.site = self.lab.site("shop")
        self.nodes = {side: self.site.node(f"{side}-node") for side in SIDES}
        self.holder = self.site.node(workload.HOLDERS[0])
        self.farms = {name: self.holder.pod(name) for name in workload.FARMS}
        self.clients = {}
        for name, cidr in workload.FARMS.items():
            self.farms[name].ip(f"route add local {cidr} dev lo")
            self.holder.ip(f"route add {cidr} via {self.farms[name].ip4}")
        self.api.apply(*(objects.node(node, "shop") for node in self.nodes.values()))
        self.api.apply(
            objects.service("kube-dns", "10.96.0.10", namespace="kube-system", ports=objects.ports(53))
        )
        self.group_holders(len(workload.HOLDERS))
        (self.lab.folder / "upstream").write_text(_UPSTREAM)
        self.api.netns.start("upstream", "coredns", "-conf", self.lab.folder / "upstream")

    def group_holders(self, count):
        """Put this many of the endpoints' Nodes in the contenders' group."""
        holders = [self.holder, *workload.HOLDERS[1:]]
        self.api.apply(
            *(objects.node(each, "shop" if index < count else "depot") for index, each in enumerate(holders))
        )

    def grow(self, size):
        self.results.say(f"Growing the cluster to {size} Services")
        numbers = range(self.size, size)
        workload.create(
            self.api, [make(each) for each in numbers for make in (workload.service, workload.endpoint_slice)]
        )
        self.size = size

    def compile(self, name):
        program = self.lab.folder / name
        subprocess.run(["gcc", "-O2", "-o", program, Path(__file__).with_name(f"{name}.c")], check=True)
        return program

    def wipe(self, side):
        """A node with no process, no rule and no cache, on a machine that has finished tidying up."""
        node = self.nodes[side]
        node.reboot()
        shutil.rmtree(node.state_dir, ignore_errors=True)
        node.ip(*(f"route add {cidr} via {self.holder.ip4}" for cidr in workload.FARMS.values()))
        self.clients[side] = node.pod(f"{side}-client", 2)
        wait_for(lambda: ask(self.clients[side], "10.128.0.1", 8080).client, "the farm")
        self.settle()
        return node

    def settle(self):
        """Wait, for 20 s at most, until the machine is nearly idle."""
        for _ in range(1 if self.quick else 60):
            before = usage.machine_ticks()
            time.sleep(0.3)
            spent = {kind: ticks - before[kind] for kind, ticks in usage.machine_ticks().items()}
            if spent["idle"] > 0.85 * sum(spent.values()):
                return

    def start_proxy(self, side, backend="nftables", *flags, **how):
        if side == PEER:
            return self.api.start_kube_proxy(self.nodes[side], backend)
        own = ("--backend", backend, "--cluster-cidr", CLUSTER_CIDRS[0], "--upstream", CLOUD_ADDRESS, *flags)
        return self.nodes[side].start_agent(*self.api.agent_flags, *own, **how)

    def hold_dns_address(self):
        self.nodes[PEER].ip(f"address replace {DNS_ADDRESS}/32 dev lo")
        self.nodes[PEER].nft(f"table ip local-dns; delete table ip local-dns\n{_UNTRACKED}")

    def start_coredns(self):
        self.hold_dns_address()
        corefile = self.lab.folder / "Corefile"
        corefile.write_text(
            _COREFILE.format(address=DNS_ADDRESS, kubeconfig=self.api.kubeconfig, upstream=CLOUD_ADDRESS)
        )
        coredns = self.nodes[PEER].start("coredns", "coredns", "-conf", corefile)
        self.until_resolving(PEER)
        return coredns

    def until_resolving(self, side):
        last = self.size - 1
        wait_equal(
            lambda: lookup(self.clients[side], f"svc-{last}", timeout=0.2), workload.cluster_ip(last), 120
        )

    def until_served(self, side, number, farm="usual", since=None):
        """The seconds until a Service leads to that farm. Probes thin out, so that they steal little time."""
        since = since or time.monotonic()
        while ask(self.clients[side], workload.cluster_ip(number), 80, timeout=0.005).server != farm:
            waited = time.monotonic() - since
            if waited > 600:
                raise TimeoutError(f"{side} never served Service {number}")
            time.sleep(waited / 100)
        return time.monotonic() - since

    def running_agent(self, backend="nftables", *flags):
        self.wipe(OURS)
        agent = self.start_proxy(OURS, backend, *flags)
        self.until_served(OURS, self.size - 1)
        self.until_resolving(OURS)
        self.settle()
        return agent

    def time_a_change(self, side, number, farm):
        manifest = workload.endpoint_slice(number, farm)
        began = time.monotonic()
        workload.replace(self.api, manifest)
        return self.until_served(side, number, farm, began)

    def time_a_start(self, side, backend="nftables", *flags, **how):
        """The process, its peak memory (still being watched), and the seconds until all Services work."""
        self.wipe(side)
        began = time.monotonic()
        process = self.start_proxy(side, backend, *flags, **how)
        peak = usage.PeakMemory(process)
        seconds = self.until_served(side, self.size - 1, since=began)
        for number in range(0, self.size, max(1, self.size // 100)):
            if ask(self.clients[side], workload.cluster_ip(number), 80).server != "usual":
                seconds = self.until_served(side, number, since=began)
        return process, peak, seconds

    def close(self):
        self.lab.close()
        self.api.close()
