"""The cache on disk, on real file systems."""

import os
import random
import sqlite3
import stat
import subprocess
import sys
import threading
import time
import zlib
from contextlib import closing

import msgspec
import pytest
from msgspec import structs

from edgeproxy.cluster.records import Node
from edgeproxy.lab.waiting import wait_for
from edgeproxy.sources.cache.file import CacheFile, DiskError, Header
from tests.lab.disks import SmallDisk
from tests.lab.sources.examples import NEW, OLD, change, slice_on, small_cluster, wait_changed, web
from tests.lab.sources.running import source_of

ANY = Header("here", frozenset(), 0)
IMPATIENT = {"cache_slow": 0.2, "cache_flush": 0.1}
NOWHERE = "https://127.0.0.1:1"


@pytest.fixture
def timings():
    return {"cache_gather": 0.05, "cache_rest": 0.05, "cache_retry": 0.05}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state" / "cache.db"


@pytest.fixture
def saved(api, start_feed):
    """The tables of a leader that has come and gone."""
    small_cluster(api)
    feed = start_feed(api.netns, source_of(api), leader=True).wait_connected()
    feed.stop()
    return feed.tables()


def wait_saved(feed, path):
    def on_disk():
        found = CacheFile(path).read(ANY)
        held = [record for table in feed.tables().values() for record in table.values()]
        return found and sorted(map(repr, found[1])) == sorted(map(repr, held))

    feed.wait(on_disk, "the cache to equal the store")


def test_an_offline_start_has_everything_and_a_reconnection_brings_the_rest(api, saved, relay, start_feed):
    relay.cut()
    feed = start_feed(api.netns, relay.source)
    assert feed.loaded and feed.tables() == saved
    status = feed.feed.status()
    assert (status.connected, status.from_cache, status.reconnected_at) == (False, True, None)
    assert 0 <= status.age_seconds < 60
    change(api)
    relay.mend()
    wait_changed(feed)
    status = feed.feed.status()
    assert (status.from_cache, status.age_seconds) == (False, 0) and status.reconnected_at


def test_only_its_owner_can_read_it_and_it_holds_no_credentials(api, saved, path):
    assert {stat.S_IMODE(each.stat().st_mode) for each in path.parent.iterdir()} == {0o600}
    assert api.token not in repr(CacheFile(path).read(ANY))
    assert api.token.encode() not in path.read_bytes()


def test_writes_follow_changes_and_stop_with_them(api, saved, start_feed, path, timings):
    def writes():
        return int.from_bytes(path.read_bytes()[24:28])  # SQLite's file change counter.

    before = writes()
    feed = start_feed(api.netns, source_of(api), leader=True).wait_connected()
    for count in range(10):  # Nothing that the agent reads.
        api.request("PATCH", "/api/v1/nodes/here/status", {"status": {"nodeInfo": {"bootID": str(count)}}})
        api.request(
            "PATCH", "/api/v1/namespaces/default/services/web", {"metadata": {"labels": {"n": str(count)}}}
        )
        time.sleep(timings["cache_gather"])
    api.apply(slice_on("web", here=NEW))
    feed.wait_endpoints("web", {NEW})
    wait_saved(feed, path)
    assert writes() == before + 1


def test_of_two_agents_only_the_leader_writes_and_a_successor_makes_up_the_difference(
    api, saved, start_feed, path
):
    content = path.read_bytes()
    follower = start_feed(api.netns, source_of(api)).wait_connected()
    change(api)
    wait_changed(follower)
    assert path.read_bytes() == content
    wait_saved(start_feed(api.netns, source_of(api), leader=True).wait_connected(), path)


def test_a_cache_that_is_deleted_under_the_agent_is_written_again(api, saved, start_feed, path):
    feed = start_feed(api.netns, source_of(api), leader=True).wait_connected()
    api.apply(*web("first"))
    feed.wait_endpoints("first", {OLD})
    wait_saved(feed, path)
    path.unlink()
    api.apply(*web("second"))
    feed.wait_endpoints("second", {OLD})
    wait_saved(feed, path)


