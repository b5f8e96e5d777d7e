"""Whom a group slice was worked out for. The hub states it, and each agent checks it before use."""

from collections.abc import Iterable

from msgspec import Struct

from edgeproxy.scope.tiers import GROUP, NODE, Place, Reach, Tier, format_tiers


class Coverage(Struct, frozen=True, omit_defaults=True, rename="camel", gc=False):
    service_uid: str
    scope: str
    nodes: tuple[str, ...] | None = None  # None: it does not matter which nodes there are.
    labels: tuple[str, ...] = ()  # KEY=VALUE, of those nodes' labels that the scope reads.


def labels_read(tiers: Iterable[Tier], place: Place) -> list[str]:
    keys = (key for tier in tiers if tier.reach is Reach.LABEL for key in tier.names)
    return [f"{key}={place.labels[key]}" for key in keys if place.labels and key in place.labels]


def shortfall(
    coverage: Coverage, service_uid: str, tiers: tuple[Tier, ...], here: Place, peers: Iterable[str]
) -> str:
    """Why the slice may lack an endpoint that this node needs, to follow "its group slice". Else empty."""
    if coverage.service_uid != service_uid:
        return "is for an earlier Service of that name"
    # Whatever the scope, a group's slice has all of that group's endpoints.
    if coverage.scope != format_tiers(tiers) and not (here.group and {NODE, GROUP}.issuperset(tiers)):
        return f"is for the scope {coverage.scope[:200]!r}, and not {format_tiers(tiers)!r}"
    if coverage.nodes is not None and (missing := {here.node, *peers}.difference(coverage.nodes)):
        return f"does not cover the Node {min(missing)}"
    if missing := set(labels_read(tiers, here)).difference(coverage.labels):
        return f"does not cover this Node's label {min(missing)}"
    return ""
