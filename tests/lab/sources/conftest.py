import pytest
from msgspec import structs

from tests.lab.sources.relay import Relay
from tests.lab.sources.running import QUICK, RunningFeed


@pytest.fixture
def timings():
    """What a module's feeds change in QUICK."""
    return {}


@pytest.fixture
def start_feed(tmp_path, timings):
    """Call it with a namespace and a source. Feeds of one test share a state folder."""
    feeds = []

    def start(netns, source, waits=(), **settings):
        settings["timings"] = structs.replace(QUICK, **timings | dict(waits))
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
