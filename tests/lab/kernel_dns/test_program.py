"""The program in the real kernel, on one frame at a time, beside Python's responder over the same view."""

import random
import socket
import struct
import subprocess
import time
from contextlib import ExitStack, closing

import dns.message
import pytest

from edgeproxy.cluster.records import Endpoint, Namespace, Service, ServicePort
from edgeproxy.dns import message as m
from edgeproxy.dns.cache import Resolved
from edgeproxy.dns.decode import read_query
from edgeproxy.dns.encode import Reply
from edgeproxy.dns.message import Answer, Question, Record, address_record
from edgeproxy.dns.site_names import SiteNames
from edgeproxy.kernel_dns import entries, layout, mirror
from edgeproxy.kernel_dns.libbpf import Program
from edgeproxy.kernel_dns.mirror import Mirror
from edgeproxy.kernel_dns.service import OBJECT
from edgeproxy.lab.netns import Netns
from edgeproxy.scope.dns_addresses import KNOWS_KERNEL_DNS
from tests.lab.kernel_dns import frames
from tests.lab.kernel_dns.privilege import needs_root
from tests.quick.dns.cluster import (
    SVC,
    Answering,
    external,
    headless,
    many_addresses,
    node,
    slice_of,
    summary,
)

V4, V6 = ("10.244.1.2", "169.254.96.16"), ("fd44:1::2", "fd96::a")  # A pod, and a DNS address.
LOOPBACK = 1
WEB = Service("default", "web", cluster_ips=("10.96.0.20", "fd96::20"))


def test_the_shipped_object_is_what_its_source_compiles_to(tmp_path):
    subprocess.run([OBJECT.with_name("build.sh"), tmp_path / "built.o"], check=True)
    assert (tmp_path / "built.o").read_bytes() == OBJECT.read_bytes(), "run `make bpf`"


class Both(Answering):
    def __init__(self, *records, lease=600, **settings):
        super().__init__(*records, **settings)
        self.program = Program(OBJECT)
        self.program.map("dns_link").put(layout.FIRST, struct.pack("I", LOOPBACK))
        self.admit(mtu=1500)
        self.mirror = Mirror(self.program, self.view, self.zone, lease)
        self.view.observers.append(self.mirror.service_changed)
        self.store.observers.append(self.mirror.object_changed)
        self.responder.on_flush.append(self.mirror.flush)
        self.catch_up()

    def admit(self, mtu):
        for _, address in (V4, V6):
            key = layout.client_key(LOOPBACK, address)
            self.program.map("clients").put(key, layout.client_value(frames.GATEWAY, mtu))

    def catch_up(self):
        """How many names were written."""
        return len(list(self.mirror.catch_up()))

    def passes(self, packet):
        verdict, after = frames.run(self.program, packet)
        assert verdict == frames.REDIRECTED or (verdict, after) == (frames.PASSED, packet)
        return verdict == frames.PASSED

    def kernel(self, query, ends=V4):
        """Its reply, after a check of every header and checksum. None if the frame went on untouched."""
        packet = frames.frame(*ends, query)
        verdict, after = frames.run(self.program, packet)
        if verdict == frames.PASSED:
            assert after == packet
            return None
        reply = frames.payload_of(after)
        expected = frames.frame(*ends[::-1], reply, (53, 40000), frames.POD + frames.GATEWAY)
        assert (verdict, after) == (frames.REDIRECTED, expected)
        return reply

    def kernel_says(self, name, rtype="A", **options):
        reply = self.kernel(dns.message.make_query(name, rtype, **options).to_wire())
        return reply and summary(dns.message.from_wire(reply))

    def assert_same(self, query, reply):
        """Python's addresses rotate too, so one of its next replies must be the very same."""
        assert any(self.exchange(query) == reply for _ in range(1 + reply[7])), (query, reply)


@pytest.fixture
def both(tmp_path):
    with closing(Netns("program", tmp_path)) as namespace, namespace.entered(), ExitStack() as stack:

        def make(*records, **settings):
            made = Both(*records, **settings)
            stack.callback(made.program.close)
            return made

        yield make


NAMESPACES, SERVICES = ("default", "svc", "n" * 63), ("web", "dns", "com", "default", "s" * 63)
HOSTNAMES = ("", "", "db-0", "db-east-0", "DB-East-1", "db-west-0", "db-east-east-2", "_tcp", "h" * 63)
PREFIXES = (*HOSTNAMES, "db-1", "db-east-2", "10-1-0-1", "fd44--1", "_http._tcp", "x._udp", "x.db-0", "a.b.c")


