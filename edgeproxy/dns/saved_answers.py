"""Keeps the cache of outside answers on disk, for a restart or a reboot while the uplink is down.

Flash wears out. So the file is written only when an answer is new or different, and the pause between two
writes doubles, from seconds just after the start to half an hour. It is written once more when the agent
stops.
"""

import asyncio
import time
from pathlib import Path

from edgeproxy.dns.cache import Cache, SavedEntry
from edgeproxy.dns.state_file import StateFile
from edgeproxy.dns.timings import Timings
from edgeproxy.runtime.problems import Problems
from edgeproxy.runtime.tasks import Wakeup, in_thread

FILE = "dns-answers"


class SavedAnswers:
    def __init__(self, cache: Cache, state_dir: Path, problems: Problems, timings: Timings) -> None:
        self._cache, self._problems, self._timings = cache, problems, timings
        self._file = StateFile(state_dir / FILE, list[SavedEntry])
        self._wakeup = Wakeup()
        self._unsaved = False
        cache.on_change = self._changed

    def load(self) -> None:
        self._cache.restore(self._file.read() or [], time.monotonic())

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        not_before, pause = loop.time(), self._timings.save_after
        try:
            while True:
                while not self._unsaved:
                    await self._wakeup.wait()
                await asyncio.sleep(max(self._timings.save_after, not_before - loop.time()))
                await self._save(flush=True)
                pause = min(2 * pause, self._timings.longest_save_pause)
                not_before = loop.time() + pause
        finally:
            if self._unsaved:
                await self._save(flush=False)  # In a handover queries wait for this, and a flush can be slow.

    def _changed(self) -> None:
        self._unsaved = True
        self._wakeup()

    async def _save(self, flush: bool) -> None:
        self._unsaved = False
        cause = await in_thread(self._file.write, self._cache.saved(time.monotonic()), flush)
        self._unsaved |= cause is not None
        message = cause and f"{cause}, so new outside answers will not outlast a restart"
        self._problems.set("DnsStateUnsaved", str(self._file.path), message)
