"""Work follows the changed slice. It is counted in lines of Python, from the store to the rules."""

import sys
from pathlib import Path

import pytest
from msgspec import structs

import edgeproxy
from edgeproxy.cluster.records import Endpoint, EndpointSlice, Service, ServicePort, SlicePort
from edgeproxy.dataplane import frontends
from edgeproxy.dataplane.iptables.tree import Tree
from edgeproxy.dataplane.marks import DEFAULT_MARKS
from edgeproxy.dataplane.planner import Planner
from edgeproxy.dataplane.slots import BLOCK
from edgeproxy.scope.findings import MemberState, Origin, ProbeResults
from edgeproxy.scope.view import View
from tests.quick.dataplane.test_nftables import Table
from tests.quick.dns.cluster import Answering, node

KEY = ("default", "big")


class Lines:
    """Counts while it is entered."""

    def __enter__(self):
        self.count, self._outer, package = 0, sys.gettrace(), str(Path(edgeproxy.__file__).parent)
        sys.settrace(lambda frame, *_: self._line if frame.f_code.co_filename.startswith(package) else None)
        return self

    def __exit__(self, *_):
        sys.settrace(self._outer)

    def _line(self, *_):
        self.count += 1
        return self._line


def service(ports=1, protocol="TCP", **fields):
    fields.setdefault("cluster_ips", ("10.96.0.1",))
    node_ports = fields.get("type") == "NodePort"
    listed = tuple(ServicePort(f"p{n}", protocol, 1000 + n, (30000 + n) * node_ports) for n in range(ports))
    return Service(*KEY, ports=listed, **fields)


def slices(of, count, size=100, on="near", **fields):
    """The first slice has the only endpoint on the node `odd`."""
    ports = tuple(SlicePort(each.name, each.protocol, each.port) for each in of.ports)
    return [
        EndpointSlice(
            "default",
            f"big-{n:03}",
            service="big",
            ports=ports,
            endpoints=tuple(
                Endpoint(f"10.200.{n}.{m}", on if n or m else "odd", **fields) for m in range(size)
            ),
        )
        for n in range(count)
    ]


class Agent(Answering):
    """The store, the view, DNS, the planner and both back ends' renderers."""

    def __init__(self, *records):
        super().__init__(node("odd", "east"), *records)
        self.planner = Planner(self.context, lambda: None)
        self.generation, self.tree, self.frontends = Table().generation, Tree(4, (), DEFAULT_MARKS), {}
        self.follow()

    def follow(self):
        self.view.refresh()
        self.planner.follow_setup()
        list(self.planner.plan())
        wanted = self.planner.take_changes()[4]
        changes = [(self.frontends.get(vip), new) for vip, new in wanted.items()]
        self.frontends = {vip: each for vip, each in (self.frontends | wanted).items() if each}
        list(self.generation.transactions(changes))
        self.tree.apply(changes)


def edit(owner, *first):
    return structs.replace(owner, endpoints=(*first, *owner.endpoints[1:]))


def probed_dead(agent, owner):
    results = ProbeResults(gone=frozenset({("odd", owner.endpoints[0].address)}))
    agent.context.findings.update_probes({KEY: results}, Origin.PROBES)


CHANGES = {
    "replaced": lambda agent, owners: agent.put(edit(owners[3], Endpoint("10.9.9.9", "near"))),
    "removed": lambda agent, owners: agent.put(edit(owners[3])),
    "in two slices": lambda agent, owners: agent.put(edit(owners[3], owners[1].endpoints[5])),
    "its probe fails": lambda agent, owners: probed_dead(agent, owners[0]),
    "its node dies": lambda agent, _: agent.context.findings.set_members(
        {"odd": (MemberState("dead"), Origin.PROBES)}
    ),
    "its node leaves the group": lambda agent, _: agent.put(node("odd", "west")),
}
KINDS_OF_SERVICE = {
    "plain": ({}, {}),
    "UDP with affinity": ({"protocol": "UDP", "affinity_seconds": 60}, {}),
    "Local NodePort, hints": ({"type": "NodePort", "external_local": True}, {"node_hints": ("here",)}),
}


