"""Pods that the real CNI plugins attach, in each way that they offer."""

import itertools
import json
import subprocess
from functools import cache

import pytest

from edgeproxy.lab.netns import Netns
from edgeproxy.lab.network import POD_PORT
from tests.lab.untidy import links

_PLUGINS = "/usr/lib/cni"
_numbers = itertools.count()


class PluginPod(Netns):
    """Its default routes lead to the node, so that it can use Services. It serves its name on POD_PORT."""

    def __init__(self, node, name, prefixes, plugin, gateways=None):
        super().__init__(name, node.folder)
        self.node, self.lab = node, node.lab
        self.lab.namespaces.append(self)
        self.ip4, self.ip6 = (f"{prefix}{100 + next(_numbers) % 90}" for prefix in prefixes)
        gateways = gateways or [f"{prefix}1" for prefix in prefixes]
        ipam = {
            "type": "static",
            "addresses": [
                {"address": address, "gateway": gateway}
                for address, gateway in zip((f"{self.ip4}/24", f"{self.ip6}/64"), gateways, strict=True)
            ],
            "routes": [{"dst": "0.0.0.0/0", "gw": gateways[0]}, {"dst": "::/0", "gw": gateways[1]}],
        }
        node.run(
            *("env", "CNI_COMMAND=ADD", f"CNI_CONTAINERID={name}", f"CNI_NETNS={self.path}"),
            *("CNI_IFNAME=eth0", f"CNI_PATH={_PLUGINS}", f"{_PLUGINS}/{plugin['type']}"),
            stdin=json.dumps({"cniVersion": "1.0.0", "name": "lab", "ipam": ipam, **plugin}),
        )
        self.server = self.lab.servers.start(self, name, POD_PORT)

    def address(self, family):
        return self.ip6 if family == 6 else self.ip4


def attach(node, way, name=""):
    """A pod attached in one of WAYS. All but `lan-bridge`, which moves the node's address, can be mixed."""
    return _WAYS[way](node, name or way)


def _routed_prefixes(node, offset):
    """A further pod range of this node, within the cluster's."""
    number = offset + node.lab.nodes.index(node)
    prefixes = (f"10.244.{number}.", f"fd44:{number}::")
    for other in (node.lab.router, *(each for each in node.lab.nodes if each.site is node.site)):
        if other is not node:
            other.ip(
                f"route replace {prefixes[0]}0/24 via {node.ip4}",
                f"route replace {prefixes[1]}/64 via {node.ip6}",
            )
    return prefixes


def _bridge(node, name):
    plugin = {"type": "bridge", "bridge": "cni1", "isGateway": True, "hairpinMode": True}
    return PluginPod(node, name, _routed_prefixes(node, 100), plugin)


def _ptp(node, name):
    return PluginPod(node, name, _routed_prefixes(node, 120), {"type": "ptp"})


def _lan_bridge(node, name):
    """The pod is on the LAN, by the bridge that holds the node's own address and cable."""
    if node.attempt("ip", "link", "show", "br0").returncode:
        links.reshape(node, "bridge")
    plugin = {"type": "bridge", "bridge": "br0", "hairpinMode": True}
    return PluginPod(node, name, node.prefixes, plugin, (node.ip4, node.ip6))


def _own_lan(node, offset):
    """A LAN that the node has a link to, at .2, and that the other nodes reach through it."""
    number = offset + node.lab.nodes.index(node)
    lan = links.Lan(node.lab, number)
    for other in node.lab.nodes:
        if other is not node and other.site is node.site:
            other.ip(
                *(
                    f"route add {cidr} via {via}"
                    for cidr, via in zip(lan.cidrs, (node.ip4, node.ip6), strict=True)
                )
            )
    return lan, f"eth{number}"


def _sibling(kind, mode, offset):
    """Such a pod cannot reach its parent link, so the node has a link of the same kind beside it."""

    def attach_pod(node, name):
        lan, parent = _own_lan(node, offset)
        lan.plug(node, parent)
        node.ip(f"link add {kind}0 link {parent} up type {kind} mode {mode}", *_addresses(lan, f"{kind}0"))
        plugin = {"type": kind, "master": parent, "mode": mode}
        return PluginPod(node, name, lan.prefixes, plugin, lan.addresses(2))

    return attach_pod


def _vlan(node, name):
    """The pod has a VLAN of a trunk to itself. The switch joins that VLAN to a LAN of the node's."""
    lan, link = _own_lan(node, 70)
    lan.plug(node, link, 2)
    trunk = lan.plug(node, f"{link}t").port
    node.lab.router.ip(
        f"link set {trunk} nomaster", f"link add {trunk}.9 link {trunk} master {lan.bridge} up type vlan id 9"
    )
    return PluginPod(
        node, name, lan.prefixes, {"type": "vlan", "master": f"{link}t", "vlanId": 9}, lan.addresses(2)
    )


def _host_device(node, name):
    """The pod takes a whole network card, which is on a LAN of the node's."""
    lan, link = _own_lan(node, 90)
    lan.plug(node, link, 2)
    lan.plug(node, f"{link}d")
    return PluginPod(
        node, name, lan.prefixes, {"type": "host-device", "device": f"{link}d"}, lan.addresses(2)
    )


def _addresses(lan, link):
    ip4, ip6 = lan.addresses(2)
    return f"address add {ip4}/24 dev {link}", f"address add {ip6}/64 dev {link} nodad"


@cache
def kernel_has(way):
    if way != "ipvlan":
        return way != "vlan" or links.kernel_has("vlan")
    script = "ip link add parent type veth && ip link add trial link parent type ipvlan"
    return not subprocess.run(["unshare", "--net", "sh", "-c", script], capture_output=True).returncode


_WAYS = {
    "bridge": _bridge,
    "ptp": _ptp,
    "macvlan": _sibling("macvlan", "bridge", 30),
    "ipvlan": _sibling("ipvlan", "l2", 50),
    "vlan": _vlan,
    "host-device": _host_device,
    "lan-bridge": _lan_bridge,
}

# For `parametrize`. Some kernels lack VLANs and ipvlan; the guest of `make test-vm` has both.
WAYS = [
    pytest.param(way, marks=pytest.mark.skipif(not kernel_has(way), reason=f"this kernel has no {way}"))
    for way in _WAYS
]
