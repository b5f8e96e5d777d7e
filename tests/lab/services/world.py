"""One node under test, with pods on it, pods on a neighbour, and a stranger on the LAN."""

import itertools
import re

from edgeproxy.lab import objects
from edgeproxy.lab.network import CLUSTER_CIDRS
from edgeproxy.lab.traffic import SILENT, Flow, who_answers
from edgeproxy.lab.waiting import wait_equal, wait_for

BACKENDS = ("nftables", "iptables", "iptables-legacy")
PATIENT, BRIEF = 5, 0.25  # Seconds to wait for an answer that should come, and for one that should not.

CONDITIONS = {
    "": {},
    "unready": {"ready": False, "serving": False},
    "draining": {"ready": False, "serving": True, "terminating": True},
    "gone": {"ready": False, "serving": False, "terminating": True},
}


def reaches(client, address, expected, port=80, protocol="tcp"):
    """Wait until fresh flows get just these answers."""
    expected = set(expected.split())
    timeout = BRIEF if expected == {SILENT} else 1
    wait_equal(lambda: who_answers(client, address, port, protocol, 24 * len(expected), timeout), expected)


def start_ready(node, *flags, **options):
    agent = node.start_agent(*flags, **options)
    wait_for(lambda: "ready:" in agent.output() or not agent.running, "the agent to be ready", 60)
    assert agent.running, agent.output()
    return agent


def nft_rules(node):
    """The Services table, less the numbers of its generation and the pickers that no frontend uses."""
    listing = re.sub(r"g\d+/", "", node.run("nft", "list", "table", "ip", "edgeproxy"))
    blocks = re.findall(r"^\t(?:chain|map|set) .*?^\t}", listing, re.MULTILINE | re.DOTALL)
    used = set(re.findall(r"goto (pick-[^\s,]+)", listing))
    kept = [each for each in blocks if not each.split()[1].startswith("pick-") or each.split()[1] in used]
    return sorted(sorted(re.split(r"\s*(?:[,\n]|elements = \{| \})\s*", each)) for each in kept)


class Service:
    """A dual-stack Service with addresses of its own, of every kind that its type allows."""

    def __init__(self, world, number, endpoints, source_ranges=None, ip_mode="VIP", **spec):
        self.world = world
        self.name = f"svc{number}"
        self.node_port = 30000 + number
        self.health_port = 31000 + number
        self.addresses = {
            "cluster": {4: f"10.96.1.{number}", 6: f"fd96::1:{number}"},
            "external": {4: f"198.51.100.{number}", 6: f"2001:db8:e::{number}"},
            "balancer": {4: f"203.0.113.{number}", 6: f"2001:db8:b::{number}"},
            "node": {4: world.node.ip4, 6: world.node.ip6},
        }
        self.ip = self.addresses["cluster"][4]
        self._ip_mode = ip_mode
        self._spec = {"type": "LoadBalancer", "loadBalancerSourceRanges": source_ranges, **spec}
        self.change()
        self.back(endpoints)

    def vip(self, kind, family=4):
        return self.addresses[kind][family], self.node_port if kind == "node" else 80

    def reaches(self, client, expected, kind="cluster", protocol="tcp", family=4):
        address, port = self.vip(kind, family)
        reaches(client, address, expected, port, protocol)

    def flow(self, client, kind="cluster", protocol="udp", family=4):
        return Flow(client, *self.vip(kind, family), protocol)

    def change(self, **changes):
        self._spec |= changes
        spec = dict(self._spec)
        addresses = self.addresses["cluster"].values()
        if spec["type"] == "ExternalName":
            addresses, spec["externalName"] = (), "example.test"
        elif spec["type"] != "ClusterIP":
            spec.setdefault("ports", objects.ports(80, nodePort=self.node_port))
            spec.setdefault("externalIPs", list(self.addresses["external"].values()))
        if spec["type"] == "LoadBalancer":
            ingress = [{"ip": ip, "ipMode": self._ip_mode} for ip in self.addresses["balancer"].values()]
            spec.setdefault("status", {"loadBalancer": {"ingress": ingress}})
            if spec.get("externalTrafficPolicy") == "Local":
                spec["healthCheckNodePort"] = self.health_port
        self.manifest = objects.service(self.name, *addresses, **spec)
        self.world.source.apply(self.manifest)

    def back(self, endpoints):
        """Pods, as in `local1:draining`, `remote1@zone=z1` or `remote1>9090`. `|` parts slices."""
        self.world.source.apply(
            *(
                self._slice(index, part.split(), family)
                for index, part in enumerate(endpoints.split("|"))
                for family in (4, 6)
            )
        )

    def _slice(self, index, words, family):
        made, port = [], 8080
        for word in words:
            name, state, level, hint, number = re.fullmatch(
                r"(\w+):?(\w*)(?:@(\w+)=(\w+))?>?(\d*)", word
            ).groups()
            host, port = self.world.hosts[name], int(number or port)
            if hasattr(host, "node"):
                made.append(objects.endpoint(host, family, **CONDITIONS[state]))
            else:
                made.append({"addresses": [host.address(family)], "nodeName": host.name})
            if level:
                made[-1]["hints"] = {f"for{level.title()}s": [{"name": hint}]}
        name = f"{self.name}-v{family}-{index}"
        return objects.endpoint_slice(self.name, made, family, name=name, slice_ports=objects.ports(port))


class World:
    def __init__(self, lab, source, group=""):
        self.lab, self.source = lab, source
        site = lab.site("shop")
        self.node, self.neighbour = site.node("here"), site.node("there")
        self.outsider = site.outsider("outsider")
        self.pod = self.node.pod("pod")
        self.hosts = {"pod": self.pod, "node": self.node, "outsider": self.outsider}
        for number in "12":
            self.hosts[f"local{number}"] = self.node.pod(f"local{number}")
            self.hosts[f"remote{number}"] = self.neighbour.pod(f"remote{number}")
        self.hosts["remote2"].serve(9090, "remote2-9090")
        self.node.serve(name="node")
        self.outsider.ip(
            *(
                f"route add {cidr} via {self.node.ip4}"
                for cidr in ("10.96.0.0/12", "198.51.100.0/24", "203.0.113.0/24")
            ),
            *(f"route add {cidr} via {self.node.ip6}" for cidr in ("fd96::/108", "2001:db8::/32")),
        )
        zone = {"topology.kubernetes.io/zone": "z1"}
        source.apply(objects.node(self.node, group, zone), objects.node(self.neighbour, group))
        self._numbers = itertools.count(1)

    def service(self, endpoints, **spec):
        return Service(self, next(self._numbers), endpoints, **spec)

    def start(self, proxy, *flags, **options):
        if proxy == "kube-proxy":
            self.proxy = self.source.start_kube_proxy(self.node, "nftables", "--iptables-min-sync-period=0s")
        else:
            cidrs = ("--cluster-cidr", ",".join(CLUSTER_CIDRS))
            self.proxy = start_ready(
                self.node, *self.source.agent_flags, "--backend", proxy, *cidrs, *flags, **options
            )
        return self.proxy
