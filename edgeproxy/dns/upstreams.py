"""The upstreams for one suffix: which to ask, when to ask the next, and which lead back to us.

A question goes to the first usable upstream, and to the next as well after an error or a silence. An upstream
that is new or has failed gets a *probe*: a query for a random name. The probe's fate sets the upstream's
state:

    any reply                      healthy, and it shows whether EDNS works
    no reply                       silent: asked last, and probed again and again
    it arrives here as a query     looping: never asked, and probed again and again

An unanswered question only starts a probe, since it may be one domain that is dead and not the upstream. That
also finds a loop that forms later, in which a question ends up waiting for itself.
"""

import asyncio
import logging
import os
from collections.abc import Callable, Iterable

from edgeproxy.cluster.records import with_port
from edgeproxy.dns import message as m
from edgeproxy.dns.edns import ask_either_way
from edgeproxy.dns.exchange import exchange
from edgeproxy.dns.fair_share import FairShare
from edgeproxy.dns.message import Answer, Name, Question
from edgeproxy.dns.timings import Timings
from edgeproxy.runtime.config import HostPort
from edgeproxy.runtime.problems import Problems

# Marks this process's probes. One that comes back as a query has gone round a loop.
_PROBE_LABEL = os.urandom(8).hex()

log = logging.getLogger(__name__)


class Upstream:
    def __init__(self, address: HostPort, suffix: Name) -> None:
        self.address = address
        self.own = False  # One of our own addresses.
        self.looping = False
        self.silent = False
        self.replied_at = float("-inf")
        self.edns_works: bool | None = None  # None until an exchange has shown it.
        self.edns_suspect = False  # A plain query did better than one with EDNS, and a probe will tell why.
        self.probe_at: float | None = 0.0  # None: no probe is needed. Infinity: one is under way.
        self.probe_label = ""  # Of the probe under way, until that comes back to us.
        self.subject = f"DNS upstream {with_port(*address)}" + (f" for {'.'.join(suffix)}" if suffix else "")


