"""The reflector, with its real timings, on simulated time."""

import json
from asyncio import Event, sleep
from itertools import count, pairwise

import pytest

from edgeproxy.lab.objects import service
from edgeproxy.sources.api.errors import BadReplyError, LinkError, StatusError
from tests.quick.sources.simulation import Server, reflecting

pytestmark = pytest.mark.looptime


async def test_a_quiet_cluster_costs_one_list_and_a_watch_every_few_minutes():
    server = Server()
    async with reflecting(server):
        await sleep(7200)
        assert server.freshness.current and not server.reasons()
    assert len(server.times("list")) == 1 and not server.times("sample", "namespaces")
    assert all(120 <= later - at <= 181 for at, later in pairwise(server.times("watch")))


@pytest.mark.parametrize(
    ("error", "reason", "lists"),
    [
        (LinkError("no answer"), "ApiUnreachable", False),
        (StatusError(401, ""), "ApiDenied", False),
        (StatusError(503, ""), "ApiFailing", False),
        (LinkError("refused", refused=True), "ApiUnreachable", True),
        (StatusError(404, ""), "ApiFailing", True),
        (BadReplyError("not JSON"), "BadReply", True),
    ],
)
async def test_failures_change_nothing_and_are_caught_up_with_in_8_s(error, reason, lists):
    server = Server()
    server.put(service("old"))
    async with reflecting(server):
        await sleep(10)
        server.fail(error)
        server.delete(service("old"))
        server.put(service("new"))
        await sleep(600)
        assert (server.services(), server.reasons(), server.freshness.current) == ({"old"}, {reason}, False)
        pauses = [later - at for (at, *_), (later, *_) in pairwise(server.requests[10:])]
        assert 2 <= min(pauses) < 4 and 6 < max(pauses) <= 8.01
        server.fail(None)
        server.requests.clear()
        await sleep(8.1)
        assert (server.services(), server.reasons(), server.freshness.current) == ({"new"}, set(), True)
    assert len(server.times("list")) == lists


async def test_retry_after_is_waited_out():
    server = Server()
    server.fail(StatusError(429, "", "120"))
    async with reflecting(server):
        await sleep(200)
    first, second = server.times("list")
    assert 120 <= second - first <= 121


@pytest.mark.parametrize("restored", [False, True])
async def test_a_history_that_is_compacted_or_restored_leads_to_a_list(restored):
    server = Server()
    server.put(service("old"))
    async with reflecting(server):
        await sleep(10)
        server.fail(LinkError("no answer"))
        if restored:
            server.version = server.events.pop()[0] - 1
        else:
            server.delete(service("old"))
            server.compacted = server.version
        await sleep(10)
        server.fail(None)
        await sleep(10)
        assert not server.services() and server.freshness.current


async def test_a_watch_that_goes_silent_is_left_within_195_s():
    server = Server()
    server.is_mute = True
    async with reflecting(server):
        await sleep(196)
    first, second = server.times("watch")
    assert second - first >= 135


async def test_watches_that_end_at_once_are_a_failure_and_no_busy_loop():
    async def ends_at_once(plural, query):
        yield b""

    server = Server()
    server.watch = ends_at_once
    async with reflecting(server):
        await sleep(60)
        assert server.reasons() == {"ApiFailing"}
    assert len(server.times("watch")) < 35


async def test_a_list_that_never_ends_is_refused():
    async def endless(plural, query):
        items = [service(f"more-{next(numbers)}")]
        yield json.dumps({"metadata": {"resourceVersion": "9", "continue": "next"}, "items": items}).encode()

    server, numbers = Server(), count()
    server.list = endless
    async with reflecting(server):
        await sleep(0.1)
        assert [problem.message for problem in server.state.problems] == ["a list has more than 10,000 pages"]
    assert not server.services()


async def test_a_large_event_that_comes_in_pieces_keeps_its_place_among_the_others():
    async def in_pieces(plural, query):
        async for line in whole(plural, query):
            for start in range(0, len(line), 16 << 10):
                yield line[start : start + (16 << 10)]

    server = Server()
    whole, server.watch = server.watch, in_pieces
    ports = [{"name": f"p{number}", "port": number} for number in range(1, 5001)]
    changes, last = [], Event()
    async with reflecting(server):
        await sleep(1)
        server.state.store.observers.append(lambda _, new: changes.append((new.name, len(new.ports))))
        server.state.store.observers.append(lambda _, new: new.name == "c" and last.set())
        server.put(service("a", ports=ports[:1]), service("b", ports=ports), service("c", ports=ports[:1]))
        await last.wait()
    assert changes == [("a", 1), ("b", 5000), ("c", 1)]
