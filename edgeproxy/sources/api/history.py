"""Whether the server's history still holds the versions from which watches would resume.

After an etcd restore it does not, and the server says nothing: a watch from a version in its future just
stays silent.
"""

from edgeproxy.sources.api.client import Client
from edgeproxy.sources.api.framing import ListMeta
from edgeproxy.sources.api.listing import read_page
from edgeproxy.sources.api.query import Query
from edgeproxy.sources.decode import NAMESPACES, number_of


async def sample(client: Client) -> ListMeta:
    """The cheapest request that tells the server's present version."""
    return await read_page(client, Query(NAMESPACES), {"limit": "1"}, lambda _: None)


class History:
    def __init__(self) -> None:
        self.epoch = 0  # What was listed in an earlier epoch must be listed again.
        self._highest = 0

    def saw(self, version: str) -> None:
        self._highest = max(self._highest, number_of(version))

    def invalidate(self) -> None:
        """Make every reflector list again."""
        if self._highest:
            self.epoch, self._highest = self.epoch + 1, 0

    async def check(self, client: Client) -> None:
        highest, epoch = self._highest, self.epoch
        if (
            highest
            and 0 < number_of((await sample(client)).resource_version) < highest
            and epoch == self.epoch
        ):
            self.invalidate()
