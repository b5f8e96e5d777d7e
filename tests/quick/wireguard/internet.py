"""Tables of paths on simulated time, over a model of WireGuard, NATs and links with delay and loss.

The model has what the choice of path depends on: roaming, allowed addresses, one handshake in 5 s, handshakes
that spoil each other when they cross, and timestamps. The lab tests run the same cases on the real thing.
"""

import hashlib
import heapq
import itertools
import random
from base64 import b64encode
from collections import Counter
from dataclasses import dataclass, field
from functools import cache

from edgeproxy.site.wireguard import identity as addresses
from edgeproxy.site.wireguard.identity import Identity, numbers_for
from edgeproxy.site.wireguard.paths import messages
from edgeproxy.site.wireguard.paths.actions import (
    NEVER,
    NODE_PORT,
    Echo,
    Reading,
    Release,
    Remove,
    Say,
    SendProbe,
    UseTls,
    Write,
)
from edgeproxy.site.wireguard.paths.sizes import FULL_SIZE, LARGE
from edgeproxy.site.wireguard.paths.table import Table
from edgeproxy.site.wireguard.paths.timings import Timings

NAT_SECONDS = 30

number_at, via_address = cache(addresses.number_at), cache(addresses.via_address)


@cache
def identity(name):
    return Identity(name, numbers_for(name)[0], b64encode(hashlib.sha256(name.encode()).digest()).decode())


@dataclass
class Entry:
    endpoint: tuple | None = None
    allowed: tuple = ()
    sessions: list = field(default_factory=list)  # The latest last.
    unconfirmed: int | None = None
    initiation: int | None = None
    handshake_sent_at: float = -NEVER
    handshake_at: float = -NEVER
    unanswered_since: float = NEVER
    timestamp: float = -NEVER
    received: int = 0
    is_initiator: bool = False
    staged: list = field(default_factory=list)


class Internet:
    def __init__(self, rendezvous="cloud", seed=0, delay=0.02, loss=0.0, timings=None):
        self.timings = timings or Timings()
        self.now, self.delay, self.loss, self.random = 0.0, delay, loss, random.Random(seed)
        self.serials, self._events, self.nodes, self.at = itertools.count(1), [], {}, {}
        self.rendezvous = rendezvous.split()
        for name in self.rendezvous:
            self.node(name, "public")

    def node(self, name, nat="cone", wants="", lan=None):
        """`nat` is "public", "cone" or "random". Nodes with the same `lan` are a group."""
        node = self.nodes[name] = Node(self, name, nat, wants.split(), lan)
        for each in self.nodes.values():
            each.stale = True
            each.wake()
        return node

    def after(self, seconds, work, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self.serials), work, arguments))

    def run(self, seconds):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, work, arguments = heapq.heappop(self._events)
            work(*arguments)
        self.now = end

    def carry(self, sender, to, packet, size, hops=64):
        if receiver := next((n for n in self.nodes.values() if n.lan and n.lan_address == to[0]), None):
            if sender.lan == receiver.lan and not (sender.lan_cut or receiver.lan_cut):
                self.after(0.001, receiver.arrive, (sender.lan_address, NODE_PORT), packet)
            return
        if not sender.passes_udp(size):
            return
        source, receiver = sender.translate(to), self.at.get(to[0])
        is_cut = receiver and (receiver.name in sender.cut_from or sender.name in receiver.cut_from)
        if receiver and hops > 4 and not is_cut and self.random.random() >= self.loss:
            self.after(self.delay, receiver.enter_nat, source, to, packet, size)


