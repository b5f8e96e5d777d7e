"""A target for each parser of ours. It takes any bytes, and raises only if the parser broke its promise."""

import asyncio
import io
import json
from contextlib import suppress
from ipaddress import ip_address
from itertools import pairwise

import dns.message
import dns.rrset
import msgspec

from edgeproxy.cluster import names
from edgeproxy.cluster.records import PROTOCOLS, Endpoint, EndpointSlice, Namespace, Service, ServicePort
from edgeproxy.cluster.store import Store
from edgeproxy.dns import message as m
from edgeproxy.dns.cache import Cache
from edgeproxy.dns.decode import MalformedError, read_query, read_reply
from edgeproxy.dns.encode import Reply, pack_query
from edgeproxy.dns.fair_share import FairShare
from edgeproxy.dns.resolv_conf import name_servers
from edgeproxy.dns.tcp import TcpConnection
from edgeproxy.hub.plan.objects import FieldError
from edgeproxy.hub.plan.order import parse_order
from edgeproxy.hub.plan.pools import parse_pool
from edgeproxy.scope.policy import Policy, scope_of
from edgeproxy.scope.tiers import ScopeError, format_tiers, parse_tiers
from edgeproxy.site.gateway import link_reports
from edgeproxy.site.gateway.claims import entries_for
from edgeproxy.site.gateway.lan import read_answer
from edgeproxy.site.members import Identity, Member
from edgeproxy.site.peers import messages
from edgeproxy.site.pods import judgement, statement
from edgeproxy.site.pods import messages as pod_messages
from edgeproxy.site.pods.exchange import Exchange, Timings
from edgeproxy.site.probing import packets
from edgeproxy.site.wireguard.paths import messages as path_messages
from edgeproxy.site.wireguard.paths import packets as path_packets
from edgeproxy.site.wireguard.paths.actions import SendProbe, Write, is_outside
from edgeproxy.site.wireguard.paths.table import Table
from edgeproxy.site.wireguard.paths.timings import Timings as PathTimings
from edgeproxy.site.wireguard.tls import frames
from edgeproxy.sources import decode
from edgeproxy.sources.api.errors import BadReplyError
from edgeproxy.sources.api.framing import EventSplitter, ListSplitter
from edgeproxy.sources.manifests import yaml_reader  # noqa: F401 (imported here so that it is instrumented)
from edgeproxy.sources.manifests.documents import read_entries
from edgeproxy.sources.manifests.errors import ManifestError
from tests.quick.dns.cluster import SVC, Answering, external, headless, many_addresses, slice_of
from tests.quick.wireguard.internet import identity

TARGETS = {}  # name: (function, inputs to start from)


def target(*seeds):
    def register(function):
        TARGETS[function.__name__] = (
            function,
            [each.encode() if isinstance(each, str) else each for each in seeds],
        )
        return function

    return register


def text_of(data):
    return data.decode(errors="replace")


def pieces_of(data):
    """The first byte says where the rest is cut."""
    step = data[0] + 1 if data else 1
    return [data[start:end] for start, end in pairwise([*range(1, len(data), step), len(data)])]


CLUSTER = Answering(
    Service(
        "default", "web", cluster_ips=("10.96.0.20", "fd96::20"), ports=(ServicePort("http", "TCP", 80),)
    ),
    headless("db"),
    slice_of("db", Endpoint("10.244.1.2", "here", hostname="db-east-0"), *many_addresses(30)),
    external("alias", f"db.{SVC}"),
    external("shop", "example.com"),
)
QUERIES = [
    dns.message.make_query(name, rtype, use_edns=edns, id=1).to_wire()
    for name, rtype, edns in [
        *((f"{labels}.{SVC}", "A", None) for labels in ("web", "db-0.db", "alias", "shop", "gone")),
        (f"_http._tcp.db.{SVC}", "SRV", 0),
        ("1-2-3-4.default.pod.cluster.local", "A", 0),
        ("cluster.local", "NS", None),
        ("2.1.244.10.in-addr.arpa", "PTR", None),
        (f"0.2.{'0.' * 26}6.9.d.f.ip6.arpa", "PTR", None),
    ]
]


@target(*QUERIES)
def dns_query(data):
    for tcp in (False, False, True):
        if reply := CLUSTER.exchange(data, tcp):
            assert tcp or len(reply) <= m.MAX_UDP_SIZE
            if not reply[2] & m.OPCODE >> 8:  # dnspython has rules of its own for other opcodes.
                assert dns.message.from_wire(reply, question_only=tcp).flags & m.QR


