"""Asks an upstream with EDNS, and without it where that goes wrong (RFC 6891, section 6.2.2).

Routers mishandle EDNS in many ways: they drop the query or a large reply, return an error, deny a name that
exists, or send what cannot be read. All are treated alike: if the query with EDNS gets no trustworthy answer
in `plain_after` seconds, a plain one is sent too, and the first good answer wins.
"""

import asyncio
from typing import NamedTuple

from edgeproxy.dns import message as m
from edgeproxy.dns.exchange import exchange
from edgeproxy.dns.message import Answer, Question
from edgeproxy.runtime.config import HostPort


class Outcome(NamedTuple):
    answer: Answer
    edns_works: bool | None  # None: both ways failed alike, which says nothing.


async def ask_either_way(upstream: HostPort, question: Question, plain_after: float) -> Outcome:
    """Raises OSError if the upstream cannot be reached. The caller sets the time limit."""
    extended = asyncio.create_task(exchange(upstream, question, edns=True), name="dns ask with EDNS")
    plain: asyncio.Task[Answer] | None = None
    try:
        await asyncio.wait([extended], timeout=plain_after)
        while True:
            if extended.done() and _is_trustworthy(extended.result()):
                return Outcome(extended.result(), True)
            if plain is None:
                plain = asyncio.create_task(exchange(upstream, question, edns=False), name="dns ask plainly")
            elif plain.done() and plain.result().rcode in (m.NOERROR, m.NXDOMAIN):
                return Outcome(plain.result(), False)
            elif plain.done():
                # A denial without OPT is doubtful, but better than an error.
                return Outcome(extended.result() if extended.done() else plain.result(), None)
            waiting = [each for each in (extended, plain) if not each.done()]
            await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in filter(None, (extended, plain)):
            if not task.cancel() and not task.cancelled():
                task.exception()  # Read, so that asyncio does not log it as lost.


def _is_trustworthy(answer: Answer) -> bool:
    """A server that leaves OPT out of a denial may have denied only because it did not understand."""
    return answer.rcode in (m.NOERROR, m.NXDOMAIN) and (answer.edns or bool(answer.records))
