"""How long an upstream's answer is fresh, and how long it is kept."""

import pytest

from edgeproxy.dns import message as m
from edgeproxy.dns.cache import STALE_SECONDS, Cache, Resolved

QUESTION = m.Question(("example", "com"), m.A)


def found(*ttls):
    return m.Answer(records=tuple(m.address_record(QUESTION.name, "192.0.2.1", ttl) for ttl in ttls))


def denied(rcode, ttl, minimum):
    return m.Answer(rcode, authority=(m.Record((), m.SOA, ttl, ((), (), bytes(16) + minimum.to_bytes(4))),))


@pytest.mark.parametrize(
    ("answer", "lifetime"),
    [
        (found(300, 60), 60),
        (found(0), 1),
        (found(86400), 3600),
        (denied(m.NXDOMAIN, 900, 900), 30),
        (denied(m.NXDOMAIN, 900, 7), 7),
        (denied(m.NOERROR, 8, 900), 8),
        (m.Answer(m.NXDOMAIN), 1),
    ],
)
def test_an_answer_counts_down_then_goes_stale_then_goes(answer, lifetime):
    cache = Cache()
    assert cache.put(QUESTION, answer, 100) == Resolved(answer, lifetime)
    assert cache.get(QUESTION, 100 + lifetime - 0.5) == Resolved(answer, 1)
    for age in (lifetime, 7 * 86400):
        assert cache.get(QUESTION, 100 + age) == Resolved(answer, 30, stale=True)
    assert cache.get(QUESTION, 100 + STALE_SECONDS) is None


def test_the_newer_of_a_denial_and_an_answer_wins():
    cache = Cache()
    for answer in (denied(m.NXDOMAIN, 30, 30), found(60), denied(m.NXDOMAIN, 30, 30)):
        cache.put(QUESTION, answer, 0)
        assert cache.get(QUESTION, 1).answer == answer


def test_junk_names_and_failures_push_out_no_answer():
    cache = Cache()
    cache.put(QUESTION, found(60), 0)
    for number in range(10_000):
        cache.put(m.Question((str(number),), m.A), m.Answer(m.NXDOMAIN), 0)
        cache.note_failure(m.Question((str(number),), m.AAAA), 0)
    assert cache.get(QUESTION, 1) == Resolved(found(60), 59)
    assert cache.get(m.Question(("0",), m.A), 0) is None


def test_a_failure_is_remembered_briefly_and_not_against_new_upstreams():
    cache = Cache()
    cache.put(QUESTION, found(60), 0)
    cache.note_failure(QUESTION, 10)
    assert (cache.has_failed(QUESTION, since=9), cache.has_failed(QUESTION, since=10)) == (True, False)
    cache.expire(11)
    assert not cache.has_failed(QUESTION, since=9)
    assert cache.get(QUESTION, 12).stale
