"""When a writer updates, rewrites, skips and retires."""

import asyncio
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeproxy.dataplane.backend import BackendError
from edgeproxy.dataplane.model import Frontend, HostRules, Verdict, Vip
from edgeproxy.dataplane.writer import Writer
from edgeproxy.scope.findings import HopRules
from tests.quick.dataplane.kernel import Kernel

RULES, PODS = HostRules(), ("10.244.0.0/16", "fd44::/16")


def frontend(number, action=Verdict.REFUSE, protocol="udp", family=4):
    address = f"10.96.0.{number}" if family == 4 else f"fd96::{number}"
    return Frontend(Vip(family, address, protocol, 80), ("default", f"svc{number}"), "", action)


def write(writer, *frontends, gone=(), rules=RULES, pods=PODS, **options):
    """Return the calls that it took."""
    writer.want({each.vip: each for each in frontends} | {each.vip: None for each in gone})
    writer.write(rules, pods, **options)
    return writer.backend.take_calls()


def started(*frontends, family=4):
    writer = Writer(family, Kernel())
    write(writer, *frontends)
    writer.take_unswept()
    return writer


def test_it_rewrites_once_and_then_writes_only_changes():
    writer = Writer(4, Kernel())
    assert write(writer, frontend(1)) == "rewrite host"
    assert write(writer, frontend(2)) == "update"
    assert write(writer, frontend(2)) == ""
    writer.want({frontend(1).vip: None})
    assert write(writer, frontend(1)) == "", "a change that was undone before the write"


def test_it_rewrites_when_distrusted_or_its_own_familys_pod_ranges_change():
    writer = started(frontend(1))
    writer.distrust()
    assert write(writer) == "rewrite host"
    assert write(writer, pods=(PODS[0], "fd55::/16")) == ""
    assert write(writer, pods=("10.1.0.0/16",)) == "rewrite host"


def test_without_the_clusters_state_only_the_nodes_rules_are_written():
    writer = Writer(4, Kernel())
    assert write(writer, rules=None, pods=None) == ""
    assert write(writer, pods=None) == "host"
    assert not writer.trusted


def test_a_refused_update_is_logged_and_counted_and_becomes_a_rewrite(caplog):
    writer = started()
    writer.backend.refused_calls = {"update"}
    assert write(writer, frontend(1)) == "update rewrite host"
    assert (writer.refused_updates, list(writer.backend.frontends.values())) == (1, [frontend(1)])
    assert caplog.messages == ["an update of our IPv4 rules was refused; writing them all anew: no"]


def test_a_refused_service_is_skipped_until_it_changes():
    writer = Writer(4, Kernel())
    writer.backend.refused_services = {("default", "svc2"), ("default", "svc7")}
    write(writer, *map(frontend, range(9)))
    assert writer.skipped == dict.fromkeys(writer.backend.refused_services, "no")
    assert len(writer.backend.frontends) == 7
    assert write(writer, frontend(1, Verdict.DROP)) == "update"
    writer.backend.refused_services = set()
    assert write(writer, frontend(2, Verdict.DROP)) == "rewrite host"
    assert (writer.skipped, len(writer.backend.frontends)) == ({}, 9)


def test_no_service_is_blamed_when_the_kernel_refuses_everything():
    writer = Writer(4, Kernel())
    writer.backend.refused_calls = {"rewrite", "try_out"}
    with pytest.raises(BackendError):
        write(writer, frontend(1))
    assert (writer.skipped, writer.trusted, writer.take_unswept()) == ({}, False, set())


def test_an_interrupted_update_is_followed_by_a_rewrite():
    def interrupted(_):
        raise asyncio.CancelledError

    writer = started()
    writer.backend.update = interrupted
    with pytest.raises(asyncio.CancelledError):
        write(writer, frontend(1))
    assert (write(writer), writer.refused_updates) == ("rewrite host", 0)


def test_flows_are_swept_for_any_change_to_udp_but_only_for_a_new_tcp_vip():
    udp, tcp, new = frontend(1), frontend(2, protocol="tcp"), frontend(3, protocol="tcp")
    writer = started(udp, tcp, frontend(4))
    write(writer, frontend(2, Verdict.DROP, "tcp"), new, gone=[udp])
    assert writer.take_unswept() == {udp.vip, new.vip}


def test_a_rewrite_sweeps_what_the_last_agent_served():
    writer = Writer(4, started(frontend(1)).backend)
    write(writer, frontend(2))
    assert writer.take_unswept() == {frontend(1).vip, frontend(2).vip}


def test_a_hop_has_rules_for_as_long_as_any_frontend_may_use_it():
    def hops(*ids):
        return HostRules(hops=HopRules(("240.0.0.1", "fd65::1"), ("192.168.1.2",), ids))

    writer = started()
    assert write(writer, frontend(1), rules=hops(1, 2)) == "host update"
    assert write(writer, frontend(2), rules=hops(1)) == "update host"


def test_the_services_are_served_even_if_the_nodes_rules_are_refused():
    writer = Writer(4, Kernel())
    writer.backend.refused_calls = {"host"}
    with pytest.raises(BackendError):
        write(writer, frontend(1), rules_first=True)
    assert writer.backend.take_calls() == "host rewrite host"


def test_ipv6_has_rules_only_while_something_uses_it():
    writer, only = Writer(6, Kernel()), frontend(1, family=6)
    assert write(writer, pods=None) == "", "the last agent's stay until the state is known"
    assert [write(writer), write(writer)] == ["remove", ""]
    assert write(writer, only) == "rewrite host"
    writer.take_unswept()
    assert (write(writer, gone=[only]), writer.take_unswept()) == ("remove", {only.vip})
    writer.distrust()
    assert write(writer) == "remove"


steps = st.tuples(
    st.dictionaries(st.integers(1, 4), st.sampled_from([None, Verdict.REFUSE, Verdict.DROP])),
    st.sets(st.sampled_from(["update", "rewrite", "try_out", "host", "remove"])),
)


@given(st.lists(steps, max_size=8), st.sampled_from([4, 6]))
def test_after_any_failures_one_good_write_makes_the_kernel_right(sequence, family):
    writer, wanted = Writer(family, Kernel()), {}
    for actions, writer.backend.refused_calls in [*sequence, ({}, set())]:
        changes = {
            frontend(number, family=family).vip: action and frontend(number, action, family=family)
            for number, action in actions.items()
        }
        wanted |= changes
        writer.want(changes)
        with suppress(BackendError):
            writer.write(RULES, PODS)
    assert writer.backend.frontends == {vip: each for vip, each in wanted.items() if each}
