"""Members fetch each other's statements, on simulated time. `-s` prints what a group of 200 sends."""

import os
import random
from collections import Counter

import pytest

from edgeproxy.site.pods import messages, statement
from edgeproxy.site.pods.exchange import ASKS_PER_STEP, TELLS_PER_STEP, Exchange, Timings
from edgeproxy.site.pods.messages import Tell

TICK = 0.05  # Also the time that a datagram takes.


def said(pods, first=2):
    return statement.pack(
        {("ns", f"p{n}"): (f"10.0.{n // 200}.{(n + first) % 200 + 1}",) for n in range(pods)}
    )


class Lan:
    def __init__(self, size, pods, loss=0.0, seed=0):
        self.random, self.loss, self.now = random.Random(seed), loss, 0.0
        self.names, self.agents = [f"n{number}" for number in range(size)], {}
        self.flying, self.sent, self.deaf = [], Counter(), set()
        self.largest = 0
        for name in self.names:
            self.start(name, said(pods))

    def start(self, name, own):
        self.agents[name] = agent = Exchange(name, self.random.randbytes, Timings())
        agent.say(own, self.now)
        agent.follow([each for each in self.names if each != name], self.now)

    def send(self, sender, to, message):
        datagram = message.encode()
        self.sent[sender] += 1
        self.largest = max(self.largest, len(datagram))
        if to in self.agents and self.random.random() >= self.loss:
            self.flying.append((sender, to, datagram))

    def tick(self):
        self.now += TICK
        arrived, self.flying = self.flying, []
        self.random.shuffle(arrived)
        for sender, to, datagram in arrived:
            agent = self.agents[to]
            if (ask := messages.read_ask(datagram)) and agent.asker_of(ask) and to not in self.deaf:
                for tell in agent.answer(sender, ask, True, self.now):
                    self.send(to, sender, tell)
            elif (tell := messages.read_tell(datagram)) and agent.asked_for(tell) == sender:
                agent.hear(sender, tell, self.now)
        for name, agent in self.agents.items():
            if agent.next_time() <= self.now:
                for to, ask in agent.due(self.now):
                    self.send(name, to, ask)

    def run(self, seconds):
        """Return the most that one node has sent."""
        self.sent.clear()
        for _ in range(round(seconds / TICK)):
            self.tick()
        return max(self.sent.values(), default=0)

    def seconds_until_known(self, *speakers):
        began, speakers = self.now, speakers or self.agents
        unaware = [(one, other) for one in self.agents for other in speakers if one != other]
        self.sent.clear()
        while unaware := [
            (one, other)
            for one, other in unaware
            if self.agents[one].statement_of(other) != self.agents[other].statement
        ]:
            self.tick()
            assert self.now - began < 60
        return self.now - began


def test_at_20_percent_loss_a_change_of_110_pods_is_known_within_3_seconds():
    lan, times = Lan(3, 110, loss=0.2), []
    for turn in range(300):
        lan.run(lan.random.uniform(0, 1))
        if turn % 2:
            lan.start("n0", said(110, turn))
        else:
            lan.agents["n0"].say(said(110, turn), lan.now)
        times.append(lan.seconds_until_known())
    print(f"median {sorted(times)[150]:.2f} s, worst {max(times):.2f} s")
    assert max(times) < 3


def test_a_small_change_travels_alone_and_the_copy_stays_exact_under_loss():
    lan = Lan(3, 110, loss=0.3)
    pods = {("ns", f"p{n}"): (f"10.0.0.{n}",) for n in range(1, 111)}
    lan.agents["n0"].say(statement.pack(pods), 0)
    lan.seconds_until_known()
    lan.largest = 0
    for turn in range(200):
        for _ in range(lan.random.randrange(1, 4)):
            pod = lan.random.choice([*pods])
            pods[pod] = lan.random.choice([(), (f"10.0.1.{turn + 1}",)])
            lan.agents["n0"].say(statement.pack(pods), lan.now)
            lan.run(lan.random.uniform(0, 0.3))
        lan.seconds_until_known()
    assert lan.largest < 200


