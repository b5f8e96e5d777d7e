"""Nodes and pods cut down to what the hub reads, so that a heartbeat costs no work and little memory."""

from edgeproxy.hub.names import CLAIMED_BY, PREVIOUS_ZONE
from edgeproxy.hub.plan.objects import Object, annotations_of, condition, dig

_METADATA = ("name", "namespace", "uid", "resourceVersion", "labels", "deletionTimestamp")


def slim_node(node: Object) -> Object:
    slim, annotations = _basics(node), annotations_of(node)
    ours = {key: annotations[key] for key in (CLAIMED_BY, PREVIOUS_ZONE) if key in annotations}
    slim["metadata"]["annotations"] = ours
    slim["status"]["addresses"] = dig(node, "status", "addresses") or []
    return slim


def slim_pod(pod: Object) -> Object:
    return _basics(pod) | {"spec": {"nodeName": dig(pod, "spec", "nodeName")}}


def _basics(item: Object) -> Object:
    return {
        "metadata": {key: item["metadata"][key] for key in _METADATA if key in item["metadata"]},
        "status": {"conditions": [{"type": "Ready", "status": condition(item, "Ready").get("status")}]},
    }
