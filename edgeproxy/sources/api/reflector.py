"""Keeps a copy of the objects that one query matches, by list and watch, as client-go's reflector does.

Theory of operation. The state is `version`, the resource version up to which the copy is complete.

    no version   List. Only a whole list replaces the copy, and it gives the version.
    a version    Watch from it. Each event changes the copy and advances the version. When the server ends
                 the watch, as it does every few minutes, open the next.

No failure changes the copy. A list is costly on a thin link, so the version is dropped only when a resumed
watch would not do:

    410                        The server no longer has the events since that version. List.
    404, or a bad reply        The same watch would fail in the same way. List.
    connection refused         The server may come back restored from a backup. Every reflector lists.
    any other failure          Back off, and ask for the server's version. List if that has gone back, and
                               otherwise resume the watch, or the list at its last whole page.

On a thin link, two more things keep the copy from staying behind for ever:

    a long list                By its end the server might have dropped the events since its start. So a
                               watch runs beside it, whose events are laid over its pages.
    a watch that lags          Events may come faster than the link carries them. A busy watch now and then
                               notes the server's version. If it has not reached that in the time that a
                               list takes, list.

The edge platforms' reflectors override single steps.
"""

import asyncio
import itertools
import logging
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from contextlib import ExitStack, asynccontextmanager
from typing import Protocol

import msgspec
from msgspec import Struct

from edgeproxy.cluster.records import Key, Record
from edgeproxy.sources.api.budget import Budget, Share
from edgeproxy.sources.api.client import Client, Status
from edgeproxy.sources.api.errors import BadReplyError, BehindError, LinkError, SourceError, StatusError
from edgeproxy.sources.api.framing import Event, EventSplitter
from edgeproxy.sources.api.history import History, Lag
from edgeproxy.sources.api.listing import Listing
from edgeproxy.sources.api.protobuf import MESSAGES, PROTOBUF, FrameSplitter
from edgeproxy.sources.api.query import JSON, Query
from edgeproxy.sources.api.sync_status import SyncStatus
from edgeproxy.sources.decode import (
    ENDPOINTS,
    NAMESPACES,
    NODES,
    SERVICES,
    SLICES,
    UNREADABLE,
    Item,
    identity_of,
)
from edgeproxy.sources.pacing import Pacer, now
from edgeproxy.sources.timings import Timings

_CHANGES = ("ADDED", "MODIFIED", "DELETED")
_LARGE_BYTES = 32 << 10  # A larger event takes many milliseconds to decode, so a thread does it beside DNS.

log = logging.getLogger("edgeproxy")


class Sink(Protocol):
    """Holds the copy."""

    def slim(self, item: Item) -> Item:
        """The item with the held record in place of an equal one, so that a relist takes no more memory."""

    def records_of(self, key: Key) -> tuple[Record, ...]: ...
    async def replace(self, items: Collection[Item]) -> None: ...
    async def put(self, item: Item) -> None: ...
    def delete(self, item: Item) -> None: ...


class Link(Struct):
    """What the reflectors of one source share."""

    client: Client
    status: SyncStatus
    history: History
    budget: Budget
    timings: Timings


async def retrying(link: Link, attempt: Callable[[], Awaitable[None]]) -> None:
    """Until it succeeds. Meanwhile the state is not current, and the failure is shown."""
    with link.status.tracking(attempt):
        for failures in itertools.count():
            try:
                await attempt()
                return
            except SourceError as error:
                link.status.failed(attempt, error)
                await asyncio.sleep(error.retry_after + link.timings.backoff(failures))


def raise_if_error(event: Event) -> None:
    if event.type == "ERROR":
        try:
            status = msgspec.json.decode(event.object, type=Status)
        except UNREADABLE:
            status = Status()
        raise StatusError(status.code, status.message)


