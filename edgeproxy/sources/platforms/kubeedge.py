"""KubeEdge's MetaServer.

It relays a list to the cloud, but hides any failure behind a 200 with the rows that it has stored. A watch
is always served from those rows: it ignores the version asked for, first replays them all, stale and
deleted ones too, and misses some changes. So a list from the cloud is the truth, each watch follows a
fresh one, and an event counts only if it is newer than that list.
"""

from urllib.parse import quote

from msgspec import structs

from edgeproxy.cluster.records import EndpointSlice, Key
from edgeproxy.scope.policy import API_SERVER
from edgeproxy.sources import limits
from edgeproxy.sources.api.client import read_some
from edgeproxy.sources.api.errors import BadReplyError, SourceError, StatusError
from edgeproxy.sources.api.history import number_of
from edgeproxy.sources.api.listing import Listing, Query
from edgeproxy.sources.api.reflector import Link, Sink
from edgeproxy.sources.decode import SLICES, Item
from edgeproxy.sources.platforms.edge import EdgeReflector, cloud_version

NODE_WATCH_SECONDS = (45, 75)  # No event tells that a Node has left a selector. Only the next list does.

_LOOPBACK = "127.0.0.1"
_REFUSALS_TO_LEAVE_SLICES = 3  # One slow list must not swap working slices for legacy Endpoints.


class NotRelayedError(BadReplyError):
    """The cloud is there, and yet a list came from the stored rows."""


class MetaServerReflector(EdgeReflector):
    def __init__(self, link: Link, query: Query, sink: Sink) -> None:
        super().__init__(link, query, sink)
        self._cloud_version = 0  # As of just before the list.
        self._listed_version = 0
        self._oldest_accepted: dict[Key, int] = {}  # Where that differs from "newer than the list".
        self._undamaged: dict[Key, Item] = {}  # Slices as a watch or a GET gave them.
        self._slice_refusals = 0

    async def check_history(self) -> None:
        """No watch is ever resumed, so no version needs checking."""

    async def read_list(self, query: Query) -> Listing:
        if not self.is_reading(query):
            self._cloud_version = await cloud_version(self.link)
        try:
            listing = await super().read_list(query)
        except NotRelayedError:
            await cloud_version(self.link)  # The likelier cause, if the link has just gone.
            raise
        self._listed_version, self._oldest_accepted = number_of(listing.version), {}
        if query.resource is SLICES:
            self._slice_refusals = 0
            await self._mend_slices(listing.items)
        return listing

    def check_list(self, listing: Listing) -> None:
        """This also guards cloudcore, which hangs or exits on a watch of a kind that it cannot list."""
        for page in listing.pages:
            stored = "/null/" in (page.self_link or "")  # A storage key, such as /core/v1/services/null/null.
            if stored or number_of(page.resource_version) < max(self._cloud_version, 1):
                name = listing.query.resource.name
                raise NotRelayedError(f"MetaServer does not relay the {name} list; may cloudcore list them?")
        super().check_list(listing)

    def is_unserved(self, error: SourceError) -> bool:
        if not isinstance(error, NotRelayedError):
            return super().is_unserved(error)
        self._slice_refusals += 1
        in_use = self.query.resource is SLICES and self._listed_version
        return not in_use or self._slice_refusals >= _REFUSALS_TO_LEAVE_SLICES

    def watch_seconds(self) -> tuple[int, int]:
        return NODE_WATCH_SECONDS if self.query.labels else super().watch_seconds()

    async def watch(self) -> None:
        try:
            await super().watch()
        finally:
            self.version = ""

    async def apply(self, deleted: bool, item: Item) -> None:
        if deleted:  # Its version may be any. The sink goes by its UID.
            self._undamaged.pop(item.key, None)
        else:
            version = number_of(item.version)
            if version < self._oldest_accepted.get(item.key, self._listed_version + 1):
                return
            self._oldest_accepted[item.key] = version
            if self.query.resource is SLICES:
                item = self._undamaged[item.key] = self.sink.slim(_without_loopback(item))
        await super().apply(deleted, item)

    async def _mend_slices(self, items: dict[Key, Item]) -> None:
        """cloudcore means to point default/kubernetes at loopback, but in a list it does so to others too."""
        self._undamaged = {key: item for key, item in self._undamaged.items() if key in items}
        for key, listed in items.items():
            if key == API_SERVER:
                items[key] = _without_loopback(listed)
            elif _without_loopback(listed) is not listed:
                items[key] = await self._undamaged_copy(listed)

    async def _undamaged_copy(self, listed: Item) -> Item:
        version = number_of(listed.version)
        known = self._undamaged.get(listed.key)
        if known is None or known.uid != listed.uid or number_of(known.version) < version:
            known = await self._get_slice(listed.key)
        if known is None or number_of(known.version) < version:  # A GET, too, may fall back on a stored row.
            self._oldest_accepted[listed.key] = version  # The watch may bring it, at the very same version.
            return structs.replace(listed, records=None)
        self._oldest_accepted[listed.key] = number_of(known.version)
        self._undamaged[listed.key] = known
        return known

    async def _get_slice(self, key: Key) -> Item | None:
        namespace, name = (quote(part, safe="") for part in key)
        path = f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices/{name}"
        try:
            async with self.link.client.request(path, {}) as reply:
                return self.sink.slim(
                    _without_loopback(SLICES.decode(await read_some(reply, limits.OBJECT_BYTES)))
                )
        except StatusError:
            return None


def _without_loopback(item: Item) -> Item:
    """Kubernetes allows no loopback endpoint, and a pod's packet could not reach one."""
    record = item.records[0] if item.records else None
    if isinstance(record, EndpointSlice) and any(each.address == _LOOPBACK for each in record.endpoints):
        return structs.replace(item, records=(structs.replace(record, endpoints=()),))
    return item
