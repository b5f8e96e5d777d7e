import pytest

from edgeproxy.sources.api import reflector
from tests.lab.sources.relay import Relay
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


@pytest.fixture
def start_relay():
    relays = []

    def start(kind, *arguments, **settings):
        relays.append(kind(*arguments, **settings))
        return relays[-1]

    yield start
    for relay in relays:
        relay.close()


@pytest.fixture
def relay(api, start_relay):
    return start_relay(Relay, api)


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    """For feeds in this process. Whole agents keep the real figures."""
    monkeypatch.setattr(reflector, "FIRST_BACKOFF_SECONDS", 0.1)
    monkeypatch.setattr(reflector, "MAX_BACKOFF_SECONDS", 0.4)