class Reflector:
    def __init__(self, link: Link, query: Query, sink: Sink) -> None:
        self.link, self.sink, self.timings = link, sink, link.timings
        self.wanted = self.query = query  # They differ while legacy Endpoints stand in for slices.
        self.version = ""  # Where the watch resumes. "": a list is due.
        self._epoch = link.history.epoch
        self._listing: Listing | None = None
        self._failures = self._expiries = 0
        self._share, self._lag = Share(link.budget), Lag(link.client, 0)

    async def run(self) -> None:
        with self.link.status.tracking(self), ExitStack() as stack:
            stack.callback(self._share.replace, 0)
            while True:
                try:
                    await self._catch_up()
                    await self.watch()
                except SourceError as error:
                    await asyncio.sleep(self._failed(error))

    async def check_history(self) -> None:
        """After a failure, before anything is resumed."""
        await self.link.history.check(self.link.client)

    async def relist(self) -> None:
        began = now()
        listing = await self.list_objects()
        self._share.replace(listing.size)
        self._lag = Lag(self.link.client, now() - began)
        self.link.status.heard()
        await self.sink.replace(listing.items.values())
        self.link.status.note_faults(self, listing.query.resource, listing.items.values())
        if listing.query != self.query:
            log.info("endpoints now come from %s objects", listing.query.resource.name)
        self.query, self.version = listing.query, listing.version
        self.link.history.saw(self.version)

    async def list_objects(self) -> Listing:
        try:
            return await self.read_list(self.wanted)
        except StatusError as error:
            if self.wanted.resource is not SLICES or self.wanted.may_be_empty or error.code != 404:
                raise
        return await self.read_list(Query(ENDPOINTS))

    async def read_list(self, query: Query) -> Listing:
        listing, self._listing = self._listing, None  # One that a failure interrupted is resumed.
        if listing is None or listing.query != query:
            listing = Listing(self.link.client, query, self.sink.slim, self._share)
        try:
            async with asyncio.TaskGroup() as tasks:
                beside = tasks.create_task(self._watch_beside(listing), name="watch beside a list")
                await listing.read()
                beside.cancel()
        except ExceptionGroup as group:
            error = group.exceptions[0]
            if isinstance(error, LinkError) or (isinstance(error, StatusError) and error.retry_after):
                self._listing = listing
            raise error from None
        self.check_list(listing)
        return listing

    def check_list(self, listing: Listing) -> None:
        """Raise SourceError unless the list may replace what is held."""
        resource = listing.query.resource
        # Every cluster has the Namespace `default`, and the Service `kubernetes` in it.
        if not listing.version or (not listing.items and resource in (NAMESPACES, SERVICES)):
            raise BadReplyError(f"the {resource.name} list is empty or has no version, so it is not believed")

    def watch_seconds(self) -> tuple[int, int]:
        timings = self.timings
        return {SERVICES: timings.guard_watch, NODES: timings.node_watch}.get(
            self.query.resource, timings.watch
        )

    def watch_format(self) -> tuple[str, dict[str, str]]:
        """The Accept header, and the parameters that go with it."""
        return self.query.accept(PROTOBUF if self.query.resource in MESSAGES else JSON), {}

    async def watch(self) -> None:
        async with self._watch_from(self.version) as events:
            self.link.status.watching(self)
            sound_at = now() + self.timings.shortest_watch
            try:
                async for event in events:
                    await self._handle(event)
                    sound_at = 0
            finally:
                if sound := now() > sound_at:
                    self._failures = self._expiries = 0
        if not sound:
            raise SourceError("watches end as soon as they begin")

    async def item_of(self, event: Event) -> Item:
        if len(event.object) > 4 * _LARGE_BYTES:  # JSON is that much quicker than protobuf.
            return await asyncio.to_thread(self.query.resource.decode, event.object)
        return self.query.resource.decode(event.object)

    async def apply(self, deleted: bool, item: Item) -> None:
        self._share.change(self.sink.records_of(item.key), None if deleted else item)
        if deleted:
            self.sink.delete(item)
        else:
            await self.sink.put(item)
        self.link.status.note_fault(self, self.query.resource, item, gone=deleted)

    @asynccontextmanager
    async def _watch_from(self, version: str) -> AsyncIterator[AsyncIterator[Event]]:
        query, pacer, seconds = self.query, Pacer(), random.randint(*self.watch_seconds())
        accept, options = self.watch_format()
        parameters = query.selectors() | {
            "watch": "1",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(seconds),
            **options,
        }

        async def events() -> AsyncIterator[Event]:
            binary = reply.headers.get(b"content-type", b"").startswith(PROTOBUF.encode())
            splitter = FrameSplitter(query.resource) if binary else EventSplitter()
            pending = 0  # The bytes of an event that has yet to end.
            async for piece in reply.body(seconds + self.timings.watch_grace):
                found: Iterable[Event] = splitter.feed(piece)
                if pending > _LARGE_BYTES:
                    found = await asyncio.to_thread(list, found)
                pending += len(piece)
                for event in found:
                    pending = 0
                    raise_if_error(event)
                    yield event
                    await pacer.step()

        async with self.link.client.request(query.path, parameters, accept) as reply:
            reply.set_relaxed(query.resource is not SERVICES)
            yield events()

    async def _watch_beside(self, listing: Listing) -> None:
        """Its failures are not reported: the list, or the watch after it, meets them too."""
        while listing.query == self.query:
            await asyncio.sleep(self.timings.long_list)
            if not (version := listing.version):
                continue
            try:
                async with self._watch_from(version) as events:
                    async for event in events:
                        item = await self.item_of(event) if event.type in _CHANGES else None
                        if listing.version != version:
                            break  # The list has begun anew.
                        if item:
                            listing.note_change(item, event.type == "DELETED")
                        version = listing.version = identity_of(event.object).resource_version or version
            except SourceError as error:
                if not isinstance(error, LinkError):
                    return

    async def _handle(self, event: Event) -> None:
        if event.type in _CHANGES:
            item = await self.item_of(event)
            await self.apply(event.type == "DELETED", item)
            self.version = item.version or self.version
            await self._lag.note(self.version, len(event.object))
        elif event.type == "BOOKMARK":
            self.version = identity_of(event.object).resource_version or self.version
        self.link.history.saw(self.version)

    async def _catch_up(self) -> None:
        history = self.link.history
        if self._failures and (self.version or self._listing):
            await self.check_history()
        if self._epoch != history.epoch:
            self._epoch, self.version, self._listing = history.epoch, "", None
        if not self.version:
            await self.relist()

    def _failed(self, error: SourceError) -> float:
        """Return the seconds to wait."""
        if isinstance(error, BehindError) or (isinstance(error, StatusError) and error.code == 410):
            self.link.status.behind(self)
            self.version, self._expiries = "", self._expiries + 1
            return self.timings.backoff(self._expiries - 1)
        if isinstance(error, BadReplyError) or (isinstance(error, StatusError) and error.code == 404):
            self.version = ""
        if isinstance(error, LinkError) and error.refused:
            # Restored, it may pass our version before we ask. A mere restart means a 410 anyway.
            self.link.history.invalidate()
        self.link.status.failed(self, error)
        self._failures += 1
        return error.retry_after + self.timings.backoff(self._failures - 1)
