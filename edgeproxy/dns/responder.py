"""From a query's bytes to its reply's, whatever the transport."""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec import structs

from edgeproxy.cluster import records
from edgeproxy.dns import message as m
from edgeproxy.dns.cache import Resolved
from edgeproxy.dns.decode import MalformedError, read_query
from edgeproxy.dns.encode import Reply, pack_rejection
from edgeproxy.dns.fair_share import Client
from edgeproxy.dns.forwarder import Forwarder
from edgeproxy.dns.message import Answer, Query, Question
from edgeproxy.dns.packed import PackedReplies
from edgeproxy.dns.reverse import changed_addresses
from edgeproxy.dns.scheduler import Scheduler
from edgeproxy.dns.services import TTL
from edgeproxy.dns.site_names import SiteNames
from edgeproxy.dns.stats import DnsStats
from edgeproxy.dns.zone import ABSENCES, APEX, GROUPS, Referral, Topic, Zone
from edgeproxy.scope.choice import ScopedService
from edgeproxy.scope.dns_addresses import CHECK_QUERY, CHECK_REPLY
from edgeproxy.scope.view import ViewReader

SILENCE = b""

_MAX_TEMPLATES = 1024


class Responder:
    keeps_replies = True  # In `packed`.

    def __init__(
        self, view: ViewReader, zone: Zone, forwarder: Forwarder, scheduler: Scheduler, stats: DnsStats
    ) -> None:
        self.packed = PackedReplies()
        self.scheduler = scheduler
        # Called when any answer may have changed: there are new upstreams, or new names of the site's.
        self.on_flush: list[Callable[[], None]] = [self.packed.clear]
        # Called when a UDP query is answered from the cache, and the answer is fresh.
        self.on_cached: Callable[[Question, Resolved], None] = lambda *_: None
        self.waiting = 0  # Queries whose reply is a future.
        self._view, self._zone, self._forwarder, self._stats = view, zone, forwarder, stats
        self._denial_templates: dict[tuple[int, ...], tuple[bytes, bytes]] = {}
        self._timers: dict[Topic, asyncio.TimerHandle] = {}
        zone.set_serial(int(time.time()))
        for scoped in view.services.values():
            self._service_changed(None, scoped)
        forwarder.on_new_upstreams = self._flush
        # These observers act at once, and do not merely mark work: the next query must get no outdated reply.
        view.observers.append(self._service_changed)
        view.store.observers.append(self._object_changed)

    def respond(self, body: bytes, tcp: bool = False, client: Client = b"") -> bytes | asyncio.Future[bytes]:
        """Query and reply both lack the ID. The result is a future only if an upstream must be heard."""
        if not tcp and (rotations := self.packed.rotating.get(body)):
            return next(rotations)
        if len(body) < m.BODY_HEADER_SIZE or body[0] & 0x80:  # Replying to a reply could go on for ever.
            self._stats.malformed += 1
            return SILENCE
        try:
            query = read_query(body)
        except MalformedError:
            self._stats.malformed += 1
            return pack_rejection(body)
        limit = m.MAX_TCP_SIZE if tcp else query.udp_size or m.PLAIN_UDP_SIZE
        if query.error:
            if body == CHECK_QUERY and not tcp:
                self._stats.udp_queries -= 1  # The agent's own check of a pod's path is not counted.
                return CHECK_REPLY
            return Reply(query, Answer(query.error), limit).body
        zone = self._zone
        topics: list[Topic] = []
        found = zone.lookup(query.name, query.type, topics)
        keep = not tcp and self._view.complete and self.keeps_replies
        if found is zone.nxdomain or found is zone.nodata:
            reply = self._denial(query, found)
            if keep:
                self.packed.remember(body, reply, len(reply), topics)
            return reply
        if isinstance(found, Answer):
            return self._pack(query, found, limit, None, body, topics if keep else None)
        question = Question(found.name, query.type, query.dnssec_ok, bool(query.flags & m.CD))
        outcome = self._forwarder.resolve(question, client)
        if isinstance(outcome, Resolved):
            if not keep or outcome.stale or outcome.ttl < 2:
                return self._complete(query, found, limit, outcome)
            if not found.aliases:
                self.on_cached(question, outcome)
            # Clients see a TTL of at most 30 s, so the reply stays the same while the real TTL is above that.
            topics.append(self._expiring_topic(TTL if outcome.ttl > 2 * TTL else 1))
            return self._complete(query, found, limit, outcome, body, topics)
        later: asyncio.Future[bytes] = outcome.get_loop().create_future()
        job = partial(self._upstream_answered, query, found, limit, later, outcome)
        outcome.add_done_callback(lambda _: self.scheduler.run(client, job))
        self.waiting += 1
        return later

    def turn_away(self, body: bytes) -> bytes:
        """For a UDP query that there is no time for. Not REFUSED, at which glibc ends its search."""
        self._stats.overloads += 1
        with suppress(MalformedError):
            if not (query := read_query(body)).flags & m.QR:
                self._stats.failures += 1
                return Reply(query, m.FAILURE, m.PLAIN_UDP_SIZE).body
        return SILENCE

    def set_own_addresses(self, addresses: tuple[str, ...]) -> None:
        self._zone.own_addresses = addresses
        self.packed.forget(APEX)

    def set_site_names(self, site: SiteNames) -> None:
        self._zone.set_site_names(site)
        self._flush()

    def _flush(self) -> None:
        for callback in self.on_flush:
            callback()

    def _denial(self, query: Query, denial: Answer) -> bytes:
        """NXDOMAIN or NODATA, made by putting the question into a template.

        It must be fast: a pod tries its search list first, so six of the eight queries of an outside lookup
        end here. The SOA's names are compression pointers into the question, so the bytes before and after
        the question depend only on its length and the flags.
        """
        shape = denial.rcode, len(query.question), query.flags, query.udp_size, query.dnssec_ok
        if around := self._denial_templates.get(shape):
            return query.question.join(around)
        # The template must suit other names too, so no pointer may lead to a label before the zone's own.
        inside = len(query.name) - len(self._zone.origin)
        blanked = (*("?" * len(label) for label in query.name[:inside]), *self._zone.origin)
        reply = Reply(structs.replace(query, name=blanked), denial, m.PLAIN_UDP_SIZE).body
        if len(self._denial_templates) == _MAX_TEMPLATES:
            self._denial_templates.clear()
        self._denial_templates[shape] = (
            reply[: m.BODY_HEADER_SIZE],
            reply[m.BODY_HEADER_SIZE + len(query.question) :],
        )
        return reply

    def _pack(
        self,
        query: Query,
        answer: Answer,
        limit: int,
        ttl: int | None,
        body: bytes,
        topics: list[Topic] | None,
    ) -> bytes:
        """With `topics`, the reply is also kept for the next query like `body`."""
        if answer.rcode == m.SERVFAIL:
            self._stats.failures += 1
            topics = None
        reply = Reply(query, answer, limit, ttl)
        # A random start spreads even those clients whose queries are never twice the same.
        rotations = reply.rotations(random.getrandbits(16))
        if topics:
            ring = 512 + 56 * len(answer.records) if rotations else 0  # The bytes that `rotations` holds.
            self.packed.remember(body, rotations or reply.body, len(reply.body) + ring, topics)
        return next(rotations) if rotations else reply.body

    def _complete(
        self,
        query: Query,
        referral: Referral,
        limit: int,
        outside: Resolved,
        body: bytes = b"",
        topics: list[Topic] | None = None,
    ) -> bytes:
        """The reply to a query that was referred to the upstreams, given their answer."""
        self._stats.stale_answers += outside.stale
        ttl = min(outside.ttl, TTL)
        return self._pack(query, referral.completed(outside.answer), limit, ttl, body, topics)

    def _upstream_answered(
        self,
        query: Query,
        referral: Referral,
        limit: int,
        later: asyncio.Future[bytes],
        outcome: asyncio.Future[Resolved],
    ) -> None:
        self.waiting -= 1
        later.set_result(self._complete(query, referral, limit, outcome.result()))

    def _expiring_topic(self, seconds: int) -> Topic:
        """A topic that is forgotten within that time. Its replies share one timer."""
        topic = f"{seconds} s"
        if topic not in self._timers:
            self._timers[topic] = asyncio.get_running_loop().call_later(seconds, self._expire, topic)
        return topic

    def _expire(self, topic: Topic) -> None:
        del self._timers[topic]
        self.packed.forget(topic)

    def _service_changed(self, old: ScopedService | None, new: ScopedService | None) -> None:
        scoped = new or old
        assert scoped is not None
        key, (before, after) = scoped.service.key, changed_addresses(old, new)
        self._zone.reverse.update(key, before, after)
        if self.packed.size:
            for topic in (key if old else ABSENCES, *before, *after):
                self.packed.forget(topic)
        self._advance_serial()

    def _object_changed(self, old: records.Record | None, new: records.Record | None) -> None:
        record = new or old
        if isinstance(record, records.Namespace):
            self.packed.forget(record.key if old else ABSENCES)
            self._advance_serial()
        elif isinstance(record, records.Node):
            self.packed.forget(GROUPS)

    def _advance_serial(self) -> None:
        if (now := int(time.time())) != self._zone.serial:
            self._zone.set_serial(now)
            self._denial_templates.clear()
            self.packed.forget(APEX)
