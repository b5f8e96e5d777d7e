"""UDP and TCP on real sockets: batches, framing, limits, and stopping with nothing lost."""

import asyncio
import logging
import random
import socket
from contextlib import ExitStack

import dns.message
import pytest

from edgeproxy.cluster.records import Service
from edgeproxy.dns import tcp
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.dns.conftest import ADDRESS
from tests.lab.dns.upstream import ask, family_of
from tests.quick.dns.cluster import SVC, headless, many_addresses, slice_of, summary

WEB = Service("default", "web", cluster_ips=("10.96.0.20",))
BIG = (headless("big"), slice_of("big", *many_addresses(4000)))


def packet(name, query_id=1):
    return dns.message.make_query(name, "A", id=query_id).to_wire()


def framed(name, query_id=1):
    return len(wire := packet(name, query_id)).to_bytes(2) + wire


def connect(host, kind=socket.SOCK_STREAM, address=ADDRESS, source=None):
    sock = host.socket(family_of(address), kind)
    sock.settimeout(20)
    if source:
        sock.bind((source, 0))
    sock.connect((address, 53))
    return sock


def read_exactly(sock, size):
    data = b""
    while len(data) < size:
        data += (more := sock.recv(size - len(data)))
        assert more, "the connection ended"
    return data


def read_frame(sock):
    return read_exactly(sock, int.from_bytes(read_exactly(sock, 2)))


def read_reply(sock):
    reply = dns.message.from_wire(read_frame(sock) if sock.type == socket.SOCK_STREAM else sock.recv(4096))
    return reply.id, summary(reply)


def is_closed(sock):
    try:
        return sock.recv(1) == b""
    except ConnectionError:
        return True


@pytest.mark.parametrize("address", [ADDRESS, "::1"])
@pytest.mark.parametrize("over_tcp", [False, True])
def test_cluster_and_outside_names_on_each_family_and_transport(serve, upstream, address, over_tcp):
    server = serve(WEB, addresses=(address,), upstreams=(upstream().address,))
    for _ in range(3):
        assert server.ask(f"web.{SVC}", tcp=over_tcp) == ["10.96.0.20"]
        assert server.ask(f"gone.{SVC}", tcp=over_tcp) == "NXDOMAIN"
        assert server.ask("example.com", tcp=over_tcp) == ["192.0.2.1"]
    assert (server.stats.udp_queries, server.stats.tcp_queries) == ((0, 9) if over_tcp else (9, 0))


def test_each_query_of_a_mixed_batch_gets_its_own_reply(serve, upstream, host):
    server = serve(WEB, upstreams=(upstream().address,))
    kinds = {f"web.{SVC}": ["10.96.0.20"], f"gone.{SVC}": "NXDOMAIN", "example.com": ["192.0.2.1"]}
    server.cancel()  # The socket queues, so the next run finds full batches.
    rng, expected = random.Random(1), [{} for _ in range(5)]
    with ExitStack() as stack:
        clients = [stack.enter_context(connect(host, socket.SOCK_DGRAM)) for _ in expected]
        for query_id in range(300):
            client, name = rng.randrange(len(clients)), rng.choice([*kinds, None])
            clients[client].send(packet(name, query_id) if name else bytes(rng.randrange(12)))
            if name:
                expected[client][query_id] = kinds[name]
        server.start()
        assert [
            dict(read_reply(each) for _ in own) for each, own in zip(clients, expected, strict=True)
        ] == expected


def test_junk_raises_nothing_and_logs_nothing(serve, upstream, host, caplog):
    server = serve(WEB, upstreams=(upstream().address,))
    caplog.set_level(logging.DEBUG, "edgeproxy")
    rng = random.Random(2)
    with connect(host, socket.SOCK_DGRAM) as sock:
        for size in [*range(40), 1279, 1280, 1281, 9000, 65000] * 3:
            sock.send(rng.randbytes(size))
    for size in (1, 2, 30, 5000):
        with connect(host) as sock:
            sock.sendall(rng.randbytes(size))
    assert server.ask(f"web.{SVC}") == server.ask(f"web.{SVC}", tcp=True) == ["10.96.0.20"]
    assert server.stats.malformed >= 135
    assert not caplog.records


def test_tcp_queries_may_be_pipelined_split_and_half_closed(serve, upstream, host):
    serve(WEB, upstreams=(upstream().address,))
    with connect(host) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in framed(f"web.{SVC}", 1000):
            sock.send(bytes([byte]))
        assert read_reply(sock) == (1000, ["10.96.0.20"])
        sock.sendall(b"".join(framed(f"web.{SVC}" if n % 3 else f"n{n}.test", n) for n in range(300)))
        sock.shutdown(socket.SHUT_WR)
        replies = dict(read_reply(sock) for _ in range(300))
        assert replies == {n: ["10.96.0.20"] if n % 3 else "NXDOMAIN" for n in range(300)}
        assert is_closed(sock)


def test_a_slow_upstream_holds_up_no_later_query_on_the_connection(serve, upstream, host):
    (dead := upstream()).go_silent()
    serve(WEB, upstreams=(dead.address,))
    with connect(host) as sock:
        sock.sendall(framed("example.com", 1) + framed(f"web.{SVC}", 2))
        assert read_reply(sock) == (2, ["10.96.0.20"])


