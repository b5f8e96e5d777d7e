"""Question to records."""

import dns.flags
import dns.reversename
import pytest

from edgeproxy.cluster import names
from edgeproxy.cluster.records import Endpoint, Namespace, Service, ServicePort, SlicePort
from edgeproxy.dns import message as m
from edgeproxy.dns.explain import answers_for
from edgeproxy.dns.zone import Referral
from edgeproxy.scope.findings import ProbeResults
from tests.quick.dns.cluster import SVC, Answering, external, headless, node, slice_of, values
from tests.quick.scope import found

PORTS = (ServicePort("http", "TCP", 80), ServicePort("syslog", "UDP", 514))
WEB = Service("default", "web", cluster_ips=("10.96.0.20", "fd96::20"), ports=PORTS)
OUTSIDE = "SERVFAIL"  # The name was forwarded, and there is no upstream.
TYPES = ("A", "AAAA", "SRV", "TXT", "MX", "HTTPS", "ANY", "NS", "SOA", "CNAME", "PTR", "TYPE65280")


def reverse(address):
    return dns.reversename.from_address(address).to_text()


@pytest.fixture(scope="module")
def cluster():
    return Answering(
        Namespace("empty"),
        WEB,
        slice_of("web", "10.244.1.5", "10.244.1.2"),
        Service("default", "plain", cluster_ips=("10.96.0.21",), ports=(ServicePort("", "TCP", 443),)),
        headless("db"),
        slice_of(
            "db",
            Endpoint("10.244.1.2", "here", hostname="db-0"),
            Endpoint("10.244.1.3", "near"),
            Endpoint("10.244.1.4", "near", ready=False, hostname="db-2"),
            Endpoint("10.244.1.6", "near", ready=False, terminating=True),
        ),
        slice_of("db", "10.244.1.3", name="db-duplicate"),
        slice_of("db", Endpoint("fd44::2", "here", hostname="db-0"), "fd44:1::"),
        headless("portless"),
        slice_of("portless", "10.244.1.9", "10.96.0.21", ports=()),
        headless("unready", publish_not_ready=True),
        slice_of("unready", Endpoint("10.244.1.7", "here", ready=False, terminating=True)),
        slice_of("orphan", "10.244.1.8"),
        external("alias", f"Web.{SVC}."),
        external("chain", f"alias.{SVC}"),
        external("dangling", f"gone.{SVC}"),
        external("loop", f"loop.{SVC}"),
        external("outside", "example.com"),
        external("literal", "192.0.2.1"),
        external("unusable", "a..é"),
        stub_domains={"consul.cluster.local": ()},
    )


