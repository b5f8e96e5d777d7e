"""The choice of path, on simulated time."""

import pytest

from edgeproxy.site.wireguard.paths import messages
from edgeproxy.site.wireguard.paths.actions import Say, SendProbe, is_outside
from edgeproxy.site.wireguard.paths.messages import Absent, Call, Introduce, Kind, Locate, Offer, Probe
from edgeproxy.site.wireguard.paths.search import MAX_CANDIDATES
from edgeproxy.site.wireguard.paths.timings import Timings
from tests.quick.wireguard.internet import Internet, identity


def pair(one="cone", other="cone", mutual=False, **settings):
    net = Internet(**settings)
    a, b = net.node("a", one, "b"), net.node("b", other, "a" * mutual)
    net.run(10)
    return net, a, b


def kinds(a, b):
    return {(each.path, each.reason) for each in (a.path_to(b), b.path_to(a))}


@pytest.mark.parametrize("mutual", [False, True])
@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        ("cone", "cone", ("direct", "punched")),
        ("random", "public", ("direct", "punched")),
        ("public", "random", ("direct", "punched")),
        ("cone", "random", ("relayed", "punch-failed")),
        ("random", "random", ("relayed", "punch-failed")),
    ],
)
def test_a_path_is_direct_where_it_can_be_and_no_packet_waits_for_that(one, other, mutual, expected):
    _, a, b = pair(one, other, mutual)
    assert kinds(a, b) == {("relayed", "idle")}
    assert a.keep_pinging(b, 10) < 0.25
    assert kinds(a, b) == {expected}


@pytest.mark.parametrize("delay", [0.005, 0.05, 0.2])
def test_packets_still_on_the_rendezvous_do_not_undo_a_direct_path(delay):
    net, a, b = pair(delay=delay)
    for _ in range(1500):
        a.ping(b)
        b.ping(a)
        net.run(0.004)
    assert kinds(a, b) == {("direct", "punched")}
    assert all(
        each.entries[other.own.public_key].endpoint[0] == other.address for each, other in [(a, b), (b, a)]
    )


@pytest.mark.parametrize("pause", [15, 25, 45, 200, 4000])
def test_the_first_packet_after_any_pause_is_answered_at_once_from_either_side(pause):
    net, a, b = pair()
    for one, other in ((a, b), (b, a), (a, b)):
        assert one.keep_pinging(other, 5) < 0.3
        assert kinds(a, b) == {("direct", "punched")}
        net.run(pause)


def test_an_idle_node_sends_only_its_echoes_to_the_rendezvous():
    net, a, b = pair()
    a.keep_pinging(b, 5)
    net.run(60)
    a.sent.clear()
    net.run(600)
    assert a.sent.keys() == {"Echo"} and a.sent["Echo"] <= 600 / Timings().keepalive


def test_a_peer_that_is_away_is_called_ever_more_rarely_and_reached_at_once_when_back():
    net = Internet()
    a, b = net.node("a", wants="b"), net.node("b")
    b.offline = True
    net.run(7200)
    assert a.sent["Call"] < 15
    assert a.path_to(b).why == "it is not connected to the rendezvous cloud"
    assert b.link_to("cloud").fault == "silent" and "a" not in b.table.paths
    b.offline = False
    net.run(15)
    assert a.keep_pinging(b, 2) < 0.4


def lose_the_relay(net, a, b):
    net.nodes[a.path_to(b).rendezvous or "cloud"].offline = True


def cut_b_from_the_relay(net, a, b):
    b.cut_from.add(a.path_to(b).rendezvous or "cloud")


def restart_every_rendezvous(net, a, b):
    for name in net.rendezvous:
        net.nodes[name].restart()


FAULTS = {
    "a rendezvous is lost": lose_the_relay,
    "one end loses a rendezvous": cut_b_from_the_relay,
    "the rendezvous restart": restart_every_rendezvous,
    "the client has a new address": lambda net, a, b: a.change_address(),
    "the server has a new address": lambda net, a, b: b.change_address(),
    "the server reboots": lambda net, a, b: b.restart(),
    "the client reboots": lambda net, a, b: a.restart(),
    "the server's site begins to block UDP": lambda net, a, b: setattr(b, "udp_blocked", True),
    "the direct path is cut": lambda net, a, b: a.cut_from.add("b"),
}


@pytest.mark.parametrize("nat", ["cone", "random"])
@pytest.mark.parametrize("busy", [True, False])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_costs_under_20_s_whenever_it_comes(fault, busy, nat):
    for seed in range(4):
        net, a, b = pair(nat, nat, seed % 2, rendezvous="cloud other", seed=seed)
        a.keep_pinging(b, 6 + 1.6 * seed, 0.5)
        net.run(0 if busy else 60)
        FAULTS[fault](net, a, b)
        assert a.keep_pinging(b, 20, 0.5) < 18, seed
        assert a.keep_pinging(b, 10, 0.5) < 1.1, seed


