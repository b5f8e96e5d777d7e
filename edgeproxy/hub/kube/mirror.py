"""A local copy of one kind of object, kept by list and watch."""

import asyncio
import random
import time
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import TypeAlias

from edgeproxy.cluster.records import Key
from edgeproxy.hub.kube.client import ApiError, Client
from edgeproxy.hub.plan.objects import Kind, Object, key_of
from edgeproxy.runtime.problems import Problems

Observer: TypeAlias = Callable[[Object | None, Object | None], None]  # (old, new)
Slim: TypeAlias = Callable[[Object], Object | None]

_WATCH_SECONDS = (120, 240)  # Also how long a watch over a dead link can go unnoticed.
_RETRY_SECONDS = (0.25, 10.0)


def whole(item: Object) -> Object | None:
    item["metadata"].pop("managedFields", None)
    return item


class Mirror:
    """It also takes the replies to our own writes, so that no plan is made from a state older than those.

    That needs the order of resource versions, which within one kind is that of integers (KEP-5504).
    """

    def __init__(
        self,
        kind: Kind,
        selector: str = "",
        slim: Slim = whole,
        index: Callable[[Object], Iterable[Hashable]] = lambda _: (),
    ) -> None:
        """`slim` cuts an object down to what is read, or drops it. `index` gives its keys for `under`."""
        self.kind = kind
        self.items: dict[Key, Object] = {}
        self.observers: list[Observer] = []
        self.listed = asyncio.Event()
        self.needed = asyncio.Event()  # Its owner may clear this, and set it when it wants the first list.
        self.needed.set()
        self._selector, self._slim, self._index_keys = selector, slim, index
        self._index: dict[Hashable, dict[Key, Object]] = {}
        self._position = 0  # The version up to which the watch has told us everything.

    def under(self, index_key: Hashable) -> Collection[Object]:
        return self._index.get(index_key, {}).values()

    def note_written(self, item: Object) -> None:
        if version_of(item) > self._position:
            self._take(item)

    async def run(self, client: Client, problems: Problems) -> None:
        delay, must_list = _RETRY_SECONDS[0], True
        await self.needed.wait()
        while True:
            started = time.monotonic()
            try:
                if must_list:
                    await self._list(client)
                    must_list = False
                    problems.clear("CannotWatch", self.kind.plural)
                await self._watch(client, problems)
            except ApiError as error:
                # Without an answer, or under load, the same version is still good. Otherwise it may not be.
                must_list |= error.status not in (0, 429)
                if error.status != 410:
                    problems.report("CannotWatch", self.kind.plural, str(error))
            lasted = time.monotonic() - started > _RETRY_SECONDS[1]
            delay = _RETRY_SECONDS[0] if lasted else min(delay * 2, _RETRY_SECONDS[1])
            await asyncio.sleep(delay * random.uniform(0.5, 1))

    async def _list(self, client: Client) -> None:
        found: dict[Key, Object | None] = {}
        before = dict(self.items)
        async for page in client.pages(self.kind, self._selector):
            found |= {key_of(item): self._cut(item) for item in page["items"] or ()}
        self._position = version_of(page)
        for key in self.items.keys() | found.keys():
            known = self.items.get(key)
            written_meanwhile = known and known is not before.get(key) and version_of(known) > self._position
            if not written_meanwhile:
                self._set(key, found.get(key))
        self.listed.set()

    async def _watch(self, client: Client, problems: Problems) -> None:
        seconds = random.randint(*_WATCH_SECONDS)
        async for event, item in client.watch(self.kind, self._selector, str(self._position), seconds):
            self._position = version_of(item)
            problems.clear("CannotWatch", self.kind.plural)
            if event != "BOOKMARK":
                self._take(item, deleted=event == "DELETED")

    def _cut(self, item: Object) -> Object | None:
        for key in ("apiVersion", "kind"):  # Lists leave them out, and that is no change.
            item.pop(key, None)
        return self._slim(item)

    def _take(self, item: Object, deleted: bool = False) -> None:
        known = self.items.get(key := key_of(item))
        if known is None or version_of(item) >= version_of(known):
            self._set(key, None if deleted else self._cut(item))

    def _set(self, key: Key, new: Object | None) -> None:
        old = self.items.pop(key, None)
        for index_key in set(self._index_keys(old)) if old else ():
            del self._index[index_key][key]
            if not self._index[index_key]:
                del self._index[index_key]
        if new:
            self.items[key] = new
            for index_key in self._index_keys(new):
                self._index.setdefault(index_key, {})[key] = new
        if _differ(old, new):
            for observer in self.observers:
                observer(old, new)


def version_of(item: Object) -> int:
    return int(item["metadata"]["resourceVersion"])


def _differ(old: Object | None, new: Object | None) -> bool:
    """In more than their versions."""
    if old is None or new is None:
        return old is not new
    try:
        return new != old | {
            "metadata": old["metadata"] | {"resourceVersion": new["metadata"]["resourceVersion"]}
        }
    except RecursionError:
        return True
