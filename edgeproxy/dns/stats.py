"""Counters since the start. None counts by name, type or result, which would cost every query a parse."""

from msgspec import Struct


class DnsStats(Struct):
    udp_queries: int = 0
    tcp_queries: int = 0
    malformed: int = 0  # Packets that got FORMERR or silence.
    failures: int = 0  # SERVFAIL replies, whatever the cause.
    stale_answers: int = 0  # Replies from expired records, for want of an upstream.
    overloads: int = 0  # Queries and connections turned away at a limit.
    forwarded: int = 0  # Questions that went to the upstreams.
    upstream_failures: int = 0  # Those of them that no upstream answered.
