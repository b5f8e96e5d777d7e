"""Kubernetes manifests that describe a lab's nodes and pods."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from edgeproxy.cluster import names
from edgeproxy.lab.network import POD_PORT, Node, Pod

Manifest: TypeAlias = dict[str, Any]

_PROTOCOLS = ("TCP", "UDP")


def node(of: Node | str, group: str = "", labels: Mapping[str, str] | None = None) -> Manifest:
    """A name alone gives a Node that exists only in the API."""
    name = of if isinstance(of, str) else of.name
    grouped = {names.KUBEEDGE_GROUP: group} if group else {}
    metadata = {"name": name, "labels": {"kubernetes.io/hostname": name, **grouped, **(labels or {})}}
    manifest: Manifest = {"apiVersion": "v1", "kind": "Node", "metadata": metadata}
    if isinstance(of, Node):
        manifest["spec"] = {"podCIDR": of.pod_cidrs[0], "podCIDRs": list(of.pod_cidrs)}
        manifest["status"] = {"addresses": [{"type": "InternalIP", "address": ip} for ip in (of.ip4, of.ip6)]}
    return manifest


def namespace(name: str, scope: str | None = None) -> Manifest:
    annotations = {} if scope is None else {names.SCOPE: scope}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "annotations": annotations}}


def service(
    name: str,
    *cluster_ips: str,
    scope: str | None = None,
    namespace: str = "default",
    annotations: Mapping[str, str] | None = None,
    labels: Mapping[str, str] | None = None,
    status: Manifest | None = None,
    **spec: Any,
) -> Manifest:
    """Port 80 over TCP and UDP, named `tcp` and `udp`, unless `ports` is given. "None" makes it headless."""
    spec.setdefault("ports", ports(80))
    if cluster_ips:
        spec |= {"clusterIP": cluster_ips[0], "clusterIPs": list(cluster_ips)}
    if len(cluster_ips) == 2:
        spec["ipFamilyPolicy"] = "RequireDualStack"
    if cluster_ips and cluster_ips[0] != "None":
        spec["ipFamilies"] = ["IPv6" if ":" in address else "IPv4" for address in cluster_ips]
    metadata = {
        "name": name,
        "namespace": namespace,
        "labels": dict(labels or {}),
        "annotations": {**({} if scope is None else {names.SCOPE: scope}), **(annotations or {})},
    }
    manifest = {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}
    return manifest | {"status": status} if status else manifest


def ports(number: int, **more: Any) -> list[Manifest]:
    return [{"name": each.lower(), "protocol": each, "port": number, **more} for each in _PROTOCOLS]


def endpoint(pod: Pod, family: int = 4, namespace: str = "default", **conditions: bool) -> Manifest:
    return {
        "addresses": [pod.address(family)],
        "nodeName": pod.node.name,
        "conditions": {"ready": True, **conditions},
        "targetRef": {"kind": "Pod", "namespace": namespace, "name": pod.name},
    }


def endpoint_slice(
    service: str,
    endpoints: Iterable[Pod | Manifest],
    family: int = 4,
    namespace: str = "default",
    name: str = "",
    slice_ports: Sequence[Manifest] | None = None,
    labels: Mapping[str, str] | None = None,
) -> Manifest:
    return {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {
            "name": name or f"{service}-v{family}",
            "namespace": namespace,
            "labels": {names.SERVICE_NAME: service, **(labels or {})},
        },
        "addressType": f"IPv{family}",
        "ports": ports(POD_PORT) if slice_ports is None else list(slice_ports),
        "endpoints": [
            endpoint(each, family, namespace) if isinstance(each, Pod) else each for each in endpoints
        ],
    }
