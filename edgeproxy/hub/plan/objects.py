"""The kinds that the hub handles, the names that it writes, and readers for plain API objects."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import msgspec

from edgeproxy.cluster import names
from edgeproxy.cluster.records import Key

Object: TypeAlias = dict[str, Any]

AVAILABLE, PROCESSING = "Available", "Processing"

MAX_MESSAGE = 500  # The API server's messages can quote a whole pod template.
MAX_DEPTH = 50  # Of a manifest. The deepest field of a CronJob is at about 15.
MAX_FAULTS = 20  # For one object's status and Events.


class Kind(NamedTuple):
    api_version: str
    name: str

    @property
    def plural(self) -> str:
        return f"{self.name.lower()}s"

    def path(self, namespace: str = "", name: str = "") -> str:
        root = "/api/v1" if self.api_version == "v1" else f"/apis/{self.api_version}"
        within = f"/namespaces/{namespace}" if namespace else ""
        return f"{root}{within}/{self.plural}/{name}".rstrip("/")


NODE_GROUP = Kind("apps.kubeedge.io/v1alpha1", "NodeGroup")
EDGE_APPLICATION = Kind("apps.kubeedge.io/v1alpha1", "EdgeApplication")
NODE, POD, SERVICE = Kind("v1", "Node"), Kind("v1", "Pod"), Kind("v1", "Service")
NAMESPACE, EVENT = Kind("v1", "Namespace"), Kind("v1", "Event")
ENDPOINT_SLICE = Kind("discovery.k8s.io/v1", "EndpointSlice")
LEASE = Kind("coordination.k8s.io/v1", "Lease")
DEPLOYMENT, STATEFUL_SET = Kind("apps/v1", "Deployment"), Kind("apps/v1", "StatefulSet")
DAEMON_SET, JOB = Kind("apps/v1", "DaemonSet"), Kind("batch/v1", "Job")
VOLUME_CLAIM = Kind("v1", "PersistentVolumeClaim")

# All that an EdgeApplication may hold. The hub's RBAC and docs/hub.md list the same.
PER_TARGET_KINDS = (DEPLOYMENT, STATEFUL_SET)
ALLOWED_KINDS = (
    *PER_TARGET_KINDS,
    *(DAEMON_SET, JOB, Kind("batch/v1", "CronJob"), SERVICE, Kind("v1", "ConfigMap"), VOLUME_CLAIM),
)


class Fault(NamedTuple):
    """A mistake in an object. It goes into that object's status, and becomes an Event."""

    reason: str  # One CamelCase word.
    field: str
    cause: str

    @property
    def message(self) -> str:
        text, half = f"{self.field}: {self.cause}", MAX_MESSAGE // 2
        return text if len(text) <= MAX_MESSAGE else f"{text[:half]} ... {text[-half:]}"


class FieldError(ValueError):
    def __init__(self, field: str, cause: str) -> None:
        super().__init__(f"{field}: {cause}")
        self.fault = Fault("InvalidField", field, cause)


def problems(faults: Iterable[Fault]) -> list[Object]:
    """The faults as a status lists them."""
    return [{"reason": each.reason, "message": each.message} for each in dict.fromkeys(faults)][:MAX_FAULTS]


def dig(value: Any, *path: str) -> Any:
    """The value at that path, or None."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def name_of(item: Object) -> str:
    return str(item["metadata"]["name"])


def key_of(item: Object) -> Key:
    return item["metadata"].get("namespace", ""), item["metadata"]["name"]


def labels_of(item: Object) -> dict[str, str]:
    return item["metadata"].get("labels") or {}


def annotations_of(item: Object) -> dict[str, str]:
    return item["metadata"].get("annotations") or {}


def group_of(node: Object) -> str:
    return labels_of(node).get(names.KUBEEDGE_GROUP, "")


def is_deleted(item: Object) -> bool:
    return "deletionTimestamp" in item["metadata"]


def seniority(item: Object) -> tuple[str, Key]:
    """Sorts the oldest first."""
    return item["metadata"].get("creationTimestamp", ""), key_of(item)


def condition(item: Object, of_type: str) -> Object:
    found = (each for each in dig(item, "status", "conditions") or () if each["type"] == of_type)
    return next(found, {})


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]


def some(words: Iterable[str], limit: int = 5) -> str:
    """A list short enough for a message."""
    listed = list(words)
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")
