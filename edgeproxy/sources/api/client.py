"""Requests to whichever API server answers."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from urllib.parse import urlencode

import msgspec

from edgeproxy import __version__
from edgeproxy.sources import limits
from edgeproxy.sources.api.access import Access, Credentials
from edgeproxy.sources.api.connection import Connection
from edgeproxy.sources.api.errors import LinkError, StatusError
from edgeproxy.sources.api.query import JSON, PRODUCT
from edgeproxy.sources.decode import UNREADABLE

REPLY_SECONDS = 30  # The longest silence outside a watch. MetaServer alone may wait 10 s on the cloud.

_IDLE_SECONDS = 2  # Long enough for a list's next page, or its watch, to take the connection.


class Status(msgspec.Struct):
    code: int = 500
    message: str = ""


class Client:
    def __init__(self, access: Access) -> None:
        self.access = access
        self.default_query: Callable[[], Mapping[str, str]] = dict  # Asked anew for each request.
        self._preferred = ""  # The server to try first.
        self._busy: dict[Connection, bool] = {}  # Whether it carries a watch.
        self._idle: dict[Connection, asyncio.TimerHandle] = {}

    @asynccontextmanager
    async def request(
        self,
        path: str,
        query: Mapping[str, str],
        accept: str = JSON,
        post: bytes = b"",
        product: str = PRODUCT,
    ) -> AsyncIterator[Connection]:
        """Gives the connection, from which to read a successful reply. Raises SourceError."""
        credentials = await self.access.credentials()
        headers = {"User-Agent": f"{product}/{__version__}", "Accept": accept, "Accept-Encoding": "gzip"}
        if credentials.authorization:
            headers["Authorization"] = credentials.authorization
        query = {**self.default_query(), **query}
        target = f"{path}?{urlencode(query)}" if query else path
        connection = self._take_idle() or await self._connect(credentials)
        self._busy[connection] = "watch" in query
        try:
            code = await connection.request("POST" if post else "GET", target, headers, post, REPLY_SECONDS)
            if not 200 <= code < 300:
                retry_after = connection.headers.get(b"retry-after", b"").decode("latin-1")
                raise StatusError(
                    code, _message(await read_some(connection, limits.ERROR_BYTES)), retry_after
                )
            yield connection
        except LinkError:
            self._pass_over(connection.server, credentials)
            if not connection.relaxed:
                self._drop_unguarded(connection.server)
            raise
        except StatusError as error:
            if error.code == 401:
                self.access.rejected()
            elif error.code >= 500 or error.code == 429:
                self._pass_over(connection.server, credentials)
            raise
        finally:
            del self._busy[connection]
            self._release(connection)

    def drop_watches(self) -> None:
        """Make every watch in progress fail."""
        for connection, is_watch in self._busy.items():
            if is_watch:
                connection.close()

    def close(self) -> None:
        for connection in list(self._idle):
            self._close_idle(connection)

    async def _connect(self, credentials: Credentials) -> Connection:
        servers, errors = credentials.servers, []
        first = servers.index(self._preferred) if self._preferred in servers else 0
        for server in servers[first:] + servers[:first]:
            tls = credentials.tls if server.startswith("https:") else None
            try:
                connection = await Connection.open(server, tls, credentials.server_name)
            except LinkError as error:
                errors.append(error)
            else:
                self._preferred = server
                return connection
        raise min(errors, key=lambda error: (error.refused, str(error)))

    def _pass_over(self, server: str, credentials: Credentials) -> None:
        servers = credentials.servers
        if server == self._preferred and server in servers:
            self._preferred = servers[(servers.index(server) + 1) % len(servers)]
        self.close()

    def _drop_unguarded(self, server: str) -> None:
        """Relaxed connections would take a minute or more to learn what an alert one just has."""
        for connection in self._busy:
            if connection.relaxed and connection.server == server:
                connection.close()

    def _take_idle(self) -> Connection | None:
        if not self._idle:
            return None
        connection, timer = self._idle.popitem()
        timer.cancel()
        return connection

    def _release(self, connection: Connection) -> None:
        if connection.server == self._preferred and connection.recycle():
            loop = asyncio.get_running_loop()
            self._idle[connection] = loop.call_later(_IDLE_SECONDS, self._close_idle, connection)
        else:
            connection.close()

    def _close_idle(self, connection: Connection) -> None:
        self._idle.pop(connection).cancel()
        connection.close()


async def read_some(connection: Connection, most: int) -> bytes:
    """The body, or only its start if it is longer than `most`."""
    data = bytearray()
    async for piece in connection.body(REPLY_SECONDS):
        data += piece
        if len(data) > most:
            break
    return bytes(data[:most])


def _message(body: bytes) -> str:
    try:
        return msgspec.json.decode(body, type=Status).message
    except UNREADABLE:
        return body.decode(errors="replace").strip()
