"""Upstreams' answers, kept past their TTL for the days when the uplink is down (RFC 8767)."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

from msgspec import Struct

from edgeproxy.dns import message as m
from edgeproxy.dns.fair_share import Client
from edgeproxy.dns.message import Answer, Question

MIN_TTL, MAX_TTL = 1, 3600
MAX_DENIAL_TTL = 30  # As in kubeadm's Corefile: a name that has just been made is soon found.
STALE_TTL = 30  # RFC 8767, section 4.
STALE_SECONDS = 30 * 86400

# Each kind has a limit of its own, so that neither junk names nor an outage push out good answers.
MAX_ANSWER_BYTES, MAX_DENIAL_BYTES, MAX_FAILURES = 4 << 20, 2 << 20, 1024


class Resolved(Struct, frozen=True, gc=False):
    answer: Answer
    ttl: int = 0  # For every record.
    stale: bool = False


FAILED = Resolved(m.FAILURE)


class _Entry(Struct, frozen=True, gc=False):
    answer: Answer
    stored_at: float
    ttl: int
    size: int
    client: Client = b""  # Whose query fetched it.


class SavedEntry(Struct, frozen=True, gc=False, array_like=True):
    """An entry as it is stored on disk. It has an age and no date, since a node may boot with any clock."""

    question: Question
    answer: Answer
    age: int
    is_denial: bool
    size: int
    client: Client


class _Lru:
    """When it is full, the least recently used entry goes.

    But a client whose lookups have filled half of it loses its own entries, so that its flood of names does
    not push out what the others need while the uplink is down.
    """

    def __init__(self, limit: int) -> None:
        self.entries: OrderedDict[Question, _Entry] = OrderedDict()
        self._limit, self._size = limit, 0
        self._by_client: dict[Client, OrderedDict[Question, None]] = {}
        self._sizes: Counter[Client] = Counter()

    def get(self, question: Question) -> _Entry | None:
        if entry := self.entries.get(question):
            self.entries.move_to_end(question)
            self._by_client[entry.client].move_to_end(question)
        return entry

    def put(self, question: Question, entry: _Entry) -> None:
        self.entries[question] = entry
        own = self._by_client.setdefault(entry.client, OrderedDict())
        own[question] = None
        self._size += entry.size
        self._sizes[entry.client] += entry.size
        while self._size > self._limit:
            self.remove(next(iter(own if self._sizes[entry.client] > self._limit // 2 else self.entries)))

    def remove(self, question: Question) -> None:
        if entry := self.entries.pop(question, None):
            self._size -= entry.size
            self._sizes[entry.client] -= entry.size
            del self._by_client[entry.client][question]
            if not self._sizes[entry.client]:
                del self._sizes[entry.client], self._by_client[entry.client]


class Cache:
    def __init__(self) -> None:
        self._answers, self._denials = _Lru(MAX_ANSWER_BYTES), _Lru(MAX_DENIAL_BYTES)
        self._failures = _Lru(MAX_FAILURES)
        self._expired_at = float("-inf")
        self.on_change: Callable[[], None] = lambda: None  # Not for an answer that is merely confirmed.

    def get(self, question: Question, now: float) -> Resolved | None:
        entry = self._answers.get(question) or self._denials.get(question)
        if entry is None or (age := int(now - entry.stored_at)) >= STALE_SECONDS:
            return None
        if age < entry.ttl and entry.stored_at > self._expired_at:
            return Resolved(entry.answer, entry.ttl - age)
        return Resolved(entry.answer, STALE_TTL, stale=True)

    def put(self, question: Question, answer: Answer, now: float, client: Client = b"") -> Resolved:
        """A NOERROR or NXDOMAIN. It replaces whatever was known, of either kind."""
        old = self._answers.get(question) or self._denials.get(question)
        if old is None or _content(old.answer) != _content(answer):
            self.on_change()
        for lru in (self._answers, self._denials, self._failures):
            lru.remove(question)
        ttl = min((each.ttl for each in answer.records + answer.authority + answer.additional), default=0)
        soa = next((each.data[-1] for each in answer.authority if each.type == m.SOA), None)
        if answer.rcode == m.NOERROR and answer.records and soa is None:
            lru, ttl = self._answers, min(ttl, MAX_TTL)
        else:
            # RFC 2308, section 5, would not cache a denial that has no SOA. But routers often send those, and
            # while the uplink is down a client needs them to get through its search list.
            minimum = int.from_bytes(soa[-4:]) if isinstance(soa, bytes) else 0
            lru, ttl = self._denials, min(ttl, minimum, MAX_DENIAL_TTL)
        entry = _Entry(answer, now, max(ttl, MIN_TTL), _size_of(question, answer), client)
        if entry.size < MAX_DENIAL_BYTES // 4:
            lru.put(question, entry)
        return Resolved(answer, entry.ttl)

    def note_failure(self, question: Question, now: float) -> None:
        self._failures.remove(question)
        self._failures.put(question, _Entry(m.FAILURE, now, ttl=0, size=1))

    def has_failed(self, question: Question, since: float) -> bool:
        entry = self._failures.get(question)
        return entry is not None and max(since, self._expired_at) < entry.stored_at

    def expire(self, now: float) -> None:
        """For when the upstreams change: the new ones may know better, so all that is held is stale."""
        self._expired_at = now

    def saved(self, now: float) -> list[SavedEntry]:
        return [
            SavedEntry(
                question, each.answer, int(now - each.stored_at), lru is self._denials, each.size, each.client
            )
            for lru in (self._answers, self._denials)
            for question, each in lru.entries.items()
        ]

    def restore(self, entries: Iterable[SavedEntry], now: float) -> None:
        """They come back stale, because nobody knows how long the agent was away."""
        for each in entries:
            if each.question not in self._answers.entries and each.question not in self._denials.entries:
                lru = self._denials if each.is_denial else self._answers
                lru.put(each.question, _Entry(each.answer, now - each.age, 0, each.size, each.client))


def _content(answer: Answer) -> object:
    return answer.rcode, {(record.type, record.data) for record in answer.records}


def _size_of(question: Question, answer: Answer) -> int:
    """An estimate of the bytes that CPython needs to hold them."""
    records = answer.records + answer.authority + answer.additional
    pieces = [question.name, *{id(each.owner): each.owner for each in records}.values()]
    pieces += (piece for each in records for piece in each.data if not isinstance(piece, bytes))
    raw = sum(48 + len(piece) for each in records for piece in each.data if isinstance(piece, bytes))
    return 500 + 140 * len(records) + raw + sum(48 + 64 * len(name) + sum(map(len, name)) for name in pieces)
