"""Manifests for the hub's tests."""

API = "apps.kubeedge.io/v1alpha1"
GROUP = "apps.kubeedge.io/belonging-to"


def node(name, ready="True", annotations=None, **labels):
    if "group" in labels:
        labels[GROUP] = labels.pop("group")
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels, "annotations": annotations or {}},
        "status": {"conditions": [{"type": "Ready", "status": ready}]},
    }


def node_group(name, pool=None, **spec):
    annotations = {} if pool is None else {"edgeproxy.io/gateway-pool": pool}
    return {
        "apiVersion": API,
        "kind": "NodeGroup",
        "metadata": {"name": name, "annotations": annotations},
        "spec": spec,
    }


def workload(name="web", kind="Deployment", replicas=None, pod=None, **container):
    spec = {
        "selector": {"matchLabels": {"app": name}},
        "template": {
            "metadata": {"labels": {"app": name}, "creationTimestamp": None},
            "spec": {"containers": [{"name": name, "image": "web:1", **container}], **(pod or {})},
        },
    }
    spec |= {} if replicas is None else {"replicas": replicas}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def service(name="web", annotations=None, **spec):
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": name, "annotations": annotations or {}},
        "spec": {"selector": {"app": name}, "ports": [{"name": "http", "port": 80}], **spec},
    }


def gateway(name, addresses=None, **spec):
    annotations = {} if addresses is None else {"edgeproxy.io/gateway-addresses": addresses}
    return service(name, annotations, type="LoadBalancer", loadBalancerClass="edgeproxy.io/gateway", **spec)


def config_map(name="settings", **data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}


def application(*manifests, groups=("a", "b"), labels=(), order=None, name="shop", namespace="default"):
    """`groups` is a list of names, or a map from name to overriders."""
    overriders = groups if isinstance(groups, dict) else {}
    annotations = {} if order is None else {"edgeproxy.io/rollout-order": order}
    return {
        "apiVersion": API,
        "kind": "EdgeApplication",
        "metadata": {"name": name, "namespace": namespace, "annotations": annotations},
        "spec": {
            "workloadTemplate": {"manifests": list(manifests)},
            "workloadScope": {
                "targetNodeGroups": [
                    {"name": each, "overriders": overriders.get(each, {})} for each in groups
                ],
                "targetNodeLabels": list(labels),
            },
        },
    }


def replicas_status(generation, ready, updated=None, total=None):
    total = ready if total is None else total
    updated = total if updated is None else updated
    return {
        "observedGeneration": generation,
        "replicas": total,
        "updatedReplicas": updated,
        "readyReplicas": ready,
    }


def merged(item, patch):
    """RFC 7386."""
    if not isinstance(patch, dict):
        return patch
    result = dict(item) if isinstance(item, dict) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merged(result.get(key), value)
    return result


def stored(manifest):
    """As the API server would return it."""
    return merged(manifest, {"metadata": {"uid": "uid", "generation": 1}})
