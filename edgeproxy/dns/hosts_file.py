"""Reads the syntax of hosts(5). No I/O."""

import re
from collections.abc import Iterator
from ipaddress import ip_address

from edgeproxy.dns import message as m
from edgeproxy.dns.message import Record
from edgeproxy.dns.services import TTL
from edgeproxy.dns.site_names import BadLineError

_NAME = re.compile(r"[-\w.]+", re.ASCII)


def read(lines: list[str]) -> Iterator[tuple[int, Record]]:
    """Records with their line numbers. As in libc, the PTR of an address is its first name."""
    seen = set()
    for number, line in enumerate(lines, 1):
        if not (fields := line.partition("#")[0].split()):
            continue
        try:
            address = ip_address(fields[0])
        except ValueError:
            raise BadLineError(number, f"{fields[0][:80]!r} is not an IP address") from None
        if len(fields) == 1:
            raise BadLineError(number, "the address needs a name after it")
        if "%" in fields[0]:  # It holds on one link of one machine, which DNS cannot say.
            continue
        for text in fields[1:]:
            if not (_NAME.fullmatch(text) and m.is_valid(name := m.name_of(text))):
                advice = "; wildcards need --dns-records" if "*" in text else ""
                raise BadLineError(number, f"{text[:80]!r} is not a host name{advice}")
            yield number, m.address_record(name, str(address), TTL)
            if address not in seen:
                seen.add(address)
                yield number, Record(m.name_of(address.reverse_pointer), m.PTR, TTL, (name,))
