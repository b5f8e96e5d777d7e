"""DNS messages as data. The names and numbers are those of RFC 1035 unless a line says otherwise."""

import socket
from typing import TypeAlias

from msgspec import Struct

# Labels, without the root. A label may hold any byte, so each character stands for one (Latin-1).
Name: TypeAlias = tuple[str, ...]

A, NS, CNAME, SOA, PTR, MX, TXT, AAAA, SRV = 1, 2, 5, 6, 12, 15, 16, 28, 33
OPT, TSIG, IXFR, AXFR = 41, 250, 251, 252
IN = 1

NOERROR, FORMERR, SERVFAIL, NXDOMAIN, NOTIMP, REFUSED, BADVERS = 0, 1, 2, 3, 4, 5, 16

QR, OPCODE, AA, TC, RD, RA, AD, CD, RCODE = 0x8000, 0x7800, 0x400, 0x200, 0x100, 0x80, 0x20, 0x10, 0xF
DO = 0x8000  # In the TTL field of OPT (RFC 3225).

ID_SIZE, HEADER_SIZE = 2, 12
BODY_HEADER_SIZE = HEADER_SIZE - ID_SIZE  # A *body* is a message without its ID.
MAX_LABEL, MAX_NAME = 63, 255
PLAIN_UDP_SIZE = 512
MAX_UDP_SIZE = 1232  # Fits IPv6's smallest MTU, so no reply is ever fragmented.
MAX_TCP_SIZE = 65535


class Record(Struct, frozen=True, gc=False):
    owner: Name
    type: int
    ttl: int
    data: tuple[bytes | Name, ...]  # RDATA in pieces, with its names apart so that they can be compressed.


class Answer(Struct, frozen=True, gc=False):
    rcode: int = NOERROR
    records: tuple[Record, ...] = ()
    authority: tuple[Record, ...] = ()
    additional: tuple[Record, ...] = ()
    flags: int = 0  # AA, AD or TC.
    edns: bool = False  # Whether the upstream's reply had an OPT record.


class Query(Struct, frozen=True, gc=False):
    name: Name  # In lower case.
    type: int
    question: bytes  # As it was sent. The reply repeats it, which keeps the asker's case.
    flags: int
    udp_size: int = 0  # 0: no EDNS.
    dnssec_ok: bool = False
    error: int = NOERROR  # Otherwise the whole answer: the query asks for something that is not offered.


class Question(Struct, frozen=True, gc=False):
    """All that an upstream's answer depends on."""

    name: Name
    type: int
    dnssec_ok: bool = False
    checking_disabled: bool = False


FAILURE = Answer(SERVFAIL)


def name_of(text: str) -> Name:
    return tuple(text.lower().removesuffix(".").split("."))


def is_valid(name: Name) -> bool:
    """Names from the cluster are unchecked text, and must pass this before they go into a record."""
    fits = sum(map(len, name)) + len(name) < MAX_NAME
    return fits and all(label.isascii() and 0 < len(label) <= MAX_LABEL for label in name)


def is_within(name: Name, suffix: Name) -> bool:
    return not suffix or name[-len(suffix) :] == suffix


def address_record(owner: Name, address: str, ttl: int) -> Record:
    if ":" in address:
        return Record(owner, AAAA, ttl, (socket.inet_pton(socket.AF_INET6, address),))
    return Record(owner, A, ttl, (socket.inet_pton(socket.AF_INET, address),))
