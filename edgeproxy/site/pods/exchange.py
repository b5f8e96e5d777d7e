"""Decides when to ask each member for its statement, and puts the answers together. No I/O.

Theory of operation. Each other member is in one of two states:

    at rest   Nothing is sent to it.
    asked     An ASK with a fresh nonce is repeated, soon at first and then slowly, until all pages of one
              version have come back, or its difference from the last. Only an answer with that nonce counts.

A member is asked when there is a reason: this agent has started, its own statement has changed, the member's
has, or the caller doubts it. A reason that comes in mid-question leads to one more question, because the
answer on its way may be older than the reason.

No message announces a change. Every ASK names the version of its sender's own statement, and whoever does not
have that version asks back. So an ASK is only a hint, and a forged one can do no more than cause a question.

Besides, one member in turn is asked now and then. That mends whatever a one-way firewall has kept away, and
shows when a member has stopped answering.
"""

from collections.abc import Callable, Collection

from msgspec import Struct

from edgeproxy.site.pods import messages
from edgeproxy.site.pods.messages import ALL_PAGES, NO_VERSION, Ask, Tell
from edgeproxy.site.pods.statement import MAX_PODS, RECORD, difference, tag_of

ASKS_PER_STEP = 25  # Their answers fit the socket's buffer.
TELLS_PER_STEP = 100
_HISTORY = 8  # Earlier versions from which a difference is given.
_SLOW_ASKS_PER_SECOND = 20  # To all silent members together.


class Timings(Struct, frozen=True):
    """In seconds."""

    step: float = 0.1  # What is sent is rationed by this period.
    retry: float = 0.2  # Also the least time between two questions to one member.
    quick_tries: int = 15
    slow: float = 1  # Between later tries, to a member that has answered before.
    rare: float = 60  # And to one that never has: it runs release 0.1 or no agent, or has a firewall.
    turn: float = 10  # Between the questions that have no reason.


class _Contact(Struct):
    tag: bytes
    version: bytes = NO_VERSION  # Of `statement`.
    statement: bytes = b""
    hint: bytes = NO_VERSION  # The version that its last ASK named.
    awaited: bool = False  # It has answered this agent or an earlier one.
    nonce: bytes = b""  # Empty at rest.
    again: bool = False
    began: float = 0.0
    tries: int = 0
    asked_at: float = float("-inf")
    draft_version: bytes = NO_VERSION
    draft: dict[int, bytes] = {}  # By page.


