"""Servers that say who they are and who called, and the clients that ask them."""

import errno
import selectors
import socket
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from edgeproxy.lab.netns import Netns
from edgeproxy.lab.pace import scaled_for_reply

REFUSED, SILENT, UNREACHABLE = "refused", "silent", "unreachable"


class Reply(NamedTuple):
    server: str  # Its name, or REFUSED, SILENT or UNREACHABLE.
    client: str = ""  # The source address that the server saw.


class Server:
    """Answers each TCP line or UDP datagram with `name client`, and an HTTP GET with its name."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.seen: Counter[str] = Counter()  # Accepted connections as "tcp", datagrams as "udp".
        self.sockets: set[socket.socket] = set()


class Servers:
    """One thread that runs every Server of a lab."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._lock = threading.Lock()
        self._open = True
        self._thread = threading.Thread(target=self._serve, name="lab-servers", daemon=True)
        self._thread.start()

    def start(self, host: Netns, name: str, port: int) -> Server:
        server = Server(name)
        for kind, handler in ((socket.SOCK_STREAM, self._accept), (socket.SOCK_DGRAM, self._datagram)):
            listener = host.socket(socket.AF_INET6, kind)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(("::", port))
            if kind == socket.SOCK_STREAM:
                listener.listen(1024)
            else:
                listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
            with self._lock:
                self._watch(server, listener, handler)
        return server

    def stop(self, server: Server) -> None:
        with self._lock:
            for each in list(server.sockets):
                self._drop(server, each)

    def close(self) -> None:
        self._open = False
        self._thread.join()
        for key in list(self._selector.get_map().values()):
            self._drop(*key.data[1:])
        self._selector.close()

    def _watch(
        self, server: Server, sock: socket.socket, handler: Callable[[Server, socket.socket], None]
    ) -> None:
        sock.setblocking(False)
        server.sockets.add(sock)
        self._selector.register(sock, selectors.EVENT_READ, (handler, server, sock))

    def _drop(self, server: Server, sock: socket.socket) -> None:
        server.sockets.discard(sock)
        self._selector.unregister(sock)
        sock.close()

    def _serve(self) -> None:
        while self._open:
            for key, _ in self._selector.select(0.05):
                handler, server, sock = key.data
                with self._lock, suppress(OSError):
                    handler(server, sock)

    def _accept(self, server: Server, listener: socket.socket) -> None:
        self._watch(server, listener.accept()[0], self._stream)
        server.seen["tcp"] += 1

    def _stream(self, server: Server, connection: socket.socket) -> None:
        with suppress(ConnectionError):
            data = connection.recv(1 << 16)
            if data.startswith(b"GET "):
                connection.send(f"HTTP/1.0 200 OK\r\n\r\n{server.name}\n".encode())
            elif data:
                connection.send(_answer(server, connection.getpeername()[0]) * data.count(b"\n"))
                return
        self._drop(server, connection)

    def _datagram(self, server: Server, listener: socket.socket) -> None:
        _, asked_at, _, client = listener.recvmsg(1 << 16, 64)
        server.seen["udp"] += 1
        # A node has several addresses, and must answer from the one that was asked.
        source = [(level, kind, data[:16] + bytes(4)) for level, kind, data in asked_at]
        listener.sendmsg([_answer(server, client[0])], source, 0, client)


def _answer(server: Server, client: str) -> bytes:
    return f"{server.name} {client.removeprefix('::ffff:')}\n".encode()


class Flow:
    """One TCP connection, or one UDP socket with a fixed source port."""

    def __init__(self, host: Netns, address: str, port: int, protocol: str = "tcp", source: str = "") -> None:
        kind = socket.SOCK_STREAM if protocol.lower() == "tcp" else socket.SOCK_DGRAM
        self.socket = host.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
        if source:
            self.socket.bind((source, 0))
        self._unconnected: tuple[str, int] | None = (address, port)

    def ask(self, timeout: float = 1.0, size: int = 1) -> Reply:
        self.socket.settimeout(scaled_for_reply(timeout))
        try:
            if self._unconnected:
                self.socket.connect(self._unconnected)
                self._unconnected = None
            self.socket.sendall(b"?" * (size - 1) + b"\n")
            words = self.socket.recv(4096).decode().split()
        except TimeoutError:
            return Reply(SILENT)
        except OSError as error:
            # A sender on the refusing node itself learns of it as EPERM.
            refused = error.errno in (errno.ECONNREFUSED, errno.ECONNRESET, errno.EPERM, errno.EPIPE)
            return Reply(REFUSED if refused else UNREACHABLE)
        return Reply(*words[:2]) if words else Reply(REFUSED)

    def __enter__(self) -> "Flow":
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()


def ask(host: Netns, address: str, port: int, protocol: str = "tcp", timeout: float = 1.0) -> Reply:
    with Flow(host, address, port, protocol) as flow:
        return flow.ask(timeout)


def who_answers(
    host: Netns, address: str, port: int, protocol: str = "tcp", tries: int = 40, timeout: float = 1.0
) -> set[str]:
    """The names behind an address, over fresh flows. It stops at the first failure, which it includes."""
    names: set[str] = set()
    while tries and not names & {REFUSED, SILENT, UNREACHABLE}:
        names.add(ask(host, address, port, protocol, timeout).server)
        tries -= 1
    return names
