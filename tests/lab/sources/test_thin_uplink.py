"""A real slow link, with the agent's timings cut to match. perf/thin_links.py has the full sizes."""

import random

from edgeproxy.lab import objects
from tests.lab.sources.examples import NEW, change, small_cluster
from tests.lab.sources.running import source_of
from tests.lab.uplink import SlowUplink


def test_a_page_that_is_too_slow_is_dropped_and_changes_during_the_list_are_kept(lab, api, start_feed):
    site, draw = lab.site("shop"), random.Random(0)
    small_cluster(api)
    notes = ({"note": draw.randbytes(12_000).hex() + "x" * 60_000} for _ in range(30))
    api.apply(*(objects.service(f"large-{n}", "None", annotations=note) for n, note in enumerate(notes)))
    with SlowUplink(site, kbit=2000) as link:
        feed = start_feed(
            site.node("here"), source_of(api), {"page": 0.4, "page_check": 0.2, "long_list": 0.2}
        )
        feed.wait(lambda: link.received > 150_000, "the first pages")
        link.kbit = 200  # So that the list cannot end first, however slow the machine.
        change(api)
        link.kbit = 2000
        feed.wait_connected().wait_endpoints("web", {NEW})
    assert len(feed.store.services) == 33
    assert (
        "doomed" not in feed.deleted()
    )  # It never reached the store: the watch beside the list took it out.


def test_a_round_trip_that_is_longer_than_the_time_to_connect_is_adapted_to(lab, api, start_feed):
    site = lab.site("shop")
    with SlowUplink(site, kbit=1000, delay=0.2):
        feed = start_feed(site.node("here"), source_of(api), {"connect": 0.05})
        feed.wait_connected()
