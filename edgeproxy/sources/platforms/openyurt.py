"""OpenYurt's YurtHub. It relays faithfully while it is online, and offline it answers from its own cache."""

from edgeproxy.sources.api.errors import BadReplyError
from edgeproxy.sources.api.listing import Listing, Query
from edgeproxy.sources.decode import SLICES
from edgeproxy.sources.platforms.edge import EdgeReflector, cloud_version


class YurtHubReflector(EdgeReflector):
    async def check_history(self) -> None:
        await cloud_version(self.link)  # Offline, a watch would open and look sound.
        await super().check_history()

    async def read_list(self, query: Query) -> Listing:
        """Only a list made online counts. The hub's cache may be older than ours, and ignores selectors."""
        await cloud_version(self.link)
        listing = await super().read_list(query)
        await cloud_version(self.link)
        return listing

    def check_list(self, listing: Listing) -> None:
        super().check_list(listing)
        if listing.query.resource is SLICES and not listing.items:  # default/kubernetes always has one.
            raise BadReplyError("the EndpointSlice list is empty, so it is not believed")
