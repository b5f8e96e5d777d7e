import asyncio
import socket

import pytest

from edgeproxy.runtime import http


@pytest.fixture
async def exchange():
    async def echo_path(path):
        return http.Response(200, path.encode(), headers={"X-Weight": "2"})

    async def send(*pieces):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        for piece in pieces:
            writer.write(piece)
            await asyncio.sleep(0)
        try:
            return await reader.read()
        except ConnectionResetError:
            return b""
        finally:
            writer.close()

    listener = socket.create_server(("127.0.0.1", 0))
    serving = asyncio.create_task(http.serve(listener, echo_path))
    yield send
    serving.cancel()
    await asyncio.gather(serving, return_exceptions=True)


@pytest.mark.parametrize(
    ("request_", "status", "body"),
    [
        (b"GET /livez?verbose HTTP/1.1\r\nHost: node\r\n\r\n", b"200 OK", b"/livez"),
        (b"GET /livez HTTP/1.1\r\n\r\n", b"200 OK", b"/livez"),
        (b"OPTIONS / HTTP/1.0\r\n\r\n", b"200 OK", b"/"),  # HAProxy's default check.
        (b"HEAD /livez HTTP/1.1\r\nHost: node\r\n\r\n", b"200 OK", b""),
        (b"hello\r\n\r\n", b"400 Bad Request", b"bad request\n"),
        (b"\r\n\r\n", b"400 Bad Request", b"bad request\n"),
        (b"GET /\xff HTTP/1.1\r\n\r\n", b"400 Bad Request", b"bad request\n"),
    ],
)
async def test_a_request_gets_the_same_reply_whole_or_byte_by_byte(exchange, request_, status, body):
    reply = await exchange(request_)
    head, _, rest = reply.partition(b"\r\n\r\n")
    assert (head.splitlines()[0], rest) == (b"HTTP/1.1 " + status, body)
    assert await exchange(*(bytes([each]) for each in request_)) == reply


async def test_the_handlers_headers_are_sent(exchange):
    assert {b"X-Weight: 2", b"Content-Length: 2"} < set(
        (await exchange(b"GET /a HTTP/1.0\r\n\r\n")).splitlines()
    )


async def test_a_request_past_the_bound_is_dropped(exchange):
    assert await exchange(b"GET /" + b"a" * http.MAX_REQUEST_BYTES + b" HTTP/1.0\r\n\r\n") == b""
