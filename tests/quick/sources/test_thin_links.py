"""Lists and watches over a link that is the limit, on simulated time. perf/thin_links.py uses a real one."""

import json
from asyncio import Lock, sleep

import pytest

from edgeproxy.lab.objects import service
from edgeproxy.sources.api.errors import LinkError, StatusError
from edgeproxy.sources.api.paging import ZIPPED_FROM
from edgeproxy.sources.pacing import now
from edgeproxy.sources.platforms.kubeedge.source import MetaServerSource
from tests.quick.sources.simulation import Reply, Server, reflecting, running
from tests.quick.sources.test_meta_server_rounds import MetaServer

pytestmark = pytest.mark.looptime

RECORD = 16 << 10  # TLS hands over this much at a time.


def sized(name, size, **more):
    return service(name, annotations={"note": "x" * size}, **more)


class ThinServer(Server):
    """As kube-apiserver: it zips large replies, cuts a list off at 60 s, and forgets what is minutes old."""

    def __init__(self, kbit, delay=0.0, shrinks=5, cuts_at=60):
        super().__init__()
        self.rate, self.delay, self.shrinks, self.cuts_at = kbit * 125, delay, shrinks, cuts_at
        self._wire, self._times = Lock(), {}

    def transfer(self):
        return len(json.dumps(self.objects_at("services", self.version))) / self.shrinks / self.rate

    def age_of(self, version):
        return now() - self._times.setdefault(version, now())

    async def list(self, plural, query):
        version, after = json.loads(query.get("continue", f'[{self.version}, ""]'))
        if self.age_of(version) > 300 and version != self.version:
            raise StatusError(410, "the token is too old", next_page=json.dumps([self.version, after]))
        async for piece in super().list(plural, query):
            yield piece

    async def watch(self, plural, query):
        version = int(query["resourceVersion"])
        if (
            self.version - version > 100 and self.age_of(version) > 75
        ):  # The watch cache's least size and age.
            raise StatusError(410, "too old resource version")
        async for piece in super().watch(plural, query):
            yield piece

    async def reply(self, verb, pieces):
        began = now()
        await sleep(self.delay)
        page = None if verb == "watch" else await anext(pieces)
        zipped = bool(page) and len(page) > ZIPPED_FROM and self.shrinks > 1
        shrinks = self.shrinks if zipped else 1

        async def send(data):
            async with self._wire:
                await sleep(len(data) / shrinks / self.rate)
            return data

        async def carried():
            for start in range(0, len(page or b""), RECORD * shrinks):
                if now() - began > self.cuts_at:
                    raise LinkError("the connection ended before the reply did")
                yield await send(page[start : start + RECORD * shrinks])
            async for event in pieces:
                yield await send(event)

        return Reply(carried(), zipped)


async def seconds_until(condition, patience):
    began = now()
    while not condition():
        assert now() - began < patience
        await sleep(1)
    return now() - began


@pytest.mark.parametrize(("kbit", "delay"), [(64, 0), (16, 1)])
@pytest.mark.parametrize(
    ("sizes", "shrinks"),
    [([4000] * 1000, 5), ([40_000] * 100, 5), ([1000] * 600 + [60_000] * 50, 5), ([8000] * 100, 1)],
    ids=["many", "large", "small then large", "not zipped"],
)
async def test_a_list_takes_little_longer_than_its_transfer(kbit, delay, sizes, shrinks):
    server = ThinServer(kbit, delay, shrinks)
    server.put(*(sized(f"web-{number:04}", size) for number, size in enumerate(sizes)))
    async with reflecting(server):
        await seconds_until(lambda: server.freshness.current, 1.5 * server.transfer())
    assert len(server.services()) == len(sizes)


async def test_a_server_that_cuts_requests_off_much_sooner_is_asked_for_less():
    server = ThinServer(64, cuts_at=8)
    server.put(*(sized(f"web-{number}", 20_000) for number in range(200)))
    async with reflecting(server):
        await seconds_until(lambda: server.freshness.current, 4 * server.transfer())


async def test_a_fast_link_gets_whole_pages():
    server = ThinServer(100_000)
    server.put(*(sized(f"web-{number}", 1000) for number in range(1200)))
    async with reflecting(server):
        await seconds_until(lambda: server.freshness.current, 2)
    assert len(server.times("list")) == 3 and len(server.times("watch")) == 1


async def test_a_list_that_outlasts_its_token_and_the_servers_history_is_made_once():
    server = ThinServer(16, 1)
    server.put(*(sized(f"web-{number:03}", 10_000) for number in range(400)))
    async with reflecting(server):
        for second in range(700):
            await sleep(1)
            if second % 2 and second < 600:
                server.put(service(f"new-{second}"))
                server.delete(service(f"web-{second // 2:03}"))
            if second > 650:
                assert server.freshness.current
    assert server.services() == {
        each["metadata"]["name"] for each in server.objects_at("services", 10**9)
    } - {"kubernetes"}
    assert max(server.times("list")) < 650


async def test_a_watch_with_an_hours_backlog_is_left_for_a_list():
    server = ThinServer(64)
    async with reflecting(server):
        await sleep(10)
        server.put(*(sized("busy", 30_000) for _ in range(1000)), service("last"))
        await seconds_until(lambda: "last" in server.services(), 90)
    assert len(server.times("list")) == 2


async def test_a_busy_watch_that_keeps_up_is_not():
    server = ThinServer(64)
    async with reflecting(server):
        for _ in range(200):
            server.put(sized("busy", 30_000))
            await sleep(5)
    assert len(server.times("list")) == 1 and 0 < len(server.times("sample", "namespaces")) < 30


class ThinMetaServer(MetaServer):
    """Replies queue on one connection. One that is not there in 10 s is replaced by the stored rows."""

    def __init__(self, kbit, delay):
        super().__init__()
        self.rate, self.delay, self._free_at = kbit * 125 * 3 / 4, delay, 0  # They travel in base64.

    async def reply(self, verb, pieces):
        async def relayed():
            page = await anext(pieces)
            self._free_at = max(now(), self._free_at) + len(page) / self.rate
            wait = self._free_at + self.delay - now()
            await sleep(min(wait, 10))
            yield page if wait < 10 else b'{"items": []}'

        return Reply(pieces if verb == "watch" else relayed(), zipped=False)


@pytest.mark.parametrize(("kbit", "delay"), [(64, 0), (64, 1), (16, 1)])
@pytest.mark.parametrize(
    ("sizes", "times"),
    [([1500] * 400, 1.5), ([200] * 300 + [3000] * 150, 2.5)],
    ids=["even", "small then large"],
)
async def test_a_list_through_kubeedge_takes_little_longer_than_its_transfer(kbit, delay, sizes, times):
    """Where objects suddenly get larger, one page is lost, and blocks the link until it has crossed."""
    server = ThinMetaServer(kbit, delay)
    server.put(*(sized(f"web-{number:04}", size) for number, size in enumerate(sizes)))
    transfer = len(json.dumps(server.objects_at("services", server.version))) / server.rate
    async with running(MetaServerSource(server.state, server.link).run()):
        await seconds_until(lambda: server.state.store.synced, times * transfer)
    assert len(server.services()) == len(sizes)
