"""OpenYurt's YurtHub. It relays faithfully while it is online, and offline it answers from its own cache."""

from msgspec import structs

from edgeproxy.scope.policy import API_SERVER
from edgeproxy.sources.api.errors import BadReplyError, StatusError
from edgeproxy.sources.api.framing import Event
from edgeproxy.sources.api.listing import Listing
from edgeproxy.sources.api.query import Query, query_by_key
from edgeproxy.sources.decode import SLICES, Item
from edgeproxy.sources.platforms.edge import EdgeReflector, cloud_version

# The hub points default/kubernetes at itself, so that pods keep an API offline, but only for kube-proxy.
_AS_FOR_KUBE_PROXY = structs.replace(query_by_key(SLICES, API_SERVER), product="kube-proxy")


class YurtHubReflector(EdgeReflector):
    async def check_history(self) -> None:
        await cloud_version(self.link)  # Offline, a watch would open and look sound.
        await super().check_history()

    async def read_list(self, query: Query) -> Listing:
        """Only a list made online counts. The hub's cache may be older than ours, and ignores selectors."""
        try:
            await cloud_version(self.link)
            listing = await super().read_list(query)
        except StatusError as error:
            if error.code == 403 and "system:node:" in error.message:
                cause = f"with no token YurtHub signs as the node, so give --token-file: {error.message}"
                raise StatusError(403, cause) from None
            raise
        if query.resource is SLICES and API_SERVER in listing.items:
            listing.items[API_SERVER] = await self._through_the_hub(listing.items[API_SERVER])
        await cloud_version(self.link)
        return listing

    def check_list(self, listing: Listing) -> None:
        super().check_list(listing)
        if listing.query.resource is SLICES and not (listing.items or listing.query.may_be_empty):
            raise BadReplyError("the EndpointSlice list is empty, so it is not believed")

    async def item_of(self, event: Event) -> Item:
        item = await super().item_of(event)
        if self.query.resource is SLICES and item.key == API_SERVER and event.type != "DELETED":
            return await self._through_the_hub(item)
        return item

    async def _through_the_hub(self, item: Item) -> Item:
        listing = Listing(self.link.client, _AS_FOR_KUBE_PROXY, self.sink.slim)
        await listing.read()
        return structs.replace(item, records=listing.items.get(API_SERVER, item).records)
