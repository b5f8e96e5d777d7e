"""The standby's life, in one process.

Theory of operation

      ┌── there is a cache, and the lock has been free for `grace` ──┐
    asleep ◀── another agent leads, or there is no cache to use ── awake

Awake, it is an agent whose only source is the cache. Asleep, the process has become `sleep.sh`, and so holds
none of Python's memory. It starts awake, so that a node that has booted does not wait for `grace`.
"""

import logging
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from edgeproxy.host import capabilities
from edgeproxy.runtime import programs
from edgeproxy.runtime.config import CACHE_FILE, Config
from edgeproxy.runtime.errors import FatalError, NoCacheError
from edgeproxy.runtime.state_lock import StateLock
from edgeproxy.standby.handover import NotNeededError, StandbyHandover

log = logging.getLogger(__name__)


class Timings(NamedTuple):
    grace: float = 5  # An agent that has crashed is back well within this.
    bad_cache: float = 60  # Each try at a cache costs a whole start, and only an agent can mend it.


def run(config: Config, timings: Timings) -> None:
    """Returns only on a signal."""
    # What would fail on the day of a power cut must fail now, while somebody is looking.
    capabilities.require("NET_ADMIN", *["NET_BIND_SERVICE"] * config.dns.enabled)
    if not programs.find("flock"):
        raise FatalError("--standby needs the program flock: install util-linux")
    if reason := _why_not_needed(config.state_dir):
        _sleep(config, reason, timings.grace)
    from edgeproxy import agent

    log.warning("no other agent runs, so this standby serves from the cache")
    try:
        agent.run(config, StandbyHandover)
    except NotNeededError as error:
        _sleep(config, str(error), timings.grace)
    except NoCacheError as error:
        _sleep(config, str(error), timings.bad_cache)


def _why_not_needed(folder: Path) -> str:
    lock = StateLock(folder)
    with suppress(OSError):
        if not lock.try_acquire():
            return "another agent leads"
        lock.release()
        if (folder / CACHE_FILE).stat().st_size:
            return ""
    return f"there is no cache in {folder}"


def _sleep(config: Config, reason: str, grace: float) -> NoReturn:
    log.info("asleep: %s", reason)
    script, folder = Path(__file__).with_name("sleep.sh"), config.state_dir.absolute()
    command = ("sh", script, folder, folder / CACHE_FILE, f"{grace:g}", sys.executable, *sys.orig_argv[1:])
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with suppress(OSError):  # C libraries leave theirs to be inherited.
            os.set_inheritable(descriptor, descriptor <= 2)
    os.execv("/bin/sh", list(map(str, command)))
