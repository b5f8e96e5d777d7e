"""The cluster's zone: from a name and a type to an answer, or to the outside name that has it.

Whether a name exists never depends on the type: musl drops an A answer if AAAA says NXDOMAIN, and stops
its search at a NODATA.
"""

import struct
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_address
from typing import TypeAlias

from msgspec import Struct

from edgeproxy.cluster.records import Key
from edgeproxy.dns import message as m
from edgeproxy.dns import services
from edgeproxy.dns.message import Answer, Name, Record
from edgeproxy.dns.reverse import ReverseIndex, address_of
from edgeproxy.dns.services import EMPTY, TTL
from edgeproxy.dns.site_names import SiteNames
from edgeproxy.scope.choice import ScopedService
from edgeproxy.scope.view import ViewReader

# Something that an answer depends on. Cached replies are filed by topic, so that a change drops only those
# that it outdates. A topic is a Service's or Namespace's key, an address, or one of the four below.
Topic: TypeAlias = Key | str
ABSENCES = "absences"  # That some Service or Namespace does not exist.
APEX = "apex"  # The serial number and our own addresses.
GROUPS = "groups"  # Which group each node is in.
SITE = "site"  # The site's own names.

MAX_ALIASES = 10  # ExternalNames and CNAMEs followed in a row.

_SCHEMA_VERSION, _SCHEMA_TTL = b"\x051.1.0", 28800  # From the Kubernetes DNS specification.
_SOA_TIMERS = struct.pack("!4I", 7200, 1800, 86400, TTL)


class Referral(Struct, frozen=True, gc=False):
    """The upstreams have the answer, or the rest of it."""

    name: Name
    aliases: tuple[Record, ...] = ()  # The CNAMEs that lead there.
    may_be_ours: bool = False  # A reverse name, asked before there is any cluster state.
    external_name: bool = False  # The first alias is a Service.

    def completed(self, outside: Answer) -> Answer:
        if self.external_name:  # As in CoreDNS, the target's error is hidden: the Service itself does exist.
            return Answer(m.NOERROR, self.aliases + outside.records, flags=m.AA)
        if self.aliases:
            return _behind(self.aliases, outside)
        return m.FAILURE if self.may_be_ours and not outside.records else outside


