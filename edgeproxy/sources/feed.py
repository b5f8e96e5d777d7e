"""The agent's one way to cluster state."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

from edgeproxy.runtime.context import State
from edgeproxy.runtime.errors import NoCacheError
from edgeproxy.runtime.tasks import run_together
from edgeproxy.sources.cache.keeper import CacheKeeper
from edgeproxy.sources.cni_results import CniResults
from edgeproxy.sources.freshness import Freshness
from edgeproxy.sources.timings import DEFAULTS, Timings

if TYPE_CHECKING:
    from edgeproxy.sources.lookup import NodeLookup


class SourceStatus(Struct, frozen=True):
    description: str
    platform: str
    connected: bool
    from_cache: bool
    age_seconds: float | None  # Since the state was last known to be current. None: there is no state.
    # time.monotonic() when the source first answered after an outage, or after a start from the cache.
    reconnected_at: float | None


class _Source(Protocol):
    description: str
    platform: str
    ca_file: Path | None
    lookup: "NodeLookup | None"

    async def run(self) -> None: ...
    async def read_once(self) -> None: ...
    async def create(self, path: str, body: object) -> bool: ...
    async def patch(self, path: str, body: object) -> str: ...


def _source(context: State, freshness: Freshness, timings: Timings, taints_wanted: asyncio.Event) -> _Source:
    """Each is imported only if it is chosen: memory and start time are tight."""
    if context.config.standby:
        from edgeproxy.sources.no_source import NoSource

        return NoSource(context)
    if root := context.config.source.manifests:
        from edgeproxy.sources.manifests.source import ManifestSource

        return ManifestSource(context, freshness, root, timings.file_poll)
    from edgeproxy.sources.api_source import ApiSource

    return ApiSource(context, freshness, timings, taints_wanted)


class Feed:
    def __init__(self, context: State, timings: Timings = DEFAULTS) -> None:
        self._store, self._freshness = context.store, Freshness()
        self._cache_only = context.config.standby
        self._taints_wanted = asyncio.Event()
        self._source = _source(context, self._freshness, timings, self._taints_wanted)
        self._cache = CacheKeeper(context, self._freshness, self._source.ca_file, timings)
        self._cni_results = CniResults(context.config.cni_results, context.findings, timings.file_poll)
        if context.config.wireguard.enabled:
            from edgeproxy.sources.lookup import NodeLookup

            self.lookup = self._source.lookup = NodeLookup()

    def load_cache(self) -> bool:
        """Fill the store from disk, and say whether that worked."""
        self._cni_results.load()  # First, so that no cached address of a renumbered pod is ever used.
        return self._cache.load()

    async def run(self) -> None:
        await run_together({"source": self._follow(), "CNI results": self._cni_results.run()})

    async def _follow(self) -> None:
        """If the disk is slow, the source and the cache race. Whichever has the state first gives it."""
        if self._cache.is_late:
            source = asyncio.create_task(self._source.run(), name="source, ahead of the cache")
            cache = asyncio.create_task(self._cache.wait_for_late_read(), name="late cache")
            try:
                await asyncio.wait([source, cache], return_when=asyncio.FIRST_COMPLETED)
                if self._store.synced or source.done():
                    if cache.done():
                        self._cache.load_late()  # It only takes back its report.
                    return await source
            finally:
                for task in (source, cache):
                    task.cancel()
                await asyncio.wait([source, cache])
            self._cache.load_late()
        if self._cache_only and not self._store.synced:
            raise NoCacheError("the cache cannot be used")
        return await self._source.run()

    async def keep_cache(self) -> None:
        """Only the leader runs this. It writes what is pending when it is cancelled."""
        await (asyncio.Future() if self._cache_only else self._cache.run())

    def follow_taints(self) -> None:
        """Keep this Node's `draining` current from now on. That brings each of its status reports."""
        self._taints_wanted.set()

    def status(self) -> SourceStatus:
        fresh, source = self._freshness, self._source
        return SourceStatus(
            description=source.description,
            platform=source.platform,
            connected=fresh.current,
            from_cache=fresh.from_cache,
            age_seconds=fresh.age_seconds,
            reconnected_at=fresh.reconnected_at,
        )

    async def create(self, path: str, body: dict[str, Any]) -> bool:
        """POST an object, once, and say whether it was taken."""
        return await self._source.create(path, body)

    async def patch(self, path: str, body: dict[str, Any]) -> str:
        """Send a merge patch, once. Return why it was not taken, or "" if it was."""
        return await self._source.patch(path, body)


async def read_once(context: State) -> None:
    """Fill the store once, with every Node and without the cache. Raises FatalError."""
    await _source(context, Freshness(), DEFAULTS, asyncio.Event()).read_once()
