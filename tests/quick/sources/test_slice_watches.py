"""Per-group Services on simulated time, where each watch, the controller and the hub lag in their own way."""

import asyncio
import json
import random
from asyncio import sleep

import pytest

from edgeproxy.cluster import names
from edgeproxy.hub.plan.group_slices import Fleet, Plan
from edgeproxy.lab import objects
from edgeproxy.runtime.tasks import run_together
from edgeproxy.scope.findings import Origin, ProbeResults
from edgeproxy.scope.policy import Policy
from edgeproxy.sources.api.nodes import NodeWatches
from edgeproxy.sources.api.query import Query
from edgeproxy.sources.api.reflector import Reflector
from edgeproxy.sources.api.slices import ORDINARY, SliceWatches
from edgeproxy.sources.api.store_sink import StoreSink
from edgeproxy.sources.decode import NAMESPACES, SERVICES, record_from_manifest
from edgeproxy.sources.group_slices import encode
from tests.lab.kubeedge.cloudcore import matches
from tests.quick.sources.simulation import Server, running

pytestmark = pytest.mark.looptime

LABEL = {names.SLICES: names.PER_GROUP}
PODS = {"here": "10.0.0.1", "a1": "10.0.1.1", "b1": "10.0.2.1", "c1": "10.0.3.1", "d1": "10.0.4.1"}
PODS |= {f"far{number}": f"10.0.9.{number}" for number in range(1, 9)}
SCOPES = ("group", "group,cluster", "node,cluster", "group:c,cluster", "cluster", "label:rack")


