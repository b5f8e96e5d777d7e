import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeproxy.host.facts import HostFacts, Link
from edgeproxy.site.gateway import link_reports
from edgeproxy.site.gateway.claims import MAX_ADDRESSES
from edgeproxy.site.gateway.hearing import Hearing
from edgeproxy.site.gateway.link_reports import MAX_MACS, Reach, Report
from edgeproxy.site.gateway.placement import NO_LINK, place, reserved_addresses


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
