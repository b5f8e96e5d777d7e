"""The rounds of the KubeEdge source, with their real timings, on simulated time."""

import json
from asyncio import Event, sleep
from itertools import pairwise

import pytest

from edgeproxy.lab.objects import service
from edgeproxy.sources.api.errors import LinkError
from edgeproxy.sources.platforms.kubeedge.source import MetaServerSource
from tests.quick.sources.simulation import Server, running

pytestmark = pytest.mark.looptime


class MetaServer(Server):
    """A watch replays the rows, which are the cluster at version `pushed`, and then reports nothing."""

    pushed = float("inf")

    async def watch(self, plural, query):
        for row in self.objects_at(plural, self.pushed):
            yield json.dumps({"type": "ADDED", "object": row}).encode() + b"\n"
        await Event().wait()

    def drop_watches(self):
        pass

    def following(self):
        return running(MetaServerSource(self.state, self.link).run())


async def test_quiet_rounds_grow_minutes_apart_and_lists_come_hours_apart():
    server = MetaServer()
    async with server.following():
        await sleep(0.1)
        assert server.state.store.synced
        await sleep(6 * 3600)
        assert server.freshness.current and not server.reasons()
    pauses = [later - at for at, later in pairwise(server.times("watch"))]
    assert list(map(round, pauses[:3])) == [3, 17, 129] and all(300 <= each <= 602 for each in pauses[3:])
    lists = [later - at for at, later in pairwise(server.times("list"))]
    assert lists and all(3600 <= each <= 3 * 3600 + 602 for each in lists)


async def test_what_no_watch_reports_is_found_by_the_next_round():
    server = MetaServer()
    server.put(service("old"))
    async with server.following():
        await sleep(1000)
        server.put(service("new"))
        await sleep(602)
        assert server.services() == {"old", "new"} and len(server.times("list")) == 1
        server.pushed = server.version  # The row stays.
        server.delete(service("old"))
        await sleep(1210)
        assert server.services() == {"new"} and len(server.times("list")) == 2


async def test_a_restart_lists_nothing_and_checks_each_kind_once_before_it_watches():
    server = MetaServer()
    async with server.following():
        await sleep(10)
    server.requests.clear()
    async with server.following():
        await sleep(1)
        for plural in ("services", "endpointslices"):
            assert [verb for _, verb, of in server.requests if of == plural] == ["review", "sample", "watch"]
        assert not server.freshness.current
        await sleep(4)
        assert server.freshness.current


async def test_the_state_is_not_current_while_cloudcore_pushes_its_backlog():
    server = MetaServer()
    async with server.following():
        await sleep(10)
    server.pushed = server.version
    server.put(*(service(f"web-{number}") for number in range(30)))
    async with server.following():
        for _ in range(30):
            await sleep(1)
            server.pushed += 1
            assert not server.freshness.current
        await sleep(70)
        assert server.freshness.current and len(server.services()) == 30


async def test_an_outage_is_shown_and_changes_nothing():
    server = MetaServer()
    server.put(service("old"))
    async with server.following():
        await sleep(10)
        server.fail(LinkError("offline"))
        server.put(service("new"))
        await sleep(1800)
        assert (server.services(), server.reasons()) == ({"old"}, {"ApiUnreachable"})
        server.fail(None)
        await sleep(15)
        assert (server.services(), server.reasons()) == ({"old", "new"}, set())
