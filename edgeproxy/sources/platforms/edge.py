"""What MetaServer and YurtHub share: they run on the node, and answer even when the cloud is gone."""

import asyncio
from collections.abc import Callable

from msgspec import structs

from edgeproxy.sources.api.errors import LinkError, SourceError, StatusError
from edgeproxy.sources.api.history import sample
from edgeproxy.sources.api.query import JSON, Query
from edgeproxy.sources.api.reflector import Link, Reflector, Sink
from edgeproxy.sources.decode import number_of

_OFFLINE_CODES = (400, 404, 502)  # YurtHub's: agent not cached, nothing stored, no backend.


async def cloud_version(link: Link) -> int:
    """The cluster's present version. Raises LinkError if the reply came from the node's own storage.

    Every cluster has several Namespaces, and local storage ignores `limit`. So only the cloud answers a
    list of one Namespace with a token for the next page.
    """
    try:
        if (meta := await sample(link.client)).next_page:
            return number_of(meta.resource_version)
    except StatusError as error:
        if error.code not in _OFFLINE_CODES:
            raise
    raise LinkError("cannot reach the API server: the edge platform is offline, or does not relay requests")


class CloudLink:
    """Checks that the cloud is there. If not, it ends the watches, which would stay open and silent."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.on_checked: list[Callable[[bool], None]] = []  # Told whether the cloud is there.

    async def version(self) -> int:
        return await cloud_version(self.link)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self.link.timings.cloud_check)
            online = True
            try:
                await self.version()
            except SourceError:
                online = False
                self.link.client.drop_watches()
            for callback in self.on_checked:
                callback(online)


class EdgeReflector(Reflector):
    """It asks for whole objects in JSON: both platforms serve those, and bytes on loopback cost nothing."""

    def __init__(self, link: Link, query: Query, sink: Sink) -> None:
        super().__init__(link, structs.replace(query, metadata_only=False), sink)

    def watch_seconds(self) -> tuple[int, int]:
        return self.timings.watch

    def watch_format(self) -> tuple[str, dict[str, str]]:
        return JSON, {}
