"""Flags, EDNS, sizes, order, and packets that are not queries."""

import struct

import dns.edns
import dns.flags
import dns.message
import dns.rrset
import pytest

from edgeproxy.cluster.records import Endpoint, Service
from edgeproxy.dns import message as m
from edgeproxy.dns.decode import MalformedError, read_query, read_reply
from edgeproxy.dns.encode import Reply
from edgeproxy.dns.resolv_conf import name_servers
from tests.quick.dns.cluster import SVC, Answering, external, headless, many_addresses, slice_of, values

QUESTION = b"\3web\7default\3svc\7cluster\5local\0\0\1\0\1"
OPT = b"\0\0\x29\x04\xd0\0\0\0\0\0\0"


def header(flags=m.RD, questions=1, additional=0):
    return struct.pack("!6H", 7, flags, questions, 0, 0, additional)


@pytest.fixture(scope="module")
def cluster():
    pods = list(enumerate(many_addresses(400)))
    return Answering(
        Service("default", "web", cluster_ips=("10.96.0.20",)),
        *(headless(name) for name in ("few", "many", "huge", "dual")),
        slice_of("few", *many_addresses(3)),
        slice_of("many", *many_addresses(100)),
        slice_of("huge", *many_addresses(5000)),
        slice_of("dual", *(Endpoint(address, "here", hostname=f"p{n}") for n, address in pods)),
        slice_of("dual", *(Endpoint(f"fd44::{n + 1:x}", "here", hostname=f"p{n}") for n, _ in pods)),
        external("alias", f"few.{SVC}"),
    )


@pytest.mark.parametrize("name", ["wEb", "gOnE", "FEW"])
def test_each_asker_gets_its_own_case_back(cluster, name):
    for asked in (f"{name.lower()}.{SVC}.", f"{name}.{SVC.upper()}.", f"{name.upper()}.{SVC}."):
        reply = cluster.reply(asked)
        assert {str(rrset.name) for rrset in reply.question + reply.answer} == {asked}


@pytest.mark.parametrize("name", ["web", "gone"])
@pytest.mark.parametrize(("asked", "expected"), [("RD", "RD"), ("", ""), ("RD AD CD TC", "RD CD")])
def test_flags(cluster, name, asked, expected):
    reply = cluster.reply(f"{name}.{SVC}", flags=dns.flags.from_text(asked))
    assert reply.flags & ~m.RCODE == dns.flags.from_text(f"QR AA RA {expected}")


@pytest.mark.parametrize("name", ["web", "gone"])
def test_edns_is_answered_in_kind_with_no_options(cluster, name):
    name = f"{name}.{SVC}"
    assert cluster.reply(name).edns == -1
    cookie = dns.edns.GenericOption(dns.edns.COOKIE, b"12345678")
    for do in (False, True):
        reply = cluster.reply(name, use_edns=0, payload=4096, want_dnssec=do, options=[cookie])
        assert (reply.edns, reply.payload, reply.options, bool(reply.ednsflags & m.DO)) == (0, 1232, (), do)
    refusal = cluster.reply(name, use_edns=1)
    assert (refusal.rcode(), refusal.edns, len(refusal.question)) == (m.BADVERS, 0, 1)


@pytest.mark.parametrize(("payload", "kept"), [(None, 28), (100, 28), (1232, 73), (65535, 73)])
def test_truncation_keeps_whole_records(cluster, payload, kept):
    for _ in range(2):
        reply = cluster.reply(f"many.{SVC}", payload=payload)
        assert reply.flags & m.TC
        assert len(set(values(reply.answer))) == len(reply.answer) == kept + (payload is None)


def test_tcp_holds_64_kib(cluster):
    assert not cluster.reply(f"many.{SVC}", tcp=True).flags & m.TC
    reply = cluster.reply(f"huge.{SVC}", tcp=True)
    assert reply.flags & m.TC
    assert len(reply.answer) == (65535 - 12 - len(f"huge.{SVC}") - 6) // 16


def test_names_past_the_reach_of_pointers_stay_whole(cluster):
    reply = cluster.reply(f"_HTTP._tcp.Dual.{SVC}", "SRV", tcp=True)
    assert len(reply.wire) > 2 * 16384
    assert [str(rrset[0].target) for rrset in reply.answer] == [f"p{n}.dual.{SVC}." for n in range(400)]
    owners = [str(rrset.name).lower() for rrset in reply.additional]
    assert owners == [f"p{n // 2}.dual.{SVC}." for n in range(800)]


def test_glue_that_does_not_fit_is_dropped_without_tc():
    reply = Answering(headless("db"), slice_of("db", *many_addresses(7))).reply(f"db.{SVC}", "SRV")
    assert (len(reply.answer), reply.additional, reply.flags & m.TC) == (7, [], 0)


@pytest.mark.parametrize(("name", "count", "aliases"), [("few", 3, 0), ("alias", 3, 1), ("many", 100, 0)])
def test_every_address_takes_its_turn_at_the_front(cluster, name, count, aliases):
    answers = [values(cluster.reply(f"{name}.{SVC}").answer) for _ in range(count)]
    assert {answer[aliases] for answer in answers} == set(many_addresses(count))
    assert all(answer[:aliases] == [f"few.{SVC}."] * aliases for answer in answers)