def test_a_group_of_200_is_bounded_when_all_start_when_one_changes_and_at_rest():
    pods = int(os.environ.get("PODS", "5"))
    lan = Lan(200, pods)
    seconds = lan.seconds_until_known()
    print(f"all start: {seconds:.2f} s, and {max(lan.sent.values())} datagrams from the busiest node")
    assert seconds < 3
    lan.run(2)
    lan.agents["n0"].say(said(pods, 9), lan.now)
    seconds = lan.seconds_until_known("n0")
    print(f"one changes: {seconds:.2f} s, {lan.sent['n0']} datagrams from it, {lan.sent.total()} in all")
    assert seconds < 3
    assert max(count for name, count in lan.sent.items() if name != "n0") <= 4
    lan.run(2)
    lan.run(Timings().turn)
    assert lan.sent.total() == 2 * 200


def test_no_churn_and_no_flood_passes_the_ration():
    lan = Lan(200, 0)
    agent, asker = lan.agents["n0"], lan.agents["n1"]
    ask, asks, tells = asker.due(0)[0][1], 0, 0
    largest = said(statement.MAX_PODS)
    for turn in range(100):
        now = turn / 100
        agent.say(largest[: -statement.RECORD.size * (turn + 1)], now)
        asks += len(agent.due(now))
        for name in lan.names[1:]:
            tells += len(agent.answer(name, ask._replace(own_version=turn.to_bytes(8)), True, now))
    assert 5 * ASKS_PER_STEP < asks <= 10 * ASKS_PER_STEP
    assert 5 * TELLS_PER_STEP < tells <= 10 * (TELLS_PER_STEP + messages.MAX_PAGES)


def test_the_largest_statement_arrives_in_datagrams_that_need_no_fragments():
    lan = Lan(2, statement.MAX_PODS + 1, loss=0.2)
    lan.seconds_until_known()
    assert len(statement.unpack(lan.agents["n0"].statement_of("n1"))) == statement.MAX_PODS
    assert lan.largest <= 1280 - 48


def test_a_member_that_never_answers_is_asked_once_a_minute_until_it_asks():
    lan = Lan(2, 5)
    del lan.agents["n1"]
    lan.run(5)
    lan.agents["n0"].say(said(6), lan.now)
    assert lan.run(120) <= 2
    lan.start("n1", said(3))
    assert lan.seconds_until_known() < 1


def test_a_node_whose_firewall_keeps_questions_out_can_poll():
    lan = Lan(2, 5)
    lan.deaf.add("n0")
    lan.run(1)
    lan.agents["n1"].say(said(6), lan.now)
    lan.agents["n0"].poll("n1", lan.now)
    assert lan.seconds_until_known("n1") < 1.5
    assert lan.agents["n1"].statement_of("n0") is None


def test_an_answer_that_was_on_its_way_does_not_settle_a_later_doubt():
    agent = Lan(2, 0).agents["n0"]
    ((_, ask),) = agent.due(0)
    agent.ask("n1", 0.01)
    tell = Tell(ask.nonce, b"version1", 0, 1, said(1))
    assert agent.hear("n1", tell, 0.02) == said(1)
    assert agent.asked_for(tell) is None
    assert [name for name, _ in agent.due(1)] == ["n1"]


def test_a_question_for_another_node_gets_no_answer():
    """DHCP has swapped two members' addresses."""
    lan = Lan(3, 1)
    asks = dict(lan.agents["n0"].due(0))
    assert [lan.agents["n1"].asker_of(asks[name]) for name in ("n1", "n2")] == ["n0", None]


@pytest.mark.parametrize(
    "change",
    [
        {"page": 1},
        {"page": 1, "pages": 0},
        {"pages": messages.MAX_PAGES + 1},
        {"records": said(1)[1:]},
        {"records": said(41)},
        {"version": messages.NO_VERSION},
    ],
)
def test_an_unsound_answer_is_passed_over(change):
    tell = Tell(b"nonce123", b"version1", 0, 1, said(1))
    assert messages.read_tell(tell.encode()) == tell
    assert messages.read_tell(tell._replace(**change).encode()) is None
