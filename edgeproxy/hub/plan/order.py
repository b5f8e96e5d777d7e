"""The rollout order: which targets must wait, and for what."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from edgeproxy.hub.names import ORDER
from edgeproxy.hub.plan.objects import FieldError, some
from edgeproxy.hub.plan.progress import Progress

Rank: TypeAlias = dict[str, int | None]  # By target: the ready replicas that it needs. None: all.

ORDER_FIELD = f"metadata.annotations[{ORDER}]"
_ENTRY = re.compile(r"([^\s=]+)\s*(?:=\s*([0-9]{1,9}))?")


def parse_order(text: str, targets: Collection[str]) -> list[Rank]:
    """`canary=1, park-a + park-b=2`. The targets that it leaves out make the last rank."""
    ranks: list[Rank] = []
    unranked = dict.fromkeys(targets)
    for words in text.split(",") if text.strip() else ():
        ranks.append({})
        for word in map(str.strip, words.split("+")):
            if not (entry := _ENTRY.fullmatch(word)):
                raise FieldError(ORDER_FIELD, f"{word[:80]!r} is not TARGET or TARGET=REPLICAS")
            name = entry[1]
            if name not in unranked:
                cause = "is ranked twice" if name in targets else "is not a valid target of this application"
                raise FieldError(ORDER_FIELD, f"{name[:80]!r} {cause}")
            del unranked[name]
            ranks[-1][name] = int(entry[2]) if entry[2] else None
    return [*ranks, unranked] if unranked else ranks


def gate(ranks: Sequence[Rank], workloads: Mapping[str, Mapping[str, Progress]]) -> tuple[set[str], str]:
    """The targets behind the first rank that falls short, and what it lacks. `workloads` is by target."""
    for index, rank in enumerate(ranks[:-1]):
        if lacking := [text for name, count in rank.items() if (text := _lack(name, count, workloads))]:
            return {name for later in ranks[index + 1 :] for name in later}, some(lacking, 3)
    return set(), ""


def _lack(target: str, count: int | None, workloads: Mapping[str, Mapping[str, Progress]]) -> str:
    if target not in workloads:
        return f"{target} (it has no valid workload)"
    largest = max(each.wanted for each in workloads[target].values())
    for name, each in workloads[target].items():
        # The count is meant for the target's largest workload. A smaller one needs at most all its replicas.
        needed = (
            each.wanted if count is None else count if each.wanted == largest else min(count, each.wanted)
        )
        if each.ready_and_current < needed:
            return f"{target} ({name} has {each.ready_and_current} of {needed} replicas updated and ready)"
    return ""