def random_change(rng, cluster):
    namespace, name = rng.choice(NAMESPACES), rng.choice(SERVICES)
    family = rng.choice((4, 4, 6))
    pool = many_addresses(90) if family == 4 else [f"fd44::{n:x}" for n in range(1, 91)]
    members = [
        Endpoint(
            each, rng.choice(("here", "near", "far")), rng.random() < 0.8, hostname=rng.choice(HOSTNAMES)
        )
        for each in pool[: rng.choice((0, 1, 1, 2, 3, 5, 22, 40, 90))]
    ]
    ips = rng.choice(((), ("10.96.0.7",), ("fd96::7",), ("10.96.0.8", "fd96::8")))
    record = rng.choice(
        (
            Service("", name, cluster_ips=ips, ports=(ServicePort("http", "TCP", 80),)),
            *[headless(name, rng.choice((None, "node", "group", "node,group,cluster")))] * 2,
            external(name, rng.choice((f"web.{SVC}", "10.0.0.1"))),
            *[slice_of(name, *members)] * 4,
            Namespace(namespace),
            node(rng.choice(("here", "near", "far")), rng.choice(("east", "east", "west", ""))),
        )
    )
    if hasattr(record, "namespace"):
        record = type(record)(
            **{f: getattr(record, f) for f in record.__struct_fields__} | {"namespace": namespace}
        )
    (cluster.delete if rng.random() < 0.12 else cluster.put)(record)


def random_query(rng, domain):
    namespace = rng.choice((*NAMESPACES, *NAMESPACES, "gone"))
    service = f"{rng.choice((*SERVICES, 'gone'))}.{namespace}.svc"
    inside = rng.choice(
        (
            *[service] * 4,
            *[f"{rng.choice(PREFIXES)}.{service}"] * 5,
            rng.choice(("", "svc", "pod", "dns", "ns.dns", "x.dns", "dns-version", "x.dns-version", "a.b")),
            rng.choice(("", "1-2-3-4.", "x.1-2-3-4.")) + f"{namespace}.{rng.choice(('svc', 'pod', 'x'))}",
            "x." * rng.randrange(20) + rng.choice(("corp", "@[`{", "\xc1\xe1", "\0")),
        )
    )
    text = f"{inside}.{domain}" if rng.random() < 0.97 else inside
    labels = [each.encode("latin-1") for each in text.split(".") if each]
    name = b"".join(bytes([len(each)]) + each for each in labels)
    if rng.random() < 0.5:
        name = bytes(rng.choice(bytes([each]).upper() + bytes([each])) for each in name)
    qtype = rng.choice((m.A, m.AAAA) * 6 + (m.SRV, m.CNAME, m.SOA, m.NS, m.TXT, 65, 255, m.AXFR, m.IXFR))
    opt, options = b"", rng.choice((b"", b"\0\x0a\0\x08cookie!!"))
    if rng.random() < 0.5:
        size, flags = rng.choice((0, 512, 700, 1232, 4096)), rng.choice((0, m.DO, 0x7FFF))
        opt = b"\0" + struct.pack("!HHIH", m.OPT, size, flags, len(options)) + options
    flags = rng.choice((m.RD, m.RD, 0, m.RD | m.AD, m.CD, rng.getrandbits(11)))
    header = struct.pack("!6H", rng.getrandbits(16), flags, 1, 0, 0, bool(opt))
    return header + name + b"\0" + struct.pack("!HH", qtype, m.IN) + opt


def damaged(rng, query):
    at = rng.choice((rng.randrange(len(query)), rng.randrange(2, 13), len(query) - rng.randint(1, 15)))
    return rng.choice(
        (
            query[:at],
            query + rng.randbytes(rng.choice((1, 11, 600))),
            query[:at] + bytes([query[at] ^ 1 << rng.randrange(8)]) + query[at + 1 :],
            query[:at] + rng.choice((b"\0", b"\xc0", b"\x40", b"\xff")) + query[at + 1 :],
        )
    )


