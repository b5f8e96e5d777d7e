"""Keeps some Mirrors current, through MetaServer's watches.

Theory of operation. cloudcore pushes objects to edgecore, which stores them as rows. A watch on MetaServer
ignores the version that it is given: it replays every row, and then reports later pushes, but not all of
them. So watches are not resumed. They are replaced, in rounds.

    start        Reach the cloud. List each kind for which there is no cache, or whose list is due. Check
                 that each kind may be watched.
    a round      Open a new watch for each Mirror, and then close the old ones, so that
                 no event falls between them. The replay shows the pushes that the old watches left out.
    catching up  The round found a changed row that is older than the start: cloudcore is still pushing its
                 backlog. The next round comes soon.
    quiet        The round found none. Compare each kind's count with the cloud's, since MetaServer never
                 reports a deletion that happened in an outage, and list if they differ. Now the state is
                 current, and rounds grow minutes apart.

Any failure closes the watches, and leads to the start after a backoff. Each kind's Mirror keeps what it
knows, so starting again fetches only what has changed.
"""

import asyncio
import random
from contextlib import ExitStack

from edgeproxy.cluster.store import Store
from edgeproxy.sources.api.errors import SourceError
from edgeproxy.sources.platforms.kubeedge.cloud import Cloud
from edgeproxy.sources.platforms.kubeedge.mirror import Mirror

_BUSY_GROWTH, _QUIET_GROWTH = 2, 8  # The factor by which the pause between two rounds grows.


class Rounds:
    def __init__(self, cloud: Cloud, store: Store, mirrors: list[Mirror]) -> None:
        self._cloud, self._store, self._mirrors = cloud, store, mirrors
        self._status, self._timings = cloud.link.status, cloud.link.timings
        self._failures = 0

    async def run(self, delay: float = 0) -> None:
        """`delay` is from the first lists to the first watches."""
        mirrors, synced = self._mirrors, asyncio.Event()
        with ExitStack() as stack:
            stack.enter_context(self._status.tracking(self))
            for mirror in mirrors:
                stack.callback(mirror.close)
            self._store.on_synced.append(synced.set)
            stack.callback(self._store.on_synced.remove, synced.set)
            while True:
                try:
                    listed = not self._store.synced or all(mirror.is_new for mirror in mirrors)
                    version = await self._cloud.version()
                    self._status.heard()
                    for mirror in mirrors:
                        await mirror.list_if_due(version)
                    if not self._store.synced:  # The first watches flood cloudcore, so all lists go first.
                        await synced.wait()
                    if delay:
                        self._status.watching(self)
                        await asyncio.sleep(delay)
                        delay = 0
                    for mirror in mirrors:
                        await mirror.require_watchable()
                    async with asyncio.TaskGroup() as watches:
                        await self._rounds(watches, version, listed and not self._failures)
                except* SourceError as errors:
                    error = errors.exceptions[0]
                    assert isinstance(error, SourceError)
                    self._status.failed(self, error)
                    self._failures += 1
                    await asyncio.sleep(error.retry_after + self._timings.backoff(self._failures - 1))

    async def _rounds(self, watches: asyncio.TaskGroup, version: int, listed: bool) -> None:
        """`version` is the cluster's, from before the first round. `listed`: lists have just been read."""
        mirrors, open_watches = self._mirrors, await self._open(watches, [])
        if listed:
            self._status.watching(self)
        _is_catching_up(mirrors, version)  # In the first replay, every row is new to the mirrors.
        pause = self._timings.first_round
        while True:
            await asyncio.sleep(pause)
            for mirror in mirrors:
                await mirror.next_round()
            open_watches = await self._open(watches, open_watches)
            catching_up = _is_catching_up(mirrors, version)
            if not catching_up:
                for mirror in mirrors:
                    await mirror.check()
                self._failures = 0
                self._status.watching(self)
            growth = _BUSY_GROWTH if catching_up else _QUIET_GROWTH
            pause = min(pause * growth, random.uniform(*self._timings.longest_round))

    async def _open(
        self, watches: asyncio.TaskGroup, old: list[asyncio.Task[None]]
    ) -> list[asyncio.Task[None]]:
        new = []
        for mirror in self._mirrors:
            opened = asyncio.Event()
            new.append(watches.create_task(mirror.watch(opened), name=f"watch {mirror.resource.name}"))
            await opened.wait()
        # A watch misses what is pushed during its replay, so the old one stays until that is over.
        await asyncio.sleep(self._timings.replay)
        for task in old:
            task.cancel()
        return new


def _is_catching_up(mirrors: list[Mirror], version: int) -> bool:
    """Whether a row no newer than `version` has arrived since the last call."""
    arrivals = [mirror.take_oldest_arrival() for mirror in mirrors]
    return any(0 < oldest <= version for oldest in arrivals)
