"""The interface of this folder: sends each tick's probes, and follows the group's endpoints."""

import asyncio
import random
from collections.abc import Callable, Collection

from edgeproxy.cluster.records import EndpointSlice, Record
from edgeproxy.runtime.context import Context
from edgeproxy.scope.choice import ScopedService
from edgeproxy.scope.findings import Publisher
from edgeproxy.site.probes import Condition, Outcome, Outcomes, PodQuestion, Probe
from edgeproxy.site.probing.endpoints import MAX_PORTS, Endpoints
from edgeproxy.site.probing.pod_checks import PodChecks
from edgeproxy.site.probing.wire import Wire
from edgeproxy.site.routes import Route, Routes

_FOLLOW_BATCH = 500  # Services and their ports between turns of the loop: a few milliseconds.


class Prober:
    def __init__(
        self,
        context: Context,
        publisher: Publisher,
        routes: Routes,
        condition_of: Callable[[str], Condition],
        grace_began: Callable[[], float | None],
        wake: Callable[[], None],
    ) -> None:
        """`grace_began` gives the start of the grace period after an outage, for as long as that lasts."""
        self._context, self._routes, self._condition_of = context, routes, condition_of
        self._grace_began, self._wake = grace_began, wake
        proxy = context.config.proxy
        self.wire = Wire()
        self.endpoints = Endpoints(context.view, publisher, proxy.manage == "scoped", self._answers)
        self._pod_checks = PodChecks(context.store, self.endpoints, proxy.pod_network != "unrouted")
        context.store.observers.append(self._object_changed)
        context.view.observers.append(self._service_changed)

    @property
    def idle(self) -> bool:
        return not (self.endpoints.schedule or self.endpoints.dirty or self.endpoints.grace_began)

    async def follow_services(self) -> None:
        self.endpoints.set_grace(self._grace_began())
        while self.endpoints.dirty:
            self.endpoints.follow(_FOLLOW_BATCH)
            await asyncio.sleep(0)
        message = f"the group has more than {MAX_PORTS} TCP ports in scope, and the rest are not probed"
        self._context.problems.set("TooManyPorts", "probes", message if self.endpoints.left_out else None)

    def collect(self, members: Collection[str]) -> tuple[Outcomes, dict[str, bool]]:
        """The outcomes since the last tick, and for each member whose pods were asked, if any answered."""
        outcomes = self.wire.collect()
        return outcomes, self._pod_checks.judge(outcomes, members)

    def judge(self, outcomes: Outcomes, now: int) -> bool:
        """Judge the endpoints, once their nodes are judged. Return whether a port died or came back."""
        for probe in (*self.endpoints.schedule.awaited, *outcomes):
            node = self._condition_of(probe.node)
            if probe.port and self._answers(probe.node):
                probe.slack = node.slack  # The node's echoes measure the link far more often.
            # A failure on the way to a node says nothing of its endpoints, which a relay may soon reach.
            if node.in_doubt and outcomes.get(probe) is not Outcome.ANSWER:
                outcomes[probe] = None
        changed = self.endpoints.schedule.judge(outcomes, now)
        self.endpoints.publish(changed)
        return any(probe.dead or probe.revived_at == now for probe in changed)

    def send(self, to_members: list[Probe], questions: list[PodQuestion], now: int) -> None:
        to_pods = self._pod_checks.ask(questions)
        probes, failure = [*to_members, *to_pods, *self.endpoints.schedule.take(now)], None
        # Where ICMP errors are rationed, it must not always be the same probes that go without.
        random.shuffle(probes)
        try:
            for probe in probes:
                if route := self._route(probe):
                    self.wire.send(probe, route)
                else:
                    self.wire.mark_unsent(probe)
        except PermissionError:
            failure = "nothing is probed without the capability NET_RAW: add it to the container"
            self.wire.mark_unsent(*probes)
        if probes:
            self._context.problems.set("ProbesFailed", "probes", failure)
        self.wire.release_source_ports(self._routes.marks_in_use)

    def close(self, *awaited: Probe) -> None:
        """The answers to what is still awaited are lost with the sockets."""
        self.wire.close()
        self.wire.mark_unsent(*awaited, *self.endpoints.schedule.awaited)

    def _route(self, probe: Probe) -> Route | None:
        if probe.port:
            return self._routes.to_pod(probe.node, probe.address)
        return self._routes.to_member(probe.node) if probe.in_tunnel else Route(probe.address)

    def _answers(self, node: str) -> bool:
        return node == self._context.config.node_name or self._condition_of(node).alive

    def _service_changed(self, old: ScopedService | None, new: ScopedService | None) -> None:
        if self._context.view.here.group and (scoped := new or old):
            self.endpoints.dirty.add(scoped.service.key)
            self._wake()

    def _object_changed(self, old: Record | None, new: Record | None) -> None:
        """The one observer that acts at once, and does not only mark work.

        If a task did this, the view could refresh first, and drop the slice's endpoints for a moment.
        """
        if isinstance(changed := new or old, EndpointSlice) and (began := self._grace_began()):
            self.endpoints.set_grace(began)
            self.endpoints.grant_grace(changed)
