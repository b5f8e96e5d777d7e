"""Bytes of a list or a watch to single objects, in bounded memory. No I/O."""

import re
from collections.abc import Iterator

import msgspec
from msgspec import Raw, Struct, field

from edgeproxy.sources import limits
from edgeproxy.sources.api.errors import BadReplyError
from edgeproxy.sources.decode import UNREADABLE

_ITEMS = re.compile(rb'"items"\s*:\s*\[\s*(?=(\{\s*"\w+"))')
_CUTS_TRIED = 32


class ListMeta(Struct, rename="camel"):
    resource_version: str | None = None
    next_page: str | None = field(default=None, name="continue")
    self_link: str | None = None
    remaining_item_count: int | None = None


class _Page(Struct):
    """It has no `kind`, which edge platforms get wrong."""

    metadata: ListMeta | None = None
    items: list[Raw] | None = None


class Event(Struct, gc=False):
    type: str
    object: Raw


_page = msgspec.json.Decoder(_Page)
_items = msgspec.json.Decoder(list[Raw])
_event = msgspec.json.Decoder(Event)


class ListSplitter:
    """Hands out a list's items as they arrive, because a server may ignore `limit` and send them all.

    Scanning JSON in Python is too slow. So it guesses where the last item begins, from how the first one
    did, and lets the decoder judge: what lies before the guess is a valid array only if the guess is right.
    """

    def __init__(self) -> None:
        self._head = b""  # The reply up to its first item.
        self._opening = b""  # How an item begins.
        self._buffer = bytearray()
        self._next_try = 0  # After a failure the buffer must double, which keeps the work linear.

    def feed(self, piece: bytes) -> list[Raw]:
        self._buffer += piece
        if len(self._buffer) < self._next_try and not limits.excess_of(self._buffer):
            return []
        items = self._split()
        self._next_try = 0 if items else 2 * len(self._buffer)
        if excess := limits.excess_of(self._buffer):
            raise BadReplyError(f"a listed object is {excess}")
        return items

    def finish(self) -> tuple[list[Raw], ListMeta]:
        try:
            page = _page.decode(self._head + self._buffer)
        except UNREADABLE:
            raise BadReplyError("the reply is not a Kubernetes list in JSON") from None
        return page.items or [], page.metadata or ListMeta()

    def _split(self) -> list[Raw]:
        buffer = self._buffer
        if not self._head:
            if not (found := _ITEMS.search(buffer)):
                return []
            self._head, self._opening = bytes(buffer[: found.end()]), bytes(found[1])
            del buffer[: found.end()]
        cut = len(buffer)
        for _ in range(_CUTS_TRIED):
            if (cut := buffer.rfind(self._opening, 1, cut)) < 0:
                break
            try:
                items = _items.decode(b"[" + buffer[:cut] + b"0]")  # The 0 follows the last comma.
            except UNREADABLE:
                continue
            del buffer[:cut]
            return items[:-1]
        return []


class EventSplitter:
    """A watch sends one JSON event on each line."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, piece: bytes) -> Iterator[Event]:
        *ends, rest = piece.split(b"\n")
        for end in ends:
            self._extend(end)
            line, self._partial = self._partial, bytearray()
            if excess := limits.excess_of(line):
                raise BadReplyError(f"a watch event is {excess}")
            if line.strip():
                try:
                    event = _event.decode(line)
                except UNREADABLE:
                    raise BadReplyError("a watch event is not readable JSON") from None
                yield event
        self._extend(rest)

    def _extend(self, data: bytes) -> None:
        self._partial += data
        if len(self._partial) > limits.OBJECT_BYTES:
            raise BadReplyError(f"a watch event is larger than {limits.size_text(limits.OBJECT_BYTES)}")
