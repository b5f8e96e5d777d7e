"""The parts of the hub's I/O that no lab test can time."""

import asyncio

from edgeproxy.hub.controllers.work import Controller
from edgeproxy.hub.kube.client import ApiError
from edgeproxy.hub.kube.decoding import decode
from edgeproxy.hub.kube.mirror import Mirror
from edgeproxy.hub.plan.objects import SERVICE
from edgeproxy.runtime.problems import Problems


def at(version, name="web"):
    return {"metadata": {"name": name, "resourceVersion": str(version)}, "spec": version}


async def test_a_mirror_never_goes_back_behind_our_own_write():
    mirror, seen, finished = Mirror(SERVICE), [], asyncio.Event()
    mirror.observers.append(lambda old, new: seen.append(new and new["spec"]))

    class Server:
        lists = 0

        async def pages(self, kind, selector):
            self.lists += 1
            if self.lists == 2:
                mirror.note_written(at(9))  # While an older list is on its way.
            yield {"metadata": {"resourceVersion": "1" if self.lists == 1 else "8"}, "items": [at(1)]}

        async def watch(self, kind, selector, version, seconds):
            if version == "8":
                finished.set()
                await asyncio.Future()
            mirror.note_written(at(3))
            yield "MODIFIED", at(2)
            yield "MODIFIED", at(3)
            yield "DELETED", at(5)
            mirror.note_written(at(4))  # A reply that the deletion overtook.
            raise ApiError(410, "too old")

    task = asyncio.create_task(mirror.run(Server(), Problems()))
    await finished.wait()
    task.cancel()
    assert seen == [1, 3, None, 9]


async def test_a_key_that_fails_is_retried_and_holds_up_no_other():
    calls, finished = [], asyncio.Event()

    class Flaky(Controller):
        name = "flaky"

        async def reconcile(self, key):
            calls.append(key[1])
            if calls == ["bad"]:
                raise KeyError("a bug")
            if len(calls) == 3:
                finished.set()

    controller = Flaky([])
    for name in ("bad", "good", "good"):
        controller.mark(("", name))
    task = asyncio.create_task(controller.run())
    await finished.wait()
    task.cancel()
    assert calls == ["bad", "good", "bad"]


def test_what_is_too_deep_is_cut_and_the_rest_is_read():
    deep = b'{"k":' * 100_000 + b'"}]\\""' + b"}" * 100_000
    decoded = decode(b'{"items": ["[\\"{", ' + deep + b', {"next": 1}]}')
    assert decoded["items"][::2] == ['["{', {"next": 1}]
