"""The interface of this folder: tells the members of this node's pods, and publishes what they tell.

    result files ─▶ beliefs ─▶ own statement ─▶ exchange ◀─▶ the members
    slices, deaths ───▶ ▲ ◀──── their statements ────┘
                        └─▶ findings

An answer is believed only if it has the question's nonce, and comes from where the question went, with the
TTL that the member's own packets have. A pod of this node, or of a third, never sees the nonce. A pod of that
member may, but all that it sends has been forwarded once more.
"""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from edgeproxy.cluster.records import EndpointSlice, Record
from edgeproxy.host.boot import boot_id
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.tasks import Wakeup
from edgeproxy.scope.findings import Findings, Listing, MemberState, Publisher, changed_keys, values_of
from edgeproxy.site.ip import MEMBER_PORT, Sender
from edgeproxy.site.members import Roster
from edgeproxy.site.pods import judgement, messages, statement
from edgeproxy.site.pods.beliefs import PATIENCE_SECONDS, Beliefs
from edgeproxy.site.pods.exchange import Exchange, Timings
from edgeproxy.site.port import Datagrams, MemberPort
from edgeproxy.site.probes import PodMemory
from edgeproxy.site.routes import Way
from edgeproxy.site.status import PodsState

_SILENCE_SECONDS = 2  # As long as a member's death takes to find.
_LATELY_SECONDS = 60  # Some member or other asks about every 10 s.
_REPORT_SECONDS = 5  # A member that is up, but doubted for so long, is a problem.


