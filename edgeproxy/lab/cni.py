"""The result files that libcni would keep for a lab's pods. Like the real ones, they outlive a reboot."""

import json
from pathlib import Path

from edgeproxy.lab.network import Node, Pod


def folder_of(node: Node) -> Path:
    """The one that `Node.start_agent` names."""
    folder = node.lab.folder / f"{node.name}-cni"
    folder.mkdir(exist_ok=True)
    return folder


def start_pod(node: Node, name: str, number: int | None = None) -> Pod:
    """A pod in the namespace `default`, with its result file."""
    pod = node.pod(name, number)
    interfaces = [{"name": pod.bridge}, {"name": pod.port}, {"name": "eth0", "sandbox": str(pod.path)}]
    ips = [{"interface": 2, "address": each} for each in (f"{pod.ip4}/24", f"{pod.ip6}/64")]
    content = {
        "kind": "cniCacheV1",
        "ifName": "eth0",
        "networkName": "lab",
        "cniArgs": [["K8S_POD_NAMESPACE", "default"], ["K8S_POD_NAME", name]],
        "result": {"cniVersion": "1.0.0", "interfaces": interfaces, "ips": ips},
    }
    _file_of(pod).write_text(json.dumps(content))
    return pod


def stop_pod(pod: Pod) -> None:
    pod.delete()
    _file_of(pod).unlink()


def _file_of(pod: Pod) -> Path:
    return folder_of(pod.node) / f"lab-{pod.port}-eth0"