class Node:
    def __init__(self, net, name, nat, wants, lan):
        self.net, self.name, self.nat, self.wants, self.lan = net, name, nat, wants, lan
        self.own, self.lan_address = identity(name), f"10.0.{len(net.nodes)}.1"
        self.end = self.own.end
        self.udp_blocked = self.offline = self.lan_cut = self.agent_stopped = False
        self.cut_from, self.mtu, self.clock = set(), 1500, 0
        self.callers, self.entries, self.tls, self.sent = {}, {}, {}, Counter()
        self.pongs, self._noted = [], {}
        self.address, self._wakes_at = None, NEVER
        self.change_address()
        self.restart()

    def change_address(self):
        self.net.at.pop(self.address, None)
        self.address, self._flows = "198.18.{}.{}".format(*divmod(next(self.net.serials) % 65536, 256)), {}
        self.net.at[self.address] = self

    def restart(self, keep_device=False, keep_endpoints=False):
        earlier = self._read() if keep_device or keep_endpoints else {}
        if not keep_device:
            self.entries, earlier = {}, {key: Reading(each.endpoint) for key, each in earlier.items()}
        places = [(name, NODE_PORT) for name in self.net.rendezvous]
        self.table = Table(
            self.own, places, earlier, {}, lambda _: (), self.net.random.randbytes, self.net.timings
        )
        self.tls, self.stale, self._inbox = {}, True, []
        self.wake()

    def path_to(self, other):
        return self.table.paths[other.name].status(self.net.now)

    def link_to(self, name):
        return self.table.paths[name].report(name)

    def ping(self, other, size=100):
        """Traffic. The time of each answer goes into `pongs`."""
        self._send_traffic(other.end, "ping", size)

    def keep_pinging(self, other, seconds, every=0.1, size=100):
        """Return the longest time without an answer."""
        self.pongs = [self.net.now]
        for _ in range(round(seconds / every)):
            self.ping(other, size)
            self.net.run(every)
        return max(late - early for early, late in itertools.pairwise([*self.pongs, self.net.now]))

    # The agent, as in mesh.py.

    def wake(self, at=0):
        if (at := max(at, self.net.now + 0.001)) < self._wakes_at:
            self._wakes_at = at
            self.net.after(at - self.net.now, self._step, at)

    def _tell(self, *event):
        if not self.agent_stopped:
            self._inbox.append(event)
            self.wake()

    def _step(self, at):
        if at != self._wakes_at:
            return
        table, now, self._wakes_at, events, self._inbox = self.table, at + 1e-9, NEVER, self._inbox, []
        if self.agent_stopped:
            return
        if now >= table.next_reading(any(kind == "receive" for kind, *_ in events)):
            assert table.observe(self._read(), now)
        for kind, *rest in events:
            if kind == "receive" and (caller := table.caller_in(*rest)):
                self.callers[caller.node], self.stale = caller, True
        if self.stale:
            self._follow(now)
        for kind, *rest in events:
            getattr(table, kind)(*rest, now)
        table.tick(now)
        actions = table.take()
        for action in sorted(actions, key=lambda each: not isinstance(each, Write | Remove | UseTls)):
            self._act(action)
        self.wake(min(table.due, table.next_reading()))

    def _follow(self, now):
        nodes, self.stale = self.net.nodes, False
        lan = {name: each.lan_address for name, each in nodes.items() if self.lan and each.lan == self.lan}
        names = nodes if self.name in self.net.rendezvous else [*self.net.rendezvous, *self.wants, *lan]
        peers = {name: identity(name) for name in [*names, *self.callers] if name != self.name}
        for index, name in enumerate(self.net.rendezvous):
            self.table.resolved(index, [nodes[name].address], now)
        self.table.follow(peers, lan, self.callers, now)

    def _act(self, action):
        self.sent[type(getattr(action, "message", action)).__name__] += 1
        match action:
            case Remove(key):
                self.entries.pop(key, None)
            case Write(key, endpoint, allowed, _, afresh):
                entry = self.entries[key] = (not afresh and self.entries.get(key)) or Entry()
                entry.endpoint, entry.allowed = endpoint or entry.endpoint, allowed or entry.allowed
            case UseTls(index, address):
                self.tls[identity(self.net.rendezvous[index]).public_key] = address and next(self.net.serials)
            case Release(name):
                del self.callers[name]
                self.stale = True
            case Echo(to, size):
                self._send(self.end, to, ("echo", size), max(size, 28))
            case Say(to, message):
                self._send(self.end, to, ("message", messages.pack(message)), 64)
            case SendProbe(to, payload, hops):
                self.net.carry(self, to, ("probe", payload), 64, hops)

    def _read(self):
        now = self.net.now
        return {key: Reading(e.endpoint, now - e.handshake_at, e.received) for key, e in self.entries.items()}

    def _note(self, address, size):
        if self._noted.get(note := (number_at(address), size >= LARGE), 0) <= self.net.now:
            self._noted[note] = self.net.now + self.net.timings.echo
            self._tell("traffic", *note)

    def _send_traffic(self, to, kind, size):
        self._note(to, size)
        self._send(self.end, to, (kind, size), min(size, self.table.mtus.get(to, FULL_SIZE)))

    # WireGuard.

    def _owner(self, address):
        for prefix in (f"{address}/32", f"{address[:3]}.0.0.0/8"):
            for key, entry in self.entries.items():
                if prefix in entry.allowed:
                    return key
        return None

    def _send(self, source, to, content, size):
        if not (key := self._owner(to)):
            return
        entry, now = self.entries[key], self.net.now
        age = now - entry.handshake_at
        if entry.sessions and age < 180:
            entry.unanswered_since = min(entry.unanswered_since, now)
            self._transmit(key, ("data", entry.sessions[-1], source, to, content), -(-size // 16) * 16 + 60)
        else:
            entry.staged = [*entry.staged[-127:], (source, to, content, size)]
        if age > (120 if entry.is_initiator else 180) or now > entry.unanswered_since + 15:
            self._initiate(key, entry, 18)

    def _initiate(self, key, entry, retries):
        if self.entries.get(key) is entry and self.net.now >= entry.handshake_sent_at + 5:
            entry.initiation = serial = next(self.net.serials)
            entry.handshake_sent_at = now = self.net.now
            self._transmit(key, ("initiation", serial, now + self.clock), 176)
            again = lambda: retries and entry.handshake_at < now and self._initiate(key, entry, retries - 1)  # noqa: E731
            self.net.after(5 + self.net.random.random() / 3, again)

    def _transmit(self, key, message, size):
        endpoint, packet = self.entries[key].endpoint, ("wireguard", self.own.public_key, key, message, size)
        if not endpoint:
            return
        if (octet := int(endpoint[0].partition(".")[0])) >= 249:
            self._send(via_address(self.own.number, octet - 249), endpoint[0], packet, size)
        elif octet == 127:
            other = next(each for each in self.net.nodes.values() if each.own.public_key == key)
            client, connection = (other, endpoint[1]) if endpoint[1] else (self, self.tls.get(key))
            server_key = (self if client is other else other).own.public_key
            is_cut = (
                self.offline or other.offline or other.name in self.cut_from or self.name in other.cut_from
            )

            def deliver():
                if connection and client.tls.get(server_key) == connection and not is_cut:
                    other.arrive(("127.0.0.1", connection if client is self else 0), packet)

            self.net.after(self.net.delay, deliver)
        else:
            self.net.carry(self, endpoint, packet, size)

    def arrive(self, source, packet):
        if packet[0] == "probe":
            if self.table.searching and (probe := messages.read_probe(packet[1])):
                self._tell("probed", probe, source)
            return
        _, key, receiver, (kind, session, *rest), _ = packet
        if receiver != self.own.public_key or not (entry := self.entries.get(key)):
            return
        if kind == "initiation" and rest[0] > entry.timestamp:
            entry.timestamp, entry.initiation, entry.unconfirmed = rest[0], None, session
            entry.endpoint, entry.handshake_sent_at = source, self.net.now
            self._transmit(key, ("response", session), 120)
        elif kind == "response" and session == entry.initiation:
            entry.endpoint, entry.initiation, entry.is_initiator = source, None, True
            self._establish(entry, session)
            self._transmit(key, ("data", session, None, None, None), 60)
        elif kind == "data" and session in (*entry.sessions, entry.unconfirmed):
            entry.endpoint, entry.unanswered_since, entry.received = source, NEVER, entry.received + 1
            if session == entry.unconfirmed:
                entry.unconfirmed, entry.is_initiator = None, False
                self._establish(entry, session)
            if rest[0] and self._owner(rest[0]) == key:
                self._take_in(*rest)

    def _establish(self, entry, session):
        entry.sessions, entry.handshake_at = [*entry.sessions[-1:], session], self.net.now
        staged, entry.staged, entry.unanswered_since = entry.staged, [], NEVER
        for each in staged:
            self._send(*each)

    def _take_in(self, source, to, content):
        kind, value, *_ = content
        if number_at(to) != self.own.number:
            self._send(source, to, content, content[-1])
        elif kind == "wireguard":
            self.arrive((source, NODE_PORT), content)
        elif kind == "message":
            self._tell("receive", number_at(source), messages.read(value))
        elif kind == "echo":
            self._send(to, source, ("answer", value), min(value, self.table.mtus.get(source, FULL_SIZE)))
        elif kind == "answer":
            self._tell("answered", number_at(source), value)
        elif kind == "ping":
            self._send_traffic(source, "pong", value)
        else:
            self._note(source, value)
            self.pongs.append(self.net.now)

    # The site's router.

    def passes_udp(self, size):
        return not (self.udp_blocked or self.offline) and size <= self.mtu

    def translate(self, to):
        port, until = self._flows.get(to, (0, 0))
        if until < self.net.now:
            port = self.net.random.randrange(5000, 65536) if self.nat == "random" else NODE_PORT
        self._flows[to] = port, self.net.now + NAT_SECONDS
        return self.address, port

    def enter_nat(self, source, to, packet, size):
        port, until = self._flows.get(source, (0, 0))
        is_expected = self.nat == "public" or (port == to[1] and until >= self.net.now)
        if is_expected and to[0] == self.address and self.passes_udp(size):
            self._flows[source] = to[1], self.net.now + NAT_SECONDS
            self.arrive(source, packet)
