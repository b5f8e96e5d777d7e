"""An HTTP server for health checks and scrapes. It takes one request on each connection."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple, TypeAlias, cast

import h11

MAX_CONNECTIONS = 64  # For each port. Past it, the oldest is closed, so idle clients cannot starve a probe.
MAX_REQUEST_BYTES = 8192
TIMEOUT_SECONDS = 10


class Response(NamedTuple):
    status: int
    body: bytes
    content_type: str = "application/json"
    headers: Mapping[str, str] = {}


Handler: TypeAlias = Callable[[str], Awaitable[Response]]  # Takes the path, without its query.


async def serve(listener: socket.socket, handler: Handler) -> None:
    """Answer for ever. On cancellation it closes the listener, and finishes the requests that it has."""
    open_writers: list[asyncio.StreamWriter] = []

    async def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        open_writers.append(writer)
        if len(open_writers) > MAX_CONNECTIONS:
            open_writers.pop(0).transport.abort()
        try:
            with suppress(OSError, EOFError, asyncio.LimitOverrunError):
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    writer.write(await _respond(await reader.readuntil(b"\r\n\r\n"), handler))
                    await writer.drain()
        finally:
            with suppress(ValueError):
                open_writers.remove(writer)
            writer.close()

    server = await asyncio.start_server(connected, sock=listener, limit=MAX_REQUEST_BYTES)
    try:
        await asyncio.Future()
    finally:
        server.close()


async def _respond(head: bytes, handler: Handler) -> bytes:
    connection, method = h11.Connection(h11.SERVER), b"GET"
    # HTTP/1.0 needs no Host header, and some load balancers' checks send none.
    connection.receive_data(head.replace(b" HTTP/1.1\r\n", b" HTTP/1.0\r\n", 1))
    try:
        request = cast(h11.Request, connection.next_event())
    except h11.RemoteProtocolError as error:
        response = Response(error.error_status_hint, b"bad request\n", "text/plain")
    else:
        method, response = request.method, await handler(request.target.decode().partition("?")[0])
    headers = {
        "Content-Type": response.content_type,
        "Content-Length": str(len(response.body)),
        "X-Content-Type-Options": "nosniff",
        "Connection": "close",
        **response.headers,
    }
    status = HTTPStatus(response.status)
    reply = h11.Response(status_code=status, reason=status.phrase, headers=list(headers.items()))
    return connection.send(reply) + (b"" if method == b"HEAD" else response.body)
