"""The agent and real CoreDNS read one API server, and are asked the same about generated clusters.

The agent is asked twice: by a pod, which the kernel answers where it can, and by the node, which Python does.
"""

import random
from contextlib import closing

import dns.rcode
import dns.rdatatype
import dns.reversename
import pytest

from edgeproxy.lab import objects
from edgeproxy.lab.network import CLOUD_ADDRESS
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.admin.operating import metric
from tests.lab.dns.upstream import Upstream, ask, query
from tests.lab.kernel_dns.privilege import MAY_LOAD
from tests.quick.dns.cluster import SVC

DNS = "169.254.96.16"
NAMESPACES = ("default", "team", "svc")
NAMES = [(namespace, f"s{number}") for namespace in NAMESPACES for number in range(5)]
PORTS = (("http", "TCP"), ("syslog", "UDP"), ("sig", "SCTP"))
HOSTNAMES = ("p-0", "p-1", "shared")
POOLS = {4: [f"10.244.7.{n}" for n in range(1, 13)], 6: [f"fd44:7::{n:x}" for n in range(9, 17)]}
OUTSIDE = {
    ("example.com", "A"): ["192.0.2.1", "192.0.2.2"],
    ("example.com", "AAAA"): ["2001:db8::1"],
    ("www.example.com", "CNAME"): ["example.com."],
    ("v4.example.com", "A"): ["192.0.2.4"],
    ("12.7.244.10.in-addr.arpa", "PTR"): ["host.example.com."],
}
COREFILE = """.:53 {{
    kubernetes cluster.local in-addr.arpa ip6.arpa {{
        kubeconfig {kubeconfig} lab
        pods insecure
        fallthrough in-addr.arpa ip6.arpa
        ttl 30
    }}
    forward . {upstream}
}}
"""


class Pair:
    def __init__(self, lab, api):
        self.lab, self.api = lab, api
        site = lab.site("shop")
        node, self.theirs = site.node("a1"), site.outsider("coredns")
        self.pod = node.pod("client")
        api.apply(objects.node(node), *map(objects.namespace, (*NAMESPACES[1:], "empty")))
        (corefile := lab.folder / "Corefile").write_text(
            COREFILE.format(kubeconfig=api.kubeconfig, upstream=CLOUD_ADDRESS)
        )
        self.theirs.start("coredns", "coredns", "-conf", corefile)
        node.start_agent(*api.agent_flags, "--upstream", CLOUD_ADDRESS)
        self._markers = 0
        if MAY_LOAD:
            wait_for(
                lambda: "edgeproxy" in node.run("tc", "filter", "show", "dev", self.pod.port, "ingress"),
                "the filter",
                60,
            )

    def catch_up(self):
        """Each kind is watched in order, so whoever has seen the last Service and slice has seen them all."""
        self._markers += 1
        name = f"marker{self._markers}"
        members = [{"addresses": ["10.244.99.1"]}]
        self.api.apply(objects.service(name, "None"), objects.endpoint_slice(name, members))
        for server in (DNS, self.theirs.ip4):
            wait_equal(lambda: ask(self.pod, server, f"{name}.{SVC}", timeout=0.5), ["10.244.99.1"], 60)  # noqa: B023

    def both(self, name, rtype):
        return tuple(ask(self.pod, server, name, rtype, tcp=True) for server in (DNS, self.theirs.ip4))

    def differences(self, questions):
        for name, rtype in questions:
            *ours, theirs = (
                comparable(query(client, server, name, rtype, tcp=rtype == "SRV", use_edns=0))
                for client, server in ((self.pod, DNS), (self.pod.node, DNS), (self.pod, self.theirs.ip4))
            )
            if ours != [theirs, theirs]:
                yield name, rtype, ours, theirs


@pytest.fixture
def pair(lab, api):
    with closing(Upstream(lab.cloud, CLOUD_ADDRESS, records=OUTSIDE)):
        yield Pair(lab, api)


