"""Bytes to messages. Whatever arrives, the only exception is MalformedError."""

import struct

from edgeproxy.dns import message as m
from edgeproxy.dns.message import Answer, Name, Query, Question, Record

_HEADER = struct.Struct("!5H")  # After the ID: the flags and the four counts.
_QUESTION = struct.Struct("!HH")
_RECORD = struct.Struct("!HHIH")
_POINTER = 0xC0
_MAX_POINTERS = 127  # A name cannot have more labels.

# RDATA that may hold compressed names (RFC 3597, section 4): the bytes before them, and how many follow.
_NAMES_IN_RDATA = {
    **dict.fromkeys((m.NS, 3, 4, m.CNAME, 7, 8, 9, m.PTR), (0, 1)),  # With MD, MF, MB, MG and MR.
    **dict.fromkeys((m.SOA, 14, 17), (0, 2)),  # With MINFO and RP.
    **dict.fromkeys((m.MX, 18, 21), (2, 1)),  # With AFSDB and RT.
    m.SRV: (6, 1),
}
_NAPTR = 35
_SIZE_AFTER_NAMES = {m.A: 4, m.AAAA: 16, m.SOA: 20}


class MalformedError(ValueError):
    """The bytes are not the message that was expected."""


def read_query(body: bytes) -> Query:
    """`body` is a query without its ID. Trailing bytes are ignored."""
    try:
        flags, questions, answers, authorities, additionals = _HEADER.unpack_from(body)
        if questions != 1:
            raise MalformedError("not exactly one question")
        # No length is a letter, so one call lowers every label, and one more decodes them.
        text, labels, at = body.lower().decode("latin-1"), [], 11
        while size := body[at - 1]:
            if size > m.MAX_LABEL:
                raise MalformedError("a question has nothing to point back to")
            labels.append(text[at : at + size])
            at += size + 1
        if at - 10 > m.MAX_NAME:
            raise MalformedError("the name is too long")
        qtype, qclass = _QUESTION.unpack_from(body, at)
        at += 4
        error = m.NOERROR
        if flags & m.OPCODE:
            error = m.NOTIMP
        elif qclass != m.IN or m.IXFR <= qtype <= m.AXFR:
            error = m.REFUSED
        udp_size = edns = 0
        if others := answers + authorities + additionals:
            udp_size, edns = _find_opt(body, at, others)
            if edns & 0xFF0000:
                error = m.BADVERS
        return Query(tuple(labels), qtype, body[10:at], flags, udp_size, edns & m.DO != 0, error)
    except (IndexError, struct.error):
        raise MalformedError("it ends early") from None


def _find_opt(body: bytes, at: int, records: int) -> tuple[int, int]:
    """The UDP size to reply with and OPT's TTL field, or zeros (RFC 6891, section 6.1)."""
    udp_size = edns = 0
    for _ in range(records):
        start = at
        while 0 < body[at] <= m.MAX_LABEL:
            at += body[at] + 1
        at += 2 if body[at] else 1
        rtype, rclass, ttl, size = _RECORD.unpack_from(body, at)
        if rtype == m.OPT:
            if udp_size or body[start]:
                raise MalformedError("a second OPT, or one with a name")
            udp_size, edns = min(max(rclass, m.PLAIN_UDP_SIZE), m.MAX_UDP_SIZE), ttl
        at += _RECORD.size + size
    if at > len(body):
        raise MalformedError("it ends early")
    return udp_size, edns


def read_reply(packet: bytes, query_id: bytes, asked: Question) -> Answer:
    """An upstream's reply to that very query. OPT is dropped: its cookie is for one hop only."""
    try:
        flags, questions, *counts = _HEADER.unpack_from(packet, m.ID_SIZE)
        rcode = flags & m.RCODE
        if packet[: m.ID_SIZE] != query_id or flags & (m.QR | m.OPCODE) != m.QR:
            raise MalformedError("not a reply to this query")
        if not questions and (flags & m.TC or rcode not in (m.NOERROR, m.NXDOMAIN)):
            return Answer(rcode, flags=flags & m.TC)  # Old servers leave the question out of these.
        reader = _Reader(packet)
        if questions != 1 or reader.question() != (asked.name, asked.type, m.IN):
            raise MalformedError("a reply to another question")
        if flags & m.TC:
            return Answer(rcode, flags=m.TC)  # It may be cut anywhere.
        records, authority, additional = (reader.section(count) for count in counts)
        rcode |= reader.extended_rcode
        return Answer(rcode, records, authority, additional, flags & m.AD, reader.has_opt)
    except (IndexError, struct.error):
        raise MalformedError("it ends early") from None


class _Reader:
    def __init__(self, packet: bytes) -> None:
        self.extended_rcode = 0
        self.has_opt = False
        self._packet = packet
        self._at = m.HEADER_SIZE
        self._names: dict[int, Name] = {}  # By offset, so that the records of a set share one owner.

    def question(self) -> tuple[Name, int, int]:
        name = tuple(label.encode("latin-1").lower().decode("latin-1") for label in self._name())
        self._names[m.HEADER_SIZE] = name
        qtype, qclass = _QUESTION.unpack(self._take(_QUESTION.size))
        return name, qtype, qclass

    def section(self, count: int) -> tuple[Record, ...]:
        records = []
        for _ in range(count):
            owner = self._name()
            rtype, rclass, ttl, size = _RECORD.unpack(self._take(_RECORD.size))
            if rclass == m.IN and rtype not in (m.OPT, m.TSIG):
                ttl = 0 if ttl >> 31 else ttl  # RFC 2181, section 8.
                records.append(Record(owner, rtype, ttl, self._rdata(rtype, self._at + size)))
            else:
                self._take(size)
                if rtype == m.OPT:
                    self.has_opt, self.extended_rcode = True, ttl >> 24 << 4
        return tuple(records)

    def _rdata(self, rtype: int, end: int) -> tuple[bytes | Name, ...]:
        before, names = _NAMES_IN_RDATA.get(rtype, (0, 0))
        if rtype == _NAPTR:  # Two numbers, three strings, one name.
            before, names = 4, 1
            for _ in range(3):
                before += 1 + self._packet[self._at + before]
        pieces: list[bytes | Name] = [self._take(before)] if before else []
        pieces += (self._name() for _ in range(names))
        rest = end - self._at
        if rest != _SIZE_AFTER_NAMES.get(rtype, 0 if names else rest):
            raise MalformedError("a record's length is wrong")
        return (*pieces, self._take(rest)) if rest else tuple(pieces)

    def _take(self, size: int) -> bytes:
        self._at += size
        if self._at > len(self._packet):
            raise MalformedError("it ends early")
        return self._packet[self._at - size : self._at]

    def _name(self, pointers: int = 0) -> Name:
        start, labels = self._at, []
        while 0 < (size := self._take(1)[0]) <= m.MAX_LABEL:
            labels.append(self._take(size).decode("latin-1"))
        name: Name = tuple(labels)
        if size:
            target = (size - _POINTER) << 8 | self._take(1)[0]
            if not m.HEADER_SIZE <= target < start or pointers == _MAX_POINTERS:
                raise MalformedError("a bad compression pointer")
            if target not in self._names:
                after, self._at = self._at, target
                self._names[target] = self._name(pointers + 1)
                self._at = after
            name += self._names[target]
        if sum(map(len, name)) + len(name) >= m.MAX_NAME:
            raise MalformedError("a name is too long")
        return name
