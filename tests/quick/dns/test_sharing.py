"""Places, processor time and the cache are shared between clients."""

import asyncio
from collections import Counter
from functools import partial

import pytest

from edgeproxy.dns import message as m
from edgeproxy.dns.cache import Cache
from edgeproxy.dns.encode import pack_query
from edgeproxy.dns.fair_share import FairShare
from edgeproxy.dns.query_log import QueryLog
from edgeproxy.dns.scheduler import Scheduler
from edgeproxy.dns.timings import Timings
from tests.quick.dns.cluster import SVC, Answering, headless, many_addresses, slice_of


def test_clients_that_keep_asking_end_with_equal_shares():
    places = FairShare()
    for number, client in enumerate([b"a"] * 20 + [b"a", b"b", b"a", b"c"] * 20):
        if len(places) == 12:
            if (evicted := places.to_evict_for(client)) is None:
                continue
            places.discard(evicted)
        places.add(number, client)
    assert [places.count(each) for each in (b"a", b"b", b"c")] == [4, 4, 4]


def test_what_a_quiet_client_wants_too_is_not_evicted_for_a_noisy_ones_sake():
    places = FairShare()
    for item in "xyz":
        places.add(item, b"noisy")
    places.add("x", b"quiet")
    places.add("x", b"noisy")
    assert places.to_evict_for(b"third") == "y"


@pytest.mark.looptime
async def test_throttled_clients_get_equal_time_and_the_others_do_not_wait():
    used = Counter()
    scheduler = Scheduler(Timings(), cpu_clock=used.total)

    def ask(client, seconds):
        scheduler.run(client, partial(used.update, {client: seconds}))

    for _ in range(200):
        ask(b"large", 0.02)
        ask(b"medium", 0.005)
    await asyncio.sleep(1)  # On simulated time only the rests take any, and they equal the work.
    assert (used[b"large"], used[b"medium"]) == pytest.approx((0.5, 0.5), abs=0.05)
    for _ in range(100):
        ask(b"small", 0.00002)
    assert used[b"small"] == pytest.approx(0.002)
    await asyncio.sleep(10)
    assert (used[b"large"], used[b"medium"], scheduler.throttled) == (pytest.approx(4), pytest.approx(1), {})


def test_one_clients_flood_of_real_names_leaves_the_others_their_answers():
    cache = Cache()

    def fetch(name, client):
        question = m.Question((name, "test"), m.A)
        cache.put(question, m.Answer(records=(m.address_record(question.name, "192.0.2.1", 60),)), 0, client)
        return question

    needed = [fetch(f"quiet{number}", b"quiet") for number in range(100)]
    flood = [fetch(f"noisy{number}", b"noisy") for number in range(6000)]
    assert all(cache.get(each, 1) for each in (*needed, flood[-1]))
    assert cache.get(flood[0], 1) is None


@pytest.mark.parametrize(("rtype", "most"), [(m.A, 4200), (m.SRV, 2400)])
def test_a_huge_service_costs_no_more_records_than_a_reply_holds(rtype, most):
    cluster = Answering(headless("big"), slice_of("big", *many_addresses(6000)))
    assert len(cluster.zone.lookup(m.name_of(f"big.{SVC}"), rtype, []).records) == most
    reply = cluster.responder.respond(pack_query(m.Question(m.name_of(f"big.{SVC}"), rtype)), tcp=True)
    assert int.from_bytes(reply[:2]) & m.TC and len(reply) > 65_000


def test_a_flood_hides_no_other_client_in_the_query_log(caplog):
    log, query = QueryLog(), pack_query(m.Question(("test",), m.A))
    for client, now in [*[(bytes(4), 1.5)] * 300, (bytes(16), 1.9), (bytes(4), 2)]:
        log.add(query, query, client, False, now, now)
    assert [each.split(" over")[0] for each in caplog.messages[99:]] == [
        "query from 0.0.0.0",
        "query from ::",
        "200 DNS queries came too fast to be logged",
        "query from 0.0.0.0",
    ]
