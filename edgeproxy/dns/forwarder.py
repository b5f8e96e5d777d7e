"""Outside names: from the cache, from the upstreams, or stale when those are gone.

Queries that ask the same question wait for one lookup. Both the lookups and the waiting queries are limited,
and shared fairly between clients. Whatever ends a wait early, the client gets a stale answer if there is one,
else SERVFAIL.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

from edgeproxy.dns import message as m
from edgeproxy.dns import resolv_conf
from edgeproxy.dns.cache import FAILED, Cache, Resolved
from edgeproxy.dns.fair_share import Client, FairShare
from edgeproxy.dns.message import Question
from edgeproxy.dns.stats import DnsStats
from edgeproxy.dns.timings import Timings
from edgeproxy.dns.upstreams import Upstreams, is_probe
from edgeproxy.runtime.config import DnsConfig
from edgeproxy.runtime.problems import Problems
from edgeproxy.runtime.tasks import Wakeup
from edgeproxy.scope.dns_addresses import DNS_PORT

MAX_IN_FLIGHT = 256  # Questions for each suffix, so that a dead uplink cannot starve a site's own domain.
MAX_WAITING = 2048  # Queries that wait for those.

log = logging.getLogger(__name__)


class _Lookup:
    """One question that is with the upstreams."""

    task: asyncio.Task[None]

    def __init__(self, question: Question, fallback: Resolved, began: float) -> None:
        self.question, self.fallback, self.began = question, fallback, began
        self.waiters: dict[asyncio.Future[Resolved], None] = {}
        self.in_background = False  # Nobody waits any longer: it only refreshes a stale answer.


class Forwarder:
    def __init__(self, config: DnsConfig, problems: Problems, stats: DnsStats, timings: Timings) -> None:
        self.on_new_upstreams: Callable[[], None] = lambda: None
        self._config, self._problems, self._stats, self._timings = config, problems, stats, timings
        self.cache = Cache()
        self._wakeup = Wakeup()
        self._lookups: dict[Question, _Lookup] = {}
        self._waiting: FairShare[tuple[_Lookup, asyncio.Future[Resolved]]] = FairShare()
        self._tasks: set[asyncio.Task[None]] = set()
        self._own_addresses = config.addresses
        self._no_upstream = "it has not been read"  # Why the default list is empty.
        self._default = Upstreams((), problems, self._wakeup, timings)
        self._default.replace(dict.fromkeys(config.upstreams))
        self._groups = [self._default]
        for suffix, addresses in config.stub_domains.items():
            self._groups.append(Upstreams(m.name_of(suffix), problems, self._wakeup, timings))
            self._groups[-1].replace(dict.fromkeys(addresses))
        self._groups.sort(key=lambda group: -len(group.suffix))

    def resolve(self, question: Question, client: Client) -> Resolved | asyncio.Future[Resolved]:
        """A future always gets a result."""
        now = time.monotonic()
        held = self.cache.get(question, now)
        if held and not held.stale:
            return held
        fallback = held or FAILED
        if is_probe(question):
            for group in self._groups:
                group.note_returned(question)
            return FAILED
        group = next(each for each in self._groups if m.is_within(question.name, each.suffix))
        if (lookup := self._lookups.get(question)) is None:
            if not group.members:  # Said only now: a node that never asks for outside names needs none.
                self._problems.report("NoUpstream", str(self._config.resolv_conf), self._no_upstream)
            usable = group.usable
            if not usable or self.cache.has_failed(question, now - self._timings.remember_failure):
                return fallback
            if len(group.in_flight) == MAX_IN_FLIGHT and not self._evict_lookup(group, client, now):
                return fallback
            lookup = self._lookups[question] = _Lookup(question, fallback, now)
            lookup.task = self._start(self._forward(lookup, group, client), "dns forward")
            lookup.in_background = fallback.stale and usable[0].silent
        group.in_flight.add(question, client)
        if lookup.in_background or (len(self._waiting) == MAX_WAITING and not self._evict_waiter(client)):
            return fallback
        waiter: asyncio.Future[Resolved] = asyncio.get_running_loop().create_future()
        lookup.waiters[waiter] = None
        self._waiting.add((lookup, waiter), client)
        return waiter

    def set_own_addresses(self, addresses: tuple[str, ...]) -> None:
        self._own_addresses = addresses
        for group in self._groups:
            group.exclude({(address, DNS_PORT) for address in addresses})

    def read_resolv_conf(self) -> None:
        """An empty or missing file, as while a DHCP lease is lost, leaves the last servers in use."""
        if self._config.upstreams:
            return
        try:
            with self._config.resolv_conf.open("rb") as file:
                servers = resolv_conf.name_servers(file.read(resolv_conf.MAX_FILE_SIZE))
            cause = "it has no nameserver line"
        except OSError as error:
            servers, cause = (), error.strerror or "it cannot be read"
        self._no_upstream = f"{cause}, so outside names fail; mend it, or give --upstream"
        if servers and servers != tuple(each.address for each in self._default.members):
            log.info("DNS upstreams: %s", ", ".join(host for host, _ in servers))
            self._default.replace(servers)
            self.set_own_addresses(self._own_addresses)
            self.cache.expire(time.monotonic())
            self.on_new_upstreams()
            self._problems.clear("NoUpstream", str(self._config.resolv_conf))

    async def run(self) -> None:
        """Follow resolv.conf, and probe the upstreams that are new or in doubt."""
        loop = asyncio.get_running_loop()
        while True:
            for group in self._groups:
                for upstream in group.members:
                    is_due = upstream.probe_at is not None and upstream.probe_at <= loop.time()
                    if is_due and not upstream.own:
                        upstream.probe_at = float("inf")
                        self._start(group.probe(upstream), "dns probe")
            await self._wakeup.wait(self._timings.poll_files)
            self.read_resolv_conf()

    async def close(self) -> None:
        """Whoever still waits gets a stale answer or SERVFAIL."""
        await asyncio.sleep(0)  # A task that is cancelled before its first step runs no `finally`.
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _forward(self, lookup: _Lookup, group: Upstreams, client: Client) -> None:
        question, outcome = lookup.question, lookup.fallback
        loop, patience = asyncio.get_running_loop(), self._timings.serve_stale
        timer = loop.call_later(patience, self._wake, lookup, outcome) if outcome.stale else None
        self._stats.forwarded += 1
        try:
            if answer := await group.ask(question):
                outcome = self.cache.put(question, answer, time.monotonic(), client)
            else:
                self._stats.upstream_failures += 1
                self.cache.note_failure(question, time.monotonic())
        finally:
            if timer:
                timer.cancel()
            self._finish(lookup, group, outcome)

    def _finish(self, lookup: _Lookup, group: Upstreams, outcome: Resolved) -> None:
        if self._lookups.get(lookup.question) is lookup:  # Or else it has been evicted.
            del self._lookups[lookup.question]
            group.in_flight.discard(lookup.question)
            self._wake(lookup, outcome)

    def _wake(self, lookup: _Lookup, outcome: Resolved) -> None:
        lookup.in_background = True
        for waiter in lookup.waiters:
            self._waiting.discard((lookup, waiter))
            waiter.set_result(outcome)
        lookup.waiters.clear()

    def _evict_lookup(self, group: Upstreams, client: Client, now: float) -> bool:
        """Return whether there is room now.

        A client that already has its fair share gives up its own oldest lookup, once that is overdue. All of
        the host's programs are one client, and one's lookups in a dead domain must not block the others'.
        """
        self._stats.overloads += 1
        if (question := group.in_flight.to_evict_for(client)) is None:
            question = group.in_flight.oldest(client)
            if question is None or now - self._lookups[question].began < self._timings.next_upstream:
                return False
        lookup = self._lookups[question]
        lookup.task.cancel()
        self._finish(lookup, group, lookup.fallback)
        return True

    def _evict_waiter(self, client: Client) -> bool:
        self._stats.overloads += 1
        if evicted := self._waiting.to_evict_for(client):
            self._waiting.discard(evicted)
            lookup, waiter = evicted
            del lookup.waiters[waiter]
            waiter.set_result(lookup.fallback)
        return evicted is not None

    def _start(self, job: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
        """These outlive `run`, so that a handover loses no answer."""
        task = asyncio.create_task(job, name=name)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._problems.report("InternalError", f"task {task.get_name()!r}", repr(error))
