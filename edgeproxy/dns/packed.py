"""Finished replies, found by the very bytes of their query: a repeated query is never parsed."""

from collections.abc import Iterator

from edgeproxy.dns.zone import Topic

# Names that do not exist share one topic, so a flood of them pushes out only other such names.
MAX_PER_TOPIC = 8192
_OVERHEAD = 160  # Two bytes objects, a dict slot and a list slot.


class PackedReplies:
    """For UDP. Queries and replies are bodies: they lack the ID."""

    def __init__(self, max_bytes: int = 6 << 20) -> None:
        self._max_bytes = max_bytes
        # The listener holds on to these dicts, so they are emptied and never replaced.
        self.fixed: dict[bytes, bytes] = {}
        self.rotating: dict[bytes, Iterator[bytes]] = {}
        self.size = 0
        self._queries: dict[Topic, list[bytes]] = {}
        self._sizes: dict[Topic, int] = {}

    def remember(self, query: bytes, reply: bytes | Iterator[bytes], size: int, topics: list[Topic]) -> None:
        """Keep the reply until `forget` is called for any of `topics`, which must not be empty."""
        size += len(query) + _OVERHEAD
        if self.size > self._max_bytes:
            self.clear()  # An LRU order would cost every hit some work, and a refill is cheap.
        for topic in topics:
            queries = self._queries.get(topic)
            if queries is None or len(queries) == MAX_PER_TOPIC:
                self.forget(topic)
                self._queries[topic], self._sizes[topic] = [query], size + _OVERHEAD
                self.size += _OVERHEAD
            else:
                queries.append(query)
                self._sizes[topic] += size
            self.size += size
        if isinstance(reply, bytes):
            self.fixed[query] = reply
        else:
            self.rotating[query] = reply

    def forget(self, topic: Topic) -> None:
        if queries := self._queries.pop(topic, None):
            self.size -= self._sizes.pop(topic)
            for query in queries:
                if self.fixed.pop(query, None) is None:
                    self.rotating.pop(query, None)

    def clear(self) -> None:
        for table in (self.fixed, self.rotating, self._queries, self._sizes):
            table.clear()
        self.size = 0