def test_a_node_whose_clock_goes_back_at_boot_is_let_in_again():
    net, a, b = pair("random", "random")
    b.clock -= 86400
    b.restart()
    net.run(20)
    assert b.link_to("cloud").fault == "silent"
    net.run(50)
    assert b.link_to("cloud").path == "udp" and b.keep_pinging(a, 5) < 1


@pytest.mark.parametrize("who", ["a", "b", "cloud"])
@pytest.mark.parametrize("nat", ["cone", "random"])
@pytest.mark.parametrize("kept", ["keep_device", "keep_endpoints"])
def test_a_new_agent_or_a_new_wireguard_go_goes_on_at_once(who, nat, kept):
    net, a, b = pair(nat, nat)
    a.keep_pinging(b, 6)
    before = a.path_to(b).path
    net.nodes[who].restart(**{kept: True})
    assert a.keep_pinging(b, 30) < (0.15 if kept == "keep_device" else 0.5)
    assert a.path_to(b).path == before


@pytest.mark.parametrize("nat", ["cone", "random"])
def test_stopped_agents_cost_nothing(nat):
    net, a, b = pair(nat, nat)
    a.keep_pinging(b, 6)
    b.agent_stopped = net.nodes["cloud"].agent_stopped = True
    assert a.keep_pinging(b, 300, 0.5) < 0.6


def test_a_lost_direct_path_is_found_again():
    _, a, b = pair()
    a.keep_pinging(b, 6)
    b.change_address()
    a.keep_pinging(b, 30)
    assert kinds(a, b) == {("direct", "punched")} and a.path_to(b).endpoint == f"{b.address}:4795"


def test_tls_is_used_while_udp_is_blocked_and_no_longer():
    net = Internet()
    a, b = net.node("a", wants="b"), net.node("b")
    a.udp_blocked = True
    net.run(12)
    assert a.keep_pinging(b, 10) < 0.2
    assert (a.link_to("cloud").path, a.link_to("cloud").udp_blocked) == ("tls", True)
    assert kinds(a, b) == {("relayed", "over-tls")}
    a.udp_blocked = False
    assert a.keep_pinging(b, 130) < 0.3
    assert a.link_to("cloud").path == "udp" and kinds(a, b) == {("direct", "punched")}


@pytest.mark.parametrize("away", range(5, 40, 3))
def test_a_rendezvous_that_was_away_is_soon_back_on_udp(away):
    net, a, b = pair("random", "random")
    net.nodes["cloud"].offline = True
    net.run(away)
    net.nodes["cloud"].restart()
    net.nodes["cloud"].offline = False
    assert a.keep_pinging(b, 20, 0.25) < 12
    assert a.link_to("cloud").path == b.link_to("cloud").path == "udp"


@pytest.mark.parametrize(
    ("nat", "uplink", "mtu"),
    [
        ("cone", 1500, 0),
        ("random", 1492, 0),
        ("cone", 1400, 1312),
        ("random", 1400, 1248),
        ("random", 1280, 1136),
    ],
)
def test_the_mtu_follows_the_uplink_down_and_up(nat, uplink, mtu):
    _, a, b = pair(nat, nat)
    a.keep_pinging(b, 6, size=1400)
    b.mtu = uplink
    assert a.keep_pinging(b, 30, size=1400) < 12
    assert (a.path_to(b).mtu, b.path_to(a).mtu) == (mtu, mtu)
    b.mtu = 1500
    assert a.keep_pinging(b, 320, 0.5, size=1400) < 0.6
    assert a.path_to(b).mtu == 0


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("nat", ["cone", "random"])
def test_a_tenth_of_all_packets_lost_breaks_no_path(seed, nat):
    net, a, b = pair(nat, nat, seed=seed, loss=0.1)
    net.run(20)
    a.keep_pinging(b, 20, 0.25)
    assert a.keep_pinging(b, 200, 0.25, size=1400) < 10


@pytest.mark.parametrize("mutual", [False, True])
@pytest.mark.parametrize("nat", ["cone", "random"])
def test_satellite_links_work(nat, mutual):
    net, a, b = pair(nat, nat, mutual, delay=0.4)
    net.run(20)
    a.keep_pinging(b, 15)
    assert a.keep_pinging(b, 200, 0.25) < 1
    assert a.path_to(b).path == ("direct" if nat == "cone" else "relayed")