class Upstreams:
    def __init__(
        self, suffix: Name, problems: Problems, want_probe: Callable[[], None], timings: Timings
    ) -> None:
        self.suffix = suffix
        self.members: list[Upstream] = []
        self.in_flight: FairShare[Question] = FairShare()
        self._problems, self._want_probe, self._timings = problems, want_probe, timings

    @property
    def usable(self) -> list[Upstream]:
        """In the order given, with the silent ones last."""
        usable = [each for each in self.members if not each.own and not each.looping]
        return sorted(usable, key=lambda each: each.silent)

    def replace(self, addresses: Iterable[HostPort]) -> None:
        known = {each.address: each for each in self.members}
        self.members = [known.pop(each, Upstream(each, self.suffix)) for each in addresses]
        for gone in known.values():
            self._problems.clear("ForwardingLoop", gone.subject)
            self._problems.clear("UpstreamUnreachable", gone.subject)

    def exclude(self, own: set[HostPort]) -> None:
        for upstream in self.members:
            upstream.own = upstream.address in own
        for upstream in self.members:
            self._report_loop(upstream)

    async def ask(self, question: Question) -> Answer | None:
        """The first NOERROR or NXDOMAIN. A slow upstream is still listened to after the next is asked."""
        loop = asyncio.get_running_loop()
        deadline, queue = loop.time() + self._timings.deadline, self.usable
        attempts: dict[asyncio.Task[Answer | None], Upstream] = {}
        try:
            while (queue or attempts) and (left := deadline - loop.time()) > 0:
                if queue:
                    upstream = queue.pop(0)
                    attempts[asyncio.create_task(self._try(upstream, question), name="dns ask")] = upstream
                wait = min(self._timings.next_upstream, left)
                done, _ = await asyncio.wait(attempts, timeout=wait, return_when=asyncio.FIRST_COMPLETED)
                for attempt in done:
                    del attempts[attempt]
                    if (answer := attempt.result()) and answer.rcode in (m.NOERROR, m.NXDOMAIN):
                        return answer
                if not done:
                    for upstream in attempts.values():
                        if upstream.replied_at < loop.time() - wait:
                            self._probe_soon(upstream)
                    if not queue and left > 2 * self._timings.next_upstream:  # Perhaps a packet was lost.
                        queue = [each for each in self.usable if each in attempts.values()]
            return None
        finally:
            for attempt in attempts:
                attempt.cancel()

    async def probe(self, upstream: Upstream) -> None:
        """Ask for a name that nobody can have cached. Any reply shows that the upstream is there."""
        label = upstream.probe_label = os.urandom(8).hex()
        loop = asyncio.get_running_loop()
        overdue = loop.call_later(self._timings.next_upstream, setattr, upstream, "silent", True)
        try:
            async with asyncio.timeout(self._timings.deadline):
                question = Question((label, _PROBE_LABEL, *self.suffix), m.A)
                _, edns_works = await ask_either_way(upstream.address, question, self._timings.without_edns)
            cause, upstream.replied_at = None, loop.time()
            self._settle_edns(upstream, edns_works)
        except OSError as error:  # TimeoutError is one.
            cause = error.strerror or "no reply"
        finally:
            overdue.cancel()
        if upstream not in self.members:
            return
        upstream.looping, upstream.silent = upstream.probe_label != label, cause is not None
        now = loop.time()
        if upstream.looping or upstream.silent:
            upstream.probe_at = now + self._timings.probe_interval
        else:
            upstream.probe_at = now + self._timings.retry_edns if upstream.edns_works is False else None
        self._report_loop(upstream)
        message = cause and f"{cause}; other upstreams and stale answers are used until it is back"
        self._problems.set("UpstreamUnreachable", upstream.subject, message)

    def note_returned(self, probe: Question) -> None:
        for upstream in self.members:
            if upstream.probe_label == probe.name[0]:
                upstream.probe_label, upstream.looping = "", True
                self._report_loop(upstream)

    async def _try(self, upstream: Upstream, question: Question) -> Answer | None:
        try:
            answer = await self._exchange(upstream, question)
        except OSError:
            upstream.silent = True
            self._probe_soon(upstream)
            return None
        upstream.silent, upstream.replied_at = False, asyncio.get_running_loop().time()
        return answer

    async def _exchange(self, upstream: Upstream, question: Question) -> Answer:
        if question.dnssec_ok and upstream.edns_works:
            # A plain answer has no signatures, so one lost packet must not put it in the cache.
            answer = await exchange(upstream.address, question, edns=True)
            if answer.rcode not in (m.FORMERR, m.NOTIMP, m.BADVERS):
                return answer
        elif upstream.edns_works is False or (upstream.edns_suspect and not question.dnssec_ok):
            return await exchange(upstream.address, question, edns=False)
        answer, edns_works = await ask_either_way(upstream.address, question, self._timings.without_edns)
        if edns_works is False:
            upstream.edns_suspect = True
            self._probe_soon(upstream)
        return answer

    def _settle_edns(self, upstream: Upstream, works: bool | None) -> None:
        """`works` is what a probe found. It takes two failures to give up on EDNS that has worked."""
        if works is None:  # It answers no probe usefully, so the queries' own evidence stands.
            works = False if upstream.edns_suspect else None
        elif not works and upstream.edns_works and not upstream.edns_suspect:
            return
        if works is False and upstream.edns_works is not False:
            log.info("%s mishandles EDNS, so it is asked without", upstream.subject)
        upstream.edns_works, upstream.edns_suspect = works, False

    def _probe_soon(self, upstream: Upstream) -> None:
        """Unless one is under way, or due within the usual interval."""
        soon = asyncio.get_running_loop().time() + self._timings.probe_interval
        if upstream.probe_at is None or soon < upstream.probe_at < float("inf"):
            upstream.probe_at = 0.0
            self._want_probe()

    def _report_loop(self, upstream: Upstream) -> None:
        message = "it leads back to this agent, so it is not used; name a real resolver with --upstream"
        # A host may list us beside real resolvers, to get cluster names itself. That is no fault.
        faulty = upstream.looping or all(each.own for each in self.members)
        self._problems.set("ForwardingLoop", upstream.subject, message if faulty else None)


def is_probe(question: Question) -> bool:
    return question.name[1:2] == (_PROBE_LABEL,)