def comparable(reply):
    """All but the order, the SOA's serial, SRV weights, and TTLs where an upstream had a say."""
    forwarded = any(
        word in str(rrset) for rrset in reply.answer + reply.authority for word in ("example.", ".test.")
    )

    def text(rrset):
        masked = {dns.rdatatype.SOA: {"serial": 0}, dns.rdatatype.SRV: {"weight": 0}}.get(rrset.rdtype, {})
        ttl = "-" if forwarded else rrset.ttl
        return f"{rrset.name} {ttl} {rrset.rdtype.name} {rrset[0].replace(**masked)}"

    return dns.rcode.to_text(reply.rcode()), [sorted(set(map(text, each))) for each in reply.sections[1:]]


def generate(rng):
    for index, (namespace, name) in enumerate(NAMES):
        kind = rng.choice(("v4", "v6", "dual", "headless", "headless", "headless", "alias", "absent"))
        if kind == "absent":
            continue
        if kind == "alias":
            inside = "{1}.{0}.svc.cluster.local".format(*rng.choice(NAMES))
            target = rng.choice(
                (inside, inside, f"{inside}.", "www.example.com", "v4.example.com", "gone.test")
            )
            yield objects.service(name, namespace=namespace, type="ExternalName", externalName=target)
            continue
        v4, v6 = f"10.96.7.{index + 1}", f"fd96::7:{index + 1}"
        addresses = {"v4": [v4], "v6": [v6], "dual": [v4, v6], "headless": ["None"]}[kind]
        chosen = rng.sample(PORTS, rng.randint(kind != "headless", 3))
        if len(chosen) == 1 and rng.random() < 0.4:
            chosen = [("", "TCP")]
        ports = [{"name": port, "protocol": proto, "port": 80 + n} for n, (port, proto) in enumerate(chosen)]
        yield objects.service(
            name, *addresses, namespace=namespace, ports=ports, publishNotReadyAddresses=rng.random() < 0.2
        )
        for number in range(rng.randint(0, 3)):
            family, shift = rng.choice((4, 4, 6)), rng.choice((8000, 8000, 9000))
            members = [generate_endpoint(rng, each) for each in rng.sample(POOLS[family], rng.randint(0, 4))]
            slice_ports = [port | {"port": port["port"] + shift} for port in ports]
            yield objects.endpoint_slice(name, members, family, namespace, f"{name}-{number}", slice_ports)


def generate_endpoint(rng, address):
    conditions = rng.choice(
        (
            {},
            {"ready": True},
            {"ready": True},
            {"ready": False},
            {"ready": False, "serving": True, "terminating": True},
        )
    )
    hostname = {"hostname": rng.choice(HOSTNAMES)} if rng.random() < 0.5 else {}
    return {"addresses": [address], "conditions": conditions, **hostname}


def questions_about(cluster):
    for namespace in (*NAMESPACES, "empty", "gone"):
        for prefix in (
            f"{namespace}.svc",
            f"{namespace}.pod",
            f"1-2-3-4.{namespace}.pod",
            f"fd--1.{namespace}.pod",
        ):
            yield from ((f"{prefix}.cluster.local", rtype) for rtype in ("A", "AAAA"))
    yield from ((name, "A") for name in ("cluster.local", "svc.cluster.local", "example.com.cluster.local"))
    yield from (("cluster.local", "SOA"), ("dns-version.cluster.local", "TXT"), ("www.example.com", "A"))
    addresses = [*POOLS[4], *POOLS[6]]
    for namespace, name in NAMES:
        service = f"{name}.{namespace}.svc.cluster.local"
        own = [
            each
            for each in cluster
            if each["metadata"]["namespace"] == namespace and each["metadata"]["name"].split("-")[0] == name
        ]
        yield from ((service, rtype) for rtype in ("A", "AAAA", "SRV", "CNAME", "MX"))
        spec = own[0]["spec"] if own else {}
        addresses += [each for each in spec.get("clusterIPs", ()) if each != "None"]
        if "externalName" not in spec:  # Names below one are among the known differences.
            yield from (
                (f"_{port}._{proto}.{service}".lower(), "SRV") for port, proto in (*PORTS, ("http", "UDP"))
            )
            members = {member["addresses"][0] for each in own[1:] for member in each["endpoints"]}
            for label in (*HOSTNAMES, *sorted(each.replace(".", "-").replace(":", "-") for each in members)):
                yield from ((f"{label}.{service}", rtype) for rtype in ("A", "AAAA", "SRV"))
    yield from ((str(dns.reversename.from_address(each)), "PTR") for each in addresses)


