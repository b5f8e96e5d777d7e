"""One list, page by page."""

from collections.abc import Callable, Mapping

from msgspec import Raw

from edgeproxy.cluster.records import Key
from edgeproxy.sources import limits
from edgeproxy.sources.api.client import REPLY_SECONDS, Client
from edgeproxy.sources.api.errors import BadReplyError, StatusError
from edgeproxy.sources.api.framing import ListMeta, ListSplitter
from edgeproxy.sources.api.query import Query
from edgeproxy.sources.decode import Item
from edgeproxy.sources.pacing import Pacer

PAGE_ITEMS = 500  # Enough to pass the 128 KB from which the server zips a reply.


async def read_page(
    client: Client, query: Query, paging: Mapping[str, str], take: Callable[[Raw], None]
) -> ListMeta:
    splitter, pacer = ListSplitter(), Pacer()
    async with client.request(
        query.resource.path,
        {**query.selectors(), **paging},
        query.accept(suffix="List"),
        product=query.product,
    ) as reply:
        async for piece in reply.body(REPLY_SECONDS):
            for raw in splitter.feed(piece):
                take(raw)
                await pacer.step()
    rest, meta = splitter.finish()
    for raw in rest:
        take(raw)
        await pacer.step()
    return meta


class Listing:
    """A `read` that fails can be called again, and goes on from the last whole page.

    It asks for the newest state, by naming no resource version. Version 0 may go back in time and turns
    paging off, and a server whose etcd was restored never reaches the last version seen.
    """

    def __init__(self, query: Query, slim: Callable[[Item], Item], page_items: int = 0) -> None:
        self.query = query
        self.items: dict[Key, Item] = {}
        self.pages: list[ListMeta] = []
        self._slim, self._fixed_page_items = slim, page_items
        self._paged = True

    @property
    def version(self) -> str:
        return self.pages[0].resource_version or ""

    async def read(self, client: Client) -> None:
        while not self.pages or self.pages[-1].next_page:
            if len(self.pages) >= limits.LIST_PAGES:
                raise BadReplyError(f"a list has more than {limits.LIST_PAGES:,} pages")
            paging = {"limit": str(self._page_items())} if self._paged else {}
            if self.pages:
                paging["continue"] = self.pages[-1].next_page or ""
            else:
                self.items.clear()  # Left from a first page that was cut, and so from another moment.
            try:
                self.pages.append(await read_page(client, self.query, paging, self._take))
            except StatusError as error:
                if error.code != 410 or not self.pages:
                    raise
                self.pages, self._paged = [], False  # The token expired, and so might the next one.

    def _page_items(self) -> int:
        """Each page costs the server a walk over all that is left, so a long list gets larger ones."""
        return self._fixed_page_items or max(PAGE_ITEMS, len(self.items) // 4)

    def _take(self, raw: Raw) -> None:
        item = self.query.resource.decode(raw)
        self.items[item.key] = self._slim(item)
        if len(self.items) > limits.LIST_ITEMS:
            raise BadReplyError(f"a list has more than {limits.LIST_ITEMS:,} objects")