@pytest.mark.parametrize(
    ("name", "rtype", "expected"),
    [
        (f"web.{SVC}", "A", ["10.96.0.20"]),
        (f"WeB.{SVC.upper()}", "AAAA", ["fd96::20"]),
        (f"plain.{SVC}", "AAAA", "NODATA"),
        (f"10-244-1-5.web.{SVC}", "A", ["10.244.1.5"]),
        (f"db.{SVC}", "A", ["10.244.1.2", "10.244.1.3"]),
        (f"db.{SVC}", "AAAA", ["fd44:1::", "fd44::2"]),
        (f"db-0.db.{SVC}", "A", ["10.244.1.2"]),
        (f"db-0.db.{SVC}", "AAAA", ["fd44::2"]),
        (f"10-244-1-3.db.{SVC}", "AAAA", "NODATA"),
        (f"fd44-1--0.db.{SVC}", "AAAA", ["fd44:1::"]),
        (f"portless.{SVC}", "A", ["10.244.1.9", "10.96.0.21"]),
        (f"portless.{SVC}", "SRV", "NODATA"),
        (f"_http._tcp.web.{SVC}", "SRV", [f"0 100 80 web.{SVC}."]),
        (f"web.{SVC}", "SRV", [f"0 50 514 web.{SVC}.", f"0 50 80 web.{SVC}."]),
        (f"plain.{SVC}", "SRV", [f"0 100 443 plain.{SVC}."]),
        (f"10-244-1-5.web.{SVC}", "SRV", [f"0 100 8080 10-244-1-5.web.{SVC}."]),
        (
            f"_http._tcp.db.{SVC}",
            "SRV",
            [f"0 33 8080 {label}.db.{SVC}." for label in ("10-244-1-3", "db-0", "fd44-1--0")],
        ),
        (f"_http._tcp.web.{SVC}", "A", "NODATA"),
        (reverse("10.96.0.20"), "PTR", [f"web.{SVC}."]),
        (reverse("fd96::20"), "PTR", [f"web.{SVC}."]),
        (reverse("10.96.0.21"), "PTR", [f"plain.{SVC}."]),
        (reverse("10.244.1.2"), "PTR", [f"10-244-1-2.web.{SVC}.", f"db-0.db.{SVC}."]),
        (reverse("10.244.1.2"), "TXT", "NODATA"),
        (reverse("10.244.1.4"), "PTR", OUTSIDE),
        (reverse("10.244.1.8"), "PTR", OUTSIDE),
        ("1.244.10.in-addr.arpa", "PTR", OUTSIDE),
        ("020.0.96.10.in-addr.arpa", "PTR", OUTSIDE),
        ("dns-version.cluster.local", "TXT", ['"1.1.0"']),
        ("cluster.local", "NS", ["ns.dns.cluster.local."]),
        ("ns.dns.cluster.local", "A", ["169.254.96.16"]),
        ("1-2-3-4.empty.pod.cluster.local", "A", ["1.2.3.4"]),
        ("1-2-3-4.empty.pod.cluster.local", "AAAA", "NODATA"),
        ("fd01--1.empty.pod.cluster.local", "AAAA", ["fd01::1"]),
        (f"alias.{SVC}", "A", ["10.96.0.20", f"web.{SVC}."]),
        (f"chain.{SVC}", "AAAA", [f"alias.{SVC}.", "fd96::20", f"web.{SVC}."]),
        (f"chain.{SVC}", "CNAME", [f"alias.{SVC}."]),
        (f"alias.{SVC}", "SRV", "NODATA"),
        (f"dangling.{SVC}", "A", "NODATA"),
        (f"loop.{SVC}", "A", "NODATA"),
        (f"outside.{SVC}", "A", ["example.com."]),
        ("cluster.local", "AXFR", "REFUSED"),
        ("db.consul.cluster.local", "A", OUTSIDE),
        ("notcluster.local", "A", OUTSIDE),
        (r"x\007cluster.local", "A", OUTSIDE),
        (".", "NS", OUTSIDE),
    ],
)
def test_records(cluster, name, rtype, expected):
    assert cluster.ask(name, rtype) == cluster.ask(name, rtype) == expected


@pytest.mark.parametrize(
    "name",
    [
        *(f"{label}.{SVC}" for label in ("gone", "unready", "orphan", "literal", "unusable", "*", "any")),
        *(f"{label}.db.{SVC}" for label in ("db-1", "db-2", "10-244-1-2", "10-244-1-6", "a.b.c", "_udp")),
        *(f"{labels}.web.{SVC}" for labels in ("_http._udp", "_ftp._tcp", "http.tcp", "_._tcp", "_sctp")),
        *(f"{labels}.{SVC}" for labels in ("_tcp.plain", "x.alias", "x.y.alias", r"\255\000")),
        *(f"{labels}.pod.cluster.local" for labels in ("nope", "1-2-3-4.nope", "x.1-2-3-4.empty")),
        *(f"{label}.empty.pod.cluster.local" for label in ("1-2-3", "01-2-3-4", r"1\.2\.3\.4", "fe80--1%1")),
        *(f"{labels}.cluster.local" for labels in ("nope.svc", "web.empty.svc", "example.com", "x.dns")),
    ],
)
def test_a_missing_name_is_nxdomain_for_every_type(cluster, name):
    for rtype in TYPES:
        reply = cluster.reply(name, rtype)
        assert reply.rcode() == m.NXDOMAIN, rtype
        assert reply.flags & dns.flags.AA
        (soa,) = reply.authority
        assert (soa.name.to_text(), soa.ttl, soa[0].minimum) == ("cluster.local.", 30, 30)
        assert (str(soa[0].mname), str(soa[0].rname)) == (
            "ns.dns.cluster.local.",
            "hostmaster.cluster.local.",
        )


