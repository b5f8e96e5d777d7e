import itertools

import pytest

from edgeproxy.runtime.probation import Probation, Timings
from edgeproxy.runtime.problems import Problem

RULES = Problem("RulesFailed", "IPv4 rules", "no such table")
PORT = Problem("DnsPortUnavailable", "192.0.2.53", "Address already in use")
MISTAKE = Problem("UnreadableScope", "Service default/till", "not a scope")


@pytest.mark.parametrize(
    ("gap", "share", "writing", "problems", "seconds", "cause"),
    [
        (0.02, 0, False, [MISTAKE], 15, "it has waited 15 s for rules and DNS, with no progress"),
        (0.02, 0, False, [MISTAKE, PORT], 15, "192.0.2.53: Address already in use"),
        (0.1, 0.05, True, [RULES], 15, "IPv4 rules: no such table"),
        (0.1, 0.05, False, [MISTAKE], 6000, "it still waits for rules and DNS after 300 s of processor time"),
        (0.02, 1, False, [], 300, "it still waits for rules and DNS after 300 s of processor time"),
        (60, 0, False, [PORT], 960, "192.0.2.53: Address already in use"),
    ],
    ids=["idle", "port", "starved and refused", "starved", "spins", "frozen"],
)
def test_when_and_why_it_fails(gap, share, writing, problems, seconds, cause):
    probation = Probation(Timings(), 0, 0)
    for now in itertools.count(gap, gap):
        if found := probation.look(now, now * share, ("rules", "DNS"), problems, writing):
            break
    assert (round(now), found) == (seconds, cause)


def test_a_slow_write_is_no_stall_and_a_step_forward_clears_the_stalls():
    probation = Probation(Timings(), 0, 0)
    story = [(14, ("rules", "DNS"), False), (100, ("rules", "DNS"), True), (14, ("DNS",), False)]
    clock = itertools.count(0.02, 0.02)
    for seconds, waiting_for, writing in story:
        for _ in range(seconds * 50):
            assert not probation.look(next(clock), 0, waiting_for, [], writing)
