from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeproxy.host.facts import HostFacts, Link
from edgeproxy.site.gateway import link_reports
from edgeproxy.site.gateway.claims import MAX_ADDRESSES
from edgeproxy.site.gateway.eligibility import NO_NODE_ADDRESS, Candidacy, Standing, obstacle
from edgeproxy.site.gateway.hearing import Hearing
from edgeproxy.site.gateway.link_reports import MAX_MACS, Report
from edgeproxy.site.gateway.placement import NO_LINK, Placement, Reach, place, reserved_addresses
from edgeproxy.site.members import Identity, Member, Roster


def link(name, *prefixes, **more):
    addresses = tuple(each.partition("/")[0] for each in prefixes)
    index = int.from_bytes(name.encode())
    return Link(name, index, addresses=addresses, prefixes=prefixes, **{"mac": b"123456", **more})


OWN, SECOND = link("eth0", "192.168.1.11/24"), link("eth1", "10.2.0.11/24")
BRIDGE = link("br0", "10.2.0.11/24", kind="bridge")
PORTS = [link("eth1", master=BRIDGE.index, carrier=False), link("vnet0", master=BRIDGE.index, kind="tun")]


@pytest.mark.parametrize(
    ("others", "named", "was_known", "expected"),
    [
        ([SECOND], "", False, "eth1"),
        ([SECOND], "eth0", False, "eth1"),
        ([], "", False, "eth0"),
        ([], "", True, NO_LINK),
        ([link("wg0", "10.2.0.5/24", mac=b"")], "", False, "eth0"),
        ([link("wg0", "10.7.0.5/24", mac=b"")], "wg0", False, "wg0 is not an Ethernet link"),
        ([link("wide", "10.0.0.1/8"), SECOND], "", False, "eth1"),
        ([link("eth2", "10.2.0.12/24", carrier=False), SECOND], "", False, "eth1"),
        ([SECOND, link("eth2", "10.2.0.12/24")], "eth2", False, "eth2"),
        ([SECOND, link("eth2", "10.2.0.12/24", carrier=False)], "eth2", False, "eth2 has no carrier"),
        ([BRIDGE, link("veth1a2b", master=BRIDGE.index, kind="veth")], "", False, "eth0"),
        ([BRIDGE, *PORTS], "", False, "br0 has no carrier"),
        (
            [link("eth1", "10.2.0.100/32", gateway_addresses=("10.2.0.100",))],
            "eth1",
            True,
            "eth1 has no IPv4 address of its own",
        ),
    ],
)
def test_where_an_address_belongs(others, named, was_known, expected):
    placement = place("10.2.0.100", HostFacts((OWN, *others)), OWN, named, was_known)
    assert (placement.obstacle or placement.link.name) == expected


def test_an_address_that_is_only_held_is_not_the_nodes_own():
    held = link(
        "eth0", "10.2.0.11/24", "10.2.0.9/32", gateway_addresses=("10.2.0.9",), default_routers=("10.2.0.1",)
    )
    assert reserved_addresses(HostFacts((held,))).keys() == {
        "10.2.0.0",
        "10.2.0.1",
        "10.2.0.11",
        "10.2.0.255",
    }


@pytest.mark.parametrize(
    ("holding", "counts", "heard"),
    [(False, "0012222223", "nnyyyynnny"), (True, "0000001111111", "yyyynnyyyyynn")],
)
def test_a_link_falls_silent_sooner_for_a_standby(holding, counts, heard):
    hearing, seen = Hearing(), ""
    assert hearing.hears(1, holding) == holding
    for count in counts:
        hearing.note({1: int(count)}, [1] if holding else [])
        seen += "y" if hearing.hears(1, holding) else "n"
    assert seen == heard


def test_the_largest_report_passes_a_socket_filter_whole():
    macs = frozenset(bytes([each]) * 6 for each in range(MAX_MACS))
    report = Report(macs, dict.fromkeys(range(1, MAX_ADDRESSES + 1), Reach.OTHER_LAN | Reach.SERVES))
    behind_ip_header = link_reports.pack(report, True)[: 160 - 20]
    assert link_reports.unpack(behind_ip_header) == (report, True)


@given(st.binary(max_size=40))
def test_any_packet_is_a_report_or_is_passed_over(tail):
    assert link_reports.unpack(b"\x31\x65" + tail) is None  # An advert.
    read = link_reports.unpack(b"\x3f\x00\x00\x01\x01\x00\x00\x00" + tail)
    assert (read is not None) == (len(tail) == 8)


A, B = Member(Identity("a", 1), "192.168.1.11"), Member(Identity("b", 2), "192.168.1.12")
FAR = Member(Identity("b", 2), "192.168.9.12")
SERVICES = [SimpleNamespace(service=SimpleNamespace(cluster_ips=("10.96.0.9",), external_local=False))]
GUESSED, KNOWN = Placement(OWN), Placement(SECOND, known=True)
UNHEARD = "this node cannot hear b, which may hold it"


@pytest.mark.parametrize(
    ("placement", "known", "standing", "expected"),
    [
        (GUESSED, {}, {}, ""),
        (GUESSED, {"reaches": {"b": Reach.OTHER_LAN}}, {}, NO_LINK),
        (GUESSED, {"reaches": {"b": Reach.OWN_LAN}}, {}, ""),
        (GUESSED, {"reaches": {"b": Reach.OWN_LAN}}, {"roster": Roster("g", A, {"b": FAR})}, NO_LINK),
        (KNOWN, {}, {"relayed": frozenset("b")}, UNHEARD),
        (KNOWN, {"reaches": {"b": Reach(0)}}, {"relayed": frozenset("b")}, ""),
        (KNOWN, {}, {"cut_off": True}, ""),
        (KNOWN, {"answering": "b"}, {"cut_off": True}, UNHEARD),
        (GUESSED, {}, {"cut_off": True}, NO_NODE_ADDRESS),
        (KNOWN, {"answering": "b", "unheard_looks": 1}, {"isolated": True}, UNHEARD),
        (KNOWN, {"answering": "b", "unheard_looks": 4}, {}, ""),
        (KNOWN, {"answering": "b", "unheard_looks": 5}, {}, UNHEARD),
        (KNOWN, {"answering": "a", "unheard_looks": 5}, {"roster": Roster("g", B, {"a": A})}, ""),
        (KNOWN, {"address": "fd00::9"}, {}, "no Service on it has a ClusterIP in IPv6"),
    ],
)
def test_who_may_stand(placement, known, standing, expected):
    candidacy = Candidacy(**{"address": "10.2.0.100", "services": SERVICES, "placement": placement, **known})
    standing = Standing(**{"roster": Roster("g", A, {"b": B}), "node_link": "eth0", **standing})
    assert obstacle(candidacy, standing) == expected
