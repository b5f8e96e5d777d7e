"""Decides whose queries to kube-dns this node answers itself. No I/O.

kube-dns stays an ordinary Service. The takeover is a rule in front of it, so a query that the rule does not
take still reaches the Service's pods. The rule takes a link's queries only while a check shows that a pod on
that link gets our answer:

- A path is one link and one vip. It is *open* once a check passes, and *shut* if its first check fails.
- An open path shuts only after two failed checks in a row, and a shut one opens after one that passes.
- While some path to a vip is open and none is shut, a new link is taken before its first check. A new pod
  on a site that is offline would otherwise wait for pods that it cannot reach.
"""

import math
from collections.abc import Collection, Mapping
from typing import TypeAlias

from edgeproxy.dataplane.model import Vip
from edgeproxy.dataplane.pod_path.entrances import Entrance

Path: TypeAlias = tuple[Entrance, Vip]

CHECK_SECONDS = 5.0
RECHECK_SECONDS = 0.2  # After a first failure.
LINKS_AT_ONCE = 16  # Counting each family. With more, each waits longer for its turn.
_CONFIRMED = 2


class Takeover:
    def __init__(self) -> None:
        self._due: dict[Path, float] = {}
        self._open: dict[Path, bool] = {}  # Those that have been checked.
        self._failures: dict[Path, int] = {}  # In a row.

    def follow(self, entrances: Collection[Entrance], vips: Collection[Vip]) -> None:
        paths = [(entrance, vip) for entrance in entrances for vip in vips if vip.family == entrance.family]
        self._due = {path: self._due.get(path, 0.0) for path in paths}
        self._open = {path: value for path, value in self._open.items() if path in self._due}
        self._failures = {path: value for path, value in self._failures.items() if path in self._due}

    @property
    def settled(self) -> bool:
        """Whether every path has been checked."""
        return len(self._open) == len(self._due)

    def next_check(self) -> float | None:
        return min(self._due.values(), default=None)

    def due(self, now: float) -> list[Path]:
        """All paths of the links that have waited longest."""
        waiting = sorted((path for path, due in self._due.items() if due <= now), key=self._due.__getitem__)
        chosen = list(dict.fromkeys(entrance for entrance, _ in waiting))[:LINKS_AT_ONCE]
        return [path for path in self._due if path[0] in chosen]

    def check_again(self) -> None:
        self._due = dict.fromkeys(self._due, 0.0)

    def record(self, passed: Mapping[Path, bool], now: float) -> None:
        rounds = math.ceil(len({entrance for entrance, _ in self._due}) / LINKS_AT_ONCE)
        changed = False
        for path in passed.keys() & self._due.keys():
            failures = self._failures[path] = 0 if passed[path] else self._failures.get(path, 0) + 1
            was_open = self._open.get(path)
            self._open[path] = passed[path] or (bool(was_open) and failures < _CONFIRMED)
            self._due[path] = now + (RECHECK_SECONDS if 0 < failures < _CONFIRMED else CHECK_SECONDS * rounds)
            changed |= was_open is not None and was_open != self._open[path]
        if changed:  # A firewall has come or gone, so the other links should not wait for their turn.
            self._due |= {path: min(due, now) for path, due in self._due.items() if path not in passed}

    def links_for(self, vip: Vip) -> tuple[str, ...] | None:
        """Whose queries to take. None: those of every link to pods."""
        states = {entrance.link: value for (entrance, each), value in self._open.items() if each == vip}
        if states and all(states.values()):
            return None
        return tuple(sorted(link for link, is_open in states.items() if is_open))

    def blocked(self) -> list[Path]:
        """The shut paths that are surely a fault.

        One pod's link may be shut by its network policy, and a bridge outside the pod range may have no pods.
        """
        served = {vip for (_, vip), is_open in self._open.items() if is_open}
        return [
            (entrance, vip)
            for (entrance, vip), failures in self._failures.items()
            if failures >= _CONFIRMED
            if vip not in served or (entrance.in_pod_range and not entrance.routed)
        ]
