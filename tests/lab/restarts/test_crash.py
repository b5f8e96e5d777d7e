"""The agent is killed, and the image's entry point starts it again."""

import time
from pathlib import Path

from edgeproxy.lab.lookups import lookup
from edgeproxy.lab.pace import scaled
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab import release
from tests.lab.restarts.supervised import PROGRAM, kill_worker, worker_of


def seconds_without_a_processor(pid):
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) / 1e9


def test_it_takes_over_from_the_release_and_is_back_after_each_kill(world):
    service = world.service("remote1")
    old = world.start("nftables", env=release.environment(world.lab))
    supervisor = world.start("nftables", program=PROGRAM)

    def resolves():  # Over TCP, which only the process answers.
        wait_equal(lambda: lookup(world.pod, service.name, tcp=True, timeout=0.1), service.ip)

    kill_worker(supervisor)
    resolves()
    wait_for(lambda: supervisor.output().count("ready:") == 2, "the second takeover")
    assert (old.output().count("handed over"), old.stop()) == (2, 0)
    for _ in range(3):
        killed_at = kill_worker(supervisor)
        resolves()
        gap = time.monotonic() - killed_at - seconds_without_a_processor(worker_of(supervisor))
        print(f"DNS was back after {gap:.2f} s")
        assert gap < scaled(2)
    assert supervisor.stop() == 0
