"""An upstream resolver that does as a test says, and a client."""

import re
import selectors
import socket
import threading
from contextlib import suppress

import dns.flags
import dns.message
import dns.query
import dns.rcode
import dns.rdatatype
import dns.rrset

from tests.quick.dns.cluster import summary

PROBE = re.compile(r"([0-9a-f]{16}\.){2}")
SOA = "ns.test. admin.test. 1 60 60 60 {}"


def family_of(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def query(host, server, name, rtype="A", tcp=False, timeout=10, **options):
    message = dns.message.make_query(name, rtype, **options)
    with host.socket(family_of(server), socket.SOCK_STREAM if tcp else socket.SOCK_DGRAM) as sock:
        sock.settimeout(timeout)
        sock.connect((server, 53))
        sock.setblocking(False)
        send = dns.query.tcp if tcp else dns.query.udp
        return send(message, server, timeout, sock=sock, one_rr_per_rrset=True)


def ask(host, server, name, rtype="A", tcp=False, timeout=10):
    """The reply's summary, or "silence"."""
    try:
        return summary(query(host, server, name, rtype, tcp, timeout))
    except (OSError, EOFError, dns.exception.Timeout):
        return "silence"


class Upstream:
    """Answers from `records`, {(name, type): values}, and truncates as a real server does.

    `behave(query, reply, sender)` may replace the reply by a list of packets, which may be empty.
    """

    def __init__(self, host, address, port=53, records=None, ttl=300):
        self.address = (address, port)
        self.records, self.ttl = dict(records or {}), ttl
        self.behave = None
        self.heard = []  # (query, "udp" or "tcp", sender), without the agent's probes.
        self._selector = selectors.DefaultSelector()
        self._open = True
        for kind in (socket.SOCK_DGRAM, socket.SOCK_STREAM):
            sock = host.socket(family_of(address), kind)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
            sock.bind(self.address)
            if kind == socket.SOCK_STREAM:
                sock.listen(64)
            self._selector.register(sock, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._serve, name="upstream", daemon=True)
        self._thread.start()

    def go_silent(self):
        self.behave = lambda *_: []

    def names_heard(self):
        return [query.question[0].name.to_text(omit_final_dot=True) for query, _, _ in self.heard]

    def close(self):
        self._open = False
        self._thread.join()
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()
        self._selector.close()

    def _serve(self):
        while self._open:
            for key, _ in self._selector.select(0.02):
                with suppress(OSError):
                    self._serve_one(key.fileobj)

    def _serve_one(self, sock):
        if sock.type == socket.SOCK_DGRAM:
            packet, sender = sock.recvfrom(4096)
            for reply in self._replies(packet, "udp", sender):
                sock.sendto(reply, sender)
            return
        connection, sender = sock.accept()
        with connection:
            connection.settimeout(5)
            size = int.from_bytes(connection.recv(2, socket.MSG_WAITALL))
            for reply in self._replies(connection.recv(size), "tcp", sender) if size else ():
                connection.sendall(len(reply).to_bytes(2) + reply)

    def _replies(self, packet, transport, sender):
        query = dns.message.from_wire(packet)
        if not PROBE.match(query.question[0].name.to_text()):
            self.heard.append((query, transport, sender))
        reply = self._reply(query)
        if self.behave and (packets := self.behave(query, reply, sender)) is not None:
            return packets
        limit = 65535 if transport == "tcp" else max(query.payload, 512)
        return [reply.to_wire(max_size=limit, prefer_truncation=True, want_shuffle=False)]

    def _reply(self, query):
        reply = dns.message.make_response(query, recursion_available=True)
        name = query.question[0].name.to_text(omit_final_dot=True).lower()
        rtype = dns.rdatatype.to_text(query.question[0].rdtype)
        while rtype != "CNAME" and (alias := self.records.get((name, "CNAME"))):
            reply.answer.append(dns.rrset.from_text(f"{name}.", self.ttl, "IN", "CNAME", *alias))
            name = alias[0].rstrip(".")
        if found := self.records.get((name, rtype)):
            reply.answer.append(dns.rrset.from_text(f"{name}.", self.ttl, "IN", rtype, *found))
        else:
            reply.authority.append(dns.rrset.from_text(".", self.ttl, "IN", "SOA", SOA.format(self.ttl)))
            if not any(name == known for known, _ in list(self.records)):
                reply.set_rcode(dns.rcode.NXDOMAIN)
        return reply
