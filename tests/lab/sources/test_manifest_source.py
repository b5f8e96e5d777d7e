"""`--manifests`, followed through real file changes."""

import pytest
import yaml

from edgeproxy.lab import objects
from edgeproxy.lab.netns import Netns
from edgeproxy.runtime.config import SourceConfig
from edgeproxy.sources import limits
from tests.lab.sources.examples import NEW, OLD, web


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "manifests").mkdir()
    return tmp_path / "manifests"


@pytest.fixture
def timings():
    return {"file_poll": 600}  # So that only inotify can pass these tests.


@pytest.fixture
def start(start_feed, folder, tmp_path):
    netns = Netns("files", tmp_path)
    yield lambda root=folder, **more: start_feed(netns, SourceConfig(manifests=root), **more).wait_connected()
    netns.close()


def save(path, *manifests):
    path.parent.mkdir(exist_ok=True)
    path.write_text(yaml.safe_dump_all(manifests))


def test_files_come_change_and_go(start, folder):
    save(folder / "web.yaml", *web())
    (folder / "README.md").write_text("Not: a: manifest")
    feed = start()
    feed.wait_endpoints("web", {OLD})
    save(folder / "more" / "db.yml", *web("db"))
    feed.wait_endpoints("db", {OLD})
    save(folder / "more" / "db.yml", *web("db", NEW))
    feed.wait_endpoints("db", {NEW})
    (folder / "web.yaml").unlink()
    feed.wait_endpoints("web", None)
    assert not feed.reasons()


def test_a_single_file_is_followed_through_a_rename(start, folder):
    save(folder / "site", *web())
    feed = start(folder / "site")
    save(folder / "draft", *web(address=NEW))
    (folder / "draft").rename(folder / "site")
    feed.wait_endpoints("web", {NEW})


def test_a_mounted_config_map_is_followed_and_read_once(start, folder):
    def publish(version, address):
        save(folder / version / "web.yaml", *web(address=address))
        (folder / "..data_tmp").symlink_to(version)
        (folder / "..data_tmp").replace(folder / "..data")

    publish("..1", OLD)
    (folder / "web.yaml").symlink_to("..data/web.yaml")
    feed = start()
    publish("..2", NEW)
    feed.wait_endpoints("web", {NEW})
    assert not feed.reasons()


def oversize(path):
    with path.open("r+b") as file:
        file.truncate(limits.MANIFEST_BYTES + 1)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_text("kind: Service\nmetadata:\n\tname: web\n"), "line 3: it is not YAML"),
        (lambda path: path.write_text(""), "it is empty"),
        (lambda path: path.write_text("a: " + "[" * 200), "nested more than 100 deep"),
        (lambda path: path.write_text("a: &a [*a]"), "no anchor 'a' ends before here"),
        (oversize, "larger than 64 MiB"),
    ],
)
def test_a_broken_file_is_named_and_its_last_content_stays(start, folder, spoil, cause):
    save(folder / "web.yaml", *web())
    feed = start()
    spoil(folder / "web.yaml")
    assert feed.wait_problem("BadManifest", cause).subject == str(folder / "web.yaml")
    save(folder / "db.yaml", *web("db"))
    feed.wait_endpoints("db", {OLD})
    save(folder / "web.yaml", *web(address=NEW))
    feed.wait_endpoints("web", {NEW})
    assert feed.deleted() == []
    feed.wait(lambda: not feed.reasons(), "the problem to clear")


def test_too_many_files_are_refused_and_the_last_content_stays(start, folder):
    save(folder / "web.yaml", *web())
    feed = start()
    many = folder.with_name("many")
    save(many / "db.yaml", *web("db"))
    for number in range(limits.MANIFEST_FILES):
        (many / f"{number}.yaml").touch()
    many.rename(folder / "many")
    feed.wait_problem("SourceUnreadable", "more than 10,000 manifests")
    assert (feed.endpoints("web"), feed.endpoints("db")) == ({OLD}, None)


def test_the_cache_carries_a_broken_files_content_over_a_restart(start, folder):
    save(folder / "web.yaml", *web(), objects.namespace("default", "node"))
    start(leader=True).stop()
    (folder / "web.yaml").write_text("{{{")
    feed = start()
    assert feed.endpoints("web") == {OLD} and feed.store.namespace("default").scope == "node"
    (folder / "web.yaml").unlink()
    feed.wait_endpoints("web", None)


def test_a_folder_that_vanishes_is_not_an_empty_one(start, folder):
    save(folder / "web.yaml", *web())
    feed = start()
    folder.rename(folder.with_name("elsewhere"))
    feed.wait_problem("SourceUnreadable")
    assert feed.endpoints("web") == {OLD} and not feed.feed.status().connected
