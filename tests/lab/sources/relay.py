"""An HTTP relay to the real API server, which fails as it is told to."""

import http.client
import json
import re
import select
import socket
import threading
from collections import Counter
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from edgeproxy.runtime.config import SourceConfig


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    upstream = None

    def do_GET(self):
        relay, url = self.server.relay, urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.collection = url.path
        self.plural = url.path.rpartition("/")[2]
        self.is_watch = "watch" in self.query
        self.is_list = not self.is_watch and self.query.get("limit") != "1"
        self.ended = threading.Event()
        if relay.page_items and self.is_list:
            self.path = re.sub(r"limit=\d+", f"limit={relay.page_items}", self.path)
        verb = "watch" if self.is_watch else "list" if self.is_list else "sample"
        is_for_services = self.query.get("labelSelector", "").startswith("kubernetes.io/service-name")
        relay.requests.append((self.plural, f"{verb} for some Services" if is_for_services else verb))
        relay.open.add(self)
        try:
            relay.rule(self)
        except (OSError, http.client.HTTPException):
            self.hang_up()
        finally:
            relay.open.discard(self)

    do_POST = do_PATCH = do_GET  # noqa: N815

    def log_message(self, *_):
        pass

    def start(self, status=200, headers=()):
        self.send_response(status)
        for name, value in (*dict(headers).items(), ("Transfer-Encoding", "chunked")):
            self.send_header(name, value)
        self.end_headers()

    def send(self, data):
        """Empty data ends the reply."""
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def send_event(self, kind, content):
        self.send(json.dumps({"type": kind, "object": content}, sort_keys=True).encode() + b"\n")

    def reply(self, content, status=200, headers=()):
        self.start(status, headers)
        self.send(content if isinstance(content, bytes) else json.dumps(content, sort_keys=True).encode())
        self.send(b"")

    def fail(self, status, headers=(), message="as the test asks"):
        self.reply({"kind": "Status", "code": status, "message": message}, status, headers)

    def wait_for_hang_up(self, seconds):
        """A watching client sends nothing more, so its socket is readable only once it has closed."""
        poller = select.poll()
        poller.register(self.connection, select.POLLIN)
        poller.poll(seconds * 1000)

    def forward(self, cut_after=None):
        relay = self.server.relay
        with closing(relay.api.connect()) as upstream:
            self.upstream = upstream.sock
            upstream.request(self.command, self.path, self.body or None, dict(self.headers))
            reply = upstream.getresponse()
            kept = ("audit-id", "content-encoding", "content-type", "retry-after")
            self.start(reply.status, {k: v for k, v in reply.getheaders() if k.lower() in kept})
            while data := reply.read1(cut_after or 1 << 16):
                relay.received[self.plural] += len(data)
                if self not in relay.muted:
                    self.send(data)
                if cut_after:
                    self.hang_up()
                    return
            if self in relay.muted:
                self.ended.wait()
            self.send(b"")

    def fetch(self):
        """What the API server says to this request."""
        with closing(self.server.relay.api.connect()) as upstream:
            return self.server.relay.api.request("GET", self.path, over=upstream)

    def hang_up(self):
        self.close_connection = True
        self.ended.set()
        for each in filter(None, (self.connection, self.upstream)):
            with suppress(OSError):
                socket.socket.shutdown(each, socket.SHUT_RDWR)


class Relay:
    """`rule` is called with each Request. `requests` has each one's (plural, "list" | "watch" | "sample")."""

    def __init__(self, api, netns=None, port=0, tls=None):
        self.api, self.rule = api, self.serve
        self.requests, self.open, self.muted = [], set(), set()
        self.page_items = 0  # If set, no page of a list has more.
        self.received = Counter()  # Bytes of replies, by plural.
        with (netns or api.netns).entered():
            self._server = _Server(("127.0.0.1", port), Request)
        self._server.relay = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        self.source = SourceConfig(api_servers=(self.url,), token_file=api.token_file)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def serve(self, request):
        request.forward()

    def cut(self, rule=Request.hang_up):
        """End what is open, and treat what comes next by `rule`."""
        self.rule = rule
        for request in list(self.open):
            request.hang_up()

    def mute(self):
        """What is open stays open, and says no more."""
        self.muted |= self.open

    def mend(self):
        self.rule = self.serve

    def count(self, plural, verb):
        return self.requests.count((plural, verb))

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        self.cut()


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, request, client_address):
        """The agent resets connections that it is done with."""
