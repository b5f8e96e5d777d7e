"""Requests through MetaServer that count only if the cloud answered them.

MetaServer relays a request to the cloud. If that fails, it answers 200 all the same, from its rows: the
objects in edgecore's database on this node.
"""

import random
from collections.abc import Callable
from urllib.parse import quote

import msgspec

from edgeproxy.cluster.records import Key
from edgeproxy.sources import limits
from edgeproxy.sources.api.budget import Share
from edgeproxy.sources.api.errors import BadReplyError, LinkError, SourceError, StatusError
from edgeproxy.sources.api.framing import ListMeta
from edgeproxy.sources.api.listing import Listing, read_page
from edgeproxy.sources.api.paging import PageSize, Progress
from edgeproxy.sources.api.query import Query
from edgeproxy.sources.api.reflector import Link
from edgeproxy.sources.decode import NAMESPACES, UNREADABLE, Item, Resource, number_of
from edgeproxy.sources.pacing import now
from edgeproxy.sources.platforms.edge import CloudLink

_FIRST_PAGE_ITEMS, _MOST_PAGE_ITEMS, _PAGE_GROWTH = 4, 200, 4
_FRESH_SECONDS = 1  # Requests that start together share one look at the cloud's version.
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


class NotRelayedError(BadReplyError):
    """The cloud is there, and yet a reply came from the stored rows."""


class DeniedError(SourceError):
    reason = "ApiDenied"

    def __init__(self, message: str, retry_after: float) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class _ReviewStatus(msgspec.Struct):
    allowed: bool


class _Review(msgspec.Struct):
    status: _ReviewStatus


class _RelayedPageSize(PageSize):
    """A page that is too large blocks edgecore's one connection for long after MetaServer has given up.

    And nothing is zipped, so small pages cost little. They start small, and grow by the rate of the last.
    """

    def __init__(self, seconds: float, items: int = _FIRST_PAGE_ITEMS) -> None:
        super().__init__(seconds)
        self.items = items

    def arrived(self, page: Progress, seconds: float, listed: int, remaining: int | None) -> None:
        self.items = max(1, min(self._at_rate(page, seconds), self.items * _PAGE_GROWTH, _MOST_PAGE_ITEMS))

    def gives_up(self, page: Progress, seconds: float) -> bool:
        return False  # MetaServer answers only once it has the whole page.


