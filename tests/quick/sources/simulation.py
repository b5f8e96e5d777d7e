"""An API server and its link, in memory and on the loop's time. It stands in for `Client`.

tests/lab/sources puts the same code through the same faults against the real server.
"""

import asyncio
import json
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path

from edgeproxy.cluster.records import KINDS, Service
from edgeproxy.lab import objects
from edgeproxy.runtime.config import Config
from edgeproxy.runtime.context import State
from edgeproxy.sources.api.budget import Budget
from edgeproxy.sources.api.errors import LinkError, StatusError
from edgeproxy.sources.api.history import History
from edgeproxy.sources.api.query import Query
from edgeproxy.sources.api.reflector import Link, Reflector
from edgeproxy.sources.api.store_sink import StoreSink, open_gate
from edgeproxy.sources.api.sync_status import SyncStatus
from edgeproxy.sources.decode import SERVICES
from edgeproxy.sources.freshness import Freshness
from edgeproxy.sources.pacing import now
from edgeproxy.sources.timings import DEFAULTS


class Reply:
    def __init__(self, pieces, zipped):
        self.headers, self.zipped, self._pieces = {}, zipped, pieces

    def set_relaxed(self, relaxed):
        pass

    async def body(self, patience):
        while True:
            try:
                async with asyncio.timeout(patience):
                    piece = await anext(self._pieces, None)
            except TimeoutError:
                raise LinkError("no answer") from None
            if piece is None:
                return
            yield piece


class Server:
    """`requests` has (time, "list" | "sample" | "watch" | "review", plural) of each."""

    timings = DEFAULTS

    def __init__(self):
        self.thin_link = asyncio.Lock()
        self.requests, self.events = [], []  # An event is (version, plural, type, object).
        self.version = self.compacted = 0
        self.fault = None  # What every request and open watch fails with.
        self.is_mute = False  # Watches say nothing, and never end.
        self._changed = asyncio.Event()
        self.put(objects.namespace("default"), objects.namespace("kube-system"), objects.node("here"))
        self.put(objects.service("kubernetes", "10.96.0.1"))
        self.put(objects.endpoint_slice("kubernetes", [{"addresses": ["172.30.0.2"]}]))
        self.state, self.freshness = State(Config("here", Path("/nowhere"))), Freshness()
        self.link = Link(
            self, SyncStatus(self.state, self.freshness, "server"), History(), Budget(), DEFAULTS
        )

    def put(self, *manifests, event="MODIFIED"):
        for each in manifests:
            self.version += 1
            stored = each | {"metadata": each["metadata"] | {"resourceVersion": str(self.version)}}
            self.events.append((self.version, each["kind"].lower() + "s", event, stored))
        self._wake()

    def delete(self, manifest):
        self.put(manifest, event="DELETED")

    def fail(self, error):
        self.fault = error
        self._wake()

    def times(self, verb, plural="services"):
        return [at for at, *request in self.requests if request == [verb, plural]]

    def services(self):
        """The names of those that the agent holds."""
        return {name for _, name in self.state.store.services} - {"kubernetes"}

    def reasons(self):
        return {problem.reason for problem in self.state.problems}

    @asynccontextmanager
    async def request(self, path, query, accept="", post=b"", product=""):
        plural = path.rpartition("/")[2]
        verb = "watch" if "watch" in query else "sample" if query.get("limit") == "1" else "list"
        if post:
            verb, plural = "review", json.loads(post)["spec"]["resourceAttributes"]["resource"]
        self.requests.append((now(), verb, plural))
        await asyncio.sleep(0)
        if self.fault:
            raise self.fault
        serve = {"watch": self.watch, "review": self.review}.get(verb, self.list)
        async with aclosing(serve(plural, query)) as pieces:
            yield await self.reply(verb, pieces)

    async def reply(self, verb, pieces):
        return Reply(pieces, zipped=False)

    async def read_some(self, reply, most):
        return b"".join([piece async for piece in reply.body(60)])

    def objects_at(self, plural, version):
        events = (each for each in self.events if each[1] == plural and each[0] <= version)
        last = {content["metadata"]["name"]: (kind, content) for _, _, kind, content in events}
        return [content for _, (kind, content) in sorted(last.items()) if kind != "DELETED"]

    async def review(self, plural, query):
        yield b'{"status": {"allowed": true}}'

    async def list(self, plural, query):
        version, after = json.loads(query.get("continue", f'[{self.version}, ""]'))
        rest = [each for each in self.objects_at(plural, version) if each["metadata"]["name"] > after]
        items, meta = rest[: int(query.get("limit", len(rest)))], {"resourceVersion": str(version)}
        if len(items) < len(rest):
            token = json.dumps([version, items[-1]["metadata"]["name"]])
            meta |= {"continue": token, "remainingItemCount": len(rest) - len(items)}
        yield json.dumps({"metadata": meta, "items": items}).encode()

    async def watch(self, plural, query):
        position, end = int(query["resourceVersion"]), now() + int(query["timeoutSeconds"])
        if position < self.compacted:
            raise StatusError(410, "too old resource version")
        while now() < end or self.is_mute:
            if self.fault:
                raise self.fault
            news = (each for each in self.events if each[0] > position and each[1] == plural)
            if not self.is_mute and (event := next(news, None)):
                position = event[0]
                yield json.dumps({"type": event[2], "object": event[3]}).encode() + b"\n"
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout_at(None if self.is_mute else end + 0.001):
                    await self._changed.wait()

    def _wake(self):
        self._changed.set()
        self._changed = asyncio.Event()


@asynccontextmanager
async def running(job):
    task = asyncio.create_task(job)
    try:
        yield
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


def reflecting(server):
    for kind in set(KINDS) - {Service}:
        server.state.store.mark_listed(kind)
    sink = StoreSink(server.state.store, Service, open_gate)
    return running(Reflector(server.link, Query(SERVICES), sink).run())