def test_tcp_answers_rotate_too(cluster):
    firsts = {values(cluster.reply(f"few.{SVC}", tcp=True).answer)[0] for _ in range(100)}
    assert firsts == set(many_addresses(3))


@pytest.mark.parametrize(
    ("packet", "rcode"),
    [
        (b"", None),
        (header()[:11], None),
        (header(m.QR) + QUESTION, None),
        (header(), m.FORMERR),
        (header(questions=0), m.FORMERR),
        (header(questions=2) + QUESTION * 2, m.FORMERR),
        (header() + QUESTION[:-1], m.FORMERR),
        (header() + b"\xc0\x0c\0\1\0\1", m.FORMERR),
        (header() + b"\x40" + b"x" * 64 + b"\0\0\1\0\1", m.FORMERR),
        (header() + b"\1x" * 128 + b"\0\0\1\0\1", m.FORMERR),
        (header() + b"\1x" * 120 + b"\7cluster\5local\0\0\1\0\1", m.NXDOMAIN),
        (header(additional=1) + QUESTION, m.FORMERR),
        (header(additional=1) + QUESTION + OPT[:-1] + b"\1", m.FORMERR),
        (header(additional=2) + QUESTION + OPT * 2, m.FORMERR),
        (header(additional=1) + QUESTION + b"\1x" + OPT, m.FORMERR),
        (header(5 << 11) + QUESTION, m.NOTIMP),
        (header(2 << 11, questions=0), m.NOTIMP),
        (header() + QUESTION[:-1] + b"\3", m.REFUSED),
        (header() + QUESTION + b"trailing", m.NOERROR),
    ],
)
def test_bad_packets(cluster, packet, rcode):
    reply = cluster.exchange(packet)
    assert (reply[3] & m.RCODE if reply else None) == rcode
    assert not reply or (reply[:2], reply[2] & 0xF8) == (b"\0\7", packet[2] & 0x78 | 0x80)


UPSTREAM_RECORDS = [
    ("CNAME", "Edge.cdn.example."),
    ("MX", "10 mail.example.com."),
    ("SOA", "ns.example.com. admin.example.com. 1 2 3 4 5"),
    ("SRV", "0 5 443 host.example.com."),
    ("NAPTR", '1 2 "s" "SIP+D2U" "" _sip._udp.example.com.'),
    ("PTR", r"\255\.odd.example.com."),
    ("TXT", '"one" "two"'),
    ("HTTPS", "1 . alpn=h2"),
    ("TYPE65280", r"\# 2 c00c"),
    ("NULL", r"\# 0"),
]


@pytest.mark.parametrize(("rtype", "value"), UPSTREAM_RECORDS)
def test_an_upstreams_records_pass_through_unchanged(rtype, value):
    asked = dns.message.make_query("example.com", rtype, use_edns=0)
    sent = dns.message.make_response(asked)
    sent.answer.append(dns.rrset.from_text("example.com.", 60, "IN", rtype, value))
    sent.additional.append(dns.rrset.from_text("ns.example.com.", 60, "IN", "A", "192.0.2.1"))
    wire, query = sent.to_wire(), read_query(asked.to_wire()[2:])
    answer = read_reply(wire, wire[:2], m.Question(query.name, query.type))
    relayed = dns.message.from_wire(wire[:2] + Reply(query, answer, 512).body)
    assert (values(relayed.answer), relayed.additional) == (values(sent.answer), sent.additional)


@pytest.mark.parametrize(
    "record",
    [
        b"\xc0\x2f\0\1\0\1\0\0\0\0\0\4abcd",  # The owner points at itself,
        b"\1x\xc0\x2f\0\1\0\1\0\0\0\0\0\4abcd",  # or at its own start,
        b"\xc0\2\0\1\0\1\0\0\0\0\0\4abcd",  # or into the header.
        b"\xc0\x0c\0\1\0\1\0\0\0\0\0\3abc",
        b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4abc",
        b"\xc0\x0c\0\5\0\1\0\0\0\0\0\1\xc0\x0c",
        b"\1x" * 120 + b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4abcd",
    ],
)
def test_bad_upstream_replies(record):
    start, question = (
        struct.pack("!6H", 7, m.QR, 1, 1, 0, 0) + QUESTION,
        m.Question(m.name_of(f"web.{SVC}"), m.A),
    )
    assert read_reply(start + b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4abcd", b"\0\7", question).records
    with pytest.raises(MalformedError):
        read_reply(start + record, b"\0\7", question)


def test_resolv_conf():
    content = (
        b"# nameserver 10.0.0.9\nsearch lan\nnameserver 10.0.0.1\r\n nameserver\tFE80::1%eth0 # router\n"
        b"nameserver 10.0.0.1\nnameserver 10.0.0\nnameserver 10.0.0.3x\nnameserver\n\xff\n"
        b"nameserver 10.0.0.2;"
    )
    assert name_servers(content) == (("10.0.0.1", 53), ("fe80::1%eth0", 53), ("10.0.0.2", 53))
