"""Reads the syntax of zone files (RFC 1035, section 5). No I/O. Only an agent with --dns-records imports it.

dnslib makes the records. The text is cut into fields here, because dnslib's own reader gives no line numbers,
and silently misreads an open quote or bracket, surplus fields, `@` as a target and a relative SRV target.
"""

import re
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address

from dnslib import QTYPE, RDMAP, RR, TXT, DNSLabel, DNSQuestion, DNSRecord, parse_time

from edgeproxy.dns import message as m
from edgeproxy.dns.decode import read_reply
from edgeproxy.dns.message import Question, Record
from edgeproxy.dns.services import TTL
from edgeproxy.dns.site_names import BadLineError

# The fields of each type. Those in capitals are names, which may be relative. TXT has any number of strings.
_FIELDS = {
    "A": "address",
    "AAAA": "address",
    "CAA": "flags tag value",
    "CNAME": "TARGET",
    "MX": "preference HOST",
    "NAPTR": "order preference flags service regexp REPLACEMENT",
    "NS": "HOST",
    "PTR": "HOST",
    "SOA": "SERVER MAILBOX serial refresh retry expire minimum",
    "SRV": "priority weight port TARGET",
    "TXT": "text",
}
_TOKEN = re.compile(r';.*|"(?:\\.|[^"\\])*"|[()"]|(?:\\.|[^\s;()"])+')
_NAME = re.compile(r"(?:\*(?:\.|$))?(?:(?:[-\w/+]|\\\d{3})+(?:\.|$))*|\.")
_TTL = re.compile(r"(\d+[smhdw]?)", re.IGNORECASE)
_ESCAPE = re.compile(rb"\\(?:(\d{3})|(.))")


def read(lines: list[str]) -> Iterator[tuple[int, Record]]:
    """Records with their line numbers. Until an $ORIGIN says otherwise, every name is absolute."""
    origin, owner, default_ttl = DNSLabel("."), None, TTL
    for number, indented, fields in _entries(lines):
        try:
            match fields[0].upper(), fields[1:]:
                case "$ORIGIN", [name]:
                    origin = _name(name, origin)
                case "$TTL", [seconds]:
                    default_ttl = _seconds(seconds)
                case first, _ if first.startswith("$"):
                    raise ValueError("the only directives are `$ORIGIN name` and `$TTL seconds`")
                case _:
                    owner = owner if indented else _name(fields.pop(0), origin)
                    if owner is None or not owner.label:
                        raise ValueError("the record has no name: a name starts in the first column")
                    yield number, _record(owner, fields, origin, default_ttl)
        except ValueError as error:
            raise BadLineError(number, str(error)[:200]) from None


def _entries(lines: list[str]) -> Iterator[tuple[int, bool, list[str]]]:
    """Each entry's first line, whether that is indented, and its fields. Brackets join lines."""
    start, fields, in_brackets = 0, list[str](), False
    for number, line in enumerate(lines, 1):
        start = start if in_brackets else number
        for token in _TOKEN.findall(line):
            if token == '"':
                raise BadLineError(number, "a quote is not closed")
            if token.startswith("#"):
                raise BadLineError(number, "in a zone file, a comment starts with `;`")
            if token in ("(", ")"):
                if in_brackets == (token == "("):
                    raise BadLineError(start, "the brackets do not match")
                in_brackets = not in_brackets
            elif not token.startswith(";"):
                fields.append(token)
        if fields and not in_brackets:
            yield start, lines[start - 1][0].isspace(), fields
            fields = []
    if in_brackets:
        raise BadLineError(start, "a bracket is not closed")


def _record(owner: DNSLabel, fields: list[str], origin: DNSLabel, ttl: int) -> Record:
    for _ in range(2):  # The TTL and the class may come in either order, or not at all.
        if fields and fields[0].upper() == "IN":
            fields.pop(0)
        elif fields and fields[0][0].isdigit() and "." not in fields[0]:
            ttl = _seconds(fields.pop(0))
    kind, *values = fields or [""]
    if kind.upper() not in _FIELDS:
        raise ValueError(f"{kind[:40]!r} is not one of the types {', '.join(_FIELDS)}")
    wanted = _FIELDS[kind := kind.upper()].split()
    if len(values) != len(wanted) and not (kind == "TXT" and values):
        raise ValueError(f"{kind} takes {len(wanted)} ({' '.join(wanted).lower()}), not {len(values)} fields")
    if kind in ("A", "AAAA"):  # dnslib would take 010.1.1.1, which other programs read as octal.
        values = [str((IPv4Address if kind == "A" else IPv6Address)(values[0]))]
    for index, field in enumerate(wanted):
        if field.isupper():
            values[index] = str(_name(values[index], origin))
    try:
        if kind == "TXT":
            data = TXT([_unquoted(each) for each in values])
        else:
            data = RDMAP[kind].fromZone(
                [_unquoted(each).decode() if '"' in each else each for each in values]
            )
        # By way of a packet, so that the result is just what an upstream's record would be.
        qtype = getattr(QTYPE, kind)
        reply = DNSRecord(q=DNSQuestion(owner, qtype)).reply()
        reply.add_answer(RR(owner, qtype, ttl=ttl, rdata=data))
        packet = bytes(reply.pack())
        question = Question(tuple(label.lower().decode("latin-1") for label in owner.label), qtype)
        return read_reply(packet, packet[: m.ID_SIZE], question).records[0]
    except Exception as error:  # dnslib raises many kinds.
        raise ValueError(f"the {kind} record cannot be read: {error}") from None


def _name(text: str, origin: DNSLabel) -> DNSLabel:
    if text == "@":
        return origin
    if not _NAME.fullmatch(text):
        raise ValueError(f"{text[:80]!r} is not a name")
    return DNSLabel(text.lower()) if text.endswith(".") else origin.add(text.lower())


def _seconds(text: str) -> int:
    """Such as 90 or 1h30m."""
    parts = _TTL.findall(text)
    if "".join(parts) != text or (seconds := sum(map(int, map(parse_time, parts)))) >> 31:
        raise ValueError(f"{text[:40]!r} is not a TTL")
    return seconds


def _unquoted(text: str) -> bytes:
    if "\N{REPLACEMENT CHARACTER}" in text:
        raise ValueError("its text is not UTF-8")
    raw = (text[1:-1] if text.startswith('"') else text).encode()
    return _ESCAPE.sub(lambda escape: escape[2] or bytes([int(escape[1])]), raw)
