"""A Feed in a thread of the test's process, inside a lab's namespace."""

import asyncio
import threading
from concurrent.futures import Future

import uvloop

from edgeproxy.cluster.records import KINDS
from edgeproxy.lab.waiting import wait_for
from edgeproxy.runtime.config import Config, SourceConfig
from edgeproxy.runtime.context import State
from edgeproxy.sources.feed import Feed
from edgeproxy.sources.group_slices import is_stand_in
from edgeproxy.sources.timings import Timings
from tests.lab.control_plane import API_URL

# For feeds in the test's process. Whole agents keep the real figures.
QUICK = Timings(first_backoff=0.1, max_backoff=0.4, kubeconfig_reload=0.5)


def source_of(api, *servers, **more):
    files = {"token_file": api.token_file, "ca_file": api.ca_file}
    return SourceConfig(api_servers=servers or (API_URL,), **files | more)


class RunningFeed:
    """`changes` has every (old, new) of the store; `views` has every endpoint set that a Service ever had."""

    def __init__(self, netns, source, state_dir, node_name="here", leader=False, timings=QUICK, **config):
        config.setdefault("cni_results", state_dir / "cni")
        self.context = State(Config(node_name, state_dir, source=source, **config))
        self.store, self.view = self.context.store, self.context.view
        self.changes, self.views = [], {}
        self.store.observers.append(lambda old, new: self.changes.append((old, new)))
        self.view.observers.append(self._note_view)
        self.feed = Feed(self.context, timings)
        self.loaded = self.feed.load_cache()
        self._started, self._ended = threading.Event(), Future()
        self._thread = threading.Thread(target=self._in_thread, args=(netns, leader), daemon=True)
        self._thread.start()
        self._started.wait()

    def _in_thread(self, netns, leader):
        try:
            with netns.entered():
                self._ended.set_result(uvloop.run(self._main(leader)))
        except BaseException as error:
            self._ended.set_exception(error)

    async def _main(self, leader):
        self.loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        self.view.on_dirty = lambda: self.loop.call_soon(self.view.refresh)
        self.view.refresh()
        self._started.set()
        async with asyncio.TaskGroup() as group:
            jobs = [self.feed.run(), *([self.feed.keep_cache()] if leader else [])]
            tasks = [group.create_task(job) for job in jobs]
            await self._stop.wait()
            for task in tasks:
                task.cancel()

    def _note_view(self, _, new):
        if new:
            history = self.views.setdefault(new.service.name, [])
            if history[-1:] != [_addresses(new)]:
                history.append(_addresses(new))

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(30)

    def wait(self, condition, what, seconds=30):
        def met():
            if self._ended.done():
                self._ended.result()
            return condition()

        try:
            found = wait_for(met, what, seconds)
        except TimeoutError as error:
            raise TimeoutError(f"{error}; problems: {list(self.context.problems)}") from None
        if not self._ended.done():
            self.call(asyncio.sleep(0))  # The view follows the store one turn of the loop later.
        return found

    def wait_connected(self, connected=True):
        self.wait(lambda: self.feed.status().connected == connected, f"connected={connected}")
        return self

    def wait_endpoints(self, service, expected, seconds=30):
        self.wait(lambda: self.endpoints(service) == expected, f"{service} to be {expected}", seconds)

    def wait_problem(self, reason, text=""):
        def found():
            return next((p for p in self.context.problems if p.reason == reason and text in p.message), None)

        return self.wait(found, f"the problem {reason} with {text!r}")

    def endpoints(self, service):
        """The winning tier's addresses. None: there is no such Service."""
        scoped = self.view.services.get(("default", service))
        return None if scoped is None else _addresses(scoped)

    def reasons(self):
        return {problem.reason for problem in self.context.problems}

    def node_names(self):
        return {name for _, name in list(self.store.nodes)}

    def deleted(self):
        return [old.name for old, new in self.changes if new is None and not is_stand_in(old.name)]

    def tables(self):
        return {kind: dict(self.store.table(kind)) for kind in KINDS}

    def stop(self):
        if not self._ended.done():
            self.loop.call_soon_threadsafe(self._stop.set)
        self._ended.result(30)


def _addresses(scoped):
    return {endpoint.address for pool in scoped.winners() for endpoint in pool.endpoints}
