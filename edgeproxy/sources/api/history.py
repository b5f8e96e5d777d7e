"""Where the watches stand in the server's history."""

from edgeproxy.sources.api.client import Client
from edgeproxy.sources.api.errors import BehindError
from edgeproxy.sources.api.framing import ListMeta
from edgeproxy.sources.api.listing import read_page
from edgeproxy.sources.api.query import Query
from edgeproxy.sources.decode import NAMESPACES, number_of
from edgeproxy.sources.pacing import now

_BUSY_BYTES = 256 << 10  # Of events, between two samples. A sample's cost is then small beside theirs.


async def sample(client: Client) -> ListMeta:
    """The cheapest request that tells the server's present version."""
    return await read_page(client, Query(NAMESPACES), {"limit": "1"}, lambda _: None)


class History:
    """Whether the server still has the versions from which watches would resume.

    After an etcd restore it does not, and it says nothing: a watch from a version in its future stays silent.
    """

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
        present = number_of((await sample(client)).resource_version) if highest else 0
        if 0 < present < highest and epoch == self.epoch:
            self.invalidate()


class Lag:
    """Finds out when a watch has fallen so far behind that a list would be quicker."""

    def __init__(self, client: Client, list_seconds: float) -> None:
        self._client, self._allowed = client, max(client.timings.lag, list_seconds)
        self._version = 0  # The server's, when it was last asked.
        self._due = 0.0  # When the watch must have passed that version.
        self._received = 0  # Bytes of events since the server was last asked.

    async def note(self, version: str, size: int) -> None:
        """Call it for each changed object. Raises BehindError, or the SourceError of a request."""
        self._received += size
        if now() < self._due:
            return
        if 0 < number_of(version) <= self._version:
            raise BehindError
        if self._received > _BUSY_BYTES:
            self._version = number_of((await sample(self._client)).resource_version)
            self._due, self._received = now() + self._allowed, 0
