"""Where a Service's scope comes from."""

import json
from collections.abc import Callable
from functools import lru_cache

from msgspec import Struct

from edgeproxy.cluster import names
from edgeproxy.cluster.records import Namespace, Service
from edgeproxy.scope.tiers import (
    CLUSTER,
    GROUP,
    MAX_TIERS,
    NODE,
    UNGROUPED,
    Reach,
    ScopeError,
    Tier,
    parse_tiers,
)

API_SERVER = ("default", "kubernetes")


class Policy(Struct, frozen=True):
    """The flags that bear on scopes."""

    default_tiers: tuple[Tier, ...] = (GROUP, CLUSTER)
    group_labels: tuple[str, ...] = names.GROUP_LABELS
    node_local_only: bool = False


class Scope(Struct, frozen=True, gc=False):
    tiers: tuple[Tier, ...]
    origin: str  # The annotation or flag that set it, in words, for `explain`.
    annotated: bool = False  # Set by the Service or its Namespace, so `--manage scoped` takes it.
    warnings: tuple[str, ...] = ()


# Most Services share a handful of scopes, so one object serves them all.
_scope = lru_cache(maxsize=256)(Scope)


def scope_of(service: Service, namespace: Namespace, policy: Policy, in_group: bool) -> Scope:
    warnings: list[str] = []
    own = _from_service(service, in_group, warnings)
    annotated = own is not None or namespace.scope is not None
    if service.key == API_SERVER:
        return _scope((CLUSTER,), "the API server is always cluster-wide")
    if policy.node_local_only:
        return _scope((NODE,), "--node-local-only", annotated, tuple(warnings))
    return _scope(*(own or _inherited(service, namespace, policy, warnings)), annotated, tuple(warnings))


def _from_service(
    service: Service, in_group: bool, warnings: list[str]
) -> tuple[tuple[Tier, ...], str] | None:
    annotations = service.annotations
    if names.SCOPE in annotations:
        return _read_own(annotations[names.SCOPE], "Service", warnings)
    for key, read in _OTHER_ANNOTATIONS.items():
        if key in annotations:
            if tier := read(annotations[key], in_group):
                return (tier,), f"Service annotation {key}"
            warnings.append(f"annotation {key}: {annotations[key][:80]!r} cannot be read, so it is ignored")
    return None


def _inherited(
    service: Service, namespace: Namespace, policy: Policy, warnings: list[str]
) -> tuple[tuple[Tier, ...], str]:
    if namespace.scope is None:
        tiers, origin = policy.default_tiers, "--default-scope"
    else:
        tiers, origin = _read_own(namespace.scope, "Namespace", warnings)
    if CLUSTER in tiers:
        if _picks_own_topology(service):
            return (CLUSTER,), f"{origin}, widened: the Service picks its own topology"
        if service.headless and service.publish_not_ready:
            return (CLUSTER,), f"{origin}, widened: the Service is for peer discovery"
    return tiers, origin


def _picks_own_topology(service: Service) -> bool:
    mode = service.annotations.get(names.TOPOLOGY_HINTS) or service.annotations.get(names.TOPOLOGY_MODE, "")
    return bool(service.traffic_distribution) or mode.lower() not in ("", "disabled")


def _read_own(text: str, kind: str, warnings: list[str]) -> tuple[tuple[Tier, ...], str]:
    origin = f"{kind} annotation {names.SCOPE}"
    try:
        return parse_tiers(text), origin
    except ScopeError as error:
        # Whoever wrote a scope meant to narrow it, so a typo must not open the cluster.
        warnings.append(f"{origin}: {error}; using group")
        return (GROUP,), f"{origin} (unreadable)"


def _kubeedge(value: str, in_group: bool) -> Tier | None:
    if value == "range-nodegroup":
        return GROUP if in_group else UNGROUPED
    return None


def _openyurt(value: str, in_group: bool) -> Tier | None:
    if value in ("openyurt.io/nodepool", "kubernetes.io/zone"):
        return GROUP if in_group else NODE
    return NODE if value == "kubernetes.io/hostname" else None


def _superedge(value: str, in_group: bool) -> Tier | None:
    try:
        keys = json.loads(value)
    except (ValueError, RecursionError):
        return None
    if isinstance(keys, list) and 0 < len(keys) <= MAX_TIERS and all(isinstance(key, str) for key in keys):
        return Tier(Reach.LABEL, tuple(keys))
    return None


# Other projects' topology annotations. Each reader also takes whether this node is in a group.
_OTHER_ANNOTATIONS: dict[str, Callable[[str, bool], Tier | None]] = {
    names.KUBEEDGE_TOPOLOGY: _kubeedge,
    names.OPENYURT_TOPOLOGY: _openyurt,
    names.SUPEREDGE_TOPOLOGY: _superedge,
}
