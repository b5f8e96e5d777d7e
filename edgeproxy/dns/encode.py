"""Messages to bytes, without the ID."""

import itertools
import struct
from collections.abc import Iterator

from edgeproxy.dns import message as m
from edgeproxy.dns.message import Answer, Name, Query, Question, Record

_HEADER = struct.Struct("!5H")
_RECORD = struct.Struct("!HHIH")
_MAX_OFFSET = 0x3FFF  # A pointer has 14 bits: names further in can point back, but cannot be pointed at.
# RFC 3597, section 4, allows no new types here. Some resolvers do reject a compressed SRV target.
_COMPRESSIBLE = frozenset({m.NS, m.CNAME, m.SOA, m.PTR, m.MX})
_BEFORE_ADDRESS = 2 + _RECORD.size  # A pointer to the owner, and the fixed fields.


def pack_query(question: Question, edns: bool = True) -> bytes:
    # AD in a query asks the upstream to say whether it validated the answer (RFC 6840, section 5.7).
    # A server that is too old for EDNS may drop a query with that bit, which was once reserved.
    flags = m.RD | (m.AD if edns else 0) | (m.CD if question.checking_disabled else 0)
    name = b"".join(map(_label, question.name)) + b"\0"
    opt = _opt(m.NOERROR, question.dnssec_ok) if edns else b""
    return _HEADER.pack(flags, 1, 0, 0, edns) + name + struct.pack("!HH", question.type, m.IN) + opt


def pack_rejection(body: bytes) -> bytes:
    """For a query that cannot be read, and so cannot be repeated."""
    flags = int.from_bytes(body[:2]) & (m.OPCODE | m.RD)
    return _HEADER.pack(flags | m.QR | m.RA | (m.NOTIMP if flags & m.OPCODE else m.FORMERR), 0, 0, 0, 0)


class Reply:
    """An answer, packed to fit `limit`. With `ttl`, every record gets that TTL."""

    def __init__(self, query: Query, answer: Answer, limit: int, ttl: int | None = None) -> None:
        self._records, self._ttl = answer.records, ttl
        self._out = out = bytearray(m.HEADER_SIZE) + query.question
        self._starts: list[int] = []  # Of the records.
        self._offsets: dict[Name, int] = {}  # Of the names that can be pointed at.
        at = m.HEADER_SIZE
        for index, label in enumerate(query.name):
            self._offsets[query.name[index:]] = at
            at += len(label) + 1
        opt = _opt(answer.rcode, query.dnssec_ok) if query.udp_size else b""
        self._room = limit - len(opt)

        # RA is always set: nslookup passes over a server without it.
        flags = m.QR | m.RA | query.flags & (m.OPCODE | m.RD | m.CD) | answer.flags | answer.rcode & m.RCODE
        if not (query.dnssec_ok or query.flags & m.AD):
            flags &= ~m.AD
        self._kept = self._section(answer.records)
        self._answers_end = len(out)
        authorities = self._section(answer.authority) if self._kept == len(answer.records) else 0
        additionals, needed_end = 0, len(out)
        if self._kept + authorities < len(answer.records) + len(answer.authority):
            flags |= m.TC
        elif self._section(answer.additional) == len(answer.additional):
            additionals = len(answer.additional)
        else:
            del out[needed_end:]  # Glue comes whole or not at all, and needs no TC (RFC 2181, section 9).
        _HEADER.pack_into(out, m.ID_SIZE, flags, 1, self._kept, authorities, additionals + bool(opt))
        self.body = bytes(out[m.ID_SIZE :] + opt)

    def rotations(self, first_turn: int) -> Iterator[bytes] | None:
        """For round-robin: endless copies of the reply, each with its addresses rotated by one more place.

        None if the answer does not end in several addresses.
        Addresses that did not fit take their turn too, so a client that ignores TC still sees them all.
        """
        records = self._records
        if len(records) < 2 or (last := records[-1]).type not in (m.A, m.AAAA):
            return None
        aliases = sum(record.type == m.CNAME for record in records)
        addresses, kept = records[aliases:], self._kept - aliases
        if len(addresses) < 2 or kept < 1:
            return None
        if any(record.type != last.type or record.owner != last.owner for record in addresses):
            return None
        start, end = self._starts[aliases] - m.ID_SIZE, self._answers_end - m.ID_SIZE
        stride = _BEFORE_ADDRESS + len(last.data[0])
        if self.body[start] < 0xC0:
            return None  # Records can change places only if each one's owner is a mere pointer.
        before = self.body[start : start + _BEFORE_ADDRESS]
        ring = b"".join(before + each for record in addresses for each in record.data if type(each) is bytes)
        return _rotate(self.body[:start], ring * 2, self.body[end:], stride, end - start, first_turn)

    def _section(self, records: tuple[Record, ...]) -> int:
        """Append as many whole records as fit, and say how many."""
        out = self._out
        for count, record in enumerate(records):
            start = len(out)
            self._starts.append(start)
            self._name(record.owner, compress=True)
            fields = len(out)
            out += bytes(_RECORD.size)
            for piece in record.data:
                if isinstance(piece, bytes):
                    out += piece
                else:
                    self._name(piece, record.type in _COMPRESSIBLE)
            if len(out) > self._room:
                del out[start:]
                return count
            ttl = record.ttl if self._ttl is None else self._ttl
            _RECORD.pack_into(out, fields, record.type, m.IN, ttl, len(out) - fields - _RECORD.size)
        return len(records)

    def _name(self, name: Name, compress: bool) -> None:
        out = self._out
        while name:
            if compress and (offset := self._offsets.get(name)):
                out += (0xC000 | offset).to_bytes(2)
                return
            if len(out) <= _MAX_OFFSET:
                self._offsets.setdefault(name, len(out))
            out += _label(name[0])
            name = name[1:]
        out.append(0)


def _rotate(head: bytes, ring: bytes, tail: bytes, stride: int, size: int, turn: int) -> Iterator[bytes]:
    """`ring` holds the records twice over, so that every rotation is one slice of it."""
    lap = len(ring) // 2
    for travelled in itertools.count(turn * stride, stride):
        start = travelled % lap
        yield head + ring[start : start + size] + tail


def _label(label: str) -> bytes:
    return (chr(len(label)) + label).encode("latin-1")


def _opt(rcode: int, dnssec_ok: bool) -> bytes:
    return b"\0" + _RECORD.pack(m.OPT, m.MAX_UDP_SIZE, rcode >> 4 << 24 | (m.DO if dnssec_ok else 0), 0)
