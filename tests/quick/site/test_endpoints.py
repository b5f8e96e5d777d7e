"""What is probed, and the grace period, through a real store and view."""

import asyncio
from types import SimpleNamespace

import pytest
from msgspec import structs

from edgeproxy.cluster import names
from edgeproxy.cluster.records import KINDS, Endpoint, EndpointSlice, Namespace, Service, SlicePort
from edgeproxy.dataplane.progress import Progress
from edgeproxy.host.monitor import HostMonitor
from edgeproxy.runtime.config import Config
from edgeproxy.runtime.context import State
from edgeproxy.scope.findings import Corrections, Listing, Origin
from edgeproxy.site.memory import Memory
from edgeproxy.site.probes import DeadPort, KnownPeer, Outcome
from edgeproxy.site.probing.endpoints import MAX_PORTS
from edgeproxy.site.service import Site
from tests.quick.site.simulation import node

TCP, UDP = SlicePort("tcp", "TCP", 80), SlicePort("udp", "UDP", 53)
NEAR, FAR = Endpoint("10.1.0.1", "near", pod="web-1"), Endpoint("10.2.0.1", "far")


class World:
    """The site's decisions, with the test in place of its clock and its sockets."""

    def __init__(self, state_dir):
        self.context = State(Config("here", state_dir))
        self.store, self.view = self.context.store, self.context.view
        self.time, self.reconnected_at, host = 1000.0, None, HostMonitor()
        self.site = Site(
            self.context,
            self.context.findings,
            host,
            Progress(),
            SimpleNamespace(status=lambda: self),
            lambda: self.time,
        )
        self.endpoints = self.site._prober.endpoints
        for record in (node("here", 1), node("near", 2), node("far", 3, "depot"), Namespace("default")):
            self.store.put(record)
        for kind in KINDS:
            self.store.mark_listed(kind)

    def put(self, *endpoints, name="web", ports=(TCP, UDP), group="", **annotations):
        annotations = {f"edgeproxy.io/{key}": value for key, value in annotations.items()}
        self.store.put(Service("default", name, cluster_ips=("10.96.0.2",), annotations=annotations))
        self.store.put(
            EndpointSlice("default", name, service=name, ports=ports, endpoints=endpoints, group=group)
        )

    def tick(self, outcome=None):
        self.view.refresh()
        self.site._follow_nodes()
        asyncio.run(self.site._prober.follow_services())
        if outcome:
            self.endpoints.schedule.take(0)
            self.endpoints.publish(
                self.endpoints.schedule.judge(dict.fromkeys(self.endpoints.probes.values(), outcome), 0)
            )
        self.view.refresh()

    def in_use(self):
        self.view.refresh()
        return {
            each.address
            for pool in self.view.services["default", "web"].winners()
            for each in pool.endpoints
            if each.ready
        }


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


def unready(endpoint, **changes):
    return structs.replace(endpoint, ready=False, serving=False, **changes)


@pytest.mark.parametrize(
    ("endpoint", "settings", "probed"),
    [
        (NEAR, {}, True),
        (FAR, {}, False),
        (unready(NEAR), {}, False),
        (NEAR, {"scope": "node"}, False),
        (NEAR, {"ports": (UDP,)}, False),
        (NEAR, {"probe": "False"}, False),
        (NEAR, {"probe": "true"}, True),
        (Endpoint("192.0.2.9"), {}, False),
        (Endpoint("192.0.2.9"), {"group": "shop"}, True),
    ],
)
def test_only_the_groups_tcp_endpoints_are_probed(world, endpoint, settings, probed):
    world.put(endpoint, **settings)
    world.tick()
    assert list(world.endpoints.probes) == [(endpoint.node, endpoint.address, 80)] * probed


def test_services_share_a_probe_and_nothing_outlives_them(world):
    for name in ("web", "twin"):
        world.put(NEAR, name=name)
    world.tick(Outcome.RESET)
    assert (len(world.endpoints.schedule), len(world.view.findings.latest.probes)) == (1, 2)
    for name, left in (("web", 1), ("twin", 0)):
        world.store.delete(Service, ("default", name))
        world.tick()
        assert len(world.endpoints.schedule) == len(world.view.findings.latest.probes) == left


@pytest.mark.parametrize(
    ("outcomes", "gone"),
    [([Outcome.RESET], False), ([Outcome.ANSWER, Outcome.RESET], True), ([Outcome.NO_NEIGHBOUR], True)],
)
def test_udp_goes_with_tcp_unless_nothing_ever_listened_there(world, outcomes, gone):
    world.put(NEAR)
    for outcome in outcomes:
        world.tick(outcome)
    (pool,) = world.view.services["default", "web"].pools
    assert (pool.looks_dead(TCP), pool.looks_dead(UDP)) == (True, gone)


