"""Just enough HTTP/1 for health checks and scrapes: one GET a connection."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple, TypeAlias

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


async def _respond(request: bytes, handler: Handler) -> bytes:
    words = request.partition(b"\r\n")[0].decode("latin-1").split()
    if len(words) != 3:
        response = Response(400, b"bad request\n", "text/plain")
    else:
        response = await handler(words[1].partition("?")[0])
    headers = {
        "Content-Type": response.content_type,
        "Content-Length": len(response.body),
        "X-Content-Type-Options": "nosniff",
        "Connection": "close",
        **response.headers,
    }
    head = f"HTTP/1.1 {response.status} {HTTPStatus(response.status).phrase}\r\n"
    head += "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{head}\r\n".encode() + (b"" if words[:1] == ["HEAD"] else response.body)