@needs_root
@pytest.mark.parametrize(
    ("domain", "stubs"), [("cluster.local", ()), ("dns", ("corp.dns", "com.default.svc.dns", "svc.svc.dns"))]
)
async def test_the_kernels_reply_is_pythons_for_generated_clusters_and_queries(both, domain, stubs):
    rng, answered = random.Random(domain), {}
    cluster = both(*map(Namespace, NAMESPACES), cluster_domain=domain, stub_domains=dict.fromkeys(stubs, ()))
    for turn in range(60):
        if turn in (30, 45):
            listed = {
                m.name_of(f"{rng.choice(PREFIXES[2:])}.{rng.choice(SERVICES)}.default.svc.{domain}")
                for _ in range(9)
            }
            listed |= {m.name_of(f"{each}.{domain}") for each in ("gone.svc.svc", "web.svc.svc", "corp")}
            cluster.responder.set_site_names(
                SiteNames([[address_record(each, "192.0.2.7", 30) for each in listed]])
            )
        for _ in range(8):
            random_change(rng, cluster)
        cluster.catch_up()
        cluster.responder.packed.clear()  # A denial that Python has kept may have an older serial.
        for _ in range(150):
            sound = random_query(rng, domain)
            for query in (sound, damaged(rng, sound)):
                if reply := cluster.kernel(query, rng.choice((V4, V6))):
                    cluster.assert_same(query, reply)
                    kind = ("sound" if query is sound else "damaged", reply[3] & m.RCODE, min(reply[7], 2))
                    answered[kind] = answered.get(kind, 0) + 1
    # NXDOMAIN, NODATA, one address and several, to both kinds of query.
    assert len(answered) == 8 and min(answered.values()) > 10, answered


@needs_root
def test_what_is_answered_in_the_kernel_and_what_goes_on(both):
    longest = Service("n" * 63, "s" * 63, cluster_ips=("10.96.0.21",))
    pods = [
        Endpoint("10.1.0.1", "near", hostname="db-east-0"),
        Endpoint("10.1.0.2", "here"),
        Endpoint("10.1.0.3", "far"),
    ]
    cluster = both(
        *(WEB, slice_of("web", *pods), headless("db", "group"), slice_of("db", *pods), headless("empty")),
        *(Namespace(longest.namespace), longest, external("alias", f"web.{SVC}")),
        *(Service("default", "plain", cluster_ips=("10.96.0.22",)), slice_of("plain", "10.1.0.4")),
    )
    expected = {
        (f"WeB.{SVC}", "A"): ["10.96.0.20"],
        (f"web.{SVC}", "AAAA"): ["fd96::20"],
        (f"{longest.name}.{longest.namespace}.svc.cluster.local", "A"): ["10.96.0.21"],
        (f"db.{SVC}", "A"): ["10.1.0.1", "10.1.0.2"],
        (f"db-east-0.db.{SVC}", "A"): ["10.1.0.1"],
        (f"db-0.db.{SVC}", "A"): ["10.1.0.1"],
        (f"db-0.web.{SVC}", "A"): ["10.1.0.1"],
        (f"10-1-0-2.db.{SVC}", "A"): ["10.1.0.2"],
        (f"10-1-0-3.db.{SVC}", "A"): "NXDOMAIN",
        (f"db.{SVC}", "AAAA"): "NODATA",
        (f"web.{SVC}", "HTTPS"): "NODATA",
        (SVC, "A"): "NODATA",
        (f"empty.{SVC}", "A"): "NXDOMAIN",
        (f"gone.{SVC}", "SRV"): "NXDOMAIN",
        **{
            (f"a.example.com.{each}", "A"): "NXDOMAIN" for each in (SVC, "svc.cluster.local", "cluster.local")
        },
        (f"web.{SVC}", "SRV"): None,
        (f"_http._tcp.db.{SVC}", "SRV"): None,
        (f"alias.{SVC}", "A"): None,
        (f"10-1-0-4.plain.{SVC}", "A"): None,
        ("1-2-3-4.default.pod.cluster.local", "A"): None,
        ("example.com", "A"): None,
    }
    for edns in (False, 0):
        assert {question: cluster.kernel_says(*question, use_edns=edns) for question in expected} == expected
    held = {
        name for name in ("web", "db", "empty", "alias", "gone") if cluster.mirror.holds(("default", name))
    }
    assert held == {"web", "db", "empty"}


