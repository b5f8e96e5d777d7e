"""The demo's last part: two kiosks behind NAT and a cloud node, joined by WireGuard."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from edgeproxy.admin.local_socket import Question, ask
from edgeproxy.admin.reports import Status
from edgeproxy.lab import objects
from edgeproxy.lab.manifest_folder import ManifestFolder
from edgeproxy.lab.nat import NatSite, public_site
from edgeproxy.lab.netns import Process
from edgeproxy.lab.network import Lab, Node
from edgeproxy.lab.traffic import who_answers
from edgeproxy.runtime import programs
from edgeproxy.site.wireguard import key_files
from edgeproxy.site.wireguard.identity import numbers_for
from edgeproxy.site.wireguard.publication import Publication, metadata_for

_ADDRESSES = {"cloud": "10.96.0.30", "kiosk-1": "10.96.0.31", "kiosk-2": "10.96.0.32"}
# wireguard-go has its socket in this folder, which the nodes of a lab would otherwise share.
_OWN_FOLDER = 'mkdir -p /run/wireguard && mount -t tmpfs wireguard /run/wireguard && exec "$@"'
_AGENT = ("unshare", "--mount", "sh", "-c", _OWN_FOLDER, "sh", sys.executable, "-m", "edgeproxy")


def what_is_lacking(lab: Lab) -> str:
    if not programs.find("wg"):
        return "the package wireguard-tools"
    if not lab.router.attempt("ip", "link", "add", "trial", "type", "wireguard").returncode:
        lab.router.ip("link delete trial")
        return ""
    if not programs.find("wireguard-go"):
        return "a kernel with WireGuard, or the package wireguard-go"
    with suppress(OSError):
        os.close(os.open("/dev/net/tun", os.O_RDWR))
        return ""
    return "a kernel with WireGuard, or access to /dev/net/tun"


class Kiosks:
    """Each node has a Service of its own name. The kiosks have the same LAN and pod addresses."""

    def __init__(self, lab: Lab, show: Callable[[str, Callable[[], str], str], None]) -> None:
        self._show, self._cluster = show, ManifestFolder(lab.folder / "cluster")
        sites = [public_site(lab, "cloud"), *(NatSite(lab, f"kiosk-{n}", random_ports=True) for n in (1, 2))]
        self._nodes = {site.name: site.node(site.name, routed=False) for site in sites}
        self._pods = {name: node.pod(f"web@{name}") for name, node in self._nodes.items()}
        for name, node in self._nodes.items():
            self._cluster.apply(
                _with_key(node),
                objects.service(name, _ADDRESSES[name]),
                objects.endpoint_slice(name, [self._pods[name]]),
            )

    def start(self) -> list[Process]:
        rendezvous = f"cloud={self._nodes['cloud'].ip4}:4795"
        flags = ("--pod-network", "unrouted", "--wireguard", "between-groups", "--rendezvous", rendezvous)
        return [
            node.start_agent(*self._cluster.agent_flags, *flags, program=_AGENT)
            for node in self._nodes.values()
        ]

    def request(self, client: str, server: str, path: str) -> None:
        observe = partial(self._observe, client, server)
        self._show(f"{client:9}  40 requests to {server}", observe, f"web@{server} ({path})")

    def _observe(self, client: str, server: str) -> str:
        answers = ", ".join(sorted(who_answers(self._pods[client], _ADDRESSES[server], 80, timeout=0.3)))
        site = ask(self._nodes[client].state_dir, Question("status"), Status).site
        peers = site.wireguard.peers if site and site.wireguard else ()
        return f"{answers} ({next((each.path for each in peers if each.name == server), 'none')})"


def _with_key(node: Node) -> objects.Manifest:
    """An agent cannot publish its key in a folder of manifests, so this does, as an administrator would."""
    key = key_files.ensure_key(key_files.private_key_path(node.state_dir, node.name))
    manifest, metadata = (
        objects.node(node, node.name),
        metadata_for(Publication(numbers_for(node.name)[0], key, key)),
    )
    manifest["metadata"]["labels"] |= metadata["labels"]
    manifest["metadata"]["annotations"] = metadata["annotations"]
    return manifest
