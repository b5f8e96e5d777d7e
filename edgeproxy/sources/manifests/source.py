"""Keeps the store equal to a file or folder of manifests."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING

from edgeproxy.cluster.records import KINDS
from edgeproxy.runtime.context import State
from edgeproxy.runtime.errors import FatalError
from edgeproxy.sources.file_watch import FileWatch
from edgeproxy.sources.freshness import Freshness
from edgeproxy.sources.manifests.errors import ManifestError
from edgeproxy.sources.manifests.folder import Content, Folder, Listing, list_files

if TYPE_CHECKING:
    from edgeproxy.sources.lookup import NodeLookup

_CHANGES_AT_ONCE = 200  # An edit up to this size is one change. A larger one must not hold up DNS.


class ManifestSource:
    platform = "manifests"
    ca_file: Path | None = None
    lookup: "NodeLookup | None" = None

    def __init__(self, context: State, freshness: Freshness, root: Path, poll_seconds: float) -> None:
        self.description = f"manifests in {root}"
        self._store, self._problems = context.store, context.problems
        self._freshness, self._root, self._poll_seconds = freshness, root, poll_seconds
        self._folder = Folder(context.config.node_name, context.config.source.memory_limit)
        self._listing: Listing | None = None
        self._faults: dict[tuple[str, str], str] = {}

    async def run(self) -> None:
        with FileWatch() as watch:
            watch.add([self._root.parent, self._root] if self._root.is_file() else [self._root])
            while True:
                try:
                    listing = await asyncio.to_thread(list_files, self._root)
                except (OSError, ManifestError) as error:
                    self._freshness.link_lost()
                    self._problems.report(
                        "SourceUnreadable", self.description, f"{error}; the last state stays"
                    )
                else:
                    self._problems.clear("SourceUnreadable", self.description)
                    watch.add(listing.folders)
                    await self._load(listing)
                await watch.wait(self._poll_seconds)

    async def read_once(self) -> None:
        try:
            await self._load(list_files(self._root))
        except (OSError, ManifestError) as error:
            raise FatalError(f"cannot read {self._root}: {error}") from None
        for (reason, subject), message in self._faults.items():
            if reason == "BadManifest":
                raise FatalError(f"{subject}: {message.rpartition('; ')[0]}")

    async def create(self, path: str, body: object) -> bool:
        return False

    async def patch(self, path: str, body: object) -> str:
        return "the agent does not write to manifests"

    async def _load(self, listing: Listing) -> None:
        self._freshness.heard()
        if listing != self._listing:
            before = {kind: dict(self._store.table(kind)) for kind in KINDS}
            await self._apply(await asyncio.to_thread(self._folder.read, listing, before))
            self._listing = listing
            if self.lookup:
                self.lookup.everything = dict(self._store.nodes)
                self.lookup.on_answer()
        self._freshness.caught_up()

    async def _apply(self, content: Content) -> None:
        for count, (kind, key, record) in enumerate(content.changes, 1):
            if record is None:
                self._store.delete(kind, key)
            else:
                self._store.put(record)
            if count % _CHANGES_AT_ONCE == 0:
                await asyncio.sleep(0)
        for kind in KINDS:
            self._store.mark_listed(kind)
        for reason, subject in self._faults.keys() - content.faults.keys():
            self._problems.clear(reason, subject)
        for (reason, subject), message in content.faults.items():
            self._problems.report(reason, subject, message)
        self._faults = content.faults