def packed(header):
    return zlib.compress(msgspec.json.encode(header))


def execute(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute(statement)


def truncate(path):
    path.write_bytes(path.read_bytes()[:5000])


def inflate_a_row(path):
    """It would still be a record: JSON may end in spaces."""
    body = zlib.compress(msgspec.json.encode(Node("here")) + b" " * (40 << 20), 1)
    execute(path, f"UPDATE records SET body = x'{body.hex()}' WHERE name = 'here'")


def other_ca(path):
    foreign = Header("here", frozenset({"the digest of another CA"}), 0)
    execute(path, f"UPDATE header SET body = x'{packed(foreign).hex()}'")


def other_node(path):
    execute(path, f"UPDATE header SET body = x'{packed(Header('till-7', frozenset(), 0)).hex()}'")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (truncate, "is damaged"),
        (inflate_a_row, "is damaged"),
        (lambda path: execute(path, "PRAGMA user_version = 2"), "is from a newer release"),
        (other_node, "is from another node, till-7"),
        (other_ca, "is from another cluster"),
    ],
)
def test_an_unusable_cache_is_set_aside_with_its_cause(api, saved, start_feed, path, spoil, cause):
    spoil(path)
    spoiled = path.read_bytes()
    offline = start_feed(api.netns, source_of(api, NOWHERE), leader=True)
    offline.wait_problem("CacheSetAside", cause)
    offline.stop()
    assert not offline.loaded and not offline.store.services
    feed = start_feed(api.netns, source_of(api), leader=True).wait_connected()
    feed.wait(lambda: not feed.reasons(), "a new cache")
    assert path.with_name("cache.db.set-aside").read_bytes() == spoiled
    wait_saved(feed, path)


def test_another_cluster_with_the_same_ca_is_found_out_on_connecting(api, saved, start_feed, path, caplog):
    header, records = CacheFile(path).read(ANY)
    system = structs.replace(next(each for each in records if each.name == "kube-system"), uid="another")
    CacheFile(path).write(header, {type(system): {system.key: system}}, whole=False, restamp=False)
    feed = start_feed(api.netns, source_of(api), leader=True).wait_connected()
    feed.wait(path.with_name("cache.db.set-aside").exists, "the old cache to be moved")
    wait_saved(feed, path)
    assert "is from another cluster" in caplog.text


def test_a_cache_from_the_future_is_used(api, saved, start_feed, path):
    """A board with no clock battery starts in 1970."""
    CacheFile(path).write(Header("here", frozenset(), time.time() + 2e9), {}, whole=False, restamp=True)
    feed = start_feed(api.netns, source_of(api, NOWHERE))
    assert feed.tables() == saved and feed.feed.status().age_seconds >= 0


@pytest.fixture
def disk(path):
    with SmallDisk(path.parent, "256k") as made:
        yield made


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_a_failing_disk_costs_only_the_cache(api, disk, saved, start_feed, path, fault):
    content = CacheFile(path).read(ANY)
    disk.fill() if fault == "full" else disk.remount("ro")
    feed = start_feed(api.netns, source_of(api), leader=True)
    assert feed.loaded
    change(api)
    wait_changed(feed)
    feed.wait_problem("CacheUnavailable", "cannot be written")
    assert CacheFile(path).read(ANY) == content
    disk.make_room() if fault == "full" else disk.remount("rw")
    wait_saved(feed, path)
    feed.wait(lambda: not feed.reasons(), "the problem to clear")


def test_a_disk_that_fills_up_at_any_point_of_a_write_keeps_the_last_state(disk, path):
    def nodes(uid, size):
        labels = ({"x": random.Random(f"{uid}{number}").randbytes(size).hex()} for number in range(20))
        return {Node: {("", str(i)): Node(str(i), uid, each) for i, each in enumerate(labels)}}

    file, failures = CacheFile(path), 0
    file.write(ANY, nodes("old", 500), whole=True, restamp=False)
    disk.fill()
    filler = disk.folder / "filler"
    while {each.uid for each in file.read(ANY)[1]} == {"old"}:
        os.truncate(filler, filler.stat().st_size - 4096)
        try:
            file.write(ANY, nodes("new", 1000), whole=True, restamp=False)
        except DiskError:
            failures += 1
    assert failures > 10 and [each.uid for each in file.read(ANY)[1]] == ["new"] * 20