def test_generated_clusters(pair):
    asked = 0
    for seed in range(4):
        cluster = list(generate(random.Random(seed)))
        pair.api.apply(*cluster)
        pair.catch_up()
        questions = list(questions_about(cluster))
        assert list(pair.differences(questions)) == [], f"seed {seed}"
        asked += len(questions)
        pair.api.delete(*cluster)
    assert asked > 1500
    assert not MAY_LOAD or metric(pair.pod.node, "dns_kernel_answers_total") > asked / 4


WEB, WEB_A, ALIAS = f"web.{SVC}", ["10.96.0.20"], f"alias.{SVC}"

KNOWN_DIFFERENCES = [  # (name, type, ours, CoreDNS 1.8.4's)
    # Later versions of CoreDNS agree with us.
    (f"*.{SVC}", "SRV", "NXDOMAIN", None),
    ("web.any.svc.cluster.local", "A", "NXDOMAIN", WEB_A),
    (f"gone.{SVC}", "TXT", "NXDOMAIN", "NODATA"),
    (f"x.{ALIAS}", "A", "NXDOMAIN", [*WEB_A, f"{WEB}."]),
    (f"x.y.{ALIAS}", "A", "NXDOMAIN", [*WEB_A, f"{WEB}."]),
    (f"fd44-1--0.db.{SVC}", "AAAA", ["fd44:1::"], "NXDOMAIN"),
    (f"fd44-1--.db.{SVC}", "AAAA", "NXDOMAIN", ["fd44:1::"]),
    ("01-2-3-4.default.pod.cluster.local", "A", "NXDOMAIN", ["1.2.3.4"]),
    # Whether a name exists does not depend on the type, and a name with children exists (RFC 8020).
    (f"gone.{SVC}", "SOA", "NXDOMAIN", "NODATA"),
    ("dns-version.cluster.local", "A", "NODATA", "NXDOMAIN"),
    ("20.0.96.10.in-addr.arpa", "A", "NODATA", "NXDOMAIN"),
    ("dns.cluster.local", "A", "NODATA", "NXDOMAIN"),
    (f"_tcp.{WEB}", "SRV", "NODATA", "NXDOMAIN"),
    # Accidents of its parser.
    (f"tcp.tcp.{WEB}", "SRV", "NXDOMAIN", [f"0 100 80 {WEB}."]),
    (f"_tcp._tcp.{WEB}", "A", "NODATA", WEB_A),
    ("x.1-2-3-4.default.pod.cluster.local", "A", "NXDOMAIN", ["1.2.3.4"]),
    ("1-2-3-4.default.pod.cluster.local", "SRV", "NODATA", None),
    # Without its Service, a slice has no scope.
    ("8.1.244.10.in-addr.arpa", "PTR", "NXDOMAIN", [f"10-244-1-8.orphan.{SVC}."]),
]


def test_known_differences(pair):
    pair.api.apply(
        objects.service("web", *WEB_A),
        objects.service("alias", type="ExternalName", externalName=WEB),
        objects.service("db", "None"),
        objects.endpoint_slice("db", [{"addresses": ["fd44:1::"]}], family=6),
        objects.endpoint_slice("orphan", [{"addresses": ["10.244.1.8"]}]),
    )
    pair.catch_up()
    seen = []
    for name, rtype, _, theirs in KNOWN_DIFFERENCES:
        answers = pair.both(name, rtype)
        some_records = theirs is None and isinstance(answers[1], list)
        seen.append((name, rtype, answers[0], None if some_records else answers[1]))
    assert seen == KNOWN_DIFFERENCES
