"""A cluster held in memory with a Responder over it, and replies as text. dnspython reads every reply."""

import dns.flags
import dns.message
import dns.rcode
import dns.rdatatype

from edgeproxy.cluster import names
from edgeproxy.cluster.records import KINDS, Endpoint, EndpointSlice, Namespace, Node, Service, SlicePort
from edgeproxy.dns.forwarder import Forwarder
from edgeproxy.dns.responder import Responder
from edgeproxy.dns.scheduler import Scheduler
from edgeproxy.dns.stats import DnsStats
from edgeproxy.dns.timings import Timings
from edgeproxy.dns.zone import Zone
from edgeproxy.runtime.config import STATE_DIR, Config, DnsConfig
from edgeproxy.runtime.context import State

SVC = "default.svc.cluster.local"
HTTP = (SlicePort("http", "TCP", 8080),)


def node(name, group=""):
    return Node(name, labels={names.KUBEEDGE_GROUP: group} if group else {})


def headless(name, scope=None, **fields):
    return Service(
        "default", name, headless=True, annotations={names.SCOPE: scope} if scope else {}, **fields
    )


def external(name, target):
    return Service("default", name, type="ExternalName", external_name=target)


def slice_of(service, *endpoints, ports=HTTP, name=""):
    """An endpoint given as an address alone is ready, on this node."""
    endpoints = tuple(Endpoint(each, "here") if isinstance(each, str) else each for each in endpoints)
    family = 6 if endpoints and ":" in endpoints[0].address else 4
    return EndpointSlice("default", name or f"{service}-v{family}", "", service, family, ports, endpoints)


def many_addresses(count):
    return [f"10.1.{number // 250}.{number % 250 + 1}" for number in range(count)]


class Cluster:
    """This node is `here`, in the group `east` with `near`. `far` is in `west`."""

    def __init__(self, *records, synced=True, state_dir=STATE_DIR, **settings):
        self.context = State(Config("here", state_dir, dns=DnsConfig(**settings)))
        self.store, self.view, self.config = self.context.store, self.context.view, self.context.config.dns
        self.put(
            Namespace("default"), node("here", "east"), node("near", "east"), node("far", "west"), *records
        )
        if synced:
            self.sync()

    def sync(self):
        for kind in KINDS:
            self.store.mark_listed(kind)
        self.view.refresh()

    def put(self, *records):
        for record in records:
            self.store.put(record)
        self.view.refresh()

    def delete(self, *records):
        for record in records:
            self.store.delete(type(record), record.key)
        self.view.refresh()

    def problems(self):
        return {problem.reason for problem in self.context.problems}


class Answering(Cluster):
    """With no upstream, so outside names get SERVFAIL."""

    def __init__(self, *records, **settings):
        super().__init__(*records, **settings)
        self.stats = DnsStats()
        self.zone = Zone(self.view, self.config.cluster_domain, self.config.stub_domains)
        forwarder = Forwarder(self.config, self.context.problems, self.stats, Timings())
        self.responder = Responder(self.view, self.zone, forwarder, Scheduler(Timings()), self.stats)
        self.responder.set_own_addresses(self.config.addresses)

    def exchange(self, packet, tcp=False):
        """As the listeners do it: over UDP, a packed reply comes first."""
        body = packet[2:]
        reply = (not tcp and self.responder.packed.fixed.get(body)) or self.responder.respond(body, tcp)
        return reply and packet[:2] + reply

    def reply(self, name, rtype="A", tcp=False, **options):
        query = dns.message.make_query(name, rtype, **options)
        reply = dns.message.from_wire(self.exchange(query.to_wire(), tcp), one_rr_per_rrset=True)
        assert query.is_response(reply)
        return reply

    def ask(self, name, rtype="A"):
        return summary(self.reply(name, rtype))


def values(section):
    return [record.to_text() for rrset in section for record in rrset]


def summary(reply):
    """The answer's values in sorted order, else "NODATA" or the error's name."""
    if reply.rcode():
        return dns.rcode.to_text(reply.rcode())
    return sorted(values(reply.answer)) or "NODATA"