class Zone:
    def __init__(self, view: ViewReader, domain: str, stub_domains: Iterable[str] = ()) -> None:
        self.origin = m.name_of(domain)
        self.reverse = ReverseIndex()
        self.own_addresses: tuple[str, ...] = ()
        self._view = view
        self._depth = len(self.origin)
        stubs = map(m.name_of, stub_domains)
        self.delegated = [stub for stub in stubs if stub != self.origin and m.is_within(stub, self.origin)]
        self._name_server = ("ns", "dns", *self.origin)
        self.set_serial(0)
        self.set_site_names(SiteNames())

    def set_site_names(self, site: SiteNames) -> None:
        self._site = site
        # They count only where the cluster has no such name.
        self.site_names_inside = frozenset(name for name in site.records if m.is_within(name, self.origin))

    def set_serial(self, serial: int) -> None:
        self.serial = serial
        self.nxdomain = Answer(m.NXDOMAIN, (), (self._soa(self.origin),), (), m.AA)
        self.nodata = Answer(m.NOERROR, (), self.nxdomain.authority, (), m.AA)

    def lookup(self, name: Name, qtype: int, topics: list[Topic], aliases: int = 0) -> Answer | Referral:
        """`name` is in lower case. What the result depends on is added to `topics`."""
        if name[-self._depth :] != self.origin:
            return self._outside(name, qtype, topics, aliases)
        if self.delegated and any(m.is_within(name, stub) for stub in self.delegated):
            listed = self._site.listed(name, qtype)
            return self._from_site(listed, qtype, topics, aliases) if listed else Referral(name)
        labels = name[: -self._depth]
        if len(labels) > 2 and labels[-1] == "svc":
            key = labels[-2], labels[-3]
            scoped = self._view.services.get(key) if self._view.complete else None
            if scoped is None:
                found = None
                topics.append(ABSENCES)
            elif scoped.service.type == "ExternalName" and len(labels) == 3:
                topics.append(key)
                return self._alias(scoped, name, qtype, topics, aliases)
            else:
                topics.append(key)
                found = self._in_service(scoped, name, len(labels) - 3, qtype, topics)
        else:
            found = self._beside_services(name, labels, qtype, topics)
        if found is None:
            # Clients cache a denial, so none is given until the cluster is known.
            if not self._view.complete:
                return m.FAILURE
            listed = self._site.listed(name, qtype) if self.site_names_inside else None
            return self._from_site(listed, qtype, topics, aliases) if listed else self.nxdomain
        return self.nodata if found is EMPTY else found

    def _outside(self, name: Name, qtype: int, topics: list[Topic], aliases: int) -> Answer | Referral:
        """In this order: the site's listed names, the cluster's PTRs, the site's wildcards and zones."""
        if (answer := self._site.listed(name, qtype)) is None:
            found = self._reverse(name, qtype, topics)
            is_clusters = isinstance(found, Answer) or found.may_be_ours
            if is_clusters or not (answer := self._site.implied(name, qtype)):
                return found
        return self._from_site(answer, qtype, topics, aliases)

    def _from_site(self, answer: Answer, qtype: int, topics: list[Topic], aliases: int) -> Answer | Referral:
        topics.append(SITE)
        if qtype == m.CNAME or not answer.records or answer.records[0].type != m.CNAME:
            return answer
        if aliases == MAX_ALIASES:
            return m.FAILURE
        (target,) = answer.records[0].data
        assert isinstance(target, tuple)
        found = self.lookup(target, qtype, topics, aliases + 1)
        if isinstance(found, Referral):
            return Referral(found.name, answer.records + found.aliases)
        return _behind(answer.records, found)

    def _in_service(
        self, scoped: ScopedService, name: Name, depth: int, qtype: int, topics: list[Topic]
    ) -> Answer | None:
        if depth > 2 or scoped.service.type == "ExternalName":
            return None
        if depth != 1 or name[0].startswith("_"):
            return services.service_answer(scoped, name, depth, qtype)
        members = services.members_named(scoped, name[0])
        if not members:  # A real pod keeps its name even while it is not ready.
            topics.append(GROUPS)
            view = self._view
            members = services.group_members_named(
                scoped, name[0], view.here.group, lambda node: view.place(node).group
            )
        return services.members_answer([each for each in members if each[1].ready], name, name[1:], qtype)

    def _alias(
        self, scoped: ScopedService, name: Name, qtype: int, topics: list[Topic], aliases: int
    ) -> Answer | Referral:
        """The target is followed here, because glibc and musl fail on a bare CNAME."""
        if (target := services.alias_target(scoped.service)) is None:
            return self.nxdomain
        alias = Record(name, m.CNAME, TTL, (target,))
        if qtype == m.CNAME:
            return Answer(m.NOERROR, (alias,), flags=m.AA)
        if qtype not in (m.A, m.AAAA) or aliases == MAX_ALIASES:
            return self.nodata
        found = self.lookup(target, qtype, topics, aliases + 1)
        if isinstance(found, Referral):
            return Referral(found.name, (alias, *found.aliases), external_name=True)
        return Answer(m.NOERROR, (alias, *found.records), flags=m.AA) if found.records else self.nodata

    def _beside_services(self, name: Name, labels: Name, qtype: int, topics: list[Topic]) -> Answer | None:
        match labels:
            case (namespace, "svc" | "pod") | (_, namespace, "pod") if self._view.store.namespace(namespace):
                topics.append(("", namespace))
                return EMPTY if len(labels) == 2 else _pod_answer(name, qtype)
            case ("svc" | "pod" | "dns",):
                topics.append(APEX)
                return EMPTY
            case ("dns-version",):
                topics.append(APEX)
                version = Record(name, m.TXT, _SCHEMA_TTL, (_SCHEMA_VERSION,))
                return Answer(m.NOERROR, (version,), flags=m.AA) if qtype == m.TXT else EMPTY
            case ("ns", "dns"):
                topics.append(APEX)
                return services.addresses_answer(name, self.own_addresses, qtype)
            case ():
                topics.append(APEX)
                return self._apex(qtype)
        topics.append(ABSENCES)
        return None

    def _apex(self, qtype: int) -> Answer:
        if qtype == m.SOA:
            return Answer(m.NOERROR, self.nodata.authority, flags=m.AA)
        if qtype == m.NS:
            glue = tuple(m.address_record(self._name_server, each, TTL) for each in self.own_addresses)
            return Answer(m.NOERROR, (Record(self.origin, m.NS, TTL, (self._name_server,)),), (), glue, m.AA)
        return EMPTY

    def _reverse(self, name: Name, qtype: int, topics: list[Topic]) -> Answer | Referral:
        if (address := address_of(name)) is None:
            return Referral(name)
        if not self._view.complete:
            return Referral(name, may_be_ours=True)
        topics.append(address)
        if not (targets := self.reverse.names_of(address, self._view, self.origin)):
            return Referral(name)
        if qtype != m.PTR:
            return Answer(m.NOERROR, (), (self._soa(name[-2:]),), (), m.AA)
        return Answer(m.NOERROR, tuple(Record(name, m.PTR, TTL, (each,)) for each in targets), flags=m.AA)

    def _soa(self, owner: Name) -> Record:
        numbers = (self.serial & 0xFFFFFFFF).to_bytes(4) + _SOA_TIMERS
        return Record(owner, m.SOA, TTL, (("ns", "dns", *owner), ("hostmaster", *owner), numbers))


def _behind(aliases: tuple[Record, ...], target: Answer) -> Answer:
    """The result code is the target's (RFC 6604)."""
    if target.rcode == m.SERVFAIL:
        return m.FAILURE
    return Answer(target.rcode, aliases + target.records, target.authority, target.additional, m.AA)


def _pod_answer(name: Name, qtype: int) -> Answer | None:
    """As CoreDNS's `pods insecure`: the address is read from the name, and no pod is looked for."""
    label = name[0]
    if not any(character in label for character in ".:%"):
        for separator in ".:":
            with suppress(ValueError):
                address = ip_address(label.replace("-", separator))
                return services.addresses_answer(name, (str(address),), qtype)
    return None
