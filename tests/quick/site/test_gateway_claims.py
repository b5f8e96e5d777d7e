import pytest

from edgeproxy.cluster import names
from edgeproxy.cluster.records import Endpoint, Service, ServicePort
from edgeproxy.scope.choice import Pool, ScopedService
from edgeproxy.scope.policy import Scope
from edgeproxy.site.gateway.claims import MAX_ADDRESSES, claims_of, router_ids
from edgeproxy.site.gateway.election import priority
from edgeproxy.site.members import Identity, Member

CIDRS = ("192.0.2.0/24", "2001:db8::/64", "224.0.0.0/4")


def service(name, text, port=80, protocol="TCP", **fields):
    ports = (ServicePort("", protocol, port),)
    return Service("default", name, ports=ports, annotations={names.GATEWAY_ADDRESSES: text}, **fields)


@pytest.mark.parametrize(
    ("text", "addresses", "refusal"),
    [
        ("park=192.0.2.10, yard=192.0.2.20", ["192.0.2.10"], ""),
        (" park = 192.0.2.10 ,park=2001:DB8:0::1,", ["192.0.2.10", "2001:db8::1"], ""),
        ("park=2001:db8::1, park=2001:db8:0::1", ["2001:db8::1"], ""),
        ("*=192.0.2.9", ["192.0.2.9"], ""),
        ("*=192.0.2.9, park=192.0.2.10", ["192.0.2.10"], ""),
        ("yard=nonsense", [], ""),
        ("", [], ""),
        ("192.0.2.10, park=192.0.2.11", ["192.0.2.11"], "is not GROUP=ADDRESS"),
        ("park=192.0.2.10/24", [], "is not an IP address"),
        ("park=2001:db8::1%eth0\n}", [], "is not an IP address"),
        ("park=", [], "is not an IP address"),
        ("park=198.51.100.1", [], "outside the agent's --gateway-cidr"),
        ("park=224.0.0.18", [], "not an address that a host on a LAN can have"),
        ("park=::ffff:192.0.2.1", [], "not an address that a host on a LAN can have"),
        ("park=192.0.2.1", [], "is the router"),
    ],
)
def test_the_annotation(text, addresses, refusal):
    claims = claims_of([service("web", text)], "park", CIDRS, {"192.0.2.1": "the router"})
    assert list(claims.by_address) == addresses
    assert [refusal in told[0] for told in claims.refusals.values()] == [True] * bool(refusal)


def test_without_the_flag_nothing_is_accepted():
    claims = claims_of([service("web", "*=192.0.2.9")], "park", (), {})
    assert not claims.by_address
    assert "it is not set" in claims.refusals["default", "web"][0]


def test_a_clash_is_the_same_port_and_protocol_and_the_older_wins():
    text = "*=192.0.2.9"
    services = [
        service("a-young", text, created="2026-03"),
        service("old", text, created="2026-01"),
        service("udp", text, protocol="UDP", created="2026-04"),
        service("tls", text, 443, created="2026-05"),
    ]
    claims = claims_of(services, "park", CIDRS, {})
    assert [each.name for each in claims.by_address["192.0.2.9"]] == ["old", "udp", "tls"]
    assert list(claims.refusals) == [("default", "a-young")]


def test_addresses_are_bounded_and_their_routers_distinct():
    services = [service(f"s{i:03}", f"*=2001:db8::{255 * i:x}") for i in range(1, MAX_ADDRESSES + 3)]
    claims = claims_of(services, "park", CIDRS, {})
    assert (len(claims.by_address), len(claims.refusals)) == (MAX_ADDRESSES, 2)
    assert len(set(router_ids(claims.by_address).values()) & set(range(1, 256))) == MAX_ADDRESSES


def local(*nodes, dead=()):
    pools = tuple(Pool(0, 4, (), (Endpoint("10.1.0.1", node),), dead=node in dead) for node in nodes)
    return ScopedService(Service("default", "web", external_local=True), Scope((), ""), pools)


@pytest.mark.parametrize(
    ("services", "order"),
    [
        ([local("plain", "labelled")], ["labelled", "plain"]),
        ([local("plain")], ["plain"]),
        ([local("plain", "labelled", dead=["labelled"])], ["plain"]),
        ([local("plain", dead=["plain"])], ["plain"]),  # All look dead, so the cluster's answer stands.
        ([local("plain", "labelled"), local("plain")], ["plain", "labelled"]),
        ([local("plain"), local("labelled")], ["plain"]),  # The younger cannot cost the older its address.
    ],
)
def test_who_may_hold_an_address(services, order):
    members = [Member(Identity("plain", 1), ""), Member(Identity("labelled", 2), "", preferred_gateway=True)]
    ranks = {member.name: priority(member, services, "192.0.2.9") for member in members}
    assert sorted((name for name in ranks if ranks[name]), key=ranks.get, reverse=True) == order
    assert max(ranks.values()) < 255  # That is the address's owner, to VRRP.
