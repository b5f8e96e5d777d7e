"""Requests to whichever API server answers."""

import asyncio
import random
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlencode

import msgspec

from edgeproxy import __version__
from edgeproxy.sources import limits
from edgeproxy.sources.api.access import Access, Credentials
from edgeproxy.sources.api.connection import Connection
from edgeproxy.sources.api.errors import LinkError, StatusError
from edgeproxy.sources.api.framing import ListMeta
from edgeproxy.sources.api.query import JSON, PRODUCT
from edgeproxy.sources.decode import UNREADABLE
from edgeproxy.sources.pacing import now
from edgeproxy.sources.timings import Timings

_IDLE_SECONDS = 2  # Long enough for a list's next page, or its watch, to take the connection.


class Status(msgspec.Struct):
    code: int = 500
    message: str = ""
    metadata: ListMeta | None = None


class Client:
    """It also decides when the link is dead: when none of its connections has heard anything for too long.

    One connection's silence proves nothing on a thin link, where another's data may fill the queue.
    """

    def __init__(self, access: Access, timings: Timings) -> None:
        self.access, self.timings = access, timings
        self.default_query: Callable[[], Mapping[str, str]] = dict  # Asked anew for each request.
        self.thin_link = asyncio.Lock()  # Lists that have found the link slow take turns, page by page.
        self._preferred = ""  # The server to try first.
        self._busy: dict[Connection, bool] = {}  # Whether it carries a watch.
        self._idle: dict[Connection, asyncio.TimerHandle] = {}
        self._link_check: asyncio.TimerHandle | None = None
        self._connect_seconds = 0.0  # What the last connection took to open.
        self._patient_connect: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def request(
        self,
        path: str,
        query: Mapping[str, str],
        accept: str = JSON,
        post: bytes = b"",
        product: str = PRODUCT,
        method: str = "",
    ) -> AsyncIterator[Connection]:
        """Gives the connection, from which to read a successful reply. Raises SourceError."""
        credentials = await self.access.credentials()
        headers = {"User-Agent": f"{product}/{__version__}", "Accept": accept, "Accept-Encoding": "gzip"}
        if credentials.authorization:
            headers["Authorization"] = credentials.authorization
        query = {**self.default_query(), **query}
        target = f"{path}?{urlencode(query)}" if query else path
        reused = self._take_idle()
        connection = reused or await self._connect(credentials)
        self._busy[connection] = "watch" in query
        self._link_check = self._link_check or self._check_link_in(self.timings.dead_link)
        try:
            if not reused and credentials.tls and connection.server.startswith("https:"):
                await connection.start_tls(credentials.tls, credentials.server_name, self.timings.reply)
            code = await connection.request(
                method or ("POST" if post else "GET"), target, headers, post, self.timings.reply
            )
            if not 200 <= code < 300:
                status = _status(await self.read_some(connection, limits.ERROR_BYTES))
                retry_after = connection.headers.get(b"retry-after", b"").decode("latin-1")
                next_page = status.metadata and status.metadata.next_page
                raise StatusError(code, status.message, retry_after, next_page or "")
            yield connection
        except LinkError as error:
            self._pass_over(connection.server, credentials)
            if not connection.relaxed and (error.silent or self._busy[connection]):
                self._drop_relaxed(connection.server)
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

    async def read_some(self, connection: Connection, most: int) -> bytes:
        """The body, or only its start if it is longer than `most`."""
        data = bytearray()
        async for piece in connection.body(self.timings.reply):
            data += piece
            if len(data) > most:
                break
        return bytes(data[:most])

    def close(self) -> None:
        self._close_all_idle()
        if self._patient_connect:
            self._patient_connect.cancel()

    async def _connect(self, credentials: Credentials) -> Connection:
        servers, errors = credentials.servers, []
        first = servers.index(self._preferred) if self._preferred in servers else 0
        for server in servers[first:] + servers[:first]:
            try:
                connection = await self._open(server, self.timings.connect + 2 * self._connect_seconds)
            except LinkError as error:
                errors.append(error)
            else:
                self._preferred = server
                return connection
        is_timing = self._patient_connect and not self._patient_connect.done()
        if any(error.silent for error in errors) and not is_timing:
            self._patient_connect = asyncio.create_task(self._time_a_connect(servers), name="time a connect")
        raise min(errors, key=lambda error: (error.refused, str(error)))

    async def _open(self, server: str, patience: float) -> Connection:
        began = now()
        connection = await Connection.open(server, min(patience, self.timings.reply))
        self._connect_seconds = now() - began
        return connection

    async def _time_a_connect(self, servers: tuple[str, ...]) -> None:
        """The link may only be slow. If so, this teaches later tries how long to wait."""
        with suppress(LinkError):
            (await self._open(random.choice(servers), self.timings.reply)).close()

    def _check_link_in(self, seconds: float) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(max(seconds, 0.1), self._check_link)

    def _check_link(self) -> None:
        longest = 0.0
        for server in {each.server for each in self._busy if not each.relaxed}:
            connections = [each for each in self._busy if each.server == server]
            if (silence := min(each.silence() for each in connections)) < self.timings.dead_link:
                longest = max(longest, silence)
                continue
            for each in connections:
                each.close(TimeoutError())
        self._link_check = self._check_link_in(self.timings.dead_link - longest) if self._busy else None

    def _pass_over(self, server: str, credentials: Credentials) -> None:
        servers = credentials.servers
        if server == self._preferred and server in servers:
            self._preferred = servers[(servers.index(server) + 1) % len(servers)]
        self._close_all_idle()

    def _drop_relaxed(self, server: str) -> None:
        """Another connection to this server has failed. Relaxed ones would take minutes to notice."""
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

    def _close_all_idle(self) -> None:
        for connection in list(self._idle):
            self._close_idle(connection)

    def _close_idle(self, connection: Connection) -> None:
        self._idle.pop(connection).cancel()
        connection.close()


def _status(body: bytes) -> Status:
    try:
        return msgspec.json.decode(body, type=Status)
    except UNREADABLE:
        return Status(message=body.decode(errors="replace").strip())
