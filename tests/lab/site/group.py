"""A group of nodes on one LAN. Its agents take turns at the back ends, so that one cut tests them all."""

import itertools
import json
from contextlib import contextmanager

import dns.message
import dns.query

from edgeproxy.admin import local_socket
from edgeproxy.admin.reports import Status
from edgeproxy.lab import cni, objects
from edgeproxy.lab.manifest_folder import ManifestFolder
from edgeproxy.lab.network import CLUSTER_CIDRS
from edgeproxy.lab.traffic import who_answers
from edgeproxy.lab.waiting import wait_equal, wait_for

BACKENDS = ("nftables", "iptables", "iptables-legacy")

# As in the pod: three capabilities, and nothing to write to in /proc/sys or /run but the state folder, and
# the folder that wireguard-go needs.
_CONFINED = """
    mkdir -p "$0"; mount --bind "$0" "$0"
    mkdir -p /run/wireguard; mount -t tmpfs wireguard /run/wireguard; mount -o remount,bind,ro /run
    mount -o bind,ro /proc/sys /proc/sys; mount -t tmpfs shm /dev/shm
    exec setpriv --bounding-set=-all,+net_admin,+net_raw,+net_bind_service "$@"
"""

_service_numbers = itertools.count(1)


def start_confined(node, backend, *flags, env=None):
    return node.start(
        "agent",
        *("unshare", "--mount", "sh", "-ec", _CONFINED, node.state_dir, "edgeproxy", "run"),
        *("--node-name", node.name, "--state-dir", node.state_dir, "--backend", backend),
        *("--resolv-conf", node.lab.folder / "resolv.conf", "--cni-results", cni.folder_of(node)),
        *flags,
        env={"XTABLES_LOCKFILE": str(node.state_dir / "xtables.lock"), **(env or {})},
    )


def wait_until_ready(*agents):
    for agent in agents:
        wait_for(lambda: "ready:" in agent.output() or not agent.running, "the agent to be ready", 60)  # noqa: B023
        assert agent.running, agent.output()


class Group:
    def __init__(self, lab, name, nodes, *flags, source=None, site=None, routed=True):
        self.lab, self.name, self.flags = lab, name, flags
        self.source = source or ManifestFolder(lab.folder / "manifests")
        self.site = site or lab.site(name)
        self.nodes = [self.site.node(each, routed) for each in nodes.split()]
        self.agents = {}
        self.flags += ("--cluster-cidr", ",".join(CLUSTER_CIDRS)) if routed else ("--pod-network", "unrouted")
        self.source.apply(*(objects.node(node, name) for node in self.nodes))

    def start(self, *nodes, env=None):
        for node in nodes or self.nodes:
            backend = BACKENDS[self.nodes.index(node) % len(BACKENDS)]
            self.agents[node] = start_confined(node, backend, *self.source.agent_flags, *self.flags, env=env)
        wait_until_ready(*(self.agents[node] for node in nodes or self.nodes))

    def label(self, node, **labels):
        self.source.apply(objects.node(node, self.name, {f"edgeproxy.io/{k}": v for k, v in labels.items()}))

    def service(self, *pods, headless=False, **settings):
        return Service(self.source, pods, headless, **settings)

    def wait_until_acquainted(self, *nodes):
        for node in nodes or self.agents:
            wait_for(lambda: {peer.health for peer in site_of(node).peers} == {"alive"}, "peers to answer")  # noqa: B023


class Service:
    def __init__(self, source, pods, headless, **settings):
        number = next(_service_numbers)
        self.source, self.name = source, f"svc{number}"
        self.ip4, self.ip6 = f"10.96.2.{number}", f"fd96::2:{number}"
        self.manifest = objects.service(
            self.name, *(["None"] if headless else [self.ip4, self.ip6]), **settings
        )
        self.back(*pods)
        source.apply(self.manifest)

    def back(self, *pods, **conditions):
        for family in (4, 6):
            endpoints = [objects.endpoint(pod, family, **conditions) for pod in pods]
            self.source.apply(objects.endpoint_slice(self.name, endpoints, family))

    def resolve(self, client):
        with client.entered():
            question = dns.message.make_query(f"{self.name}.default.svc.cluster.local", "A")
            reply = dns.query.udp(question, "169.254.96.16", 10)
        return {each.address for records in reply.answer for each in records}


def reaches(client, address, *servers, protocol="tcp", port=80, seconds=30):
    """Wait until fresh flows get answers from just these."""
    names = {getattr(each, "name", each) for each in servers}
    wait_equal(lambda: who_answers(client, address, port, protocol, 20 * len(names), 0.4), names, seconds)


def status_of(node):
    return local_socket.ask(node.state_dir, local_socket.Question("status"), Status)


def site_of(node):
    return status_of(node).site


def peer_of(node, other):
    return next(peer for peer in site_of(node).peers if peer.name == other.name)


def problems_of(node, reason):
    return {each.subject: each.message for each in status_of(node).problems if each.reason == reason}


def links_of(node):
    return {link["ifname"]: link for link in json.loads(node.run("ip", "-j", "-s", "address"))}


@contextmanager
def cut(one, other):
    """The switch drops every frame between two of its ports."""
    table = f"bridge {one.name}-{other.name}"
    rules = f"iifname {one.port} oifname {other.port} drop; iifname {other.port} oifname {one.port} drop;"
    one.lab.router.nft(f"table {table} {{ chain cut {{ type filter hook forward priority 0; {rules} }}; }}")
    try:
        yield
    finally:
        one.lab.router.nft(f"delete table {table}")


@contextmanager
def unplugged(host):
    host.unplug()
    try:
        yield
    finally:
        host.replug()


def drop_input(host, match=""):
    host.nft(f"table inet firewall {{ chain input {{ type filter hook input priority 0; {match} drop; }}; }}")
