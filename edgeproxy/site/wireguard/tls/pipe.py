"""Carries messages both ways between one TLS connection and one UDP socket that is connected to WireGuard.

It holds at most one batch that TCP has not taken, and part of one frame. While TCP is full it reads no
datagrams, so the kernel drops the excess, as a full link would. It uses the sockets directly, because the
loop's own TLS transport takes 256 KiB for each connection.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from edgeproxy.runtime.readers import keep_reading
from edgeproxy.site.wireguard.tls import frames

_RECORD_BYTES = 16384  # TLS's largest, so that a read leaves nothing in OpenSSL that the loop cannot see.
_BATCH_BYTES = _RECORD_BYTES - frames.MAX_MESSAGE - 2
_RECORDS_A_TURN = 4  # Well under a millisecond, so that DNS stays prompt.
_UNSENT_BYTES = 32768  # More in the kernel would only delay every flow on a thin uplink.
_SEGMENT_BYTES = 1220  # It fits a link of 1,280 bytes, so no narrow uplink needs ICMP.
_PACED_MESSAGES, _PACED_SECONDS = 8, 0.1


def tune(stream: socket.socket, dead_seconds: float) -> None:
    """Before it connects or listens. Accepted sockets inherit these."""
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_MAXSEG, _SEGMENT_BYTES),
        (socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES),
        (socket.TCP_USER_TIMEOUT, int(dead_seconds * 1000)),
    ):
        stream.setsockopt(socket.IPPROTO_TCP, option, value)


def loopback_to(wireguard_port: int, address: str = "127.0.0.1") -> socket.socket:
    """It is connected, so it takes datagrams from WireGuard alone."""
    datagrams = socket.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    try:
        datagrams.bind((address, 0))
        datagrams.connect(("127.0.0.1", wireguard_port))
    except OSError:
        datagrams.close()
        raise
    return datagrams


class Pipe:
    """It closes `stream`, and leaves `datagrams` to its owner. `on_end` is not called after `close`.

    With `on_answer`, the far end is a stranger until WireGuard first answers it, and is read only slowly.
    """

    def __init__(
        self,
        stream: ssl.SSLSocket,
        datagrams: socket.socket,
        on_end: Callable[[Exception], None],
        on_open: Callable[[], None] | None = None,
        on_answer: Callable[[], None] | None = None,
    ) -> None:
        self._stream, self._datagrams, self._loop = stream, datagrams, asyncio.get_running_loop()
        self._on_end, self._on_open, self._on_answer = on_end, on_open, on_answer
        self._splitter, self._unsent = frames.Splitter(), b""
        self._paced, self._closed = on_answer is not None, False
        self._pause: asyncio.TimerHandle | None = None
        self.received = 0  # Messages from the far end.
        self._loop.add_writer(stream.fileno(), self._guarded, self._shake_hands)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            if self._pause:
                self._pause.cancel()
            self._loop.remove_reader(self._datagrams.fileno())
            self._ignore_stream()
            self._stream.close()

    def _guarded(self, step: Callable[[], None]) -> None:
        try:
            step()
        except (OSError, EOFError, frames.FrameError) as error:
            self.close()
            self._on_end(error)

    def _ignore_stream(self) -> None:
        self._loop.remove_reader(self._stream.fileno())
        self._loop.remove_writer(self._stream.fileno())

    def _shake_hands(self) -> None:
        self._ignore_stream()
        try:
            self._stream.do_handshake()
        except ssl.SSLWantReadError:
            self._loop.add_reader(self._stream.fileno(), self._guarded, self._shake_hands)
        except ssl.SSLWantWriteError:
            self._loop.add_writer(self._stream.fileno(), self._guarded, self._shake_hands)
        else:
            self._watch_stream()
            self._watch_datagrams()
            if self._on_open:
                self._on_open()

    def _watch_stream(self) -> None:
        if self._pause:
            self._pause.cancel()
            self._pause = None
        self._loop.add_reader(self._stream.fileno(), self._guarded, self._read_stream)

    def _watch_datagrams(self) -> None:
        keep_reading(self._datagrams.fileno(), partial(self._guarded, self._read_datagrams))

    def _read_stream(self) -> None:
        with suppress(ssl.SSLWantReadError, ssl.SSLWantWriteError):
            for _ in range(_RECORDS_A_TURN):
                if not (piece := self._stream.recv(_RECORD_BYTES)):
                    raise EOFError("the connection was closed")
                messages = self._splitter.feed(piece)
                self.received += len(messages)
                self._deliver(messages[:_PACED_MESSAGES] if self._paced else messages)
                if self._paced:
                    break
        if self._paced:
            self._loop.remove_reader(self._stream.fileno())
            self._pause = self._loop.call_later(_PACED_SECONDS, self._watch_stream)

    def _deliver(self, messages: list[bytes]) -> None:
        with suppress(OSError):  # WireGuard is restarting, or is behind. These are lost, as on UDP.
            for message in messages:
                self._datagrams.send(message)

    def _read_datagrams(self) -> None:
        messages, size = [], 0
        with suppress(OSError):  # There are no more, or this reports that an earlier one was refused.
            while size < _BATCH_BYTES:
                datagram = self._datagrams.recv(frames.MAX_MESSAGE + 1)
                size += len(datagram) + 2
                if frames.is_message(datagram):
                    messages.append(datagram)
        self._unsent = b"".join(map(frames.pack, messages))
        if not self._flush():
            self._loop.remove_reader(self._datagrams.fileno())
            self._loop.add_writer(self._stream.fileno(), self._guarded, self._write_rest)
        if self._on_answer and any(map(frames.is_answer, messages)):
            if self._paced:
                self._paced = False
                self._watch_stream()
            self._on_answer()

    def _write_rest(self) -> None:
        if self._flush():
            self._loop.remove_writer(self._stream.fileno())
            self._watch_datagrams()

    def _flush(self) -> bool:
        with suppress(ssl.SSLWantReadError, ssl.SSLWantWriteError):
            while self._unsent:
                self._unsent = self._unsent[self._stream.send(self._unsent) :]
        return not self._unsent