class TestOnOneLan:
    @pytest.fixture
    def group(self):
        net = Internet()
        return net, net.node("a", "random", lan="shop"), net.node("b", "random", lan="shop")

    def test_members_need_no_rendezvous_even_after_a_reboot(self, group):
        net, a, b = group
        a.offline = b.offline = True
        net.run(10)
        assert a.keep_pinging(b, 5) < 0.15 and kinds(a, b) == {("direct", "lan")}
        b.restart()
        assert a.keep_pinging(b, 5) < 0.3
        net.run(1000)
        assert b.keep_pinging(a, 5) < 0.15

    def test_a_rendezvous_bridges_a_cut_until_it_heals(self, group):
        net, a, b = group
        net.run(10)
        a.lan_cut = True
        assert a.keep_pinging(b, 20) < 8 and a.path_to(b).path == "relayed"
        a.lan_cut = False
        assert a.keep_pinging(b, 90) < 0.3 and kinds(a, b) == {("direct", "lan")}


class TestWhoIsAPeer:
    def test_only_those_that_a_node_calls_or_that_call_it(self):
        net = Internet()
        sites = [net.node(f"site{n}", wants="server") for n in range(30)]
        server = net.node("server")
        net.run(10)
        assert {len(each.entries) for each in sites} == {2} and len(server.entries) == 31
        assert {server.path_to(each).path for each in sites} == {"relayed"}

    def test_a_caller_is_forgotten_after_a_long_quiet_and_known_again_at_its_next_packet(self):
        net, a, b = pair(timings=Timings(release=300))
        a.keep_pinging(b, 2)
        net.run(60)
        assert "a" in b.table.paths
        net.run(300)
        assert "a" not in b.table.paths
        assert a.keep_pinging(b, 2) < 0.4

    def test_only_a_rendezvous_introduces_and_only_sound_callers(self):
        _, a, b = pair()
        c, cloud = identity("c"), identity("cloud").number
        honest = Introduce("c", c.number, c.public_key, False)
        assert b.table.caller_in(cloud, honest) == c
        assert b.table.caller_in(a.own.number, honest) is None
        assert b.table.caller_in(cloud, Introduce("c", a.own.number, c.public_key, False)) is None
        assert b.table.caller_in(cloud, Introduce("c", c.number, "key", False)) is None

    def test_only_a_rendezvous_answers_calls_and_it_says_whom_it_does_not_know(self):
        net, a, b = pair()
        cloud, stranger = net.nodes["cloud"].table, identity("c").number
        for question in (Call(stranger, False), Locate(stranger)):
            b.table.receive(a.own.number, question, net.now)
            cloud.receive(a.own.number, question, net.now)
            assert (b.table.take(), cloud.take()) == ([], [Say(a.own.end, Absent(stranger, False))])


class TestProbes:
    @pytest.fixture
    def searching(self):
        net, a, b = pair("random", "random")
        b.table.receive(a.own.number, Offer(bytes(range(12)), False), net.now)
        b.table.receive(
            identity("cloud").number, messages.Located(a.own.number, bytes([192, 0, 2, 1]), 7), net.now
        )
        b.table.tick(net.now)
        (offer,) = (each.message for each in b.table.take() if isinstance(each, Say))
        return net, a, b, offer.nonce

    def test_one_without_the_nonce_gets_no_answer_and_moves_nothing(self, searching):
        net, a, b, _ = searching
        for kind in Kind:
            b.table.probed(Probe(kind, a.own.number, bytes(range(12))), ("192.0.2.9", 9), net.now)
        assert b.table.take() == []

    def test_a_peer_cannot_have_a_node_send_without_end(self, searching):
        net, a, b, nonce = searching
        for port in range(1, 5000):
            b.table.probed(Probe(Kind.PING, a.own.number, nonce), ("192.0.2.9", port), net.now)
        assert len(b.table.take()) < 100
        b.table.tick(net.now + 1)
        assert sum(isinstance(each, SendProbe) for each in b.table.take()) == MAX_CANDIDATES
        for nonce in range(1000):
            b.table.receive(a.own.number, Offer(nonce.to_bytes(12), False), net.now + 1)
            b.table.tick(net.now + 1)
        assert len(b.table.take()) < 30

    @pytest.mark.parametrize(
        "address", ["127.0.0.1", "249.0.0.7", "248.1.1.1", "224.0.0.1", "::1", "::ffff:7f00:1"]
    )
    def test_no_path_leads_into_the_tunnel_or_to_this_node(self, searching, address):
        net, a, b, nonce = searching
        b.table.probed(Probe(Kind.PONG, a.own.number, nonce), (address, 9), net.now)
        assert b.table.take() == [] and not is_outside((address, 9))