class Transport:
    def __init__(self):
        self.written, self.closing, self.reading = b"", False, True

    def get_extra_info(self, name):
        return ("10.244.1.2", 1)

    def set_write_buffer_limits(self, high):
        pass

    def write(self, data):
        self.written += data

    def is_closing(self):
        return self.closing

    def close(self):
        self.closing = True

    def pause_reading(self):
        self.reading = False

    def resume_reading(self):
        self.reading = True


async def replies_to_stream(pieces):
    CLUSTER.responder.scheduler.costly = float("inf")  # No throttled client may outlast this loop.
    transport, connection = Transport(), TcpConnection(CLUSTER.responder, CLUSTER.stats, FairShare(), 10)
    connection.connection_made(transport)
    for piece in pieces:
        while piece and not transport.closing:
            room = connection.get_buffer(-1)
            size = min(len(room), len(piece))
            assert size, "it reads with no room"
            room[:size], piece = piece[:size], piece[size:]
            connection.buffer_updated(size)
            while not transport.reading and not transport.closing:  # noqa: ASYNC110
                await asyncio.sleep(0)
    connection.eof_received()
    connection.connection_lost(None)
    assert transport.closing
    return transport.written


@target(b"\7" + b"".join(len(each).to_bytes(2) + each for each in QUERIES[:2]))
def dns_stream(data):
    """However the stream is cut, the same replies come back. Only the order of addresses may differ."""
    whole, cut = (asyncio.run(replies_to_stream(each)) for each in ([data[1:]], pieces_of(data)))
    assert sorted(whole) == sorted(cut) or len(whole) == len(cut) > m.PLAIN_UDP_SIZE


def upstream_reply(*records):
    reply = dns.message.make_response(dns.message.make_query("example.com", "A", use_edns=0, id=1))
    reply.answer = [dns.rrset.from_text(owner, 60, "IN", *rest) for owner, *rest in records]
    reply.authority = [dns.rrset.from_text("com.", 60, "IN", "SOA", "a.com. b.com. 1 2 3 4 5")]
    return reply.to_wire(want_shuffle=False)


@target(
    upstream_reply(
        ("example.com.", "CNAME", "a.example.com."), ("a.example.com.", "A", "192.0.2.1", "192.0.2.2")
    ),
    upstream_reply(
        ("example.com.", "SRV", "0 1 2 a.com."), ("example.com.", "NAPTR", '1 2 "a" "b" "" c.com.')
    ),
)
def dns_reply(data):
    """What is read can be cached and packed, and reads the same again, in every rotation."""
    question = m.Question(("example", "com"), m.A)
    try:
        answer = read_reply(data, data[:2], question)
    except MalformedError:
        return
    assert Cache().put(question, answer, 0).ttl > 0
    query = read_query(pack_query(question))
    assert len(Reply(query, answer, 512).body) <= 510
    reply = Reply(query, answer, m.MAX_TCP_SIZE, ttl=5)
    rotations = reply.rotations(1)
    again = read_reply(b"id" + (next(rotations) if rotations else reply.body), b"id", question)
    if not again.flags & m.TC:
        said = [
            {(one.owner, one.type, one.data) for one in each.records + each.authority}
            for each in (answer, again)
        ]
        assert (again.rcode, said[1]) == (answer.rcode, said[0])


@target("nameserver 10.0.0.1\nnameserver fe80::1%eth0 # router\nsearch lan\n")
def resolv_conf(data):
    for address, port in name_servers(data):
        assert (str(ip_address(address)), port) == (address, 53)


@target("node, Group, cluster", "group:shop-1,label:example.com/zone", '["a","b"]', "range-nodegroup")
def scope(data):
    text = text_of(data)
    with suppress(ScopeError):
        tiers = parse_tiers(text)
        assert parse_tiers(format_tiers(tiers)) == tiers
    for key in (names.SCOPE, names.KUBEEDGE_TOPOLOGY, names.OPENYURT_TOPOLOGY, names.SUPEREDGE_TOPOLOGY):
        assert scope_of(Service("a", "b", annotations={key: text}), Namespace("a"), Policy(), True).tiers


def check_records(records):
    """What `cluster/records.py` promises to whoever holds one."""
    for record in records or ():
        addresses = list(getattr(record, "addresses", ()))
        if isinstance(record, Service):
            addresses += record.cluster_ips + record.external_ips + record.load_balancer_ips
        elif isinstance(record, EndpointSlice):
            addresses += [each.address for each in record.endpoints]
            assert all(ip_address(each).version == record.family for each in addresses)
        assert all(str(ip_address(each)) == each and "%" not in each for each in addresses)
        assert all(
            0 < each.port < 65536 and each.protocol in PROTOCOLS for each in getattr(record, "ports", ())
        )


