"""Makes the reports from a view: the agent's own, or one worked out on a laptop."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from typing import get_args

from msgspec import Struct

from edgeproxy.admin import findings, verdicts
from edgeproxy.admin.doctor.evidence import ClusterEvidence
from edgeproxy.admin.reports import EndpointVerdict, Explanation, ServiceList, ServiceSummary, State
from edgeproxy.cluster.records import Key, family_of
from edgeproxy.dataplane.frontends import NodeSetup, frontends_for, setup_of, why_left_alone
from edgeproxy.dataplane.model import Frontend
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.errors import FatalError
from edgeproxy.scope.choice import ScopedService
from edgeproxy.scope.dns_addresses import KUBE_DNS
from edgeproxy.scope.tiers import format_tiers

MAX_NAMED_SERVICES = 100  # In the metrics, where each name is a time series on every node.
_MAX_REPEATS = 3  # Repeated pod addresses that the doctor names: enough to show the pattern.
_BATCH = 40  # Services between turns of the loop: a few milliseconds, so that DNS stays prompt.


class ServiceCounts(Struct):
    by_state: dict[State, int]
    degraded: list[tuple[str, State]]  # Annotated Services that their first tier does not serve.


class Reporter:
    def __init__(self, context: Context, frontends_of: Callable[[Key], Sequence[Frontend]] | None = None):
        """Without `frontends_of`, it works out the frontends that an agent would program."""
        self._context, self._view, self._frontends_of = context, context.view, frontends_of

    async def services(self) -> ServiceList:
        self._require_state()
        setup, summaries = self._setup(), []
        async for scoped in self._each_service():
            judged = verdicts.judge_endpoints(self._view, scoped, self._frontends(scoped, setup))
            summaries.append(self._summary(scoped, judged, setup))
        return ServiceList(self._context.config.node_name, self._view.here.group or None, summaries)

    def explain(self, key: Key) -> Explanation:
        from edgeproxy.dns.explain import answers_for  # An agent under --no-dns need not carry the zone.

        self._require_state()
        view, config, setup = self._view, self._context.config, self._setup()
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

    async def count_services(self) -> ServiceCounts:
        dns_addresses = self._setup().dns_addresses
        counts: Counter[State] = Counter()
        degraded: list[tuple[str, State]] = []
        async for scoped in self._each_service():
            state = verdicts.state_of(self._view, scoped, dns_addresses)
            counts[state] += 1
            if scoped.scope.annotated and state in ("fallback", "out-of-scope"):
                degraded.append(("/".join(scoped.service.key), state))
        return ServiceCounts(
            {state: counts[state] for state in get_args(State)}, degraded[:MAX_NAMED_SERVICES]
        )

    async def cluster_evidence(self) -> ClusterEvidence | None:
        if not self._view.complete:
            return None
        store, cluster_ip = self._view.store, ""
        first_node: dict[str, str] = {}
        repeated: dict[str, tuple[str, ...]] = {}
        async for scoped in self._each_service():
            if not cluster_ip and scoped.service.key != KUBE_DNS:
                cluster_ip = next((each for each in scoped.service.cluster_ips if family_of(each) == 4), "")
            for owner in store.slices_of(scoped.service.key):
                for endpoint in owner.endpoints:
                    if endpoint.node and endpoint.ready and not endpoint.terminating:
                        first = first_node.setdefault(endpoint.address, endpoint.node)
                        if first != endpoint.node and len(repeated) < _MAX_REPEATS:
                            repeated[endpoint.address] = tuple(sorted((first, endpoint.node)))
        node = store.own_node
        return ClusterEvidence(
            node_found=node is not None,
            group=self._view.here.group,
            has_ipv6_pods=node is not None and 6 in map(family_of, node.pod_cidrs),
            dns_addresses=self._setup().dns_addresses,
            repeated=repeated,
            cluster_ip=cluster_ip,
        )

    def _setup(self) -> NodeSetup:
        return setup_of(self._context.config, self._view)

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
        tier = scoped.winning_tier()
        return ServiceSummary(
            *scoped.service.key,
            scope=format_tiers(scoped.scope.tiers),
            state=verdicts.state_of(self._view, scoped, setup.dns_addresses),
            tier=str(tier) if tier else None,
            kept=sum(verdict.kept for verdict in judged),
            total=len(judged),
            # Without a ClusterIP it is only a name, which no proxy would program.
            left_alone=why_left_alone(scoped, setup) if scoped.service.cluster_ips else None,
        )

    def _require_state(self) -> None:
        if not self._view.complete:
            raise FatalError("the agent has no cluster state yet: `edgeproxy status` says why")

    def _why_missing(self, key: Key) -> str:
        name = "/".join(key)
        if key in self._context.store.services:
            return f"Service {name} waits for its Namespace, which this node has not seen yet"
        namesakes = sorted("/".join(other) for other in self._view.services if other[1] == key[1])
        return f"there is no Service {name}" + (f": did you mean {namesakes[0]}?" if namesakes else "")