class Cloud(CloudLink):
    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._timings = link.timings
        link.client.default_query = _unique_options
        self._page_seconds = link.timings.relay / 2
        self._unfinished: dict[Resource, Listing] = {}
        self._version, self._fresh_until = 0, 0.0

    async def version(self) -> int:
        try:
            self._version = await super().version()
        except StatusError as error:
            if error.code != 401:
                raise
            raise DeniedError(
                "MetaServer refuses the token (401). With requireAuthorization, cloudcore needs get on"
                " serviceaccountaccesses.policy.kubeedge.io, serviceaccounts, roles, clusterroles and their"
                " bindings, which the chart grants when apiServers is https",
                self._timings.denied_retry,
            ) from None
        except LinkError:
            await self.require("list", NAMESPACES.path)  # A denial looks like an outage.
            raise
        self._fresh_until = now() + _FRESH_SECONDS
        return self._version

    async def read_list(
        self, query: Query, slim: Callable[[Item], Item], share: Share | None = None
    ) -> Listing:
        """After a page that took too long, the next call for that query goes on with a smaller one."""
        oldest, listing = await self._recent_version(), self._unfinished.get(query.resource)
        if listing and listing.query == query:
            del self._unfinished[query.resource]
            oldest = number_of(listing.version) or oldest
        else:
            listing = Listing(self.link.client, query, slim, share)
            listing.page_size = _RelayedPageSize(self._page_seconds)

        def check(page: ListMeta, seconds: float) -> None:
            if _is_relayed(page, oldest):
                return
            if seconds >= self._timings.relay:
                # The cause may be a lost packet. Short pages overflow no buffer, and leave time to resend.
                self._page_seconds = max(self._page_seconds * 0.7, self._timings.relay / 4)
                items = max(1, min(listing.page_size.items // 2, _FIRST_PAGE_ITEMS))
                listing.page_size = _RelayedPageSize(self._page_seconds, items)
                self._unfinished[query.resource] = listing
            raise NotRelayedError

        try:
            await listing.read(check)
        except NotRelayedError:
            raise await self._not_relayed(query.resource) from None
        return listing

    async def count(self, resource: Resource) -> int | None:
        """How many objects the cluster has, for the price of one. None if the server does not say."""
        first: list[object] = []
        oldest = await self._recent_version()
        page = await read_page(self.link.client, Query(resource), {"limit": "1"}, first.append)
        if not _is_relayed(page, oldest):
            raise await self._not_relayed(resource)
        if not page.next_page:
            return len(first)
        return None if page.remaining_item_count is None else len(first) + page.remaining_item_count

    async def require_watchable(self, resource: Resource) -> None:
        """Raise SourceError unless a watch is safe: cloudcore hangs or exits on a kind it cannot list."""
        await self.require("watch", resource.path)
        await self.count(resource)

    async def get(self, resource: Resource, key: Key) -> Item | None:
        """The reply may be a stored row, unmarked. Believe it only if `version` then succeeds."""
        prefix, _, plural = resource.path.rpartition("/")
        namespace, name = (quote(part, safe="") for part in key)
        path, began = f"{prefix}/namespaces/{namespace}/{plural}/{name}", now()
        try:
            async with self.link.client.request(path, {}) as reply:
                body = await self.link.client.read_some(reply, limits.OBJECT_BYTES + 1)
            if excess := limits.excess_of(body):
                raise BadReplyError(f"{resource.name} {'/'.join(key)} is {excess}")
            item = resource.decode(body)
        except StatusError as error:
            if error.code != 404:
                raise
            item = None
        if now() - began >= self._timings.relay:
            raise LinkError("cannot reach the API server: the cloud does not answer MetaServer in time")
        return item

    async def require(self, verb: str, path: str) -> None:
        """Raise DeniedError if the cloud says that cloudcore lacks the right.

        MetaServer hides the denial of a read. It does pass back the result of a write, such as this review.
        """
        parts = path.split("/")
        group, plural = parts[2] if parts[1] == "apis" else "", parts[-1]
        review = {
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SelfSubjectAccessReview",
            "spec": {"resourceAttributes": {"verb": verb, "group": group, "resource": plural}},
        }
        try:
            async with self.link.client.request(_REVIEWS, {}, post=msgspec.json.encode(review)) as reply:
                body = await self.link.client.read_some(reply, limits.ERROR_BYTES)
            answer = msgspec.json.decode(body, type=_Review)
        except StatusError as error:
            if error.code == 403 and "impersonate" in error.message:
                raise DeniedError(
                    f"{error.message[:300]}; set the chart's kubeedge.cloudHubAuthorization",
                    self._timings.denied_retry,
                ) from None
            return
        except UNREADABLE:
            return
        if not answer.status.allowed:
            raise DeniedError(
                f"cloudcore lacks the right to {verb} {plural}{'.' * bool(group)}{group}. With"
                " cloudHub.authorization it asks as this node: set the chart's"
                " kubeedge.cloudHubAuthorization",
                self._timings.denied_retry,
            )

    async def _recent_version(self) -> int:
        return self._version if now() < self._fresh_until else await self.version()

    async def _not_relayed(self, resource: Resource) -> NotRelayedError:
        """Raises the error of a likelier cause, if there is one: an outage or a denial."""
        await self.version()
        await self.require("list", resource.path)
        return NotRelayedError(f"MetaServer does not relay the {resource.name} list; see cloudcore's log")


def _unique_options() -> dict[str, str]:
    """Options that make a request differ from every other, and have no effect.

    MetaServer gives identical requests one shared result. After a race, that can be a failure that is never
    forgotten. It compares lists by the first option, and writes by the second.
    """
    number = random.randrange(10**6, 10**9)
    return {"timeoutSeconds": str(number), "fieldManager": f"edgeproxy-{number}"}


def _is_relayed(page: ListMeta, cloud_version: int) -> bool:
    stored = "/null/" in (page.self_link or "")  # A storage key, such as /core/v1/services/null/null.
    return not stored and number_of(page.resource_version) >= max(cloud_version, 1)
