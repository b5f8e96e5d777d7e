"""The site's own names, from --dns-records and --dns-hosts. No I/O.

They lie over the outside world's: a name that is not listed is still forwarded. Only below a name that has an
SOA record is the list taken to be complete, so that other names there are denied without asking anyone.
"""

from collections.abc import Iterable

from msgspec import structs

from edgeproxy.dns import message as m
from edgeproxy.dns.message import Answer, Name, Record

MAX_RECORDS = 10_000  # In one file. They take about 5 MiB.


class BadLineError(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def checked(numbered: Iterable[tuple[int, Record]], cluster_zone: Name) -> tuple[Record, ...]:
    """One file's records, given with their line numbers, less duplicates. Raises BadLineError."""
    records: dict[tuple[object, ...], Record] = {}
    first_types: dict[Name, int] = {}
    for line, record in numbered:
        owner = record.owner
        if (key := (owner, record.type, record.data)) in records:
            continue
        if owner in first_types and m.CNAME in (record.type, first_types[owner]):
            raise BadLineError(line, f"{'.'.join(owner)} has a CNAME, so it can have no other record")
        if owner[0] == "*" and m.is_within(owner, cluster_zone):
            raise BadLineError(line, "a wildcard in the cluster's zone would match pods' outside lookups too")
        if len(records) == MAX_RECORDS:
            raise BadLineError(line, f"a file may give at most {MAX_RECORDS:,} records")
        first_types.setdefault(owner, record.type)
        records[key] = record
    return tuple(records.values())


class SiteNames:
    def __init__(self, files: Iterable[Iterable[Record]] = (), stub_domains: Iterable[Name] = ()) -> None:
        """Where several files have a name, the last one's records count."""
        self.records: dict[Name, list[Record]] = {}
        for file in files:
            own: dict[Name, list[Record]] = {}
            for record in file:
                own.setdefault(record.owner, []).append(record)
            self.records |= own
        everything = [record for records in self.records.values() for record in records]
        self._soas = {record.owner: record for record in everything if record.type == m.SOA}
        self._delegated = {*stub_domains, *(record.owner for record in everything if record.type == m.NS)}
        self._parents = {name[start:] for name in self.records for start in range(1, len(name) + 1)}

    def listed(self, name: Name, qtype: int) -> Answer | None:
        """For a name that is written in a file. An alias gives its CNAME, whatever the type."""
        records = self.records.get(name)
        return self._answer(name, records, qtype) if records else None

    def implied(self, name: Name, qtype: int) -> Answer | None:
        """For any other name: a wildcard's answer or a zone's denial. None if it is to be forwarded."""
        if not self.records:
            return None
        closest = None  # RFC 4592: only the closest existing ancestor's wildcard applies.
        for above in _up_from(name):
            if closest is None and (above in self._parents or above in self.records):
                closest = above
                if above != name and (wildcard := self.records.get(("*", *above))):
                    return self._answer(name, wildcard, qtype)
            if above in self._soas:
                return self._denial(name, m.NOERROR if closest == name else m.NXDOMAIN)
            if above in self._delegated:
                break
        return None

    def _answer(self, name: Name, records: list[Record], qtype: int) -> Answer:
        found = tuple(structs.replace(each, owner=name) for each in records if each.type in (qtype, m.CNAME))
        return Answer(m.NOERROR, found, flags=m.AA) if found else self._denial(name, m.NOERROR)

    def _denial(self, name: Name, rcode: int) -> Answer:
        soa = next((self._soas[above] for above in _up_from(name) if above in self._soas), None)
        return Answer(rcode, (), (soa,) if soa else (), (), m.AA)


def _up_from(name: Name) -> Iterable[Name]:
    return (name[start:] for start in range(len(name) + 1))