@pytest.mark.parametrize("kind", KINDS_OF_SERVICE)
async def test_one_pods_change_takes_no_look_at_other_slices_endpoints(kind):
    def lines(size):
        big = service(**KINDS_OF_SERVICE[kind][0])
        fields = KINDS_OF_SERVICE[kind][1]
        owners = slices(big, 4, **fields) + slices(big, 36, size, **fields)[4:]  # Only the first four change.
        agent, counts = Agent(big, *owners), {}
        for name, change in CHANGES.items():
            with Lines() as spent:
                change(agent, owners)
                agent.follow()
            counts[name] = spent.count
            fresh = View(agent.store, agent.view.policy, agent.context.findings)
            fresh.refresh()
            agent.store.observers.pop(), agent.context.findings.observers.pop()
            assert fresh.services == agent.view.services
        assert set(agent.frontends.values()) == set(
            frontends.frontends_for(agent.view.services[KEY], agent.planner.setup)
        )
        return counts

    few, many = lines(4), lines(4 + BLOCK)
    # A look at each of the additional endpoints would take a line at least.
    assert {name for name in few if many[name] - few[name] > 32 * BLOCK // 2} == set(), (few, many)


@pytest.mark.parametrize("fields", [{}, {"type": "NodePort", "external_ips": ("192.0.2.1",)}])
async def test_many_ports_are_planned_in_steps_that_do_not_grow_with_them(fields):
    def steps(ports):
        big = service(ports, **fields)
        (owner,) = slices(big, 1, 3)
        agent, counts = Agent(big, owner), []
        with Lines() as spent:
            agent.put(edit(owner))
            for _ in agent.planner.plan():
                counts.append(spent.count - sum(counts))
        assert len(agent.planner.take_changes()[4]) >= ports
        return [*counts, spent.count - sum(counts)]

    few, many = steps(200), steps(800)
    assert sum(many) < 4.2 * sum(few)
    assert max(many) < 1.3 * max(few)


async def test_a_plan_that_was_cut_short_is_finished_by_the_next():
    big = service(400)
    (owner,) = slices(big, 1, 3)
    for pauses in range(1, 5):
        agent = Agent(big, owner)
        agent.put(edit(owner))
        assert len(list(zip(range(pauses), agent.planner.plan(), strict=False))) <= pauses
        agent.put(structs.replace(big, ports=big.ports[:1]), owner)
        agent.follow()
        assert [len(each.action.targets) for each in agent.frontends.values()] == [3]


async def test_an_address_in_two_slices_keeps_its_name_until_it_has_left_both():
    first, second = slices(big := service(), 2, 2)
    agent, name = Agent(big, first, edit(second, first.endpoints[0])), "0.0.200.10.in-addr.arpa."
    agent.delete(first)
    assert agent.ask(name, "PTR") == ["10-200-0-0.big.default.svc.cluster.local."]
    agent.delete(second)
    assert not agent.zone.reverse.names_of("10.200.0.0", agent.view, ())


async def test_a_service_past_its_limits_is_served_in_part_and_reported():
    agent, big = Agent(), service(frontends.MAX_TARGETS // 250)

    def served():
        agent.view.refresh()
        list(agent.planner.plan())
        sizes = [len(each.action.targets) for each in agent.planner.claims.holders.values()]
        return sizes, [each.message.partition(", so ")[2] for each in agent.context.problems]

    for record in (big, *slices(big, 3)):
        agent.put(record)
    assert served() == ([250] * len(big.ports), ["each port uses only 250 of its endpoints"])
    agent.put(service(1))
    assert served() == ([300], [])
    too_many = (f"198.18.{n // 256}.{n % 256}" for n in range(frontends.MAX_EXTERNAL_FRONTENDS + 1))
    agent.put(service(1, external_ips=tuple(too_many)))
    assert served() == ([300], ["only its ClusterIPs are served"])
    agent.delete(big)
    assert served() == ([], [])
