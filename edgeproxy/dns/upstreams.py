"""The upstreams for one suffix: which to ask, when to ask the next, and which lead back to us."""

import asyncio
import os
from collections.abc import Callable, Iterable

from edgeproxy.dns import message as m
from edgeproxy.dns.exchange import exchange
from edgeproxy.dns.message import Answer, Name, Question
from edgeproxy.runtime.config import HostPort
from edgeproxy.runtime.problems import Problems

PATIENCE = 1.0  # Seconds until the next upstream is asked as well. A satellite link needs 0.7.
DEADLINE = 4.0  # Under the 5 s after which glibc and musl give up.
PROBE_INTERVAL = 5.0

# Marks this process's probes. One that comes back as a query has gone round a loop.
_PROBE_LABEL = os.urandom(8).hex()


class Upstream:
    def __init__(self, address: HostPort, suffix: Name) -> None:
        self.address = address
        self.own = False  # One of our own addresses.
        self.looping = False
        self.silent = False
        self.probe_at: float | None = 0.0  # None while there is no doubt about it.
        self.probe_label = ""  # Of the probe under way, until that comes back to us.
        host = f"[{address[0]}]" if ":" in address[0] else address[0]
        self.subject = f"DNS upstream {host}:{address[1]}" + (f" for {'.'.join(suffix)}" if suffix else "")


class Upstreams:
    def __init__(self, suffix: Name, problems: Problems, want_probe: Callable[[], None]) -> None:
        self.suffix = suffix
        self.members: list[Upstream] = []
        self.in_flight = 0
        self._problems, self._want_probe = problems, want_probe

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
        deadline, queue = loop.time() + DEADLINE, self.usable
        attempts: dict[asyncio.Task[Answer | None], Upstream] = {}
        try:
            while (queue or attempts) and (left := deadline - loop.time()) > 0:
                if queue:
                    upstream = queue.pop(0)
                    attempts[asyncio.create_task(self._try(upstream, question), name="dns ask")] = upstream
                wait = min(PATIENCE, left)
                done, _ = await asyncio.wait(attempts, timeout=wait, return_when=asyncio.FIRST_COMPLETED)
                for attempt in done:
                    del attempts[attempt]
                    if (answer := attempt.result()) and answer.rcode in (m.NOERROR, m.NXDOMAIN):
                        return answer
                if not done:
                    for upstream in attempts.values():
                        self._doubt(upstream)
                    if not queue and left > 2 * PATIENCE:  # Perhaps a packet was lost.
                        queue = [each for each in self.usable if each in attempts.values()]
            return None
        finally:
            for attempt in attempts:
                attempt.cancel()

    async def probe(self, upstream: Upstream) -> None:
        """Ask for a name that nobody can have cached. Any reply shows that the upstream is there."""
        label = upstream.probe_label = os.urandom(8).hex()
        try:
            async with asyncio.timeout(DEADLINE):
                await exchange(upstream.address, Question((label, _PROBE_LABEL, *self.suffix), m.A))
            cause = None
        except OSError as error:  # TimeoutError is one.
            cause = error.strerror or "no reply"
        if upstream not in self.members:
            return
        upstream.looping, upstream.silent = upstream.probe_label != label, cause is not None
        in_doubt = upstream.looping or upstream.silent
        upstream.probe_at = asyncio.get_running_loop().time() + PROBE_INTERVAL if in_doubt else None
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
            answer = await exchange(upstream.address, question)
        except OSError:
            self._doubt(upstream)
            return None
        upstream.silent = False
        return answer

    def _doubt(self, upstream: Upstream) -> None:
        """A loop that forms later also shows as silence, because the question ends up waiting for itself."""
        upstream.silent = True
        if upstream.probe_at is None:
            upstream.probe_at = 0.0
            self._want_probe()

    def _report_loop(self, upstream: Upstream) -> None:
        message = "it leads back to this agent, so it is not used; name a real resolver with --upstream"
        # A host may list us beside real resolvers, to get cluster names itself. That is no fault.
        faulty = upstream.looping or all(each.own for each in self.members)
        self._problems.set("ForwardingLoop", upstream.subject, message if faulty else None)


def is_probe(question: Question) -> bool:
    return question.name[1:2] == (_PROBE_LABEL,)