class Cluster(Server):
    """It honours selectors. Each reply and event takes up to `lag` seconds."""

    def __init__(self, seed=0, lag=0.01):
        super().__init__()
        self.draw, self.lag, self.watches, self.seen = random.Random(seed), lag, [], []
        self.put(
            *(objects.node(name, name[0] if len(name) == 2 else name, {"rack": name[0]}) for name in PODS)
        )
        self.move("here", "a")
        self.change()
        self.put(*(self.slice_on(node) for node in PODS))
        view = self.state.view
        view.on_dirty = lambda: asyncio.get_running_loop().call_soon(view.refresh)
        view.on_settled.append(lambda: self.seen.append((self.winners(), self.expected())))

    def slice_on(self, node, labels=None, address=None):
        endpoint = {"addresses": [address or PODS[node]], "nodeName": node}
        return objects.endpoint_slice("web", [endpoint], name=f"web-{node}", labels=labels)

    def change(self, labels=None, scope="group,cluster"):
        self.labels, self.scope = labels, scope
        self.put(objects.service("web", "10.96.0.5", labels=labels, scope=scope))

    def move(self, node, group, rack="a"):
        self.put(objects.node(node, group, {"rack": rack}))

    def now(self, plural):
        return self.objects_at(plural, self.version)

    def relabel(self, most=99):
        """As the slice controller."""
        ours = (each for each in self.now("endpointslices") if each["metadata"]["name"].startswith("web-"))
        stale = [each for each in ours if (names.SLICES in each["metadata"]["labels"]) != bool(self.labels)]
        for each in stale[:most]:
            (endpoint,) = each["endpoints"]
            self.put(self.slice_on(endpoint["nodeName"], self.labels, endpoint["addresses"][0]))

    def hub(self):
        """One pass of it."""
        held = {each["metadata"]["name"]: each for each in self.now("endpointslices")}
        slices = [each for each in map(record_from_manifest, held.values()) if each.service == "web"]
        fleet = Fleet({n["metadata"]["name"]: n["metadata"]["labels"] for n in self.now("nodes")}, Policy())
        service, namespace = (
            record_from_manifest(self.now(kind)[at]) for kind, at in (("services", 1), ("namespaces", 0))
        )
        for group, share in Plan(service, namespace, fleet).follow(slices).items() if self.labels else ():
            labels = LABEL | {names.FOR_GROUP: group, names.FOR_SERVICE: "web"}
            metadata = {"name": f"for-{group}", "labels": labels}
            metadata["annotations"] = {names.GROUP_ENDPOINTS: encode(*share)}
            if (
                held.pop(metadata["name"], {"metadata": {}})["metadata"].get("annotations")
                != metadata["annotations"]
            ):
                self.put({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata})
        for name in (name for name in held if name.startswith("for-")):
            self.delete(held[name])

    def per_group(self):
        self.change(LABEL)
        self.relabel()
        self.hub()

    async def list(self, plural, query):
        version = self.version
        await sleep(self.draw.uniform(0, self.lag))
        items = [each for each in self.objects_at(plural, version) if matches(query, each)]
        yield json.dumps({"metadata": {"resourceVersion": str(version)}, "items": items}).encode()

    async def watch(self, plural, query):
        """An object that leaves the selector is shown as it was before."""
        shown = self.objects_at(plural, int(query["resourceVersion"]))
        shown = {each["metadata"]["name"]: each for each in shown if matches(query, each)}
        self.watches.append(selector := query.get("labelSelector", ""))
        try:
            async for line in super().watch(plural, query):
                kind, content = json.loads(line).values()
                name, version = (content["metadata"][key] for key in ("name", "resourceVersion"))
                if kind != "DELETED" and matches(query, content):
                    shown[name] = content
                elif old := shown.pop(name, None):
                    kind, content = (
                        "DELETED",
                        old | {"metadata": old["metadata"] | {"resourceVersion": version}},
                    )
                else:
                    continue
                await sleep(self.draw.choice((0, 0, self.draw.uniform(0, self.lag))))
                yield json.dumps({"type": kind, "object": content}).encode() + b"\n"
        finally:
            self.watches.remove(selector)

    def following(self):
        def reflector(query, sink):
            return Reflector(self.link, query, sink)

        slices = SliceWatches(self.state, self.link, lambda *what: reflector(*what).run())
        nodes = NodeWatches(self.state, self.link.status, reflector, False, slices.gate)
        jobs = [slices, nodes, reflector(ORDINARY, slices.ordinary)] + [
            reflector(Query(each), StoreSink(self.state.store, each.kind, slices.after(nodes.gate)))
            for each in (SERVICES, NAMESPACES)
        ]
        return running(run_together({str(number): job.run() for number, job in enumerate(jobs)}))

    def winners(self):
        scoped = self.state.view.services["default", "web"]
        return {each.address for pool in scoped.winners() for each in pool.endpoints}

    def expected(self):
        """From all pods, by the scope and the Nodes that the agent holds at this moment."""
        view, by_tier = self.state.view, {}
        for node, address in PODS.items():
            tier = view.tier_of(view.services["default", "web"].scope.tiers, view.place(node))
            by_tier.setdefault(99 if tier is None else tier, set()).add(address)
        return by_tier[min(by_tier)]

    def fail_probes(self, *nodes):
        results = ProbeResults({(node, PODS[node]): frozenset({8080}) for node in nodes})
        self.state.findings.update_probes({("default", "web"): results}, Origin.PROBES)

    def slice_watches(self):
        kinds = {names.FOR_GROUP: "group", names.SERVICE_NAME: "originals"}
        return sorted(kind for each in self.watches for key, kind in kinds.items() if each.startswith(key))

    def held(self):
        return {
            each.address
            for owner in self.state.store.slices_of(("default", "web"))
            for each in owner.endpoints
        }


@pytest.mark.parametrize("seed", range(24))
async def test_no_order_of_changes_blanks_or_leaks(seed):
    cluster = Cluster(seed, lag=(0.05, 1, 4)[seed % 3])
    draw, hub_runs = cluster.draw, True
    if seed % 2:
        cluster.per_group()
    for _ in range(3):  # The store stands in for the cache.
        async with cluster.following():
            await sleep(15)
            for _ in range(25):
                match draw.randrange(8):
                    case 0:
                        cluster.change(draw.choice((LABEL, LABEL, None)), cluster.scope)
                    case 1:
                        cluster.change(cluster.labels, draw.choice(SCOPES))
                    case 2:
                        cluster.move("here", draw.choice("ab"), draw.choice("abc"))
                    case 3:
                        hub_runs = draw.random() < 0.7
                cluster.relabel(draw.randrange(9))
                if hub_runs and draw.random() < 0.7:
                    cluster.hub()
                await sleep(draw.choice((0, 0.01, 1, 5)))
        cluster.move("here", draw.choice("ab"))
    cluster.per_group()
    async with cluster.following():
        await sleep(100)
        assert cluster.freshness.current and not cluster.reasons()
        assert cluster.slice_watches() == ["group"] and len(cluster.held()) == 5
        cluster.change()
        cluster.relabel()
        await sleep(100)
        assert cluster.freshness.current and not cluster.slice_watches()
        assert len(cluster.state.store.slices) == len(PODS) + 1
    assert len(cluster.seen) > 20 and [each for each in cluster.seen if each[0] != each[1]] == []


