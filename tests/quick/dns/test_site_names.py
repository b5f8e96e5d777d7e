"""The site's own names: what the files say, and what is answered. dnspython reads the same zone file."""

import dns.rdatatype
import dns.zone
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeproxy.cluster.records import Service
from edgeproxy.dns import hosts_file, zone_file
from edgeproxy.dns import message as m
from edgeproxy.dns.site_names import BadLineError, SiteNames, checked
from tests.quick.dns.cluster import SVC, Answering, external, values

FORWARDED = "SERVFAIL"  # There is no upstream.
WEB = Service("default", "web", cluster_ips=("10.96.0.20",))
FULL_ZONE = r"""
$TTL 1h30m
$ORIGIN plant.example.
@ IN SOA ns admin (2024 ; serial
        1h 10m 1w 60)
        NS ns
        mx 10 @
ns 60 IN A 192.0.2.1
   IN 5m AAAA 2001:db8::1
   ; an indented comment
WWW cname @
_ipp._tcp SRV 0 5 631 ns
Hall\032A._ipp._tcp TXT "a; \"b\"" c "\200(" ""
@ CAA 0 issue "ca.example"
sip NAPTR 10 20 "s" "SIP+D2U" "" _sip._udp
$ORIGIN lab
@ NS ns.plant.example.
"""
OVERLAY = f"""
api.example.com CNAME web.{SVC}
gone.example.com CNAME gone.{SVC}
away.example.com CNAME example.org
loop.example.com CNAME loop.example.com
*.apps.example.com A 192.0.2.2
own.apps.example.com TXT text
*.cdn.example.com CNAME api.example.com
*.local A 192.0.2.3
old.{SVC} CNAME web.{SVC}
web.{SVC} A 192.0.2.4
96.10.in-addr.arpa SOA ns admin 1 1 1 1 1
"""
HOSTS = "192.0.2.9 Printer.shop printer. # hall\n192.0.2.9 other\nfd00::9\tprinter\nfe80::1%lo0 localhost"


def read(syntax, text):
    return checked(syntax.read(text.split("\n")), ("cluster", "local"))


@pytest.fixture(scope="module")
def cluster():
    made = Answering(WEB, external("printer", "printer.shop"))
    files = read(hosts_file, HOSTS), read(zone_file, FULL_ZONE), read(zone_file, OVERLAY)
    made.responder.set_site_names(SiteNames(files, [("corp", "plant", "example")]))
    return made


def test_a_zone_file_means_what_it_means_to_another_reader(cluster):
    theirs = dns.zone.from_text(FULL_ZONE, "plant.example.", relativize=False)
    sets = list(theirs.iterate_rdatasets())
    assert len(sets) == len(read(zone_file, FULL_ZONE)) == 11
    for name, records in sets:
        (ours,) = cluster.reply(name, dns.rdatatype.to_text(records.rdtype)).answer
        assert (set(ours), ours.ttl) == (set(records), records.ttl)


@pytest.mark.parametrize(
    ("name", "rtype", "expected"),
    [
        ("PRINTER.shop", "A", ["192.0.2.9"]),
        ("printer", "AAAA", ["fd00::9"]),
        ("printer.shop", "AAAA", "NODATA"),
        ("9.2.0.192.in-addr.arpa", "PTR", ["printer.shop."]),
        ("localhost", "AAAA", FORWARDED),
        ("shop", "A", FORWARDED),
        ("x.printer.shop", "A", FORWARDED),
        (f"printer.{SVC}", "A", ["192.0.2.9", "printer.shop."]),
        ("api.example.com", "A", ["10.96.0.20", f"web.{SVC}."]),
        ("api.example.com", "AAAA", [f"web.{SVC}."]),
        ("gone.example.com", "A", "NXDOMAIN"),
        ("away.example.com", "A", FORWARDED),
        ("away.example.com", "CNAME", ["example.org."]),
        ("loop.example.com", "A", "SERVFAIL"),
        ("a.b.apps.example.com", "A", ["192.0.2.2"]),
        ("a.apps.example.com", "AAAA", "NODATA"),
        ("apps.example.com", "A", FORWARDED),
        ("own.apps.example.com", "A", "NODATA"),
        ("x.own.apps.example.com", "A", FORWARDED),
        ("x.cdn.example.com", "A", ["10.96.0.20", "api.example.com.", f"web.{SVC}."]),
        ("missing.plant.example", "A", "NXDOMAIN"),
        ("_tcp.plant.example", "A", "NODATA"),
        ("x.lab.plant.example", "A", FORWARDED),
        ("x.corp.plant.example", "A", FORWARDED),
        ("example.com.cluster.local", "A", "NXDOMAIN"),
        (f"old.{SVC}", "A", ["10.96.0.20", f"web.{SVC}."]),
        (f"web.{SVC}", "A", ["10.96.0.20"]),
        ("20.0.96.10.in-addr.arpa", "PTR", [f"web.{SVC}."]),
        ("21.0.96.10.in-addr.arpa", "PTR", "NXDOMAIN"),
    ],
)
def test_answers(cluster, name, rtype, expected):
    assert cluster.ask(name, rtype) == cluster.ask(name, rtype) == expected


