"""One tick of probing, for nodes and endpoints alike."""

import random

from edgeproxy.cluster.records import family_of
from edgeproxy.runtime.context import Context
from edgeproxy.scope.findings import Publisher
from edgeproxy.site.members import Roster
from edgeproxy.site.memory import Memory
from edgeproxy.site.peers.liveness import Peers
from edgeproxy.site.probes import Outcome, Probe
from edgeproxy.site.probing.endpoints import Endpoints
from edgeproxy.site.probing.pod_checks import PodChecks
from edgeproxy.site.probing.wire import Wire
from edgeproxy.site.tunnel.paths import Paths


class Prober:
    def __init__(self, context: Context, publisher: Publisher, paths: Paths) -> None:
        self.now = 0  # The tick.
        self._context, self._paths = context, paths
        self._wire = Wire()
        self.peers = Peers(self._wire.forget)
        only_annotated = context.config.proxy.manage == "scoped"
        self.endpoints = Endpoints(context.view, publisher, only_annotated, self._wire.forget, self._answers)
        self._pod_checks = PodChecks(context.store, self.endpoints, self._wire.forget, not paths.unrouted)

    @property
    def idle(self) -> bool:
        return not (self.peers.schedule or self.endpoints.schedule or self.endpoints.dirty)

    @property
    def sent(self) -> int:
        return self._wire.sent

    def adopt(self, roster: Roster, known: Memory) -> None:
        """Start from another agent's verdicts, so that a handover brings back nothing that is dead."""
        self.peers.follow(Roster(), {})
        self.peers.follow(roster, known.peers)
        self.endpoints.presume_dead(known.dead_ports)

    def judge(self) -> bool:
        """Take in the answers to the last tick's probes, and say whether a verdict changed."""
        self.now += 1
        outcomes = self._wire.collect()
        nodes = self.peers.schedule.judge(outcomes, self.now)
        self.peers.hear_pods(self._pod_checks.judge(outcomes, self.peers.by_name), self.now)
        self.peers.decide(self.now)
        # A failure on the way to a node says nothing of its endpoints, which a relay may be about to reach.
        for probe in (*self.endpoints.schedule.awaited, *outcomes):
            peer = self.peers.by_name.get(probe.node)
            if peer and peer.in_doubt and outcomes.get(probe) is not Outcome.ANSWER:
                outcomes[probe] = None
        ports = self.endpoints.schedule.judge(outcomes, self.now)
        self.endpoints.publish(ports)
        if nodes:
            self.endpoints.nodes_changed({probe.node for probe in nodes})
        return bool(nodes) or any(probe.dead or probe.revived_at == self.now for probe in ports)

    def send(self) -> None:
        failure = None
        try:
            to_pods = self._pod_checks.ask(self.peers.pods_to_ask(self.now))
            for probe in _shuffled([*self.peers.schedule.take(self.now), *to_pods]):
                self._send_echo(probe)
            for probe in _shuffled(self.endpoints.schedule.take(self.now)):
                self._send_to_endpoint(probe)
        except PermissionError:
            failure = "nothing is probed without the capability NET_RAW: add it to the container"
            self._wire.void(*self.peers.schedule.awaited, *self.endpoints.schedule.awaited)
        if self.peers.schedule.awaited or self.endpoints.schedule.awaited:
            self._context.problems.set("ProbesFailed", "probes", failure)
        self._wire.keep_guards(self._paths.marks_in_use)

    def close(self) -> None:
        self._wire.close()
        self._wire.void(*self.peers.schedule.awaited, *self.endpoints.schedule.awaited)

    def _send_echo(self, probe: Probe) -> None:
        peer, built = self.peers.by_name.get(probe.node), self._paths.tunnel.applied
        self._wire.send(
            probe, built.own.identity.tunnel_address(4) if built and peer and probe is peer.detour else ""
        )

    def _send_to_endpoint(self, probe: Probe) -> None:
        hop, built = self._paths.hops.get(probe.node, 0), self._paths.tunnel.applied
        remote = probe.node not in ("", self._context.config.node_name)
        if hop and built and probe.node in built.hops:
            self._wire.send(
                probe, built.own.identity.tunnel_address(family_of(probe.address)), built.marks.of_hop(hop)
            )
        elif not hop and not (remote and self._paths.unrouted):
            self._wire.send(probe)
        else:
            self._wire.void(probe)  # It would reach a local pod that has the same address.

    def _answers(self, node: str) -> bool:
        peer = self.peers.by_name.get(node)
        return node == self._context.config.node_name or bool(peer and peer.heard and not peer.dead)


def _shuffled(probes: list[Probe]) -> list[Probe]:
    """Where ICMP errors are rationed, it must not always be the same probes that go without."""
    random.shuffle(probes)
    return probes
