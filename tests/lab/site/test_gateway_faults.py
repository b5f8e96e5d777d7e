"""No fault on one member leaves the address unheld beside a healthy one, or has it go to and fro."""

import os
import signal
import threading
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest

from edgeproxy.lab.pace import scaled
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab import faults
from tests.lab.disks import SmallDisk
from tests.lab.site.gateways import gateway, holders, keepaliveds
from tests.lab.site.group import Group, drop_input, problems_of, reaches
from tests.lab.starving import starved

_DROP_VRRP = "chain input { type filter hook input priority 0; ip protocol vrrp drop; }"
ADDRESSES = ("192.168.1.100", "fd00:1::100")


@pytest.fixture
def pair(lab):
    """`a` is preferred, and has the faults."""
    group = Group(lab, "pair", "a b", "--gateway-cidr", "192.168.1.0/24,fd00:1::/64")
    group.a, group.b = group.nodes
    group.pod, group.till = group.b.pod("pod"), group.site.outsider("till")
    gateway(group, ",".join(f"*={address}" for address in ADDRESSES), group.pod)
    group.label(group.a, gateway="true")
    return group


def start(pair):
    pair.start(env=faults.hooked(pair.lab))
    held_by(pair, pair.a)


def held_by(pair, node):
    wait_equal(lambda: [holders(pair.nodes, address) for address in ADDRESSES], [[node]] * 2)


def moves(pair):
    return sum(agent.output().count("holding the gateway") for agent in pair.agents.values())


def vrrp_process(agent):
    (parent,) = keepaliveds(agent)
    return int(Path(f"/proc/{parent}/task/{parent}/children").read_text())


@contextmanager
def rules_refused(pair):
    """A table with an owner cannot be changed by any other process."""
    owner = pair.a.start("owner", "sh", "-c", '(echo "$0"; exec sleep 600) | nft -i', _OWNED_TABLES)
    yield
    owner.kill()


_OWNED_TABLES = "; ".join(
    f"delete table {family} edgeproxy; add table {family} edgeproxy {{ flags owner; }}"
    for family in ("ip", "ip6")
)


@contextmanager
def address_lost(pair):
    pair.a.ip(f"address delete {pair.a.ip4}/24 dev eth0")
    yield
    pair.a.ip(f"address add {pair.a.ip4}/24 dev eth0")


FAULTS = {
    "agent frozen": lambda pair: faults.frozen(pair.agents[pair.a]),
    "loop blocked": lambda pair: faults.blocked(pair.agents[pair.a]),
    "rules refused": rules_refused,
    "address lost": address_lost,
}


@pytest.mark.parametrize(
    "fault", ["agent frozen", *(pytest.param(each, marks=pytest.mark.long) for each in list(FAULTS)[1:])]
)
def test_another_member_answers_within_five_seconds(pair, fault):
    start(pair)
    with FAULTS[fault](pair):
        began = time.monotonic()
        wait_for(lambda: all(holders([pair.b], each) for each in ADDRESSES), "b to take over", 5, every=0.1)
        print(f"{fault}: {time.monotonic() - began:.1f} s")
        for address in ADDRESSES:
            reaches(pair.till, address, pair.pod)
        wait_equal(lambda: holders(pair.nodes, ADDRESSES[0]), [pair.b])
    held_by(pair, pair.a)


@pytest.mark.long
def test_a_fault_that_comes_back_costs_the_preference(pair):
    start(pair)
    for holder_afterwards in (pair.a, pair.b, pair.b):
        with address_lost(pair):
            held_by(pair, pair.b)
            wait_for(lambda: not keepaliveds(pair.agents[pair.a]), "a to leave the election")
        wait_for(lambda: keepaliveds(pair.agents[pair.a]), "a to stand again")
        with steady(pair, 4) if holder_afterwards is pair.b else nullcontext():
            held_by(pair, holder_afterwards)


@contextmanager
def steady(pair, seconds):
    """No address moves meanwhile. That something does not happen can only be seen by waiting."""
    before, until = moves(pair), time.monotonic() + seconds
    yield
    time.sleep(max(0, until - time.monotonic()))
    assert moves(pair) == before


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL, signal.SIGTERM])
def test_a_keepalived_that_stops_is_replaced(pair, number):
    start(pair)
    agent = pair.agents[pair.a]
    first = keepaliveds(agent)
    os.kill(vrrp_process(agent) if number == signal.SIGSTOP else first[0], number)

    def replaced():
        assert all(holders(pair.nodes, address) for address in ADDRESSES)
        return keepaliveds(agent) not in ([], first)

    wait_for(replaced, "another keepalived", 5, every=0.1)
    wait_for(lambda: not problems_of(pair.a, "KeepalivedFailed"), "it to work")
    held_by(pair, pair.a)
    with steady(pair, 3):
        reaches(pair.till, ADDRESSES[0], pair.pod)


@pytest.mark.long
def test_losing_a_fifth_of_the_adverts_moves_nothing(pair):
    """Between equals, where the standby has the higher address and so would win a tie."""
    start(pair)
    pair.label(pair.a)
    with steady(pair, 60):
        for _ in range(3):  # By chance, three adverts in a row are lost about once a minute. Make sure of it.
            time.sleep(2)
            pair.b.nft(f"table ip burst {{ {_DROP_VRRP}; }}")
            time.sleep(2)
            pair.b.nft("delete table ip burst")
        time.sleep(2)
        for node in pair.nodes:
            drop_input(node, "ip protocol vrrp numgen random mod 100 < 20")
    held_by(pair, pair.a)


@pytest.mark.long
def test_a_member_whose_firewall_drops_vrrp_stands_aside(pair):
    start(pair)
    drop_input(pair.b, "ip protocol vrrp")
    wait_for(lambda: holders([pair.b], ADDRESSES[0]), "b to take it for dead")
    wait_equal(lambda: [holders(pair.nodes, address) for address in ADDRESSES], [[pair.a]] * 2, 30)
    with steady(pair, 10):
        reaches(pair.till, ADDRESSES[0], pair.pod)


@pytest.mark.long
@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_the_address_stays_through_a_starved_upgrade_on_a_bad_disk(pair, fault):
    with SmallDisk(pair.a.state_dir) as disk:
        disk.spoil(fault)
        start(pair)
        old, taken = pair.agents[pair.a], pair.agents[pair.b].output().count("holding the gateway")
        successor = threading.Thread(target=pair.start, args=[pair.a])
        successor.start()
        new = wait_for(
            lambda: "on node" in (each := pair.agents[pair.a]).output() and each is not old and each, "it"
        )
        with starved(new):
            successor.join(scaled(60))
            assert old.stop() == 0
            with steady(pair, 5):
                held_by(pair, pair.a)
        assert pair.agents[pair.b].output().count("holding the gateway") == taken
        assert "gave up" not in new.output()
        # keepalived's configuration can still be changed.
        pair.label(pair.a)
        pair.label(pair.b, gateway="true")
        held_by(pair, pair.b)
