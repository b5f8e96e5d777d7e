"""Which address Calico, flannel and the kubelet take for the node's, when nobody tells them.

These are their rules, as read in Calico's `startup/autodetection`, flannel's `pkg/ipmatch` and Kubernetes'
`apimachinery/pkg/util/net`. None of them looks at an address's scope, label, flags or lifetime.
"""

import json
import re
from ipaddress import ip_address
from pathlib import Path

# What every release of Calico skips. Later ones skip a few more.
_CALICO_SKIPS = re.compile(r"docker|cbr|dummy|virbr|lxcbr|veth|lo|cali|tunl|flannel|kube-ipvs|cni")


def detected(node):
    """By program and family. It must be the same with the agent as without."""
    links = _links(node)
    return {
        (program.__name__, family): program(node, links, family)
        for program in (calico, flannel, kubelet)
        for family in (4, 6)
    }


def calico(_, links, family):
    """The first address of the last link that has one, be it up or down."""
    eligible = [link for name, link in reversed(links.items()) if not _CALICO_SKIPS.match(name)]
    return _first_address(eligible, family)


def flannel(node, links, family):
    """The first address of the link of the main table's first default route."""
    routes = json.loads(node.run("ip", "-j", f"-{family}", "route", "show", "default"))
    return _first_address([links[route["dev"]] for route in routes[:1] if "dev" in route], family)


def kubelet(node, links, family):
    """The first address of a link with a default route, or else of loopback.

    It reads /proc, where IPv6 has the routes of every table, and ignores the length of their prefixes.
    """
    with (
        node.entered(),
        Path("/proc/thread-self/net", "ipv6_route" if family == 6 else "route").open() as file,
    ):
        rows = [line.split() for line in file if not line.startswith("Iface")]
    if family == 6:
        names = [row[9] for row in rows if not int(row[0], 16) and int(row[4], 16)]
    else:
        names = [row[0] for row in rows if not int(row[1], 16)]
    tried = [links[each] for name in names for each in (name, "lo")]
    return _first_address([link for link in tried if "UP" in link["flags"]], family)


def real_kubernetes(node, family):
    """What `kubelet` stands in for. kubeadm fills in a missing address by the same function."""
    config = node.folder / "kubeadm.yaml"
    config.write_text(
        "apiVersion: kubeadm.k8s.io/v1beta4\nkind: InitConfiguration\n"
        f"localAPIEndpoint: {{advertiseAddress: '{'::' if family == 6 else '0.0.0.0'}'}}\n---\n"
        "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\nkubernetesVersion: v1.34.0\n"
    )
    filled_in = node.run("kubeadm", "config", "migrate", "--old-config", config)
    return re.search(r"advertiseAddress: (\S+)", filled_in)[1]


def _links(node):
    return {link["ifname"]: link for link in json.loads(node.run("ip", "-j", "address"))}


def _first_address(links, family):
    addresses = (ip_address(each["local"]) for link in links for each in link["addr_info"])
    return next((str(each) for each in addresses if each.version == family and _global_unicast(each)), None)


def _global_unicast(address):
    """As Go has it, which counts private and reserved addresses too."""
    return not (address.is_loopback or address.is_link_local or address.is_multicast)