def test_an_alias_comes_first_and_follows_its_service_and_its_file():
    cluster = Answering()
    cluster.responder.set_site_names(SiteNames([read(zone_file, OVERLAY.replace(f"\nweb.{SVC}", "\nx"))]))
    assert cluster.ask("api.example.com") == "NXDOMAIN"
    cluster.put(WEB)
    assert values(cluster.reply("api.example.com").answer) == [f"web.{SVC}.", "10.96.0.20"]
    later = read(hosts_file, "192.0.2.5 api.example.com")
    cluster.responder.set_site_names(SiteNames([read(zone_file, OVERLAY), later]))
    assert cluster.ask("api.example.com") == ["192.0.2.5"]


@pytest.mark.parametrize(
    ("syntax", "line", "cause"),
    [
        (zone_file, "a A 192.0.2.300", "300"),
        (zone_file, "a A 010.0.2.3", "Leading zeros"),
        (zone_file, "a AAAA 192.0.2.3", "192.0.2.3"),
        (zone_file, "a A 192.0.2.3 192.0.2.4", "not 2 fields"),
        (zone_file, "a A 192.0.2.3 # hall", "a comment starts with"),
        (zone_file, "a 192.0.2.3", "not one of the types"),
        (zone_file, "  a A 192.0.2.3", "not 2 fields"),
        (zone_file, "a", "not one of the types"),
        (zone_file, 'a TXT "open', "quote is not closed"),
        (zone_file, "a TXT ( open", "bracket is not closed"),
        (zone_file, "a TXT x )", "do not match"),
        (zone_file, f"a TXT {'x' * 256}", "too long"),
        (zone_file, "a SRV 0 0 70000 b", "70000"),
        (zone_file, "a 99999999999 A 192.0.2.3", "not a TTL"),
        (zone_file, "a..b A 192.0.2.3", "not a name"),
        (zone_file, "a CNAME https://b/", "not a name"),
        (zone_file, f"{'a' * 64} A 192.0.2.3", "too long"),
        (zone_file, "@ A 192.0.2.3", "no name"),
        (zone_file, "first CNAME b", "no other record"),
        (zone_file, "*.svc.cluster.local A 192.0.2.3", "wildcard"),
        (zone_file, "$INCLUDE other", "only directives"),
        (hosts_file, "printer 192.0.2.3", "not an IP address"),
        (hosts_file, "192.0.2.3", "needs a name"),
        (hosts_file, "192.0.2.3 a,b", "not a host name"),
        (hosts_file, "192.0.2.3 *.apps", "--dns-records"),
    ],
)
def test_a_mistake_gets_its_line_and_cause(syntax, line, cause):
    good = "first A 192.0.2.1" if syntax is zone_file else "192.0.2.1 first"
    with pytest.raises(BadLineError, match=f"^line 3: .*{cause}"):
        read(syntax, f"{good}\n\n{line}\n{good}")


@given(st.lists(st.sampled_from([*FULL_ZONE.split(), *HOSTS.split(), "\n", "\\", "\0", "é", "*", ".", "-1"])))
def test_any_text_is_read_or_refused(words):
    for syntax in (zone_file, hosts_file):
        try:
            records = read(syntax, " ".join(words).replace("\n ", "\n"))
        except BadLineError:
            continue
        assert all(sum(map(len, each.owner)) < m.MAX_NAME and all(each.owner) for each in records)
