import pytest

from tests.lab.sources.running import RunningFeed


@pytest.fixture
def start_feed(tmp_path):
    """Call it with a namespace and a source. Feeds of one test share a state folder."""
    feeds = []

    def start(netns, source, **settings):
        feeds.append(RunningFeed(netns, source, tmp_path / "state", **settings))
        return feeds[-1]

    yield start
    for feed in feeds:
        feed.stop()