class Exchange:
    def __init__(self, node: str, entropy: Callable[[int], bytes], timings: Timings) -> None:
        self.version, self.statement = entropy(8), b""
        self._node, self._tag, self._entropy, self._timings = node, tag_of(node), entropy, timings
        self._changes = {self.version: b""}  # Since each of the last versions, oldest first.
        self._contacts: dict[str, _Contact] = {}  # In the order of their turns.
        self._by_tag: dict[bytes, str] = {}
        self._by_nonce: dict[bytes, str] = {}
        self._next_turn = self._next_step = self._answers_until = 0.0
        self._answered: set[tuple[str, bool]] = set()  # In the present step.
        self._tells = 0

    def follow(self, members: Collection[str], now: float) -> None:
        for name in self._contacts.keys() - members:
            contact = self._contacts.pop(name)
            self._by_tag.pop(contact.tag, None)
            self._by_nonce.pop(contact.nonce, None)
        # In an order of its own, so that a group that starts together does not ask one member together.
        for name in sorted(set(members) - self._contacts.keys(), key=lambda name: tag_of(self._node, name)):
            self._contacts[name] = contact = _Contact(tag_of(name))
            self._by_tag[contact.tag] = name
            self.ask(name, now)

    def say(self, statement: bytes, now: float, at_once: bool = True) -> None:
        """Unless it is `at_once`, the others hear of it when they next ask or are asked."""
        if statement != self.statement:
            step, earlier = difference(self.statement, statement), [*self._changes.items()][-_HISTORY:]
            self.version, self.statement = self._entropy(8), statement
            self._changes = {version: difference(each, step) for version, each in earlier}
            self._changes[self.version] = b""
            for name, contact in self._contacts.items() if at_once else ():
                tries = contact.tries if contact.nonce and not contact.awaited else 0
                self.ask(name, now)
                contact.tries = tries  # News of ours is no reason to press one that has never answered.

    def ask(self, name: str, now: float) -> None:
        contact = self._contacts[name]
        if contact.nonce:
            contact.again |= contact.asked_at >= contact.began
        else:
            contact.nonce, contact.began = self._entropy(8), now
            self._by_nonce[contact.nonce] = name
        contact.tries = 0

    def poll(self, name: str, now: float) -> None:
        """Ask again in a while, if no ASK of the member's has named the version that it last gave.

        A firewall may let this node's questions out, but not the member's in.
        """
        contact = self._contacts[name]
        if contact.hint != contact.version and not contact.nonce:
            self.ask(name, now)
            contact.tries = self._timings.quick_tries

    def expect(self, name: str, awaited: bool) -> None:
        """Whether the member's silence is worth a question every second."""
        self._contacts[name].awaited = awaited

    def statement_of(self, name: str) -> bytes | None:
        contact = self._contacts.get(name)
        return contact.statement if contact and contact.version != NO_VERSION else None

    def unanswered(self) -> dict[str, float]:
        """The members that are being asked, and since when."""
        return {name: self._contacts[name].began for name in self._by_nonce.values()}

    def next_time(self) -> float | None:
        """When `due` will next have something."""
        if not self._contacts:
            return None
        return max(self._next_step, min([self._next_turn, *map(self._due_at, self._by_nonce.values())]))

    def due(self, now: float) -> list[tuple[str, Ask]]:
        if now < self._next_step or not self._contacts:
            return []
        if now >= self._next_turn:
            self._next_turn, name = now + self._timings.turn, next(iter(self._contacts))
            self._contacts[name] = self._contacts.pop(name)
            if not self._contacts[name].nonce:
                self.ask(name, now)
        times = {name: at for name in self._by_nonce.values() if (at := self._due_at(name)) <= now}
        waiting = sorted(times, key=times.__getitem__)
        if waiting:
            self._next_step = now + self._timings.step
        return [(name, self._question(self._contacts[name], now)) for name in waiting[:ASKS_PER_STEP]]

    def asker_of(self, ask: Ask) -> str | None:
        return self._by_tag.get(ask.asker) if ask.asked == self._tag else None

    def asked_for(self, tell: Tell) -> str | None:
        return self._by_nonce.get(tell.nonce)

    def answer(self, name: str, ask: Ask, direct: bool, now: float) -> list[Tell]:
        """A member gets one answer in a step. What is not `direct` may be its pod's, and counts apart."""
        if now >= self._answers_until:
            self._answers_until, self._answered, self._tells = now + self._timings.step, set(), 0
        if (name, direct) in self._answered or self._tells >= TELLS_PER_STEP:
            return []
        self._answered.add((name, direct))
        contact = self._contacts[name]
        if ask.own_version != contact.version and (ask.own_version != contact.hint or not contact.nonce):
            self.ask(name, now)
        contact.hint = ask.own_version
        tells = messages.answer(ask, self.version, self.statement, self._changes.get(ask.known_version))
        self._tells += len(tells)
        return tells

    def hear(self, name: str, tell: Tell, now: float) -> bytes | None:
        """The member's statement, if this completes the answer."""
        contact = self._contacts[name]
        if tell.pages:
            if tell.version != contact.draft_version:
                contact.draft_version, contact.draft = tell.version, {}
            contact.draft[tell.page] = tell.records
            if not all(page in contact.draft for page in range(tell.pages)):
                return None
            contact.statement = b"".join(contact.draft[page] for page in range(tell.pages))
        elif tell.records:
            contact.statement = difference(contact.statement, tell.records)[: MAX_PODS * RECORD.size]
        contact.version = tell.version
        del self._by_nonce[contact.nonce]
        again = contact.again
        contact.nonce, contact.again, contact.awaited = b"", False, True
        contact.draft_version, contact.draft = NO_VERSION, {}
        if again:
            self.ask(name, now)
        return contact.statement

    def _due_at(self, name: str) -> float:
        contact, timings = self._contacts[name], self._timings
        if contact.tries < timings.quick_tries:
            return contact.asked_at + timings.retry
        slow = max(timings.slow, len(self._by_nonce) / _SLOW_ASKS_PER_SECOND)
        return contact.asked_at + (slow if contact.awaited else max(slow, timings.rare))

    def _question(self, contact: _Contact, now: float) -> Ask:
        contact.tries, contact.asked_at = contact.tries + 1, now
        known, missing = contact.version, 0
        if contact.draft:
            known, missing = contact.draft_version, ALL_PAGES & ~sum(1 << page for page in contact.draft)
        return Ask(contact.nonce, self._tag, contact.tag, self.version, known, missing)
