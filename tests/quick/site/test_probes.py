from collections import Counter

import pytest

from edgeproxy.site.probes import ENDPOINTS, LARGE_GROUP, TICK_SECONDS, Outcome, Probe, Schedule

OUTCOMES = {"a": Outcome.ANSWER, "r": Outcome.RESET, "n": Outcome.NO_NEIGHBOUR, ".": Outcome.SILENCE}


@pytest.mark.parametrize(
    ("history", "dead"),
    [
        ("." * 100, False),  # It has never answered.
        ("a..", False),
        ("a..a..a..", False),
        ("a.a...", True),  # One miss is no lossy link.
        ("a.a.a......", False),
        ("a.a.a.......", True),
        ("a.a." + "a" * 30 + "...", True),
        ("a.." + "a" * 100 + "......", False),  # A run of misses is remembered for longer.
        ("a.." + "a" * 120 + "...", True),
        ("ana", False),
        ("annn", True),
        ("n", False),
        ("a...", True),
        ("a" + "." * 100, True),
        ("r", True),
        ("ar", True),
        ("n..n..n", True),
        ("nn" + "." * LARGE_GROUP.forget, False),  # Back, behind its firewall.
        ("a...aa", True),
        ("a...aa.a", False),
        ("a...aa...aa", True),
        ("a...aaa", False),
        ("a...aaa...aaa", True),  # It flaps, and must do better.
        ("a...aaa...aaaaaa", False),
        ("a..." + "a" * 200 + "...aaa", False),
    ],
)
def test_verdicts(history, dead):
    probe = Probe("node", "192.0.2.1")
    for now, letter in enumerate(history):
        probe.record(OUTCOMES[letter], LARGE_GROUP, now)
    assert probe.dead == dead


@pytest.mark.parametrize("victim", [0, 50, 99])
@pytest.mark.parametrize("dies_at", range(30, 44, 3))
def test_one_of_100_ports_is_found_dead_within_ten_seconds(victim, dies_at):
    schedule, probes = Schedule(ENDPOINTS), [Probe("node", "192.0.2.1", port) for port in range(1, 101)]
    for probe in probes:
        schedule.add(probe)
    now = 0
    while not probes[victim].dead:
        taken = schedule.take(now)
        assert len(taken) <= 2 * ENDPOINTS.batch
        assert (now - dies_at) * TICK_SECONDS < 9.5
        answered = [probe for probe in taken if probe is not probes[victim] or now < dies_at]
        now += 1
        schedule.judge(dict.fromkeys(answered, Outcome.ANSWER), now)
    assert sum(probe.dead for probe in probes) == 1


def test_many_ports_are_probed_no_faster_and_the_dead_do_not_wait_for_them():
    schedule, probes = Schedule(ENDPOINTS), [Probe("node", "192.0.2.1", port) for port in range(1, 2001)]
    for probe in probes:
        schedule.add(probe)
    sent = Counter()
    for now in range(41 * ENDPOINTS.every):
        sent.update(taken := schedule.take(now))
        schedule.judge({each: Outcome.RESET if each is probes[0] else Outcome.ANSWER for each in taken}, now)
    assert len(sent) == 2000
    assert sent.pop(probes[0]) == 41
    assert sent.total() <= 43 * ENDPOINTS.batch


def test_an_answer_counts_however_late_and_an_unsent_probe_does_not():
    schedule, probe = Schedule(LARGE_GROUP), Probe("node", "192.0.2.1", answered=True)
    schedule.add(probe)
    for now in range(20):
        schedule.take(now)
        schedule.judge({probe: None}, now)
    assert probe.misses == 0
    schedule.judge({probe: Outcome.ANSWER}, 20)
    assert probe.answering
