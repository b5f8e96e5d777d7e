"""One list, page by page."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import nullcontext

from msgspec import Raw

from edgeproxy.cluster.records import Key
from edgeproxy.sources import limits
from edgeproxy.sources.api.budget import Budget, Share
from edgeproxy.sources.api.client import Client
from edgeproxy.sources.api.errors import BadReplyError, LinkError, StatusError
from edgeproxy.sources.api.framing import ListMeta, ListSplitter
from edgeproxy.sources.api.paging import PageSize, Progress
from edgeproxy.sources.api.query import Query
from edgeproxy.sources.decode import Item
from edgeproxy.sources.pacing import Pacer, now

log = logging.getLogger("edgeproxy")


async def read_page(
    client: Client,
    query: Query,
    paging: Mapping[str, str],
    take: Callable[[Raw], None],
    progress: Progress | None = None,
) -> ListMeta:
    splitter, pacer, progress = ListSplitter(), Pacer(), progress or Progress()

    async def hand_out(items: list[Raw]) -> None:
        for raw in items:
            take(raw)
            progress.items, progress.size = progress.items + 1, progress.size + len(raw)
            await pacer.step()

    parameters, accept = {**query.selectors(), **paging}, query.accept(suffix="List")
    async with client.request(query.path, parameters, accept, product=query.product) as reply:
        progress.zipped = reply.zipped
        async for piece in reply.body(client.timings.reply):
            await hand_out(splitter.feed(piece))
            await pacer.step()  # A few zipped bytes can be many pieces without an object.
    rest, meta = splitter.finish()
    await hand_out(rest)
    return meta


class Listing:
    """A `read` that fails can be called again, and goes on from the last whole page.

    It asks for the newest state, by naming no resource version. Version 0 may go back in time and turns
    paging off, and a server whose etcd was restored never reaches the last version seen.
    """

    def __init__(
        self, client: Client, query: Query, slim: Callable[[Item], Item], share: Share | None = None
    ) -> None:
        self.query = query
        self.items: dict[Key, Item] = {}
        self.size = 0  # Of the items, by limits.memory_for.
        self.version = ""  # From which a watch brings all that the items lack. "" before the first page.
        self.page_size = PageSize(client.timings.page)
        self._client, self._slim, self._share = client, slim, share or Share(Budget())
        self._pages = 0
        self._next_page: str | None = ""  # The token. "" asks for the first page, and None is the end.
        self._paged = True
        self._changes: dict[Key, Item | None] = {}

    async def read(self, check: Callable[[ListMeta, float], None] = lambda page, seconds: None) -> None:
        """`check` is given each page and the seconds that it took. It raises to refuse that page."""
        while self._next_page is not None:
            if self._pages >= limits.LIST_PAGES:
                raise BadReplyError(f"a list has more than {limits.LIST_PAGES:,} pages")
            try:
                async with self._client.thin_link if self.page_size.is_slow else nullcontext():
                    await self._read_page(check)
            except StatusError as error:
                if error.code != 410 or not self._next_page:
                    raise
                self._go_on_without_token(error.next_page)
        for key, item in self._changes.items():
            if item:
                self.items[key] = item
            else:
                self.items.pop(key, None)

    def note_change(self, item: Item, deleted: bool) -> None:
        """From a watch that runs beside the list. Its events take precedence over the pages."""
        if deleted or item.records is not None:
            earlier = self._changes.get(item.key)
            self.size += (0 if deleted else item.memory) - (earlier.memory if earlier else 0)
            self._changes[item.key] = None if deleted else item
            self._share.listing(self.size)

    def _go_on_without_token(self, replacement: str) -> None:
        """A token expires in five to ten minutes, when etcd is compacted."""
        self._pages, self._next_page = self._pages + 1, replacement
        if not replacement:  # The next token might expire too, so this time ask for all at once.
            self.items, self.size, self.version, self._changes, self._paged = {}, 0, "", {}, False

    async def _read_page(self, check: Callable[[ListMeta, float], None]) -> None:
        paging = {"limit": str(self.page_size.items)} if self._paged else {}
        paging |= {"continue": self._next_page} if self._next_page else {}
        items: dict[Key, Item] = {}
        progress, began, size = Progress(), now(), 0
        self.page_size.begins()

        def take(raw: Raw) -> None:
            nonlocal size
            item = self._slim(self.query.resource.decode(raw))
            items[item.key], size = item, size + item.memory
            self._share.listing(self.size + size)

        page = read_page(self._client, self.query, paging, take, progress)
        reading = asyncio.create_task(page, name=f"list {self.query.resource.name}")
        try:
            while not (await asyncio.wait([reading], timeout=self._client.timings.page_check))[0]:
                if self._paged and self.page_size.gives_up(progress, now() - began):
                    return
            meta = reading.result()
        except LinkError as error:
            if not error.silent:
                self.page_size.cut_off(progress)
            raise
        finally:
            reading.cancel()
            log.debug(
                "%s, limit %s: %s in %.1f s", reading.get_name(), paging.get("limit"), progress, now() - began
            )
            await asyncio.gather(reading, return_exceptions=True)
        check(meta, now() - began)
        self.items |= items
        self.size += size
        self.version = self.version or meta.resource_version or ""
        self._pages, self._next_page = self._pages + 1, meta.next_page or None
        self.page_size.arrived(progress, now() - began, len(self.items), meta.remaining_item_count)
