"""Kubernetes Events for users' mistakes, few enough that a thousand nodes do not flood the API server."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from edgeproxy.runtime.problems import ObjectRef, Problem, Problems
from edgeproxy.runtime.tasks import Wakeup

Create: TypeAlias = Callable[[str, dict[str, Any]], Awaitable[bool]]

BURST = 5
REFILL_SECONDS = 60  # After the burst, one Event in this time.
REPEAT_SECONDS = 3600  # The API server forgets an Event after an hour, so a lasting mistake is told again.
_SPREAD_SECONDS = 2  # Every node sees a mistake at the same moment.
_MAX_MESSAGE = 1024


class EventBudget:
    """A token bucket that picks the next mistake to report. It forgets those that have been mended."""

    def __init__(self, now: float) -> None:
        self._tokens, self._counted_at = float(BURST), now
        self._told_at: dict[Problem, float] = {}

    def take(self, mistakes: list[Problem], now: float) -> Problem | None:
        self._tokens = min(BURST, self._tokens + (now - self._counted_at) / REFILL_SECONDS)
        self._counted_at = now
        self._told_at = {each: self._told_at[each] for each in mistakes if each in self._told_at}
        never = float("-inf")
        longest_ago = min(mistakes, key=lambda each: self._told_at.get(each, never), default=None)
        if longest_ago is None or self._tokens < 1:
            return None
        if now - self._told_at.get(longest_ago, never) < REPEAT_SECONDS:
            return None
        self._tokens -= 1
        self._told_at[longest_ago] = now
        return longest_ago


class Events:
    def __init__(
        self, node_name: str, problems: Problems, create: Create, connected: Callable[[], bool]
    ) -> None:
        self._node_name, self._problems = node_name, problems
        self._create, self._connected = create, connected
        self._budget = EventBudget(time.monotonic())
        self._wakeup = Wakeup()
        problems.on_new.append(self._wakeup)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(random.uniform(0, _SPREAD_SECONDS))
            while self._connected() and (problem := self._budget.take(self._mistakes(), time.monotonic())):
                assert problem.mistake_in is not None
                await self._create(*event_for(problem, problem.mistake_in, self._node_name, time.time()))
            await self._wakeup.wait(REFILL_SECONDS)

    def _mistakes(self) -> list[Problem]:
        return [problem for problem in self._problems if problem.mistake_in]


def event_for(problem: Problem, about: ObjectRef, node_name: str, now: float) -> tuple[str, dict[str, Any]]:
    """The path to post to, and the body. It is a core Event, which is all that KubeEdge's cloud may write."""
    namespace = about.namespace or "default"
    stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now))
    return f"/api/v1/namespaces/{namespace}/events", {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {
            "namespace": namespace,
            "name": f"{about.name[:200].rstrip('.-')}.{random.getrandbits(64):x}",
        },
        "involvedObject": {
            "apiVersion": "discovery.k8s.io/v1" if about.kind == "EndpointSlice" else "v1",
            "kind": about.kind,
            "namespace": about.namespace,
            "name": about.name,
            "uid": about.uid,
        },
        "type": "Warning",
        "reason": problem.reason,
        "message": problem.message[:_MAX_MESSAGE],
        "source": {"component": "edgeproxy", "host": node_name},
        "firstTimestamp": stamp,
        "lastTimestamp": stamp,
        "count": 1,
    }