PORT = {"name": "a", "protocol": "UDP", "port": 53, "nodePort": 30053}
OBJECTS = [
    json.dumps({"apiVersion": "v1", "kind": kind, "metadata": {"name": "a", "labels": {"a": "b"}}, **rest})
    for kind, rest in {
        "Service": {
            "spec": {"clusterIPs": ["10.96.0.2", "fd96::2"], "externalIPs": ["1.2.3.4"], "ports": [PORT]}
        },
        "EndpointSlice": {"addressType": "IPv6", "ports": [PORT], "endpoints": [{"addresses": ["fd44::2"]}]},
        "Endpoints": {"subsets": [{"addresses": [{"ip": "10.244.1.2"}], "ports": [PORT]}]},
        "Node": {
            "spec": {"podCIDRs": ["10.244.1.0/24"]},
            "status": {"addresses": [{"type": "InternalIP", "address": "192.168.1.2"}]},
        },
    }.items()
]
LIST = f'{{"kind":"List","metadata":{{"resourceVersion":"7"}},"items":[{",".join(OBJECTS)}]}}'
YAML = "kind: Service\nmetadata: &m {name: a}\nspec:\n  <<: *m\n  ports:\n  - port: !!int 0x50\n---\n- null\n"


@target(*OBJECTS)
def api_object(data):
    for resource in (decode.NAMESPACES, decode.NODES, decode.SERVICES, decode.SLICES, decode.ENDPOINTS):
        item = resource.decode(data)
        assert item.records is not None or item.fault
        check_records(item.records)


@target(f"\x20{LIST}", '\x09{"type":"ADDED","object":{"a":1}}\n{"type":"ERROR","object":null}\n')
def api_stream(data):
    """However a list is cut, its items are those of the whole."""
    with suppress(BadReplyError):
        events = EventSplitter()
        assert all(isinstance(event.type, str) for piece in pieces_of(data) for event in events.feed(piece))
    with suppress(BadReplyError):
        splitter = ListSplitter()
        items = [bytes(item) for piece in pieces_of(data) for item in splitter.feed(piece)]
        items += map(bytes, splitter.finish()[0])
        if data.count(b'"items"') == 1:
            whole = msgspec.json.decode(data[1:], type=dict[str, msgspec.Raw]).get("items", b"null")
            assert items == list(map(bytes, msgspec.json.decode(whole, type=list[msgspec.Raw] | None) or ()))


@target(LIST, "\n".join(OBJECTS), YAML, YAML.encode("utf-16"))
def manifest(data):
    for only_json in (False, True):
        with suppress(ManifestError):
            for entry in read_entries(io.BytesIO(data), only_json):
                check_records(entry.item.records)


MEMBERS = {number: Member(Identity(f"n{number}", number), f"192.168.1.{number}") for number in (1, 2, 3)}


@target(
    messages.Message(messages.Kind.ASK, *MEMBERS.values()).encode(),
    packets.segment(("fd00::1", 1), ("fd00::2", 2), 0, 1, packets.SYN | packets.ACK),
    b"\x45" + bytes(19) + b"\3\1" + bytes(6) + b"\x45" + bytes(19) + packets.echo(4, 0, 1),
    b"\1\3" + bytes(46) + packets.echo(6, 0, 1),
    b"\0\1\x08\0\6\4\0\2" + bytes(24),
)
def site_packet(data):
    if message := messages.decode(data, messages.Sender(MEMBERS[1].address, 1, 255), MEMBERS[2], MEMBERS):
        assert message.encode() == data
    for family in (4, 6):
        for read in (packets.read_segment, packets.read_icmp):
            if answer := read(family, data, "192.168.1.1", 0):
                ip_address(answer.address)
        if claim := read_answer(family, data):
            assert ip_address(claim[0]).version == family
    if report := link_reports.unpack(b"\x3f\x00" + data):
        assert {len(mac) for mac in report[0].macs} <= {6}


LISTED = Store("a")
LISTED.put(EndpointSlice("ns", "db", endpoints=(Endpoint("10.244.1.2", "b", pod="db"),)))
SAID = statement.pack({("ns", "db"): ("10.244.1.3", "fd44::3"), ("ns", "gone"): ()})


