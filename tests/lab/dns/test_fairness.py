"""One client floods, and another is still served. Delay is counted in the flood's queries, not in seconds."""

import socket
from contextlib import ExitStack

import dns.message
import pytest

from edgeproxy.dns.forwarder import MAX_IN_FLIGHT, MAX_WAITING
from edgeproxy.dns.scheduler import MAX_QUEUED_PER_CLIENT
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.dns.test_forwarding import FIRST, PATIENT, SECOND
from tests.lab.dns.test_listeners import WEB, connect, packet, read_frame, read_reply
from tests.quick.dns.cluster import SVC, headless, many_addresses, slice_of

NOISY, QUIET = "127.0.1.1", "127.0.1.2"
BIG = (headless("big"), slice_of("big", *many_addresses(1000)))
SRV = dns.message.make_query(f"big.{SVC}", "SRV").to_wire()


def ignore_dead_domain(query, reply, sender):
    return [] if str(query.question[0].name).endswith("dead.test.") else None


def flood(server, client, names):
    for name in names:
        heard = server.stats.udp_queries
        client.send(packet(name))
        wait_for(lambda: server.stats.udp_queries > heard, "the query", every=0)  # noqa: B023


@pytest.fixture
def clients(host):
    with (
        connect(host, socket.SOCK_DGRAM, source=NOISY) as noisy,
        connect(host, socket.SOCK_DGRAM, source=QUIET) as quiet,
    ):
        yield noisy, quiet


@pytest.mark.parametrize(
    "names",
    [[f"n{number}.dead.test" for number in range(MAX_IN_FLIGHT + 5)], ["dead.test"] * (MAX_WAITING + 5)],
    ids=["many names", "one name"],
)
def test_a_dead_domain_costs_another_client_no_answer(serve, upstream, clients, names):
    (outside := upstream()).behave = ignore_dead_domain
    server, (noisy, quiet) = serve(upstreams=(outside.address,), timings=PATIENT), clients
    flood(server, noisy, names)
    wait_for(lambda: server.stats.overloads, "the limit")
    for number in range(20):
        quiet.send(packet(f"n{number}.test", number))
    assert dict(read_reply(quiet) for _ in range(20)) == dict.fromkeys(range(20), "NXDOMAIN")
    assert read_reply(noisy) == (1, "SERVFAIL")


def test_a_client_at_the_limit_trades_an_overdue_lookup_for_a_new_one(serve, upstream, clients):
    (outside := upstream()).behave = ignore_dead_domain
    timings = {"deadline": 100, "without_edns": 100}
    server, (noisy, _) = serve(upstreams=(outside.address,), timings=timings), clients
    flood(server, noisy, (f"n{number}.dead.test" for number in range(MAX_IN_FLIGHT)))
    wait_for(lambda: outside.names_heard().count("n0.dead.test") > 1, "the first to be sent again")
    noisy.send(packet("example.com", 2))
    assert dict(read_reply(noisy) for _ in range(2)) == {1: "SERVFAIL", 2: FIRST}


def test_a_dead_domain_does_not_make_its_upstream_look_dead(serve, upstream):
    """The second upstream is often a public one, which lacks the site's own names."""
    first, second = upstream(), upstream(port=54, answer=SECOND[0])
    server = serve(upstreams=(first.address, second.address))
    assert server.ask("first.test") == "NXDOMAIN"
    # The probe that follows is still unanswered when the next query comes, as on a slow link.
    first.behave = lambda query, *_: None if str(query.question[0].name) == "example.com." else []
    assert server.ask("dead.test") == "NXDOMAIN"
    assert server.ask("example.com") == FIRST


def test_costly_tcp_queries_wait_behind_another_clients(serve, host, clients):
    server, (_, quiet) = serve(WEB, *BIG), clients
    with ExitStack() as stack:
        streams = [stack.enter_context(connect(host, source=NOISY)) for _ in range(64)]

        def all_at_once():
            for stream in streams:
                stream.sendall(len(SRV).to_bytes(2) + SRV)

        server.call(all_at_once)
        wait_for(lambda: server.stats.tcp_queries, "the first", every=0)
        quiet.send(packet(f"web.{SVC}"))
        assert read_reply(quiet) == (1, ["10.96.0.20"])
        assert server.stats.tcp_queries < 48
        assert all(len(read_frame(stream)) > 50_000 for stream in streams)


def test_costly_udp_queries_wait_behind_another_clients_and_are_limited(serve, clients):
    server, (noisy, quiet) = serve(WEB, *BIG), clients
    server.cancel()  # The socket queues, so the quiet client's query is behind all of these.
    for number in range(MAX_QUEUED_PER_CLIENT + 50):
        noisy.send(SRV + b"%d" % number)  # With a trailing difference, no packed reply fits.
    quiet.send(packet(f"web.{SVC}"))
    server.start()
    assert read_reply(quiet) == (1, ["10.96.0.20"])
    assert server.stats.overloads > 25
    server.delete(*BIG)
    wait_equal(lambda: len(server.server.responder.scheduler.throttled), 0)
