"""Which Nodes this one must know. No I/O.

A watch on all Nodes delivers every status report in the cluster. But a tier only asks whether a Node has
some label value, and an unknown Node is in no narrow tier. So a watch with that value as its selector is
enough: the server adds a Node to it, or takes one out, the moment that the Node is relabelled.
"""

import re
from collections.abc import Collection, Iterable

from msgspec import structs

from edgeproxy.cluster import names
from edgeproxy.cluster.records import Namespace, Node, Record, Service
from edgeproxy.scope.policy import Policy, scope_of
from edgeproxy.scope.tiers import CLUSTER, GROUP, NODE, Reach, Tier, group_of
from edgeproxy.sources.api.query import Query, escaped
from edgeproxy.sources.decode import NODES

MAX_SELECTORS = 12  # Each is a connection. Past this, one watch on every Node's metadata replaces them.
_MAX_NAMED_GROUPS = 50  # Keeps a URL short.
_MAX_NAMED_NODES = 200  # Likewise.

_HOSTNAME = "kubernetes.io/hostname"
_FIRST_TERM = re.compile(r"!(?P<absent>[^,]+)|(?P<key>[^ =]+)(?: in \((?P<values>[^)]+)\)|=(?P<value>[^,]*))")

_PEER_MARKS = (names.RELAY, names.GATEWAY)
_ALWAYS_KNOWN = frozenset({NODE, GROUP, CLUSTER})
_NO_NAMESPACE, _PLAIN_SERVICE = Namespace(""), Service("", "")


def tiers_asked_by(record: Record | None, policy: Policy) -> frozenset[Tier]:
    """Those of an object's tiers that may reach Nodes outside this one's group."""
    if isinstance(record, Service) and record.annotations:
        scope = scope_of(record, _NO_NAMESPACE, policy, in_group=False)
    elif isinstance(record, Namespace) and record.scope is not None:
        scope = scope_of(_PLAIN_SERVICE, record, policy, in_group=False)
    else:
        return frozenset()
    return frozenset(scope.tiers) - _ALWAYS_KNOWN


def queries_for(own: Node, tiers: Iterable[Tier], policy: Policy, everyone: bool) -> list[Query]:
    """For the other Nodes. `everyone` asks for all, with addresses."""
    others = all_but(own.name)
    if everyone:
        return [Query(NODES, fields=others)]
    group = group_of(own.labels, policy.group_labels)
    groups: set[str] = set()
    selectors: set[str] = set()
    for tier in (*tiers, *policy.default_tiers):
        if tier.reach is Reach.GROUP:
            groups.update(name for name in tier.names if name != group)
        elif tier.reach is Reach.LABEL:
            selectors.update(f"{key}={own.labels[key]}" for key in tier.names if key in own.labels)
        elif tier.reach is Reach.UNGROUPED and not group:
            selectors.update(_ungrouped(policy.group_labels))
    selectors.update(_members(sorted(groups), policy.group_labels))
    if len(selectors) > MAX_SELECTORS or len(groups) > _MAX_NAMED_GROUPS:
        selectors = {""}
    peers = _members([group] if group else [], policy.group_labels)
    return [
        *(Query(NODES, labels, others) for labels in peers),
        *(Query(NODES, labels, others, metadata_only=True) for labels in sorted(selectors)),
    ]


def as_rows(queries: list[Query], own: Node, policy: Policy) -> list[Query]:
    """Swap the watch on the first group label for a cheaper one on table rows (see `node_rows.py`).

    Rows have no labels. So the relay and gateway labels each get a selector, as tiers' labels already have.
    """
    group, key = group_of(own.labels, policy.group_labels), policy.group_labels[0]
    if not (group and queries[0].labels):
        return queries
    first = queries[0]
    marked = (Query(NODES, f"{first.labels},{mark}=true", first.fields, True) for mark in _PEER_MARKS)
    return [*queries[1:], *marked, structs.replace(first, rows=True, known_label=(key, group))]


def labels_read(tiers: Iterable[Tier], policy: Policy) -> frozenset[str]:
    """Those of this Node's labels that anything depends on."""
    named = (
        key for tier in (*tiers, *policy.default_tiers) if tier.reach is Reach.LABEL for key in tier.names
    )
    return frozenset((*policy.group_labels, *_PEER_MARKS, names.ZONE, names.OPENYURT_POOL, *named))


def every_address(own: Node) -> Query:
    """Every other Node as a row: its address, and none of its labels."""
    return Query(NODES, fields=all_but(own.name), rows=True)


def fellow_ungrouped(own: Node, policy: Policy, addresses: bool) -> list[Query]:
    """The other Nodes in no group, if this one is in none."""
    if group_of(own.labels, policy.group_labels):
        return []
    return [Query(NODES, each, all_but(own.name), not addresses) for each in _ungrouped(policy.group_labels)]


def all_but(name: str) -> str:
    return f"metadata.name!={escaped(name)}"


def queries_for_changes(query: Query, members: Collection[Node]) -> list[Query]:
    """Lists that stay empty until a Node joins `query`, or a member stops matching its first term.

    They do not show a deleted Node, or one without a host name label. For many members there are none.
    """
    if len(members) > _MAX_NAMED_NODES:
        return []
    others = "".join(f",metadata.name!={escaped(node.name)}" for node in members)
    joined = Query(NODES, query.labels, query.fields + others)
    hosts = sorted({node.labels[_HOSTNAME] for node in members if node.labels.get(_HOSTNAME)})
    term = _FIRST_TERM.match(query.labels)
    if not (hosts and term):
        return [joined]
    if term["absent"]:
        opposite = term["absent"]
    else:
        opposite = f"{term['key']} notin ({term['values'] or term['value']})"
    return [joined, Query(NODES, f"{_HOSTNAME} in ({','.join(hosts)}),{opposite}", query.fields)]


def _members(groups: list[str], keys: tuple[str, ...]) -> list[str]:
    """Selectors cannot say "or", so each group label has one, less what the earlier ones match."""
    values = f"({','.join(groups)})"
    return [
        ",".join([f"{key} in {values}", *(f"{earlier} notin {values}" for earlier in keys[:index])])
        for index, key in enumerate(keys if groups else ())
    ]


def _ungrouped(keys: tuple[str, ...]) -> list[str]:
    """A Node is in no group if it has none of the labels, or has them empty."""
    return [",".join(f"!{key}" for key in keys), *(f"{key}=" for key in keys)]
