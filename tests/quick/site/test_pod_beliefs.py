"""What a member's word may change in the view, and when it lapses."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeproxy.cluster import names
from edgeproxy.cluster.records import KINDS, Endpoint, EndpointSlice, Namespace, Node, Service, family_of
from edgeproxy.runtime.config import Config
from edgeproxy.runtime.context import State
from edgeproxy.site.pods import statement
from edgeproxy.site.pods.beliefs import MAX_GONE, PATIENCE_SECONDS, Beliefs
from edgeproxy.site.probes import PodMemory

WEB, DB = "10.244.2.2", "10.244.2.3"


class World:
    """This node is `a`. Each pod has a Service of its name, whose scope is the group."""

    def __init__(self, routed=True, cidrs=("10.244.2.0/24", "fd44:2::/64"), **pods):
        self.context = State(Config("a"))
        self.store = store = self.context.store
        for number, name in enumerate("abcz", 1):
            labels = {names.KUBEEDGE_GROUP: "depot" if name == "z" else "shop"}
            ranges = cidrs if name == "b" else ()
            store.put(Node(name, labels=labels, addresses=(f"10.244.2.{200 + number}",), pod_cidrs=ranges))
        store.put(Namespace("ns", scope="group"))
        for kind in KINDS:
            store.mark_listed(kind)
        self.beliefs = Beliefs(store, routed)
        store.observers.append(self._changed)
        for pod, address in (pods or {"web": WEB, "db": DB}).items():
            self.list(pod, address)

    def _changed(self, old, new):
        if isinstance(new, EndpointSlice):
            self.beliefs.follow_slice(old, new)

    def list(self, pod, address, node="b", **fields):
        endpoints = (Endpoint(address, node, pod=pod, **fields),)
        self.store.put(Service("ns", pod))
        self.store.put(EndpointSlice("ns", pod, service=pod, family=family_of(address), endpoints=endpoints))

    def hear(self, node="b", **pods):
        self.beliefs.hear(node, statement.pack({("ns", pod): (*each.split(),) for pod, each in pods.items()}))

    def run_here(self, now=0, **pods):
        running = {("ns", pod): (address,) for pod, address in pods.items()}
        self.context.findings.set_pod_addresses(running)
        self.beliefs.follow_own(running, now)

    def restart(self, boot):
        stored = msgspec.json.encode(self.beliefs.memory("first boot"))
        self.beliefs = Beliefs(self.store, True)
        self.beliefs.recall(msgspec.json.decode(stored, type=PodMemory), boot, 0)
        self.run_here()

    def in_use(self):
        self.context.findings.set_corrections(self.beliefs.findings())
        self.context.view.refresh()
        return {
            name: each.address
            for (_, name), scoped in self.context.view.services.items()
            for pool in scoped.winners()
            for each in pool.endpoints
            if each.ready
        }


@pytest.mark.parametrize(
    ("said", "in_use"),
    [
        ({"web": DB, "db": WEB}, {"web": DB, "db": WEB}),
        ({"web": "10.244.2.9 fd44:2::9"}, {"web": "10.244.2.9", "db": DB}),
        ({"web": WEB, "db": ""}, {"web": WEB}),
        ({"web": DB}, {"web": DB}),
        ({"a-job": DB}, {"web": WEB}),
        ({"web": "fd44:2::9"}, {"web": WEB, "db": DB}),
        ({"web": "10.244.3.9"}, {"web": WEB, "db": DB}),
        ({"web": "169.254.0.9", "db": WEB}, {"db": WEB}),
        ({"web": "10.244.2.204"}, {"web": WEB, "db": DB}),
        ({}, {"web": WEB, "db": DB}),
    ],
)
def test_a_statement(said, in_use):
    world = World()
    world.hear(**said)
    assert world.in_use() == in_use


@pytest.mark.parametrize(
    ("routed", "listed", "claimed", "believed"),
    [
        (True, "10.88.0.2", "10.88.0.77", True),
        (True, "10.88.0.2", "10.88.1.2", False),
        (True, "10.88.0.2", "10.88.0.130", False),
        (True, "fd88::2", "fd88::77", True),
        (True, "fd88::2", "fd88::1:2", False),
        (False, "10.88.0.2", "10.88.0.130", True),
        (False, "10.88.0.2", "10.88.1.2", True),
        (False, "10.88.0.2", "10.89.0.2", False),
    ],
)
def test_outside_its_pod_cidr_a_pod_stays_near_and_off_other_nodes_pods(routed, listed, claimed, believed):
    world = World(routed, web=listed)
    world.list("secret", "10.88.0.130", "z")
    world.hear(web=claimed)
    assert world.in_use() == {"web": claimed if believed else listed}


def test_a_member_speaks_only_for_its_own_sandboxes_and_makes_none_ready():
    world = World()
    world.list("on-host", "10.244.2.202")
    world.list("starting", "10.244.2.7", ready=False, serving=False)
    world.list("far", "10.244.4.2", "z")
    before = world.in_use()
    world.hear("c", web="10.244.2.9", db="", far="10.244.2.10")
    world.hear("b", **{"on-host": "", "starting": "10.244.2.8", "far": "10.244.2.11", "new": "10.244.2.12"})
    assert world.in_use() == before == {"web": WEB, "db": DB, "on-host": "10.244.2.202"}


def test_a_correction_yields_to_the_slice_and_does_not_come_back():
    world = World()
    world.hear(web=DB, db=WEB)
    world.list("web", WEB, ready=False)  # The cloud gave up on the node, and then heard an old status.
    world.list("web", WEB)
    assert world.in_use() == {"web": DB, "db": WEB}
    world.list("web", "10.244.2.9")
    assert world.in_use() == {"web": "10.244.2.9", "db": WEB}
    world.list("web", WEB)
    assert world.in_use()["web"] == WEB


def test_a_doubt_ends_by_the_members_word_or_the_clusters():
    world = World(web=WEB, db=DB, till="10.244.2.4")
    world.beliefs.found_dead("b")
    assert len(world.in_use()) == 3  # It has never spoken, so it never could end a doubt.
    world.hear(web=WEB)
    world.beliefs.found_dead("b")
    assert world.in_use() == {}
    world.list("web", "10.244.2.9")
    world.list("db", DB, ready=False)
    world.list("db", DB)
    assert world.in_use() == {"web": "10.244.2.9", "db": DB}
    world.hear(till="10.244.2.4")
    assert len(world.in_use()) == 3


def test_only_unbroken_time_with_the_cluster_outweighs_a_silent_member():
    world = World()
    world.hear(web=WEB)
    world.beliefs.found_dead("b")
    for now, connected in (
        (0, True),
        (50, False),
        (1000, False),
        (1001, True),
        (1000 + PATIENCE_SECONDS, True),
    ):
        assert world.beliefs.follow_cloud(connected, {"b": 0}, now) == []
    assert world.in_use() == {}
    assert world.beliefs.follow_cloud(True, {"b": 0}, 1001 + PATIENCE_SECONDS) == ["b"]
    world.restart("second boot")
    assert world.in_use() == {"web": WEB, "db": DB}


@pytest.mark.parametrize(
    ("boot", "doubted", "in_use"),
    [
        ("first boot", False, {"web": DB, "mine": "10.244.1.2"}),
        ("first boot", True, {"mine": "10.244.1.2"}),
        ("second boot", False, {}),
    ],
)
def test_the_next_agent_goes_on_from_there_unless_the_node_has_rebooted(boot, doubted, in_use):
    world = World()
    world.list("mine", "10.244.1.2", "a")
    world.run_here(mine="10.244.1.2")
    world.hear(web=DB)
    if doubted:
        world.beliefs.found_dead("b")
    world.restart(boot)
    assert world.in_use() == in_use


def test_an_own_pod_is_gone_until_it_returns_or_the_cluster_has_had_its_time():
    world = World(db=DB)
    world.list("mine", "10.244.1.2", "a")
    world.run_here(mine="10.244.1.2")
    for number in range(2 * MAX_GONE):
        world.run_here(**{f"job-{number}": "10.244.1.9"})
    assert "mine" not in world.in_use()
    assert len(world.beliefs.own_pods) == MAX_GONE + 1
    world.run_here(mine="10.244.1.3")
    assert world.in_use()["mine"] == "10.244.1.3"
    world.run_here()
    for now in (0, PATIENCE_SECONDS):
        assert "mine" not in world.in_use()
        world.beliefs.follow_cloud(True, {}, now)
    assert world.in_use()["mine"] == "10.244.1.2"


PODS = st.sampled_from(["web", "db", "till", "job"])
PLACEMENTS = st.dictionaries(st.integers(2, 6).map("10.244.2.{}".format), PODS).map(
    lambda pods: {pod: address for address, pod in pods.items()}
)


@given(PLACEMENTS.filter(bool), st.lists(PLACEMENTS.filter(bool), max_size=4))
def test_after_any_reboots_no_endpoint_is_another_pod_and_each_that_runs_is_found(listed, boots):
    world = World(**listed)
    for running in boots:
        world.beliefs.found_dead("b")
        world.hear(**running)
        in_use, holders = world.in_use(), {address: pod for pod, address in running.items()}
        assert all(holders.get(address, pod) == pod for pod, address in in_use.items())
        assert all(in_use[pod] == running[pod] for pod in running.keys() & listed.keys())
