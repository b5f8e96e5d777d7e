"""Packed replies say what a zone worked out from scratch says, whatever has changed, in bounded memory."""

import functools
import gc
import itertools
import sys

import dns.message
import dns.reversename
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeproxy.cluster.records import Endpoint, Namespace, Service, ServicePort
from edgeproxy.dns import message as m
from edgeproxy.dns.cache import Cache
from edgeproxy.dns.decode import read_query
from edgeproxy.dns.encode import Reply, pack_query
from edgeproxy.dns.packed import PackedReplies
from edgeproxy.dns.reverse import changed_addresses
from edgeproxy.dns.zone import Referral, Zone
from tests.quick.dns.cluster import SVC, Answering, external, headless, many_addresses, node, slice_of

SERVICES, ADDRESSES = ("a", "b"), ("10.244.1.2", "10.244.1.3", "10.244.1.4")
QUESTIONS = [
    *((f"{name}.{SVC}", rtype) for name in SERVICES for rtype in ("A", "AAAA", "SRV", "CNAME")),
    *((f"{label}.{name}.{SVC}", "A") for name in SERVICES for label in ("p-0", "p-east-0", "10-244-1-2")),
    *((f"_http._tcp.{name}.{SVC}", "SRV") for name in SERVICES),
    *((dns.reversename.from_address(each).to_text(), "PTR") for each in (*ADDRESSES, "10.96.0.20")),
    *((f"{labels}.cluster.local", "A") for labels in ("team.svc", "1-2-3-4.team.pod", "x.dns", "x.abc")),
]

service_names, node_names = st.sampled_from(SERVICES), st.sampled_from(("here", "near", "far"))
endpoints = st.builds(
    Endpoint,
    st.sampled_from(ADDRESSES),
    node_names,
    st.sampled_from((True, True, False)),
    hostname=st.sampled_from(("", "p-0", "p-east-0", "p-west-0")),
)
records = st.one_of(
    st.builds(headless, service_names, st.sampled_from((None, "node", "group", "cluster"))),
    st.builds(external, service_names, st.sampled_from([f"a.{SVC}", f"b.{SVC}", f"p-0.b.{SVC}", "x.test"])),
    service_names.map(
        lambda name: Service(
            "default", name, cluster_ips=("10.96.0.20",), ports=(ServicePort("http", "TCP", 80),)
        )
    ),
    st.builds(lambda name, members: slice_of(name, *members), service_names, st.lists(endpoints, max_size=4)),
    st.builds(node, node_names, st.sampled_from(("east", "west", ""))),
    st.builds(Namespace, st.sampled_from(("default", "team")), scope=st.sampled_from((None, "node"))),
)
changes = st.lists(
    st.tuples(st.sampled_from(("put", "put", "put", "delete")), records), min_size=4, max_size=12
)
manners = st.fixed_dictionaries(
    {
        "flags": st.sampled_from((0, m.RD, m.RD | m.CD)),
        "use_edns": st.sampled_from((None, 0)),
        "want_dnssec": st.booleans(),
    }
)


def plain_replies(cluster, packets):
    """With no cache and no index that has seen a change."""
    zone = Zone(cluster.view, "cluster.local")
    for key, scoped in cluster.view.services.items():
        zone.reverse.update(key, *changed_addresses(None, scoped))
    for packet in packets:
        query = read_query(packet[2:])
        found = zone.lookup(query.name, query.type, [])
        answer = found.completed(m.FAILURE) if isinstance(found, Referral) else found
        yield (
            packet[:2] + Reply(query, answer, query.udp_size or 512, 0 if answer is not found else None).body
        )


@functools.lru_cache(20_000)
def meaning(wire):
    reply = dns.message.from_wire(wire, one_rr_per_rrset=True)
    for soa in reply.authority:
        (record,) = soa
        soa.clear()
        soa.add(record.replace(serial=0, mname=record.mname.canonicalize()))
    aliases = [str(rrset) for rrset in reply.answer if rrset.rdtype == m.CNAME]
    assert [str(rrset) for rrset in reply.answer[: len(aliases)]] == aliases
    return (
        reply.id,
        reply.flags,
        reply.ednsflags,
        aliases,
        [sorted(map(str, each)) for each in reply.sections],
    )


@settings(max_examples=150)
@given(changes, st.lists(manners, min_size=2, max_size=2))
def test_the_fast_path_equals_the_plain_path_after_every_change(changes, manners):
    cluster = Answering(headless("b"), slice_of("b", *ADDRESSES))
    packets = [
        dns.message.make_query(spell(name), rtype, id=1, **manner).to_wire()
        for spell, manner in zip((str.lower, str.title), manners, strict=True)
        for name, rtype in QUESTIONS
    ]
    for action, record in changes:
        getattr(cluster, action)(record)
        for packet, plain in zip(packets, plain_replies(cluster, packets), strict=True):
            assert meaning(cluster.exchange(packet)) == meaning(cluster.exchange(packet)) == meaning(plain)
        assert cluster.responder.packed.fixed


def test_a_change_drops_only_the_replies_that_it_spoils():
    names = [f"s{number}" for number in range(50)]
    cluster = Answering(*map(headless, names), *map(slice_of, names, many_addresses(50)))
    for name in (*names, "gone"):
        cluster.ask(f"{name}.{SVC}")
    cluster.put(slice_of("s7", "10.9.9.9"))
    assert len(cluster.responder.packed.fixed) == 50
    assert cluster.ask(f"s7.{SVC}") == ["10.9.9.9"]


def growth_after_warming(step, warm, more):
    """In allocated blocks, between the fullest moments of two stretches."""
    numbers, peaks = itertools.count(), []
    gc.collect()
    for steps in (warm, more):
        peak = 0
        for number in itertools.islice(numbers, steps):
            step(number)
            if number % 256 == 0:
                peak = max(peak, sys.getallocatedblocks())
        peaks.append(peak)
    return peaks[1] - peaks[0]


def test_a_million_distinct_names_leave_memory_flat_and_push_out_no_service():
    cluster = Answering(headless("db"), slice_of("db", "10.244.1.2"))
    cluster.ask(f"db.{SVC}")
    (hit,) = cluster.responder.packed.fixed
    before, _, after = pack_query(m.Question(m.name_of(f"#######.{SVC}"), m.A)).partition(b"#######")
    respond = cluster.responder.respond
    assert growth_after_warming(lambda n: respond(b"%b%07d%b" % (before, n, after)), 50_000, 950_000) < 2000
    assert hit in cluster.responder.packed.fixed


def test_replies_of_all_kinds_share_one_bound():
    cluster = Answering(headless("db"), slice_of("db", *many_addresses(5)))
    cluster.responder.packed = PackedReplies(max_bytes=100_000)
    query = pack_query(m.Question(m.name_of(f"db.{SVC}"), m.A))
    assert growth_after_warming(lambda n: cluster.responder.respond(query + b"%d" % n), 2000, 4000) < 2000


def test_outside_names_leave_memory_flat():
    cache = Cache()

    def store(number):
        question = m.Question((f"n{number}", "test"), m.A)
        found = m.Answer(records=(m.address_record(question.name, "192.0.2.1", 60),))
        cache.put(question, found if number % 2 else m.Answer(m.NXDOMAIN), 0)
        cache.note_failure(question, 0)

    assert growth_after_warming(store, 15_000, 30_000) < 2000
