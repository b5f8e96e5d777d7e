"""Tiers: how a scope is written, and which endpoints each tier admits."""

import re
from enum import Enum

from msgspec import Struct

MAX_TIERS = 16  # Far above any use; it bounds the work that one annotation can ask for.

_LABEL_VALUE = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_GROUP_NAME = re.compile(_LABEL_VALUE)
LABEL_KEY = re.compile(rf"([a-z0-9]([-a-z0-9.]{{0,251}}[a-z0-9])?/)?{_LABEL_VALUE}")


class ScopeError(ValueError):
    """The text is not a scope."""


class Reach(Enum):
    NODE = "node"
    GROUP = "group"
    LABEL = "label"
    CLUSTER = "cluster"
    UNGROUPED = "ungrouped"  # Nodes in no group. Only KubeEdge's annotation gives this tier.


class Tier(Struct, frozen=True, gc=False):
    reach: Reach
    names: tuple[str, ...] = ()  # GROUP: a group other than our own. LABEL: keys, of which any may match.

    def __str__(self) -> str:
        return f"{self.reach.value}:{'|'.join(self.names)}" if self.names else self.reach.value


NODE, GROUP, CLUSTER = Tier(Reach.NODE), Tier(Reach.GROUP), Tier(Reach.CLUSTER)
UNGROUPED = Tier(Reach.UNGROUPED)


class Place(Struct, frozen=True, gc=False):
    """Where something runs."""

    node: str  # "" for an endpoint without nodeName.
    group: str = ""
    labels: dict[str, str] | None = None  # None while the Node is unknown.


def parse_tiers(text: str) -> tuple[Tier, ...]:
    words = text.split(",")
    if len(words) > MAX_TIERS:
        raise ScopeError(f"it has more than {MAX_TIERS} tiers")
    return tuple(dict.fromkeys(_parse_tier(word.strip()) for word in words))


def _parse_tier(word: str) -> Tier:
    keyword, colon, name = word.partition(":")
    keyword, name = keyword.strip().lower(), name.strip()
    if not colon and keyword in ("node", "group", "cluster"):
        return Tier(Reach(keyword))
    if keyword == "group" and _GROUP_NAME.fullmatch(name):
        return Tier(Reach.GROUP, (name,))
    if keyword == "label" and LABEL_KEY.fullmatch(name):
        return Tier(Reach.LABEL, (name,))
    raise ScopeError(f"{word[:80]!r} is not one of node, group, group:NAME, label:KEY, cluster")


def format_tiers(tiers: tuple[Tier, ...]) -> str:
    return ",".join(map(str, tiers))


def group_of(labels: dict[str, str], group_labels: tuple[str, ...]) -> str:
    return next((labels[key] for key in group_labels if labels.get(key)), "")


def admits(tier: Tier, here: Place, there: Place) -> bool:
    """Whether a node at `here` may use an endpoint at `there`. An unknown Node matches no group or label."""
    match tier.reach:
        case Reach.CLUSTER:
            return True
        case Reach.NODE:
            return there.node == here.node
        case Reach.GROUP:
            wanted = tier.names[0] if tier.names else here.group
            return bool(wanted) and there.group == wanted
        case Reach.UNGROUPED:
            both_known = here.labels is not None and there.labels is not None
            return there.node == here.node or (both_known and not there.group)
        case Reach.LABEL:
            ours, theirs = here.labels or {}, there.labels or {}
            return any(key in ours and ours[key] == theirs.get(key) for key in tier.names)
