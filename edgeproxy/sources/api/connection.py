"""One HTTP/1.1 connection. h11 does the protocol: importing aiohttp would cost 14 MiB and 0.2 s."""

import asyncio
import os
import socket
import ssl
import struct
import zlib
from collections.abc import AsyncIterator
from contextlib import suppress
from urllib.parse import urlsplit

import h11

from edgeproxy.sources.api.errors import BadReplyError, LinkError

_PIECE = 64 << 10  # Decoding this much takes about a millisecond.
_GZIP = 16 + zlib.MAX_WBITS
_CERTIFICATE_DATES = (9, 10)  # OpenSSL's CERT_NOT_YET_VALID and CERT_HAS_EXPIRED.

# Keepalive probes make a quiet link speak, and the Client judges by the answers. The kernel's own verdict
# comes much later: on a thin link an answer may queue for long behind another connection's data.
_PROBE_SECONDS = 10
_RELAXED_PROBE_SECONDS = 150  # Only to keep a NAT's entry alive.
_UNANSWERED_SECONDS = 60
_TCP_INFO = struct.Struct("52x II 8x I")  # tcpi_last_data_recv and tcpi_last_ack_recv in ms, tcpi_rtt in µs.


class Connection:
    def __init__(self, server: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.server = server
        self.relaxed = False
        self.headers: dict[bytes, bytes] = {}  # Of the last reply, with names in lower case.
        self._reader, self._writer = reader, writer
        self._socket = writer.get_extra_info("socket")
        self._http = h11.Connection(h11.CLIENT)
        self._cause: Exception | None = None
        self._set(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._set(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        self.set_relaxed(False)

    @classmethod
    async def open(cls, server: str, patience: float) -> "Connection":
        """Only TCP. An https server needs `start_tls` next."""
        url = urlsplit(server)
        try:
            async with asyncio.timeout(patience):
                port = url.port or (443 if url.scheme == "https" else 80)
                return cls(server, *await asyncio.open_connection(url.hostname, port))
        except (OSError, ValueError) as error:
            raise _link_error(error) from None

    async def start_tls(self, tls: ssl.SSLContext, server_name: str, patience: float) -> None:
        try:
            async with asyncio.timeout(patience):
                await self._writer.start_tls(
                    tls, server_hostname=server_name or urlsplit(self.server).hostname
                )
        except (OSError, ValueError, RuntimeError) as error:
            raise _link_error(self._cause or error) from None

    @property
    def zipped(self) -> bool:
        return self.headers.get(b"content-encoding") == b"gzip"

    def set_relaxed(self, relaxed: bool) -> None:
        """A relaxed connection leaves it to another to notice a dead link, and saves the probes' bytes."""
        self.relaxed = relaxed
        idle = _RELAXED_PROBE_SECONDS if relaxed else _PROBE_SECONDS
        self._set(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, idle)
        self._set(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, (idle + _UNANSWERED_SECONDS) * 1000)

    def silence(self) -> float:
        """The seconds since any packet came, less two round trips."""
        try:
            info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        except (OSError, AttributeError):  # It has closed, which the next read will tell.
            return 0
        data, ack, round_trip = map(int, _TCP_INFO.unpack(info))
        return min(data, ack) / 1e3 - 2 * round_trip / 1e6

    async def request(
        self, method: str, target: str, headers: dict[str, str], body: bytes, patience: float
    ) -> int:
        """Return the reply's status. `patience` is the longest silence, in seconds."""
        url = urlsplit(self.server)
        fields = [("Host", url.netloc.rpartition("@")[2]), *headers.items()]
        if body:
            kind = "merge-patch+json" if method == "PATCH" else "json"
            fields += [("Content-Type", f"application/{kind}"), ("Content-Length", str(len(body)))]
        try:
            events = (h11.Request(method=method, target=url.path + target, headers=fields), h11.Data(body))
            self._writer.write(
                b"".join(self._http.send(each) or b"" for each in (*events, h11.EndOfMessage()))
            )
        except (h11.LocalProtocolError, UnicodeError):
            raise LinkError(
                "the server's URL or the token holds characters that HTTP does not allow"
            ) from None
        except RuntimeError:  # uvloop's word for a transport that has closed.
            raise _link_error(ConnectionResetError()) from None
        while not isinstance(reply := await self._next(patience), h11.Response):
            pass
        self.headers = dict(reply.headers)
        return reply.status_code

    async def body(self, patience: float) -> AsyncIterator[bytes]:
        """The reply's body, unzipped, in small pieces."""
        inflater = zlib.decompressobj(_GZIP) if self.zipped else None
        while isinstance(event := await self._next(patience), h11.Data):
            if inflater is None:
                yield event.data
                continue
            data: bytes = event.data
            try:
                while piece := inflater.decompress(data, _PIECE):
                    data = inflater.unconsumed_tail
                    yield piece
            except zlib.error as error:
                raise BadReplyError(f"a reply cannot be unzipped: {error}") from None
            if inflater.unused_data:
                raise BadReplyError("a zipped reply goes on past its end")

    def recycle(self) -> bool:
        """Make ready for another request, if the last reply was read to its end."""
        if self._http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            return False
        self._http.start_next_cycle()
        self.set_relaxed(False)
        return True

    def close(self, cause: Exception | None = None) -> None:
        """A request in progress fails, with that cause."""
        self._cause = cause
        self._writer.transport.abort()  # A polite TLS shutdown would wait on a dead link.

    async def _next(self, patience: float) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                async with asyncio.timeout(patience):
                    self._http.receive_data(await self._reader.read(_PIECE))
        except (OSError, h11.RemoteProtocolError) as error:
            raise _link_error(self._cause or error) from None
        return event

    def _set(self, level: int, option: int, value: int) -> None:
        with suppress(OSError, AttributeError):  # It has closed, which the next read will tell.
            self._socket.setsockopt(level, option, value)


def _link_error(error: Exception) -> LinkError:
    if isinstance(error, ssl.SSLCertVerificationError):
        advice = "this node's clock" if error.verify_code in _CERTIFICATE_DATES else "the CA and the address"
        cause = f"its certificate is refused ({error.verify_message}); check {advice}"
    elif isinstance(error, ssl.SSLError):
        cause = f"TLS fails ({error.reason})"
    elif isinstance(error, TimeoutError):
        cause = "no answer"
    elif isinstance(error, socket.gaierror):
        cause = "its name does not resolve"
    elif isinstance(error, OSError) and error.errno:
        cause = os.strerror(error.errno).lower()
    else:
        cause = str(error) if isinstance(error, ValueError) else "the connection ended before the reply did"
    refused, silent = isinstance(error, ConnectionRefusedError), isinstance(error, TimeoutError)
    return LinkError(f"cannot reach the API server: {cause}", refused, silent)