@pytest.mark.parametrize(
    "name",
    [
        *(f"{labels}cluster.local" for labels in ("", "svc.", "pod.", "dns.", "dns-version.", "empty.svc.")),
        *(f"{labels}.{SVC}" for labels in ("web", "db", "db-0.db", "_tcp.web", "_tcp.db", "dangling")),
        "empty.pod.cluster.local",
    ],
)
def test_a_name_that_exists_is_never_nxdomain(cluster, name):
    for rtype in TYPES:
        reply = cluster.reply(name, rtype)
        assert reply.rcode() == m.NOERROR, rtype
        assert bool(reply.answer) != bool(reply.authority)


def test_srv_and_ns_come_with_their_addresses(cluster):
    assert values(cluster.reply(f"web.{SVC}", "SRV").additional) == ["10.96.0.20", "fd96::20"]
    assert values(cluster.reply(f"db-0.db.{SVC}", "SRV").additional) == ["10.244.1.2", "fd44::2"]
    assert values(cluster.reply("cluster.local", "NS").additional) == ["169.254.96.16"]


def test_a_dashed_ptr_resolves_back_and_a_hostname_comes_first(cluster):
    first, second = values(cluster.reply(reverse("10.244.1.2"), "PTR").answer)
    assert first == f"db-0.db.{SVC}."
    assert cluster.ask(second) == ["10.244.1.2"]


def test_the_serial_is_the_time_of_the_last_change(monkeypatch):
    cluster = Answering()
    cluster.ask("cluster.local", "SOA")
    monkeypatch.setattr("time.time", lambda: 2_000_000_000)
    cluster.put(WEB)
    soa = "ns.dns.cluster.local. hostmaster.cluster.local. 2000000000 7200 1800 86400 30"
    assert cluster.ask("cluster.local", "SOA") == [soa]


def test_another_cluster_domain():
    cluster = Answering(WEB, cluster_domain="edge")
    assert cluster.ask("web.default.svc.edge") == ["10.96.0.20"]
    assert cluster.ask("gone.default.svc.edge") == "NXDOMAIN"
    assert cluster.ask(f"web.{SVC}") == OUTSIDE


def test_nothing_is_denied_before_there_is_cluster_state():
    cluster = Answering(WEB, synced=False)
    for name in (f"web.{SVC}", f"gone.{SVC}", "nope.svc.cluster.local", "example.com.cluster.local"):
        assert cluster.ask(name) == "SERVFAIL"
    assert cluster.ask("dns-version.cluster.local", "TXT") == ['"1.1.0"']
    referral = cluster.zone.lookup(m.name_of(reverse("10.96.0.20")), m.PTR, [])
    assert isinstance(referral, Referral)
    assert referral.completed(m.Answer(m.NXDOMAIN)).rcode == m.SERVFAIL
    cluster.sync()
    assert (cluster.ask(f"web.{SVC}"), cluster.ask(f"gone.{SVC}")) == (["10.96.0.20"], "NXDOMAIN")


SPREAD = [Endpoint(f"10.244.{n}.2", name, hostname=name) for n, name in enumerate(("here", "near", "far"), 1)]


@pytest.mark.parametrize(
    ("scope", "served", "named"),
    [
        ("node", "here", "here"),
        ("group", "here near", "here near"),
        ("group,cluster", "here near", "here near far"),
        ("group:west,node", "far", "here far"),
        ("cluster", "here near far", "here near far"),
    ],
)
def test_the_winning_tier_is_served_and_pods_of_every_tier_are_named(scope, served, named):
    cluster = Answering(headless("db", scope), slice_of("db", *SPREAD))
    assert cluster.ask(f"db.{SVC}") == [each.address for each in SPREAD if each.node in served]
    assert {value.split()[3].split(".")[0] for value in cluster.ask(f"db.{SVC}", "SRV")} == set(
        served.split()
    )
    for each in SPREAD:
        name = f"{each.hostname}.db.{SVC}."
        assert cluster.ask(name) == ([each.address] if each.node in named else "NXDOMAIN")
        assert cluster.ask(reverse(each.address), "PTR") == ([name] if each.node in named else OUTSIDE)


