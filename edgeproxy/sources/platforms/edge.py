"""What MetaServer and YurtHub share: they run on the node, and answer even when the cloud is gone."""

import asyncio

from msgspec import structs

from edgeproxy.sources.api.client import JSON
from edgeproxy.sources.api.errors import LinkError, SourceError, StatusError
from edgeproxy.sources.api.history import number_of, sample
from edgeproxy.sources.api.listing import Query
from edgeproxy.sources.api.reflector import WATCH_SECONDS, Link, Reflector, Sink

CLOUD_CHECK_SECONDS = 30  # cloudcore serves all nodes from one goroutine, so this must stay rare.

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


async def watch_cloud_link(link: Link) -> None:
    """Their watches stay open and silent through an outage, so this ends them."""
    while True:
        await asyncio.sleep(CLOUD_CHECK_SECONDS)
        try:
            if link.health.any_watching:
                await cloud_version(link)
        except SourceError:
            link.client.drop_all()


class EdgeReflector(Reflector):
    """Only loopback lies between, so it asks for whole objects in JSON, which both are sure to serve."""

    def __init__(self, link: Link, query: Query, sink: Sink) -> None:
        super().__init__(link, structs.replace(query, metadata_only=False), sink)

    def watch_seconds(self) -> tuple[int, int]:
        return WATCH_SECONDS

    def watch_format(self) -> tuple[str, dict[str, str]]:
        return JSON, {}