def test_a_first_start_on_a_full_disk_writes_its_cache_once_there_is_room(api, disk, start_feed, path):
    disk.fill()
    feed = start_feed(api.netns, source_of(api), leader=True).wait_connected()
    feed.wait_problem("CacheUnavailable", "disk is full")
    disk.make_room()
    wait_saved(feed, path)


def test_a_hanging_disk_is_reported_holds_up_no_change_and_is_caught_up_with(
    api, disk, saved, start_feed, path
):
    feed = start_feed(api.netns, source_of(api), IMPATIENT, leader=True).wait_connected()
    with disk.hanging():
        api.apply(*web("first"))
        feed.wait_problem("CacheUnavailable", "slow disk")
        change(api)
        wait_changed(feed)
    wait_saved(feed, path)
    feed.wait(lambda: not feed.reasons(), "the problem to clear")


def test_a_write_that_hangs_past_the_agents_stop_is_dropped(api, disk, saved, start_feed, path):
    """It would undo what the next leader has written."""
    feed = start_feed(api.netns, source_of(api), IMPATIENT, leader=True).wait_connected()
    with disk.hanging():
        api.apply(*web("first"))
        feed.wait_problem("CacheUnavailable", "slow disk")
        feed.stop()
    wait_for(lambda: "cache" not in {each.name for each in threading.enumerate()}, "the write to end")
    assert "first" not in {each.name for each in CacheFile(path).read(ANY)[1]}


@pytest.mark.parametrize("online", [True, False])
def test_a_start_on_a_hanging_disk_takes_the_state_that_comes_first(
    api, disk, saved, relay, start_feed, online
):
    change(api)
    if not online:
        relay.cut()
    with disk.hanging():
        feed = start_feed(api.netns, relay.source, IMPATIENT)
        feed.wait_problem("CacheUnavailable", "slow to read")
        if online:
            feed.wait_connected()
    feed.wait(lambda: feed.store.synced and "CacheUnavailable" not in feed.reasons(), "the read to end")
    assert feed.endpoints("web") == {NEW if online else OLD}
    relay.mend()
    feed.wait_connected().wait_endpoints("web", {NEW})
    assert feed.endpoints("doomed") is None


ENDLESS_WRITER = """
import itertools, os, pathlib, sys
from edgeproxy.cluster.records import Node
from edgeproxy.sources.cache.file import CacheFile, Header
file, header = CacheFile(pathlib.Path(sys.argv[1])), Header("here", frozenset(), 0)
for count in itertools.count():
    nodes = {("", str(i)): Node(str(i), str(count), {"x": os.urandom(3000).hex()}) for i in range(300)}
    file.write(header, {Node: nodes}, whole=True, restamp=False)
    print(flush=True)
"""


def test_a_writer_that_dies_in_mid_write_leaves_one_whole_state(path):
    """Each write is larger than SQLite's page cache, so the file itself is half written when it dies."""
    journal, interrupted = path.with_name("cache.db-journal"), 0
    for _ in range(20):
        with subprocess.Popen([sys.executable, "-c", ENDLESS_WRITER, path], stdout=subprocess.PIPE) as writer:
            writer.stdout.readline()
            stamp = path.stat().st_mtime_ns
            while path.stat().st_mtime_ns == stamp and writer.poll() is None:
                time.sleep(0.001)
            writer.kill()
        interrupted += journal.stat().st_size > 0
        _, records = CacheFile(path).read(ANY)
        assert len(records) == 300 and len({each.uid for each in records}) == 1
        if interrupted == 2:
            break
    assert interrupted