async def test_with_a_hub_the_originals_are_never_read():
    cluster = Cluster()
    async with cluster.following():
        await sleep(1)
        cluster.change(LABEL)
        await sleep(0.1)
        cluster.relabel()
        await sleep(1)
        cluster.hub()
        for group in ("a", "d"):
            cluster.move("d1", group)
            await sleep(0.5)
            cluster.hub()
            await sleep(5)
            assert (PODS["d1"] in cluster.winners()) == (group == "a")
    async with cluster.following():
        await sleep(5)
    assert len(cluster.times("list", "endpointslices")) == 4  # The ordinary ones and the group's, twice.
    assert all(winners == expected for winners, expected in cluster.seen)


async def test_a_hub_that_is_down_is_noticed_when_a_member_joins():
    cluster = Cluster()
    cluster.per_group()
    async with cluster.following():
        await sleep(1)
        cluster.move("far5", "a")
        await sleep(3)
        assert cluster.winners() == {PODS[each] for each in ("here", "a1", "far5")}
        (problem,) = cluster.state.problems
        assert problem.reason == "NoGroupSlice" and "does not cover the Node far5" in problem.message
        cluster.hub()
        await sleep(1)
        assert cluster.slice_watches() == ["group"] and not cluster.reasons()


async def test_a_slice_that_is_really_deleted_costs_one_list_and_only_if_it_was_in_use():
    cluster = Cluster()
    async with cluster.following():
        await sleep(1)
        unready = cluster.slice_on("here")
        unready["endpoints"][0]["conditions"] = {"ready": False}
        cluster.put(unready)
        cluster.delete(unready)
        await sleep(0.1)
        assert len(cluster.times("list", "endpointslices")) == 1 and cluster.winners() == {PODS["a1"]}
        cluster.delete(cluster.slice_on("a1"))
        await sleep(0.1)
        assert len(cluster.times("list", "endpointslices")) == 2 and PODS["a1"] not in cluster.held()
        assert cluster.freshness.current and not cluster.slice_watches()


async def test_a_rollout_while_the_hub_is_down_is_found_by_the_probes_and_outlasts_a_restart():
    cluster, fresh = Cluster(), {"10.0.0.2", "10.0.1.2"}
    cluster.per_group()
    async with cluster.following():
        await sleep(1)
        cluster.put(cluster.slice_on("here", LABEL, "10.0.0.2"), cluster.slice_on("a1", LABEL, "10.0.1.2"))
        cluster.fail_probes("here", "a1")
        await sleep(10.1)
        assert cluster.winners() == fresh and cluster.reasons() == {"NoGroupSlice"}
        cluster.fail_probes()
        await sleep(1)
    cluster.seen.clear()
    async with cluster.following():
        await sleep(600)
        assert cluster.slice_watches() == ["group", "originals"]
        cluster.hub()
        await sleep(1)
        assert cluster.slice_watches() == ["group"] and not cluster.reasons()
    assert cluster.seen and all(winners == fresh for winners, _ in cluster.seen)


async def test_a_pod_that_only_fails_its_probes_costs_a_few_lists_and_none_if_the_hub_speaks():
    cluster = Cluster()
    cluster.per_group()
    async with cluster.following():
        await sleep(1)
        cluster.fail_probes("a1")
        await sleep(3000)
        times = cluster.times("list", "endpointslices")[2:]
        assert [round(each - times[0]) for each in times] == [0, 60, 420, 2580]
        cluster.fail_probes("a1", "here")
        await sleep(5)
        cluster.put(cluster.slice_on("here", LABEL, "10.0.0.2"))
        cluster.hub()
        await sleep(20_000)
        assert len(cluster.times("list", "endpointslices")) == 2 + 4
        assert cluster.slice_watches() == ["group"] and cluster.freshness.current and not cluster.reasons()
