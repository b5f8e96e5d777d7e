"""The keys and values of the program's maps, as responder.bpf.c declares them. No I/O."""

import struct
from collections.abc import Iterator
from ipaddress import ip_address

from edgeproxy.dns import message as m
from edgeproxy.dns.encode import Reply
from edgeproxy.dns.message import Answer, Name, Query, Question
from edgeproxy.dns.services import TTL
from edgeproxy.kernel_dns.entries import Entry

FIRST = bytes(4)  # The key of a map that has one element.
SHORT_NAME_SIZE = 72  # A longer name goes in the map `long_names`.

_NAME_SIZE, _MAX_RECORDS_SIZE, _MAX_TIMED_RECORDS = 152, 1216, 16
_LOOK_FURTHER, _NODATA, _NXDOMAIN, _ONE_RECORD = range(4)

_STATE = struct.Struct("=Q56sB?")
_CLIENT_KEY, _CLIENT = struct.Struct("=I16s"), struct.Struct("=6sH")
_NAME = struct.Struct("=4B16s28s")
_QUESTION = struct.Struct(f"={_NAME_SIZE}sH??")
_ANSWER = struct.Struct(f"=Q4xHH6s3H{_MAX_TIMED_RECORDS}H")

_TTL_TO_DATA = 6  # A record's TTL is followed by the length of its data.
# An address record but for its address. The owner is a pointer to the question.
_RECORD_START = {
    qtype: struct.pack("!3HIH", 0xC000 | m.HEADER_SIZE, qtype, m.IN, TTL, size)
    for qtype, size in ((m.A, 4), (m.AAAA, 16))
}


def name_key(name: Name) -> bytes | None:
    """None for a name that the program is never asked: it reads none that is longer."""
    if not all(0 < len(label) <= m.MAX_LABEL and max(label) <= "\xff" for label in name):
        return None
    key = "".join(chr(len(label)) + label for label in name).encode("latin-1") + b"\0"
    return key if len(key) <= _NAME_SIZE else None


def name_value(entry: Entry, a: Answer, aaaa: Answer) -> bytes:
    """`a` and `aaaa` have the entry's addresses. Several of one type go in the map of answers."""
    other = _LOOK_FURTHER if entry.addresses is None else _NODATA if entry.exists else _NXDOMAIN
    verdicts, records = [], []
    for answer in (a, aaaa):
        match answer.records:
            case (m.Record(type=qtype, data=(bytes(address),)),):
                verdicts.append(_ONE_RECORD)
                records.append(_RECORD_START[qtype] + address)
            case several:
                verdicts.append(_LOOK_FURTHER if several else other)
                records.append(b"")
    return _NAME.pack(*verdicts, other, _NXDOMAIN if entry.whole_below else _LOOK_FURTHER, *records)


def question_key(name: bytes, question: Question) -> bytes:
    return _QUESTION.pack(name, question.type, question.dnssec_ok, question.checking_disabled)


def answer_value(name: bytes, question: Question, answer: Answer, expires: float = 0) -> bytes | None:
    """None if it is too large. With `expires`, the program counts its TTLs down to that time."""
    reply = _reply(name, question, answer)
    flags, records = int.from_bytes(reply.body[:2]), reply.body[m.BODY_HEADER_SIZE + len(name) + 4 :]
    ttls = list(_ttl_offsets(records))
    if flags & m.TC or len(records) > _MAX_RECORDS_SIZE or (expires and len(ttls) > _MAX_TIMED_RECORDS):
        return None
    ring = (0, 0, 0)
    if reply.rotations(0):
        aliases = sum(each.type == m.CNAME for each in answer.records)
        stride = len(_RECORD_START[m.A]) + len(answer.records[-1].data[0])
        start = ttls[aliases] + _TTL_TO_DATA - len(_RECORD_START[m.A])
        ring = (start, stride * (len(answer.records) - aliases), stride)
    timed = (ttls if expires else []) + [0] * _MAX_TIMED_RECORDS
    header = (_nanoseconds(expires), flags, len(records), reply.body[4 : m.BODY_HEADER_SIZE])
    return _ANSWER.pack(*header, *ring, *timed[:_MAX_TIMED_RECORDS]) + records


def state_value(expires: float, may_deny: bool, origin: Name, denial: Answer) -> bytes:
    zone = name_key(origin) or b""
    soa = _reply(zone, Question(origin, m.A), denial).body[m.BODY_HEADER_SIZE + len(zone) + 4 :]
    return _STATE.pack(_nanoseconds(expires), soa, len(zone), may_deny)


def client_key(link: int, dns_address: str) -> bytes:
    return _CLIENT_KEY.pack(link, ip_address(dns_address).packed)


def client_value(gateway: bytes, mtu: int) -> bytes:
    return _CLIENT.pack(gateway, min(mtu, 0xFFFF))


def _reply(name: bytes, question: Question, answer: Answer) -> Reply:
    """To a query that takes all that there is. The program adds the query's own flags, and OPT."""
    asked = Query(question.name, question.type, name + struct.pack("!HH", question.type, m.IN), m.AD)
    return Reply(asked, answer, m.MAX_UDP_SIZE, TTL)


def _ttl_offsets(records: bytes) -> Iterator[int]:
    at = 0
    while at < len(records):
        while 0 < records[at] <= m.MAX_LABEL:
            at += records[at] + 1
        at += (2 if records[at] else 1) + 4  # The end of the owner, the type and the class.
        yield at
        at += _TTL_TO_DATA + int.from_bytes(records[at + 4 : at + _TTL_TO_DATA])


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
