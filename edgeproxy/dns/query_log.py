"""--dns-log-queries: a line for each query that is answered."""

import asyncio
import logging
import re
import time
from collections import Counter
from functools import cached_property
from ipaddress import ip_address

from edgeproxy.dns import message as m
from edgeproxy.dns.decode import MalformedError, read_query
from edgeproxy.dns.fair_share import Client
from edgeproxy.dns.responder import Responder
from edgeproxy.scope.dns_addresses import CHECK_QUERY

# Lines in one second. A flood must neither fill the disk nor hide the other clients' lines.
MAX_PER_CLIENT, MAX_LINES = 100, 500

_TYPES = {getattr(m, name): name for name in ("A", "AAAA", "CNAME", "MX", "NS", "PTR", "SOA", "SRV", "TXT")}
_RCODES = ("NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED")
_UNSAFE = re.compile(r"[^-\w*]", re.ASCII)

log = logging.getLogger(__name__)


class QueryLog:
    def __init__(self) -> None:
        log.setLevel(logging.INFO)  # It was asked for, whatever --log-level says.
        self._second, self._left_out = 0, 0
        self._lines: Counter[Client] = Counter()

    def add(self, body: bytes, reply: bytes, client: Client, tcp: bool, began: float, now: float) -> None:
        try:
            query = read_query(body)
        except MalformedError:
            return
        if not reply or body == CHECK_QUERY:
            return
        if int(now) != self._second:
            if self._left_out:
                log.info("%d DNS queries came too fast to be logged", self._left_out)
            self._second, self._left_out, self._lines = int(now), 0, Counter()
        if self._lines[client] == MAX_PER_CLIENT or self._lines.total() == MAX_LINES:
            self._left_out += 1
            return
        self._lines[client] += 1
        rcode = reply[1] & m.RCODE
        log.info(
            "query from %s over %s: %s %s. %s, answers: %d, %.1f ms",
            ip_address(client),
            "TCP" if tcp else "UDP",
            _TYPES.get(query.type, f"TYPE{query.type}"),
            ".".join(_UNSAFE.sub(lambda found: f"\\{ord(found[0]):03}", label) for label in query.name),
            _RCODES[rcode] if rcode < len(_RCODES) else f"RCODE{rcode}",
            int.from_bytes(reply[4:6]),
            1000 * (now - began),
        )


class LoggingResponder(Responder):
    keeps_replies = False  # The listener would send a packed reply without coming here.

    @cached_property
    def _log(self) -> QueryLog:
        return QueryLog()

    def respond(self, body: bytes, tcp: bool = False, client: Client = b"") -> bytes | asyncio.Future[bytes]:
        def add(reply: bytes) -> None:
            self._log.add(body, reply, client, tcp, began, time.monotonic())

        began, outcome = time.monotonic(), super().respond(body, tcp, client)
        if isinstance(outcome, bytes):
            add(outcome)
        else:
            outcome.add_done_callback(lambda done: add(done.result()))
        return outcome
