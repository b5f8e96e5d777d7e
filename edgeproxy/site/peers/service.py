"""The interface of this folder: from the members and the probes' outcomes, who is alive and by which path."""

from collections.abc import Callable, Mapping

from msgspec import Struct

from edgeproxy.runtime.problems import Problems
from edgeproxy.scope.findings import MemberState, Origin
from edgeproxy.site.members import Roster
from edgeproxy.site.peers.group import Group
from edgeproxy.site.peers.messages import Message
from edgeproxy.site.peers.search import Search
from edgeproxy.site.port import MemberPort
from edgeproxy.site.probes import KnownPeer


class Reachability(Struct, frozen=True):
    """Both mappings are keyed by the peer's name."""

    states: dict[str, tuple[MemberState, Origin]] = {}
    relays: dict[str, str] = {}  # The member that a peer's frames go to, if not to the peer itself.


class Peers:
    def __init__(
        self, problems: Problems, port: MemberPort, can_relay: bool, on_use: Callable[[], None]
    ) -> None:
        """`on_use` is called whenever another member asks this one to carry relayed traffic."""
        self.group = Group()
        self._problems, self._can_relay, self._on_use = problems, can_relay, on_use
        self._search = Search(port, self._receive)
        self._reported: dict[str, tuple[str, str]] = {}

    def follow(self, roster: Roster, known: Mapping[str, KnownPeer] | None = None) -> None:
        """With `known`, an earlier agent's verdicts, it forgets its own and starts from those."""
        if known is not None:
            self.group.follow(Roster(), {})
        self.group.follow(roster, known or {})
        self._search.follow(roster if self._can_relay else Roster())

    def search(self) -> None:
        """Send this tick's messages."""
        for message in self.group.messages():
            self._search.send(message)

    def reachability(self) -> Reachability:
        peers, now = self.group.by_name, self.group.now
        return Reachability(
            {name: peer.state for name, peer in peers.items()},
            {name: relay for name, peer in peers.items() if (relay := peer.next_node(now))},
        )

    def report_problems(self) -> None:
        found = {name: problem for name, peer in self.group.by_name.items() if (problem := peer.problem)}
        for name, (reason, _) in self._reported.items() - found.items():
            if name not in found or found[name][0] != reason:
                self._problems.clear(reason, f"Node {name}")
        for name, (reason, message) in found.items() - self._reported.items():
            self._problems.report(reason, f"Node {name}", message)
        self._reported = found

    def _receive(self, message: Message) -> None:
        uses = self.group.uses
        if answer := self.group.receive(message):
            self._search.send(answer)
        if self.group.uses > uses:
            self._on_use()