@needs_root
def test_names_of_every_length_are_found_up_to_the_longest(both):
    pods = [Endpoint(f"10.1.0.{size}", "here", hostname="p" * size) for size in range(1, 64)]
    for service in ("db", "d" * 63):
        cluster = both(headless(service), slice_of(service, *pods))
        for pod in pods:
            name = f"{pod.hostname}.{service}.{SVC}"
            assert cluster.kernel_says(name) == ([pod.address] if len(name) + 2 <= 152 else None)
            assert cluster.kernel_says(f"x.{name}") == ("NXDOMAIN" if len(name) + 4 <= 152 else None)
    assert [cluster.kernel_says("x." * count + "cluster.local") for count in (13, 14)] == ["NXDOMAIN", None]


@needs_root
def test_addresses_take_turns_and_a_reply_that_does_not_fit_is_left_to_python(both):
    cluster, name = both(headless("db"), slice_of("db", *many_addresses(50))), f"db.{SVC}"
    query = dns.message.make_query(name, "A", use_edns=0, payload=1232).to_wire()
    firsts = [dns.message.from_wire(cluster.kernel(query)).answer[0][0].address for _ in range(50)]
    assert firsts == many_addresses(50)
    assert cluster.kernel_says(name) is None
    size = len(cluster.kernel(query))
    for mtu, fits in ((size + 28, True), (size + 27, False)):
        cluster.admit(mtu)
        assert bool(cluster.kernel(query)) == fits


@needs_root
@pytest.mark.parametrize("ends", [V4, V6])
def test_frames_that_the_listener_would_not_get_go_on_untouched(both, ends):
    cluster, query = both(WEB), dns.message.make_query(f"web.{SVC}", "A").to_wire()
    sound = frames.frame(*ends, query)
    assert not cluster.passes(sound)
    assert cluster.passes(frames.frame(ends[0], ends[0], query))
    assert cluster.passes(frames.frame(*ends, query, macs=frames.POD + frames.POD))
    for ports in ((40000, 54), (0, 53), (512, 53), (767, 53)):
        assert cluster.passes(frames.frame(*ends, query, ports))
    # No checksum covers the sender's MAC address, or IPv6's class, flow label and hop limit.
    unchecked = {*range(6, 12), *((15, 16, 17, 21) if ends is V6 else ())}
    for at in set(range(len(sound))) - unchecked:
        assert cluster.passes(sound[:at] + bytes([sound[at] ^ 0x10]) + sound[at + 1 :]), at
    check_at = len(sound) - len(query) - 2
    assert cluster.passes(sound[:check_at] + bytes(2) + query) == (ends is V6)  # RFC 8200, section 8.1.
    if ends is V4:
        fragment = bytearray(sound)
        fragment[20], fragment[24:26] = 0x20, bytes(2)
        fragment[24:26] = frames.checksum(fragment[14:34]).to_bytes(2)
        assert cluster.passes(bytes(fragment))


@needs_root
def test_a_change_writes_only_its_own_names(both):
    pods = many_addresses(entries.MAX_ENDPOINTS + 1)
    others = (Service("default", f"s{n}", cluster_ips=(each,)) for n, each in enumerate(pods))
    cluster = both(*others, headless("db"), slice_of("db", *pods[:500]))
    cluster.put(WEB)
    assert cluster.catch_up() == 1
    cluster.put(slice_of("db", *pods[1:501]))
    assert cluster.catch_up() == 3
    assert cluster.kernel_says(f"10-1-0-1.db.{SVC}") == "NXDOMAIN"
    cluster.put(slice_of("db", *pods))
    for _ in cluster.mirror.catch_up():
        assert cluster.kernel_says(f"10-1-0-2.db.{SVC}") in (["10.1.0.2"], None)
    assert cluster.kernel_says(f"10-1-0-2.db.{SVC}") is None


@needs_root
def test_a_full_map_makes_no_false_denial(both):
    cluster = both(WEB, headless("db"), slice_of("db", "10.1.0.1"))
    names, filler = cluster.program.map("names"), 0
    with pytest.raises(OSError, match="too long"):
        while True:
            names.put(b"\xff" + (filler := filler + 1).to_bytes(4), b"")
    cluster.put(
        Service("default", "new", cluster_ips=("10.96.0.30",)), slice_of("db", "10.1.0.1", "10.1.0.2")
    )
    cluster.catch_up()
    asked = [f"{name}.{SVC}" for name in ("web", "new", "10-1-0-2.db", "gone")]
    for _ in range(2):
        assert [cluster.kernel_says(each) for each in asked] == [["10.96.0.20"], None, None, None]
        assert cluster.mirror.failure and not cluster.mirror.holds(("default", "new"))
        list(cluster.mirror.retry())
    for number in (1, 2):
        names.discard(b"\xff" + number.to_bytes(4))
    list(cluster.mirror.retry())
    assert [cluster.kernel_says(each) for each in asked[1:]] == [["10.96.0.30"], ["10.1.0.2"], "NXDOMAIN"]
    assert not cluster.mirror.failure