class MemberPods:
    def __init__(
        self,
        context: Context,
        publisher: Publisher,
        port: MemberPort,
        ways_to: Callable[[str], Sequence[Way]],
        connected: Callable[[], bool],
        unsaved: Callable[[], None],
        clock: Callable[[], float],
    ) -> None:
        """Of a member's ways, the first is that on which to ask it. It may itself ask on any."""
        self._context, self._publisher, self._port = context, publisher, port
        self._ways_to, self._connected, self._unsaved, self._now = ways_to, connected, unsaved, clock
        self._beliefs = Beliefs(context.store, context.config.proxy.pod_network != "unrouted")
        self._exchange = Exchange(context.config.node_name, os.urandom, Timings())
        self._boot, self._roster, self._wakeup = boot_id(), Roster(), Wakeup()
        self._askers: dict[socket.AddressFamily, Datagrams] = {}
        self._own_changed = False
        self._reported: set[str] = set()
        self._asked_at: dict[str, float] = {}  # By each member.
        port.receivers.append(self._asked)
        context.store.observers.append(self._object_changed)
        publisher.observers.append(self._findings_changed)

    def recall(self, known: PodMemory) -> None:
        """Go on from what an earlier agent knew. The store must be synced."""
        self._roster = Roster()
        self._exchange.follow((), self._now())
        self._beliefs.recall(known, self._boot, self._now())
        self._follow_own()
        self._publisher.set_corrections(self._beliefs.findings())

    def memory(self) -> PodMemory:
        return self._beliefs.memory(self._boot)

    def follow(self, roster: Roster) -> None:
        old, self._roster = self._roster, roster
        self._exchange.follow(roster.peers, self._now())
        self._beliefs.follow_members(roster.peers)
        self._asked_at = {name: at for name, at in self._asked_at.items() if name in roster.peers}
        encrypted = self._context.config.wireguard.mode == "all"  # Then a key or a path may come late.
        for name, member in roster.peers.items():
            if name not in old.peers:
                self._exchange.expect(name, encrypted or name in self._beliefs.by_node)
            elif member.address != old.peers[name].address:
                self._exchange.ask(name, self._now())
        self._wakeup()

    def state_of(self, name: str) -> PodsState:
        if (held := self._beliefs.by_node.get(name)) is None:
            return "silent"
        return "doubted" if held[0].doubted else "believed"

    def has_asked_lately(self, name: str) -> bool:
        return name in self._asked_at and self._now() - self._asked_at[name] < _LATELY_SECONDS

    async def run(self) -> None:
        try:
            while True:
                await self._wakeup.wait(self._step())
        finally:
            while self._askers:
                self._askers.popitem()[1].close()

    def _step(self) -> float | None:
        """Return the seconds until the next."""
        now, beliefs, exchange = self._now(), self._beliefs, self._exchange
        if self._own_changed:
            self._follow_own()
        unanswered, had_gone_pods = exchange.unanswered(), beliefs.has_gone_pods
        for name, since in unanswered.items():  # It may have spoken, and died again, while held dead.
            if now - since >= _SILENCE_SECONDS and self._publisher.latest.is_dead(name):
                beliefs.found_dead(name)
        for name in beliefs.follow_cloud(self._connected(), self._overrulable(unanswered), now):
            exchange.expect(name, False)
        if had_gone_pods:
            exchange.say(statement.pack(beliefs.own_pods), now, at_once=False)
        self._publisher.set_corrections(beliefs.findings())
        self._report(unanswered, now)
        self._unsaved()
        for name, ask in exchange.due(now):
            for way in self._ways_to(name)[:1]:
                with suppress(OSError):
                    self._asker(way).send(ask.encode(), way.source, way.address, MEMBER_PORT)
        if (at := exchange.next_time()) is None:
            return PATIENCE_SECONDS if beliefs.has_gone_pods else None
        return max(at - now, 0.001)

    def _overrulable(self, unanswered: Mapping[str, float]) -> Mapping[str, float]:
        """A cluster marks a dead node's pods unready. Manifests do not, so there only its time up counts."""
        if not self._context.config.source.manifests:
            return unanswered
        found = self._publisher.latest
        up = (name for name in unanswered if name in found.members and not found.is_dead(name))
        return {name: max(unanswered[name], found.members[name].since) for name in up}

    def _follow_own(self) -> None:
        self._own_changed = False
        self._beliefs.follow_own(values_of(self._publisher.latest.pod_addresses), self._now())
        self._exchange.say(statement.pack(self._beliefs.own_pods), self._now())

    def _asker(self, way: Way) -> Datagrams:
        """Its port is the kernel's choice, so that a pod cannot take the answers by sending from it."""
        family = socket.AF_INET6 if ":" in way.address else socket.AF_INET
        if family not in self._askers:
            sock = socket.socket(family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
            self._askers[family] = Datagrams(sock, self._told)
        return self._askers[family]

    def _asked(self, datagram: bytes, sender: Sender) -> None:
        ask = messages.read_ask(datagram)
        if not (ask and (name := self._exchange.asker_of(ask)) and (way := self._way_of(name, sender))):
            return
        for tell in self._exchange.answer(name, ask, way.is_direct(sender), self._now()):
            self._port.send(tell.encode(), way.source, way.address, sender.port)
            self._asked_at[name] = self._now()
            self._wakeup()

    def _told(self, datagram: bytes, sender: Sender) -> None:
        tell = messages.read_tell(datagram)
        if not (tell and (name := self._exchange.asked_for(tell)) and (way := self._way_of(name, sender))):
            return
        if way.is_direct(sender) and (said := self._exchange.hear(name, tell, self._now())) is not None:
            if self._beliefs.hear(name, said):  # More of its pods may be about to start.
                self._exchange.poll(name, self._now())
            self._wakeup()

    def _way_of(self, name: str, sender: Sender) -> Way | None:
        return next((way for way in self._ways_to(name) if way.address == sender.address), None)

    def _report(self, unanswered: Mapping[str, float], now: float) -> None:
        found = self._publisher.latest
        late = {name for name, since in unanswered.items() if now - since >= _REPORT_SECONDS}
        doubted = {name for name, each in found.corrections.items() if each.value.doubted}
        wanted = {name for name in late & doubted if not found.is_dead(name)}
        message = (
            "it may have rebooted, and its agent has not said where its pods are, so its endpoints are out"
            f" of use; check that the agent runs, and that UDP port {MEMBER_PORT} is open"
        )
        for name in wanted ^ self._reported:
            self._context.problems.set("PodsUnconfirmed", f"Node {name}", message if name in wanted else None)
        self._reported = wanted

    def _findings_changed(self, old: Findings, new: Findings) -> None:
        if old.pod_addresses is not new.pod_addresses:
            self._own_changed = True
            self._wakeup()
        for name in changed_keys(old.members, new.members):
            if name in self._roster.peers and name in new.members:
                self._member_changed(name, old.is_dead(name), new.members[name].value)

    def _member_changed(self, name: str, was_dead: bool, state: MemberState) -> None:
        if state.liveness == "dead" and not was_dead:
            self._beliefs.found_dead(name)
        self._exchange.ask(name, self._now())
        self._wakeup()

    def _object_changed(self, old: Record | None, new: Record | None) -> None:
        before, after = (each if isinstance(each, EndpointSlice) else None for each in (old, new))
        if not (self._beliefs.by_node or self._beliefs.has_gone_pods):
            return
        for node, listings in self._beliefs.follow_slice(before, after).items():
            self._own_changed |= node == self._context.config.node_name
            if self._disputes(node, listings):
                self._exchange.ask(node, self._now())
            self._wakeup()

    def _disputes(self, node: str, listings: list[Listing]) -> bool:
        """Whether the member's last statement differs. Only a fresh one can tell which is out of date."""
        said = self._exchange.statement_of(node)
        return bool(said and listings and any(judgement.disagreements(listings, statement.unpack(said))))