def test_leaving_the_group_ends_the_probes(world):
    world.put(NEAR)
    world.tick(Outcome.RESET)
    world.store.put(structs.replace(node("here", 1), labels={names.ZONE: "z"}))
    world.tick()
    assert not world.endpoints.probes
    assert not world.view.findings.latest.probes


def test_past_the_bound_a_service_waits_for_room(world):
    world.put(*(Endpoint(f"10.1.{i // 250}.{i % 250}", "near") for i in range(MAX_PORTS)), name="big")
    world.tick()
    world.put(Endpoint("10.9.0.1", "near"))
    world.tick()
    assert (world.site.status().probed_ports, world.site.status().unprobed_services) == (MAX_PORTS, 1)
    world.put(name="big")
    world.tick()
    assert list(world.endpoints.probes) == [("near", "10.9.0.1", 80)]


@pytest.mark.parametrize(
    ("before", "outcome", "after", "seconds", "spared"),
    [
        (NEAR, Outcome.ANSWER, unready(NEAR), 0, True),
        (NEAR, Outcome.ANSWER, unready(NEAR), 119, True),
        (NEAR, Outcome.ANSWER, unready(NEAR), 120, False),
        (NEAR, Outcome.ANSWER, unready(NEAR, terminating=True), 0, False),
        (NEAR, Outcome.ANSWER, unready(NEAR, pod="web-2"), 0, False),
        (NEAR, Outcome.SILENCE, unready(NEAR), 0, False),
        (NEAR, Outcome.RESET, unready(NEAR), 0, False),
        (unready(NEAR, hostname="x"), Outcome.ANSWER, unready(NEAR), 0, False),
        (FAR, Outcome.ANSWER, unready(FAR), 0, False),
    ],
)
def test_who_gets_grace(world, before, outcome, after, seconds, spared):
    world.put(before)
    world.tick(outcome)
    world.reconnected_at = world.time
    world.time += seconds
    world.put(after)
    assert bool(world.in_use()) == spared  # At once, with no tick in between.
    world.tick(outcome)
    assert bool(world.in_use()) == spared


def test_the_grace_period_ends_after_two_minutes(world):
    world.put(NEAR)
    world.tick(Outcome.ANSWER)
    world.reconnected_at = world.time
    world.put(unready(NEAR))
    for seconds, expected in ((119, {NEAR.address}), (1, set())):
        world.time += seconds
        world.tick(Outcome.ANSWER)
        assert world.in_use() == expected


def test_replicas_that_have_swapped_addresses_keep_their_grace(world):
    pods = (NEAR, Endpoint("10.1.0.2", "near", pod="web-2"))
    swapped = {Listing("default", one.pod, one.address): other.address for one, other in (pods, pods[::-1])}
    world.put(*pods)
    world.context.findings.set_corrections({"near": (Corrections(swapped), Origin.MEMBER)})
    world.tick(Outcome.ANSWER)
    world.reconnected_at = world.time
    world.put(*map(unready, pods))
    assert world.in_use() == {each.address for each in pods}


def test_without_an_outage_unready_means_unready(world):
    world.put(NEAR)
    world.tick(Outcome.ANSWER)
    world.put(unready(NEAR))
    world.tick(Outcome.ANSWER)
    assert not world.in_use()


def test_an_endpoint_without_tcp_is_taken_on_the_word_of_its_node(world):
    own, silent = Endpoint("10.0.0.1", "here"), NEAR
    world.put(own, silent, ports=(UDP,))
    world.tick()
    world.reconnected_at = world.time
    world.put(unready(own), unready(silent), ports=(UDP,))
    assert world.in_use() == {own.address}


def test_an_earlier_agents_verdicts_say_so_until_probes_confirm_them(world):
    world.put(NEAR)
    world.view.refresh()
    peers = {"near": KnownPeer(node("near", 2).addresses[0], answered=True, dead=True, relay="")}
    world.site._follow_nodes(Memory("here", peers=peers))
    world.endpoints.presume_dead([DeadPort("near", NEAR.address, 80, gone=True)])
    group = world.site._peers.group

    def origins():
        world.site._publish_members()
        found = world.context.findings.latest
        assert found.is_dead("near")
        return {found.members["near"].origin, found.probes["default", "web"].origin}

    for _ in range(3):
        group.schedule.take(group.now)
        group.judge({}, {})
        world.tick(Outcome.SILENCE)
        assert origins() == {Origin.EARLIER_AGENT}
    for _ in range(3):
        group.schedule.take(group.now)
        group.judge({}, {})
        world.tick(Outcome.SILENCE)
    assert origins() == {Origin.PROBES}