NAME, TARGET = ("www", "example", "com"), ("edge", "cdn", "example", "net")
SOA = Record(NAME[1:], m.SOA, 300, (("ns", *TARGET), ("admin", *NAME[1:]), bytes(20)))
ALIAS = Record(NAME, m.CNAME, 300, (TARGET,))
OUTSIDE = {
    "one": Answer(records=(address_record(NAME, "192.0.2.1", 300),), flags=m.AD),
    "alias": Answer(
        records=(ALIAS, *(address_record(TARGET, each, 300) for each in many_addresses(3))),
        authority=(Record(TARGET[1:], m.NS, 300, (("ns", *TARGET),)),),
        additional=(address_record(("ns", *TARGET), "192.0.2.53", 300),),
    ),
    "nodata": Answer(records=(ALIAS,), authority=(SOA,)),
    "nxdomain": Answer(m.NXDOMAIN, authority=(SOA,)),
    "bare denial": Answer(m.NXDOMAIN),
}


@needs_root
@pytest.mark.parametrize("ttl", [300, 20])
def test_an_outside_answer_is_pythons_with_its_ttl_counted_down(both, ttl):
    cluster = both()
    for answer in OUTSIDE.values():
        cluster.mirror.flush()
        assert cluster.kernel_says("www.example.com") is None
        began = time.monotonic()
        cluster.mirror.remember(Question(NAME, m.A), Resolved(answer, ttl))
        for options in ({}, {"use_edns": 0}, {"flags": m.RD | m.AD}) * 2:
            query = dns.message.make_query("wWw.Example.com", "A", **options).to_wire()
            reply, expected = cluster.kernel(query), set()
            for left in range(ttl - 1 - int(time.monotonic() - began), ttl):
                packed = Reply(read_query(query[2:]), answer, 512, min(left, 30))
                rotations = packed.rotations(0) or iter([packed.body] * 3)
                expected |= {query[:2] + next(rotations) for _ in range(3)}
            assert reply in expected
        for other in ({"want_dnssec": True}, {"flags": m.CD}, {"rtype": "AAAA"}):
            assert cluster.kernel_says("www.example.com", **other) is None


@needs_root
def test_outside_answers_expire_and_are_bounded(both):
    cluster = both()
    cluster.mirror.remember(Question(NAME, m.A), Resolved(OUTSIDE["one"], 1))
    assert cluster.kernel_says("www.example.com") is None
    for number in range(mirror.MAX_OUTSIDE + 1):
        cluster.mirror.remember(Question((f"n{number}",), m.A), Resolved(OUTSIDE["nxdomain"], 300))
    assert [cluster.kernel_says(name) for name in ("n0", "n1")] == [None, "NXDOMAIN"]


@needs_root
@pytest.mark.parametrize("ends", [V4, V6])
def test_it_stands_back_for_an_agent_that_does_not_know_it_and_for_no_other_server(both, ends):
    cluster, query = both(WEB), dns.message.make_query(f"web.{SVC}", "A").to_wire()

    def answers_beside(address, port, tag=0):
        with socket.socket(socket.AF_INET6 if ends is V6 else socket.AF_INET, socket.SOCK_DGRAM) as listener:
            listener.setsockopt(socket.IPPROTO_IP, 15, 1)  # IP_FREEBIND
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, struct.pack("I", tag))
            listener.bind((address, port))
            return bool(cluster.kernel(query, ends))

    assert answers_beside("", 53)
    for port in (53, 253):
        assert answers_beside(ends[1], port, KNOWS_KERNEL_DNS)
        assert not answers_beside(ends[1], port)
        assert not cluster.kernel(query, ends)  # Not even once that agent has gone.
        cluster.mirror.renew()
    assert cluster.kernel(query, ends)
    cluster.program.map("dns_link").discard(layout.FIRST)
    assert not cluster.kernel(query, ends)


@needs_root
def test_it_stops_when_its_lease_ends(both):
    assert both(WEB, lease=0).kernel_says(f"web.{SVC}") is None
