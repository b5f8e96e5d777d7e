"""Nodes whose address is not on a plain `eth0`, and LANs beside a site's own.

Reshape a node before its agent starts. `Node.reboot` gives it a plain link again.
"""

import itertools
import json
import os
import subprocess
from functools import cache

import pytest

from edgeproxy.lab.network import Host

_numbers = itertools.count(1)


class Lan:
    """One more switch: 10.N.0.0/24 and fd10:N::/64. Only a `routed` one has the router on it, at .1."""

    def __init__(self, lab, number, routed=False):
        self.lab, self.bridge = lab, f"switch{number}"
        self.prefixes = (f"10.{number}.0.", f"fd10:{number}::")
        self.cidrs = (f"10.{number}.0.0/24", f"fd10:{number}::/64")
        lab.router.ip(
            f"link add {self.bridge} address 02:{os.urandom(5).hex(':')} up type bridge mcast_snooping 0",
            *(_add_addresses(self.bridge, self.addresses(1)) if routed else ()),
        )

    def addresses(self, number):
        return tuple(f"{prefix}{number}" for prefix in self.prefixes)

    def outsider(self, name, number=200):
        """A machine that is on this LAN alone."""
        return Host(self.lab, name, self.lab.router, self.bridge, self.prefixes, number)

    def plug(self, host, link, number=None):
        """Give the host a new link here. Its addresses end in `number`, or it has none."""
        cable = Cable(host, link, self.bridge)
        if number:
            host.ip(*_add_addresses(link, self.addresses(number)))
        return cable


class Cable:
    """From a new link of a host to a switch."""

    def __init__(self, host, link, bridge):
        self.host, self.link, self.bridge, self.port = host, link, bridge, f"cable{next(_numbers)}"
        self._switch = host.lab.router
        self._switch.ip(f"link add {self.port} master {bridge} up type veth peer name {link} netns {host.id}")
        host.ip(f"link set {link} up")

    def pull(self):
        """The host loses its carrier."""
        self._switch.ip(f"link set {self.port} down")

    def cut_beyond_the_carrier(self):
        """Nothing passes, but the link looks well: as behind a media converter, or on a virtual machine."""
        self._switch.ip(f"link set {self.port} nomaster")

    def mend(self):
        self._switch.ip(f"link set {self.port} master {self.bridge} up")

    def remove(self):
        """As when a USB adapter is pulled out."""
        self._switch.ip(f"link delete {self.port}")


def reshape(node, shape):
    """Give the node one of SHAPES. Return the name of the link that its addresses are then on."""
    return _SHAPES[shape](node)


def filter_only_the_pod_bridge(node):
    """br_netfilter keeps a translated packet on its bridge, which will not send it back out of the same port.

    So, under kube-proxy too, a node on a bridge needs this to pass a client on to a pod across their LAN.
    """
    node.sysctl({f"net.bridge.bridge-nf-call-{name}": 0 for name in ("iptables", "ip6tables")})
    node.ip("link set cni0 type bridge nf_call_iptables 1 nf_call_ip6tables 1")


def _bridge(node):
    """As on a host of virtual machines."""
    mac = json.loads(node.run("ip", "-j", "link", "show", "eth0"))[0]["address"]
    return _move(node, "br0", f"link add br0 address {mac} type bridge", "link set eth0 master br0")


def _macvlan(node):
    """As on a host that has to reach its own macvlan containers."""
    return _move(node, "mv0", "link add mv0 link eth0 type macvlan mode bridge")


def _vlan(node):
    """The switch's port is a trunk, and the site's LAN is its VLAN 7."""
    trunk, node.port = node.port, f"{node.port}.7"
    node.parent.ip(
        f"link set {trunk} nomaster",
        f"link add {node.port} link {trunk} master {node.bridge} up type vlan id 7",
    )
    return _move(node, "eth0.7", "link add eth0.7 link eth0 type vlan id 7")


def _bond(node):
    """Two cables to one switch. `eth0` is the active one, and `node.spare` is the other."""
    node.spare = Cable(node, "eth1", node.bridge)
    enslave = (f"link set {link} {step}" for link in ("eth0", "eth1") for step in ("down", "master bond0"))
    return _move(node, "bond0", "link add bond0 type bond mode active-backup miimon 100", *enslave)


def _two_links(node):
    """The default routes leave by another link than the node's address is on, as with a mobile uplink."""
    uplink = Lan(node.lab, 200 + node.lab.nodes.index(node), routed=True)
    node.uplink = uplink.plug(node, "wwan0", 2)
    node.ip(*(f"route replace default via {router}" for router in uplink.addresses(1)))
    return "eth0"


def _move(node, link, *making):
    routes = [
        f"route add {route['dst']} via {route['gateway']}"
        for family in ("-4", "-6")
        for route in json.loads(node.run("ip", "-j", family, "route", "show", "dev", "eth0"))
        if "gateway" in route
    ]
    node.ip("address flush dev eth0")
    node.sysctl({"net.ipv6.conf.eth0.disable_ipv6": 1})
    node.ip(*making, f"link set {link} up", *_add_addresses(link, (node.ip4, node.ip6)), *routes)
    for other in node.lab.namespaces:
        if other is node.parent or getattr(other, "bridge", "") == node.bridge:
            other.ip(f"neigh flush to {node.ip4}", f"neigh flush to {node.ip6}")
    return link


def _add_addresses(link, addresses):
    return [f"address add {addresses[0]}/24 dev {link}", f"address add {addresses[1]}/64 dev {link} nodad"]


@cache
def kernel_has(kind):
    """Whether this kernel can make a bond or a VLAN."""
    link = {"bond": "type bond", "vlan": "link trunk type vlan id 7"}[kind]
    script = f"ip link add trunk type veth && ip link add trial {link}"
    return not subprocess.run(["unshare", "--net", "sh", "-c", script], capture_output=True).returncode


_SHAPES = {"bridge": _bridge, "macvlan": _macvlan, "two-links": _two_links, "vlan": _vlan, "bond": _bond}

# For `parametrize`. Some kernels lack VLANs and bonds; the guest of `make test-vm` has both.
SHAPES = [
    pytest.param(name, marks=pytest.mark.skipif(not kernel_has(name), reason=f"this kernel has no {name}s"))
    if name in ("vlan", "bond")
    else name
    for name in _SHAPES
]