@target(
    pod_messages.Ask(*[statement.tag_of(each) for each in "nbavk"], 1).encode(),
    pod_messages.Tell(bytes(8), b"version1", 0, 1, SAID).encode(),
)
def member_pods(data):
    """Whatever a member says, an endpoint stays in that member's network."""
    exchange = Exchange("a", lambda size: b"r" * size, Timings())
    exchange.follow(["b"], 0)
    if ask := pod_messages.read_ask(data):
        assert ask.encode() == data
        assert all(pod_messages.read_tell(each.encode()) for each in exchange.answer("b", ask, True, 0))
    if tell := pod_messages.read_tell(data):
        assert tell.encode() == data
        pods = statement.unpack(exchange.hear("b", tell, 0) or b"")
        for address in judgement.corrections(LISTED, "b", pods, routed=True).values():
            assert not address or address.startswith("10.244.1.")


@target("shop=192.168.1.50, factory=fd00::50", "192.168.1.8/29, fd00::1-fd00::9", "a=1, b + c=2")
def annotation(data):
    text = text_of(data)
    entries_for(text, "shop")
    with suppress(FieldError):
        assert all(each.first <= each.last for each in parse_pool(text).ranges)
    with suppress(FieldError):
        assert sorted(name for rank in parse_order(text, ("a", "b", "c")) for name in rank) == ["a", "b", "c"]


def messages_in(pieces):
    """None for a stream that is refused."""
    splitter, found = frames.Splitter(), []
    with suppress(frames.FrameError):
        for piece in pieces:
            found += splitter.feed(piece)
            assert len(splitter.held) < 2 + frames.MAX_MESSAGE
        assert b"".join(map(frames.pack, found)) + splitter.held == b"".join(pieces)
        assert all(32 <= len(each) <= frames.MAX_MESSAGE and 1 <= each[0] <= 4 for each in found)
        return found


FRAMES = b"".join(
    frames.pack(bytes([kind]).ljust(size, b"\0")) for kind, size in ((1, 148), (2, 92), (3, 64), (4, 32))
)


@target(b"\5" + FRAMES)
def tls_frames(data):
    """However the stream is cut, the same messages come out, and nothing but WireGuard's."""
    assert messages_in(pieces_of(data)) == messages_in([data[1:]])


FAR = {name: identity(name) for name in ("cloud", "a", "b")}
NONCE = bytes(range(path_messages.NONCE_BYTES))
PING = path_messages.Probe(path_messages.Kind.PING, FAR["b"].number, NONCE).pack()
PATH_MESSAGES = [
    path_messages.Offer(NONCE, False),
    path_messages.Located(FAR["b"].number, bytes([192, 0, 2, 1]), 4795),
    path_messages.Call(FAR["a"].number, True),
    path_messages.Locate(FAR["a"].number),
    path_messages.Introduce("b", FAR["b"].number, FAR["b"].public_key, True),
    path_messages.Absent(FAR["b"].number, True),
    path_messages.Hello(),
]


@target(path_packets.datagram(9, 4795, PING), b"\x45" + bytes(19) + path_packets.echo(64))
def wireguard_packets(data):
    """Anyone can send a probe, and any peer an echo."""
    for datagram in (data, path_packets.after_ipv4_header(data)):
        if found := path_packets.read_datagram(datagram, 4795):
            assert found[0].pack() == datagram[8:]
    assert not (path_packets.is_answer(data) and path_packets.answer_to(data))
    assert len(path_packets.answer_to(data) or b"") <= len(data)


@target(b"||".join([*map(path_messages.pack, PATH_MESSAGES), PING]), *map(path_messages.pack, PATH_MESSAGES))
def wireguard_messages(data):
    """Whatever a peer or a rendezvous says, a node does little, adds no entry and aims nothing at itself."""
    for own in ("a", "cloud"):
        table = Table(FAR[own], [("cloud", 4795)], {}, {}, lambda _: (), lambda _: NONCE, PathTimings())
        peers = {name: each for name, each in FAR.items() if name != own}
        table.resolved(0, ["192.0.2.9"], 0)
        table.follow(peers, {}, (), 0)
        table.tick(0)
        table.answered(FAR["cloud"].number, 28, 0)
        table.take()
        for piece in data.split(b"||")[:16]:
            if probe := path_messages.read_probe(piece):
                table.probed(probe, ("192.0.2.2", 9), 0)
            for sender in peers.values() if (message := path_messages.read(piece)) else ():
                table.caller_in(sender.number, message)
                table.receive(sender.number, message, 0)
            table.tick(0)
            actions = table.take()
            assert len(actions) < 32 and table.paths.keys() == peers.keys()
            assert all(is_outside(each.to) for each in actions if isinstance(each, SendProbe))
            ends = (each.endpoint[0] for each in actions if isinstance(each, Write) and each.endpoint)
            assert not any(each.startswith(("127.", "248.")) for each in ends)
