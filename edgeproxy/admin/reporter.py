"""Makes the reports from a view: the agent's own, or one worked out on a laptop."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from typing import get_args

from msgspec import Struct

from edgeproxy.admin import findings, verdicts
from edgeproxy.admin.doctor.evidence import AddressCensus, ClusterEvidence
from edgeproxy.admin.reports import EndpointVerdict, Explanation, ServiceList, ServiceSummary, State
from edgeproxy.cluster.records import Key
from edgeproxy.dataplane.frontends import NodeSetup, frontends_for, setup_of, why_left_alone
from edgeproxy.dataplane.model import Frontend
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.errors import FatalError
from edgeproxy.scope.choice import ScopedService

MAX_NAMED_SERVICES = 100  # In the metrics, where each name is a time series on every node.
_BATCH = 40  # Services between turns of the loop: a few milliseconds, so that DNS stays prompt.


class Census(Struct):
    by_state: dict[State, int]
    degraded: list[tuple[str, State]]  # Annotated Services that their first tier does not serve.


class Reporter:
    def __init__(self, context: Context, frontends_of: Callable[[Key], Sequence[Frontend]] | None = None):
        """Without `frontends_of`, it works out the frontends that an agent would program."""
        self._context, self._view, self._frontends_of = context, context.view, frontends_of

    async def services(self) -> ServiceList:
        self._require_state()
        setup, summaries = setup_of(self._context.config, self._context.view), []
        async for scoped in self._each_service():
            judged = verdicts.judge_endpoints(self._view, scoped, self._frontends(scoped, setup))
            summaries.append(self._summary(scoped, judged, setup))
        return ServiceList(self._context.config.node_name, self._view.here.group or None, summaries)

    def explain(self, key: Key) -> Explanation:
        from edgeproxy.dns.explain import answers_for  # An agent under --no-dns need not carry the zone.

        self._require_state()
        view, config, setup = (
            self._view,
            self._context.config,
            setup_of(self._context.config, self._context.view),
        )
        if (scoped := view.services.get(key)) is None:
            raise FatalError(self._why_missing(key))
        frontends = self._frontends(scoped, setup)
        judged = verdicts.judge_endpoints(view, scoped, frontends)
        subject = f"Service {'/'.join(key)}"
        reported = [problem.message for problem in self._context.problems if problem.subject == subject]
        return Explanation(
            config.node_name,
            view.here.group or None,
            self._summary(scoped, judged, setup),
            scoped.scope.origin,
            warnings=tuple(dict.fromkeys((*scoped.scope.warnings, *reported))),
            endpoints=sorted(judged, key=lambda each: (not each.kept, each.node or "", each.address)),
            routes=verdicts.routes_of(frontends, setup.dns_addresses),
            dns=answers_for(view, config.dns.cluster_domain, key) if config.dns.enabled else None,
            findings=tuple(findings.bearing_on(view, key, time.monotonic())),
        )

    async def census(self) -> Census:
        dns_addresses = setup_of(self._context.config, self._context.view).dns_addresses
        counts: Counter[State] = Counter()
        degraded: list[tuple[str, State]] = []
        async for scoped in self._each_service():
            state = verdicts.state_of(self._view, scoped, dns_addresses)
            counts[state] += 1
            if scoped.scope.annotated and state in ("fallback", "out-of-scope"):
                degraded.append(("/".join(scoped.service.key), state))
        return Census({state: counts[state] for state in get_args(State)}, degraded[:MAX_NAMED_SERVICES])

    async def cluster_evidence(self) -> ClusterEvidence | None:
        if not self._view.complete:
            return None
        census = AddressCensus(self._view)
        async for scoped in self._each_service():
            census.count(scoped.service.key)
        return census.evidence(setup_of(self._context.config, self._context.view).dns_addresses)

    async def _each_service(self) -> AsyncIterator[ScopedService]:
        for index, key in enumerate(sorted(self._view.services)):
            if index % _BATCH == 0:
                await asyncio.sleep(0)
            if scoped := self._view.services.get(key):
                yield scoped

    def _frontends(self, scoped: ScopedService, setup: NodeSetup) -> Sequence[Frontend]:
        if self._frontends_of:
            return self._frontends_of(scoped.service.key)
        return frontends_for(scoped, setup)

    def _summary(
        self, scoped: ScopedService, judged: list[EndpointVerdict], setup: NodeSetup
    ) -> ServiceSummary:
        state = verdicts.state_of(self._view, scoped, setup.dns_addresses)
        return verdicts.summarise(scoped, state, judged, self._left_alone(scoped, setup))

    def _left_alone(self, scoped: ScopedService, setup: NodeSetup) -> str | None:
        if not scoped.service.cluster_ips:
            return None  # It is only a name, which no proxy would program.
        return why_left_alone(scoped, setup)

    def _require_state(self) -> None:
        if not self._view.complete:
            raise FatalError("the agent has no cluster state yet: `edgeproxy status` says why")

    def _why_missing(self, key: Key) -> str:
        name = "/".join(key)
        if key in self._context.store.services:
            return f"Service {name} waits for its Namespace, which this node has not seen yet"
        namesakes = sorted("/".join(other) for other in self._view.services if other[1] == key[1])
        return f"there is no Service {name}" + (f": did you mean {namesakes[0]}?" if namesakes else "")
