"""Decides whose queries to kube-dns this node answers itself. No I/O.

kube-dns stays an ordinary Service. The takeover is a rule in front of it, so a query that the rule does not
take still reaches the Service's pods. The rule takes a link's queries only while a check shows that a pod on
that link gets our answer:

- A path is one link and one VIP. It is *open* once a check passes, and *closed* if its first check fails.
- An open path closes only after two failed checks in a row, and a closed one opens after one that passes.
- While some path to a VIP is open and none is closed, a new link is taken before its first check. Otherwise
  a new pod at an offline site would send its first queries to kube-dns's pods, which it cannot reach.
- A path that has just passed skips its next two routine checks, unless the firewall changes meanwhile.
"""

import math
from collections.abc import Collection, Mapping

from msgspec import Struct

from edgeproxy.dataplane.model import Vip
from edgeproxy.dataplane.pod_path.entrances import Entrance, Path

CHECK_SECONDS = 5.0
RECHECK_SECONDS = 0.2  # After a first failure.
LINKS_AT_ONCE = 16  # Counting each family. With more, each waits longer for its turn.
_SKIPS = 2  # A check every 5 s would be a quarter of an idle agent's work.
_CONFIRMED = 2  # Failures in a row.


class _State(Struct):
    due: float = 0.0  # When to check it next.
    open: bool | None = None  # None until its first check.
    failures: int = 0  # In a row.
    skips: int = 0  # The routine checks that it may still skip.


class Takeover:
    def __init__(self) -> None:
        self._paths: dict[Path, _State] = {}
        self._firewall: int | None = None

    def follow(self, entrances: Collection[Entrance], vips: Collection[Vip]) -> None:
        paths = ((entrance, vip) for entrance in entrances for vip in vips if vip.family == entrance.family)
        self._paths = {path: self._paths.get(path) or _State() for path in paths}

    @property
    def settled(self) -> bool:
        """Whether every path has been checked."""
        return all(state.open is not None for state in self._paths.values())

    def next_check(self) -> float | None:
        return min((state.due for state in self._paths.values()), default=None)

    def due(self, now: float) -> list[Path]:
        """All paths of the links that have waited longest."""
        waiting = sorted(self._paths.items(), key=lambda item: item[1].due)
        chosen = list(dict.fromkeys(path[0] for path, state in waiting if state.due <= now))[:LINKS_AT_ONCE]
        return [path for path in self._paths if path[0] in chosen]

    def check_again(self) -> None:
        for state in self._paths.values():
            state.due, state.skips = 0.0, 0

    def skip_routine(self, now: float, firewall: int | None) -> None:
        """Call it before `due`. `firewall` changes with the node's rules, or is None if nothing tells."""
        unchanged, self._firewall = firewall is not None and firewall == self._firewall, firewall
        for state in self._paths.values():
            if not unchanged:
                state.skips = 0
            elif state.skips and state.due <= now:
                state.due, state.skips = now + CHECK_SECONDS, state.skips - 1

    def record(self, passed: Mapping[Path, bool], now: float) -> None:
        rounds = math.ceil(len({entrance for entrance, _ in self._paths}) / LINKS_AT_ONCE)
        changed = False
        for path in passed.keys() & self._paths.keys():
            state = self._paths[path]
            was_open, state.failures = state.open, 0 if passed[path] else state.failures + 1
            state.open = passed[path] or (bool(was_open) and state.failures < _CONFIRMED)
            state.due = now + (RECHECK_SECONDS if 0 < state.failures < _CONFIRMED else CHECK_SECONDS * rounds)
            state.skips = _SKIPS if passed[path] else 0
            changed |= was_open not in (None, state.open)
        if changed:  # A firewall has come or gone, so the other links should not wait for their turn.
            for path in self._paths.keys() - passed.keys():
                self._paths[path].due, self._paths[path].skips = min(self._paths[path].due, now), 0

    def links_for(self, vip: Vip) -> tuple[str, ...] | None:
        """The links whose queries to take. None: every link to pods, also a new one."""
        states = {entrance.link: state.open for (entrance, each), state in self._paths.items() if each == vip}
        opened = tuple(sorted(link for link, is_open in states.items() if is_open))
        return None if opened and False not in states.values() else opened

    def open_paths(self) -> list[Path]:
        return [path for path, state in self._paths.items() if state.open]

    def blocked(self) -> list[Path]:
        """The closed paths that are surely a fault.

        While other links work, one pod's link may be closed by its network policy, and a bridge outside the
        pod range may have no pods. Neither is a fault.
        """
        served = {vip for (_, vip), state in self._paths.items() if state.open}
        return [
            (entrance, vip)
            for (entrance, vip), state in self._paths.items()
            if state.failures >= _CONFIRMED
            if vip not in served or (entrance.in_pod_range and not entrance.routed)
        ]