def test_what_looks_dead_is_left_out():
    ports = (SlicePort("http", "TCP", 80), SlicePort("admin", "TCP", 81))
    cluster = Answering(headless("db"), slice_of("db", *SPREAD, ports=ports))
    found.probe_results(
        cluster.view, ("default", "db"), ProbeResults({("here", "10.244.1.2"): frozenset({81})})
    )
    cluster.put()
    assert cluster.ask(f"db.{SVC}") == ["10.244.1.2", "10.244.2.2"]
    assert cluster.ask(f"_admin._tcp.db.{SVC}", "SRV") == [f"0 100 81 near.db.{SVC}."]
    found.dead_nodes(cluster.view, frozenset({"near"}))
    cluster.put()
    assert cluster.ask(f"db.{SVC}") == ["10.244.1.2"]


@pytest.mark.parametrize(
    ("asked", "pods", "expected"),
    [
        ("db-0", {"db-east-0": "near", "db-west-0": "far"}, "db-east-0"),
        ("db-12", {"db-east-1": "near", "db-east-12": "here"}, "db-east-12"),
        ("db-west-0", {"db-east-0": "near", "db-west-0": "far"}, "db-west-0"),
        ("db-0", {"db-west-0": "far"}, None),
        ("db", {"db-east": "near"}, None),
        ("db-0", {"db-east-0": "near", "db-0": "far"}, "db-0"),
        ("db-0", {"db-east-0": "near", "db-0": "unready"}, None),
        ("db-0", {"db-east-0": "unready"}, None),
        ("east-db-0", {"east-db-east-0": "near"}, "east-db-east-0"),
        ("db-east-0", {"db-east-east-0": "near"}, "db-east-east-0"),
        ("db-0", {"db-east-east-0": "near"}, None),
        ("db-us-0", {"db-us-east-0": "far"}, None),
    ],
)
def test_a_statefulsets_own_names_mean_this_groups_pods(asked, pods, expected):
    addresses = {name: f"10.244.1.{number}" for number, name in enumerate(pods, 2)}
    endpoints = (
        Endpoint(addresses[name], where.replace("unready", "near"), where != "unready", hostname=name)
        for name, where in pods.items()
    )
    cluster = Answering(headless("db"), slice_of("db", *endpoints))
    assert cluster.ask(f"{asked}.db.{SVC}") == ([addresses[expected]] if expected else "NXDOMAIN")


def test_a_statefulsets_own_names_follow_this_nodes_group():
    pods = (
        Endpoint("10.244.2.2", "near", hostname="db-east-0"),
        Endpoint("10.244.3.2", "far", hostname="db-west-0"),
    )
    cluster = Answering(headless("db", "cluster"), slice_of("db", *pods))
    for group, expected in (("east", ["10.244.2.2"]), ("west", ["10.244.3.2"]), ("", "NXDOMAIN")):
        cluster.put(node("here", group))
        assert cluster.ask(f"db-0.db.{SVC}") == expected


def test_a_hostname_that_is_no_label_spoils_only_its_own_name():
    pods = Endpoint("10.244.1.2", "here", hostname="x" * 64), Endpoint("10.244.1.3", "here", hostname="日本")
    cluster = Answering(headless("db"), slice_of("db", *pods, "10.244.1.4"))
    assert len(cluster.ask(f"db.{SVC}")) == 3
    assert cluster.ask(f"db.{SVC}", "SRV") == [f"0 100 8080 10-244-1-4.db.{SVC}."]
    assert cluster.ask(reverse("10.244.1.3"), "PTR") == OUTSIDE


def test_a_namespaces_scope_applies_at_once():
    cluster = Answering(headless("db"), slice_of("db", *SPREAD))
    assert len(cluster.ask(f"db.{SVC}")) == 2
    cluster.put(Namespace("default", scope="node"))
    assert cluster.ask(f"db.{SVC}") == ["10.244.1.2"]
    cluster.put(Service("default", "db", headless=True, annotations={names.SCOPE: "cluster"}))
    assert len(cluster.ask(f"db.{SVC}")) == 3


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("web", ["A 10.96.0.20", "AAAA fd96::20"]),
        ("portless", ["A 10.244.1.9", "A 10.96.0.21"]),
        ("outside", ["CNAME example.com."]),
        ("unready", ["NXDOMAIN"]),
        ("gone", ["NXDOMAIN"]),
    ],
)
def test_explain(cluster, name, expected):
    assert answers_for(cluster.view, "cluster.local", ("default", name)) == expected
