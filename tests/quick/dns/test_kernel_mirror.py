"""The mirror when changes come while it writes. Its maps are dicts here; the lab's tests have real ones."""

from collections import defaultdict

import pytest

from edgeproxy.cluster.records import Endpoint
from edgeproxy.kernel_dns.mirror import Mirror
from tests.quick.dns.cluster import Answering, headless, node, slice_of


class Map(dict):
    put = dict.__setitem__

    def discard(self, key):
        self.pop(key, None)


class Maps(defaultdict):
    map = defaultdict.__getitem__


def mirror_of(cluster):
    maps = Maps(Map)
    mirror = Mirror(maps, cluster.view, cluster.zone, lease=600)
    cluster.view.observers.append(mirror.service_changed)
    cluster.store.observers.append(mirror.object_changed)
    return mirror, maps


def pods(*hostnames):
    return slice_of("db", *(Endpoint(f"10.1.0.{n}", "here", hostname=h) for n, h in enumerate(hostnames, 1)))


CHANGES = {
    "this node moves to another group": lambda cluster: cluster.put(node("here", "west")),
    "a pod goes": lambda cluster: cluster.put(pods("db-east-0")),
    "the Service goes": lambda cluster: cluster.delete(headless("db")),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_known", [False, True])
async def test_a_change_between_any_two_writes_leaves_the_maps_of_a_fresh_start(change, is_known):
    for writes in range(12):
        cluster = Answering(*[headless("db"), pods("db-east-0")] * is_known)
        mirror, maps = mirror_of(cluster)
        list(mirror.catch_up())
        cluster.put(headless("db"), pods("db-east-0", "db-east-1", "db-west-2"))
        work = mirror.catch_up()
        list(zip(range(writes), work, strict=False))
        CHANGES[change](cluster)
        list(work)
        list(mirror.catch_up())

        fresh, expected = mirror_of(cluster)
        list(fresh.catch_up())
        assert (maps["names"], maps["answers"]) == (expected["names"], expected["answers"]), writes
