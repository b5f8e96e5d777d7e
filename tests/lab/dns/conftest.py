"""A real DnsServer on uvloop, in a thread of the test, in a namespace that has only loopback."""

import asyncio
import tempfile
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import uvloop

from edgeproxy.dns.server import DnsServer
from edgeproxy.dns.timings import Timings
from edgeproxy.lab.netns import Netns
from edgeproxy.lab.waiting import wait_for
from tests.lab.dns.upstream import Upstream, ask, query
from tests.quick.dns.cluster import Cluster

ADDRESS = "127.0.0.10"
# Only pauses are shortened, never a time limit, which a busy machine would then overrun.
BRISK = {"poll_files": 0.05, "probe_interval": 0.1, "remember_failure": 0.1, "drain": 0}


class Serving(Cluster):
    def __init__(self, host, *records, start=True, timings=(), **settings):
        self.host, self.errors = host, []
        self.loop = uvloop.new_event_loop()
        self.loop.set_exception_handler(lambda _, context: self.errors.append(context))
        self._thread = threading.Thread(target=self._run_loop, name="dns", daemon=True)
        self._thread.start()
        settings = {"addresses": (ADDRESS,), "resolv_conf": host.folder / "resolv.conf", **settings}
        super().__init__(*records, **{"state_dir": host.folder, **settings})
        self.server = DnsServer(self.context, Timings(**BRISK | dict(timings)))
        self.stats, self._task = self.server.stats, None
        if start:
            self.start()
            wait_for(lambda: self.server.listening, "the listeners")

    def _run_loop(self):
        with self.host.entered():
            self.loop.run_forever()

    def wait(self, job):
        return asyncio.run_coroutine_threadsafe(job, self.loop).result(30)

    def call(self, function, *arguments):
        async def job():
            return function(*arguments)

        return self.wait(job())

    def put(self, *records):
        self.call(super().put, *records)

    def delete(self, *records):
        self.call(super().delete, *records)

    def sync(self):
        self.call(super().sync)

    def start(self):
        self._task = self.call(lambda: asyncio.create_task(self.server.run()))

    def cancel(self):
        async def job():
            self._task.cancel()
            await asyncio.wait([self._task])
            assert self._task.cancelled(), self._task.exception()

        self.wait(job())

    def reply(self, name, rtype="A", **options):
        return query(self.host, self.config.addresses[0], name, rtype, **options)

    def ask(self, name, rtype="A", **options):
        return ask(self.host, self.config.addresses[0], name, rtype, **options)

    def close(self):
        async def other_tasks():
            await asyncio.sleep(0.01)
            return asyncio.all_tasks() - {asyncio.current_task()}

        self.cancel()
        self.wait(self.server.close())
        leaked = self.wait(other_tasks())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()
        self.context.sockets.close()
        assert not leaked
        assert not self.errors
        assert "InternalError" not in self.problems()


@pytest.fixture
def host():
    with (
        tempfile.TemporaryDirectory(dir="/run") as folder,
        closing(Netns("dns", Path(folder))) as namespace,
    ):
        yield namespace


@pytest.fixture
def serve(host):
    with ExitStack() as stack:
        yield lambda *records, **settings: stack.enter_context(closing(Serving(host, *records, **settings)))


@pytest.fixture
def upstream(host):
    """Makes upstreams, which know example.com."""

    def make(address="127.0.0.53", port=53, answer="192.0.2.1", **settings):
        made = Upstream(host, address, port, {("example.com", "A"): [answer]}, **settings)
        return stack.enter_context(closing(made))

    with ExitStack() as stack:
        yield make