def test_a_client_that_does_not_read_is_not_read_either(serve, host):
    server = serve(headless("big"), slice_of("big", *many_addresses(1000)), WEB)
    host.run("sysctl", "-w", "net.ipv4.tcp_wmem=4096 16384 65536", "net.ipv4.tcp_rmem=4096 16384 65536")
    with connect(host) as sock:
        sock.sendall(framed(f"big.{SVC}") * 60)
        for _ in range(100):  # Each takes the loop at least one turn, in which the connection may take one.
            assert server.ask(f"web.{SVC}") == ["10.96.0.20"]
        assert 0 < server.stats.tcp_queries < 30
        assert {len(read_frame(sock)) for _ in range(60)} == {16047}


def test_a_reply_of_nearly_64_kib(serve):
    assert serve(*BIG).ask(f"big.{SVC}", tcp=True) == sorted(many_addresses(4000))


def test_connections_past_the_limits_are_closed(serve, host):
    server = serve(WEB, timings={"tcp_idle": 200})

    def served(source):
        sock = stack.enter_context(connect(host, source=source))
        sock.sendall(framed(f"web.{SVC}"))
        return not is_closed(sock)

    with ExitStack() as stack:
        oldest = stack.enter_context(connect(host, source="127.0.1.0"))
        assert all(served("127.0.1.0") for _ in range(tcp.MAX_PER_CLIENT - 1))
        assert not served("127.0.1.0")
        assert all(served(f"127.0.2.{n}") for n in range(tcp.MAX_CONNECTIONS - tcp.MAX_PER_CLIENT))
        assert served("127.0.3.0")
        assert is_closed(oldest), "the client with the most makes room for one with none"
        assert not served("127.0.1.0")
        assert server.stats.overloads == 3
        assert server.ask(f"web.{SVC}") == ["10.96.0.20"]
    wait_equal(lambda: server.ask(f"web.{SVC}", tcp=True), ["10.96.0.20"])


@pytest.mark.parametrize("sent", [b"", b"\0", b"\0\x30half a query", b"\xff\xff", b"\0\0"])
def test_idle_and_impossible_connections_are_closed(serve, host, sent):
    serve(timings={"tcp_idle": 0.2})
    with connect(host) as sock:
        sock.sendall(sent)
        assert is_closed(sock)


def test_what_was_taken_before_a_cancellation_is_still_answered(serve, upstream, host):
    (slow := upstream()).go_silent()
    server = serve(WEB, upstreams=(slow.address,), timings={"drain": 2})
    with connect(host, socket.SOCK_DGRAM) as datagrams, connect(host) as stream:
        stream.sendall(framed(f"web.{SVC}"))
        assert read_reply(stream) == (1, ["10.96.0.20"])
        datagrams.send(packet("example.com", 2))
        wait_for(lambda: slow.heard, "the forwarded query")
        slow.behave = None  # It answers the retransmission.
        server.cancel()
        assert not server.server.listening
        stream.sendall(framed(f"web.{SVC}", 3))
        assert read_reply(stream) == (3, ["10.96.0.20"])
        assert read_reply(datagrams) == (2, ["192.0.2.1"])

        slow.go_silent()
        stream.sendall(framed("never.test", 4))
        closed = asyncio.run_coroutine_threadsafe(server.server.close(), server.loop)
        assert read_reply(stream) == (4, "SERVFAIL")
        assert is_closed(stream)
        closed.result(20)


def test_an_inherited_socket_is_served_for_a_while_then_released(serve, host):
    server = serve(WEB, start=False, timings={"linger": 0.5})
    server.call(lambda: server.context.sockets.listen(socket.SOCK_DGRAM, "127.0.0.11", 53).close())
    with connect(host, socket.SOCK_DGRAM, "127.0.0.11") as sock:
        sock.send(packet(f"web.{SVC}"))
        server.start()
        assert read_reply(sock) == (1, ["10.96.0.20"])
    wait_for(lambda: "127.0.0.11" not in host.run("ss", "-Hlntu"), "the release")


def test_the_listeners_follow_the_address_of_kube_dns(serve, host):
    server = serve(WEB, timings={"linger": 0})
    for address in ("127.0.0.11", "127.0.0.12"):
        server.put(kube_dns := Service("kube-system", "kube-dns", cluster_ips=(address,)))
        for over_tcp in (False, True):
            wait_equal(lambda: ask(host, address, f"web.{SVC}", tcp=over_tcp), ["10.96.0.20"])  # noqa: B023
    assert server.ask("ns.dns.cluster.local") == [ADDRESS, "127.0.0.12"]
    server.delete(kube_dns)
    wait_equal(lambda: len(host.run("ss", "-Hlntu").splitlines()), 2)


def test_a_port_that_is_taken_is_reported_and_tried_again(serve, host):
    with host.socket(socket.AF_INET, socket.SOCK_DGRAM) as squatter:
        squatter.bind(("0.0.0.0", 53))
        server = serve(WEB, start=False)
        server.start()
        wait_equal(server.problems, {"DnsPortUnavailable"})
        assert not server.server.listening
    wait_for(lambda: server.server.listening, "the listeners")
    assert server.ask(f"web.{SVC}") == ["10.96.0.20"]
    assert not server.problems()
