"""Outside names, with upstreams that work, lie, lag, loop and die."""

import socket
from contextlib import ExitStack

import dns.edns
import dns.flags
import dns.message
import dns.rcode
import dns.rrset
import pytest

from edgeproxy.dns import forwarder
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.dns.conftest import ADDRESS
from tests.lab.dns.test_listeners import WEB, connect, packet, read_reply
from tests.quick.dns.cluster import SVC, external, headless, many_addresses, slice_of, summary, values

FIRST, SECOND = ["192.0.2.1"], ["192.0.2.2"]
PATIENT = {"next_upstream": 100, "deadline": 100}  # No question is sent twice or given up on.


def with_rcode(rcode):
    def behave(query, reply, sender):
        reply.answer.clear()
        reply.set_rcode(rcode)

    return behave


def test_answers_and_denials_are_cached(serve, upstream):
    server = serve(upstreams=((outside := upstream()).address,), timings=PATIENT)
    outside.records["www.example.com", "CNAME"] = ["example.com."]
    for name in ("www.example.com", "WWW.Example.com"):
        reply = server.reply(name)
        assert values(reply.answer) == [f"{name[4:]}.", *FIRST]
        assert (str(reply.answer[0].name), reply.flags) == (f"{name}.", dns.flags.from_text("QR RD RA"))
        assert (server.ask("gone.test"), server.ask("example.com", "AAAA")) == ("NXDOMAIN", "NODATA")
    assert server.reply("www.example.com").answer[0].ttl == 30
    assert outside.names_heard() == ["www.example.com", "gone.test", "example.com"]


def test_a_ttl_counts_down(serve, upstream):
    server = serve(upstreams=(upstream(ttl=29).address,))
    assert server.reply("example.com").answer[0].ttl == 29
    wait_for(lambda: server.reply("example.com").answer[0].ttl < 28, "the TTL to fall")
    assert server.stats.forwarded == 1


def test_outside_addresses_rotate(serve, upstream):
    server = serve(upstreams=((outside := upstream()).address,))
    outside.records["pool.test", "A"] = many_addresses(3)
    assert {values(server.reply("pool.test").answer)[0] for _ in range(30)} == set(many_addresses(3))


def test_a_denial_does_not_hide_a_name_that_is_then_made(serve, upstream):
    server = serve(upstreams=((outside := upstream(ttl=1)).address,))
    assert server.ask("new.test") == "NXDOMAIN"
    outside.records["new.test", "A"] = SECOND
    wait_equal(lambda: server.ask("new.test"), SECOND)


def test_an_address_that_joins_the_cluster_is_named_at_once(serve, upstream):
    server = serve(headless("db"), upstreams=(upstream().address,))
    for _ in range(2):
        assert server.ask("2.1.244.10.in-addr.arpa", "PTR") == "NXDOMAIN"
    server.put(slice_of("db", "10.244.1.2"))
    assert server.ask("2.1.244.10.in-addr.arpa", "PTR") == [f"10-244-1-2.db.{SVC}."]


def test_the_longest_stub_domain_wins_also_for_an_external_name(serve, upstream):
    default, wide, narrow = upstream(), upstream(port=54), upstream("::1", 55, answer=SECOND[0])
    stubs = {"com": (wide.address,), "example.com": (narrow.address,)}
    server = serve(external("shop", "example.com"), upstreams=(default.address,), stub_domains=stubs)
    assert server.ask(f"shop.{SVC}") == [*SECOND, "example.com."]
    assert server.ask("notexample.com") == server.ask("example.org") == "NXDOMAIN"
    heard = [set(each.names_heard()) for each in (default, wide, narrow)]
    assert heard == [{"example.org"}, {"notexample.com"}, {"example.com"}]


def test_an_external_name_is_followed_and_follows_its_service(serve, upstream):
    server = serve(external("shop", "www.test"), upstreams=((outside := upstream()).address,))
    outside.records["www.test", "CNAME"] = ["example.com."]
    for _ in range(3):
        answer = server.reply(f"shop.{SVC}").answer
        assert values(answer) == ["www.test.", "example.com.", *FIRST]
        assert {rrset.ttl for rrset in answer} == {30}
    server.put(external("shop", "gone.test"))
    assert server.ask(f"shop.{SVC}") == ["gone.test."]
    server.put(external("shop", "192.0.2.1"))
    assert (server.ask(f"shop.{SVC}"), server.problems()) == ("NXDOMAIN", {"UnusableExternalName"})
    server.delete(external("shop", ""))
    assert not server.problems()


@pytest.mark.parametrize("name", ["big.test", f"shop.{SVC}"])
def test_a_truncated_reply_is_fetched_over_tcp(serve, upstream, name):
    server = serve(external("shop", "big.test"), upstreams=((outside := upstream()).address,))
    outside.records["big.test", "A"] = many_addresses(100)
    reply = server.reply(name)
    assert reply.flags & dns.flags.TC
    assert len(reply.answer) > 20
    assert set(server.ask(name, tcp=True)) - {"big.test."} == set(many_addresses(100))
    assert {transport for _, transport, _ in outside.heard} == {"udp", "tcp"}


def test_a_truncated_reply_with_no_tcp_behind_it_is_a_failure(serve, upstream):
    cut, good = upstream(), upstream(port=54, answer=SECOND[0])
    cut.behave = lambda query, reply, sender: setattr(reply, "flags", reply.flags | dns.flags.TC)
    assert serve(upstreams=(cut.address, good.address)).ask("example.com") == SECOND


def test_identical_questions_in_flight_share_one_query(serve, upstream, host):
    server = serve(upstreams=((address := "127.0.0.54", 53),), timings=PATIENT)
    with host.socket(socket.AF_INET, socket.SOCK_DGRAM) as slow, connect(host, socket.SOCK_DGRAM) as client:
        slow.bind((address, 53))
        slow.settimeout(20)
        for query_id in range(20):
            client.send(packet("Example.com" if query_id % 2 else "example.com", query_id))
        wait_equal(lambda: server.stats.udp_queries, 20)
        while (query := dns.message.from_wire((heard := slow.recvfrom(512))[0])).question[0].name[
            0
        ] != b"example":
            pass
        reply = dns.message.make_response(query)
        reply.answer.append(dns.rrset.from_text("example.com.", 60, "IN", "A", *FIRST))
        slow.sendto(reply.to_wire(), heard[1])
        assert dict(read_reply(client) for _ in range(20)) == dict.fromkeys(range(20), FIRST)
    assert server.stats.forwarded == 1


def test_ports_and_ids_are_random(serve, upstream):
    server = serve(upstreams=((outside := upstream()).address,))
    for number in range(40):
        server.reply(f"n{number}.test", id=7)
    for numbers in zip(*((query.id, sender[1]) for query, _, sender in outside.heard), strict=True):
        assert len(set(numbers)) > 35
        assert max(numbers) - min(numbers) > 10_000


def test_forged_replies_are_passed_over(serve, upstream, host):
    def forge(query, reply, sender):
        forged = dns.message.make_response(query)
        forged.answer.append(dns.rrset.from_text("example.com.", 60, "IN", "A", "203.0.113.66"))
        wire = forged.to_wire()
        stranger.sendto(wire, sender)
        wrong_id, wrong_question = bytes([wire[0] ^ 1]) + wire[1:], wire.replace(b"example", b"exampel")
        return [b"", wrong_id, wrong_question, wire[:-3], query.to_wire(), reply.to_wire()]

    with host.socket(socket.AF_INET, socket.SOCK_DGRAM) as stranger:
        (outside := upstream()).behave = forge
        assert serve(upstreams=(outside.address,)).ask("example.com") == FIRST


def test_dnssec_bits_are_passed_on_and_cookies_are_not(serve, upstream):
    def sign(query, reply, sender):
        reply.flags |= dns.flags.AD
        reply.use_edns(0, options=[dns.edns.GenericOption(dns.edns.COOKIE, b"0123456789abcdef")])

    (outside := upstream()).behave = sign
    server = serve(upstreams=(outside.address,))
    assert not server.reply("example.com").flags & dns.flags.AD
    reply = server.reply("example.com", want_dnssec=True, flags=dns.flags.RD | dns.flags.CD)
    assert (bool(reply.flags & dns.flags.AD), reply.options) == (True, ())
    asked = {(query.ednsflags & dns.flags.DO, query.flags & dns.flags.CD) for query, _, _ in outside.heard}
    assert asked == {(0, 0), (dns.flags.DO, dns.flags.CD)}


@pytest.mark.parametrize("fault", ["silent", "closed", "unroutable", "SERVFAIL", "REFUSED"])
def test_failover(serve, upstream, fault):
    bad, good = upstream(), upstream(port=54, answer=SECOND[0])
    bad.behave = with_rcode(dns.rcode.from_text(fault)) if fault.isupper() else lambda *_: []
    first = {"closed": ("127.0.0.53", 1), "unroutable": ("192.0.2.53", 53)}.get(fault, bad.address)
    assert serve(upstreams=(first, good.address)).ask("example.com") == SECOND


def test_a_silent_upstream_goes_last_until_it_is_back(serve, upstream):
    first, second = upstream(), upstream(port=54)
    first.go_silent()
    server = serve(upstreams=(first.address, second.address))
    assert server.ask("example.com") == FIRST
    assert server.ask("second.test") == "NXDOMAIN"
    assert "second.test" not in first.names_heard()
    wait_equal(server.problems, {"UpstreamUnreachable"})
    first.behave = None
    wait_equal(server.problems, set())
    assert server.ask("third.test") == "NXDOMAIN"
    assert "third.test" in first.names_heard()


@pytest.mark.parametrize("fault", ["silent", "SERVFAIL"])
def test_stale_answers_come_without_waiting_out_the_upstream(serve, upstream, fault):
    server = serve(
        external("shop", "example.com"), upstreams=((outside := upstream(ttl=1)).address,), timings=PATIENT
    )
    assert (server.ask("gone.test"), server.ask("example.com")) == ("NXDOMAIN", FIRST)
    outside.behave = with_rcode(dns.rcode.SERVFAIL) if fault == "SERVFAIL" else lambda *_: []
    wait_equal(lambda: server.reply("example.com").answer[0].ttl, 30)
    assert (server.ask("gone.test"), server.ask("example.com", tcp=True)) == ("NXDOMAIN", FIRST)
    assert server.ask(f"shop.{SVC}") == [*FIRST, "example.com."]
    assert server.stats.stale_answers == 4


def test_a_stale_answer_is_replaced_when_the_upstream_is_back(serve, upstream):
    server = serve(upstreams=((outside := upstream(ttl=1)).address,))
    assert server.ask("example.com") == FIRST
    outside.go_silent()
    wait_equal(lambda: server.reply("example.com").answer[0].ttl, 30)
    outside.records["example.com", "A"], outside.behave = SECOND, None
    wait_equal(lambda: server.ask("example.com"), SECOND)


def test_a_dead_upstream_means_servfail_and_is_not_asked_again_at_once(serve, upstream):
    (dead := upstream()).go_silent()
    server = serve(upstreams=(dead.address,), timings={"deadline": 0.2, "remember_failure": 100})
    assert server.ask("example.com") == server.ask("example.com", tcp=True) == "SERVFAIL"
    assert (server.stats.forwarded, server.stats.upstream_failures, server.stats.failures) == (1, 1, 2)


def test_past_the_limits_in_flight_only_outside_names_suffer(serve, upstream, host):
    dead, site = upstream(), upstream(port=54)
    dead.go_silent()
    server = serve(WEB, upstreams=(dead.address,), stub_domains={"com": (site.address,)}, timings=PATIENT)
    with ExitStack() as stack:
        client = stack.enter_context(connect(host, socket.SOCK_DGRAM))

        def send(names):
            for name in names:
                heard = server.stats.udp_queries
                client.send(packet(name))
                wait_for(lambda: server.stats.udp_queries > heard, "the query", every=0)  # noqa: B023

        send(f"n{number}.test" for number in range(forwarder.MAX_IN_FLIGHT))
        assert server.ask("one-more.test") == "SERVFAIL"
        assert (server.ask(f"web.{SVC}"), server.ask("example.com")) == (["10.96.0.20"], FIRST)
        send(["n0.test"] * (forwarder.MAX_WAITING - forwarder.MAX_IN_FLIGHT))
        assert server.ask("n0.test") == "SERVFAIL"
        assert (server.ask(f"web.{SVC}"), server.ask("example.com")) == (["10.96.0.20"], FIRST)
        assert server.stats.overloads == 2


def test_resolv_conf_is_followed(serve, upstream, host):
    upstream(), upstream("127.0.0.54", answer=SECOND[0])
    server = serve()
    assert not server.problems()
    assert (server.ask("example.com"), server.problems()) == ("SERVFAIL", {"NoUpstream"})
    for address, expected in (("127.0.0.53", FIRST), ("127.0.0.54", SECOND)):
        (host.folder / "draft").write_text(f"search lan\nnameserver {address}\n")
        (host.folder / "draft").replace(server.config.resolv_conf)
        wait_equal(lambda: server.ask("example.com"), expected)
        assert server.ask("example.com") == expected  # Now it is packed as well as cached.
    assert not server.problems()
    server.config.resolv_conf.unlink()
    server.cancel()
    server.start()  # Which reads the file again.
    assert server.ask("other.test") == "NXDOMAIN"


def test_our_own_address_is_never_an_upstream(serve, upstream):
    server = serve(WEB, upstreams=((ADDRESS, 53),))
    assert (server.ask("example.com"), server.ask(f"web.{SVC}")) == ("SERVFAIL", ["10.96.0.20"])
    assert (server.problems(), server.stats.forwarded) == ({"ForwardingLoop"}, 0)


def test_a_host_may_list_us_beside_a_real_resolver(serve, upstream, host):
    upstream()
    (host.folder / "resolv.conf").write_text(f"nameserver {ADDRESS}\nnameserver 127.0.0.53\n")
    server = serve()
    assert (server.ask("example.com"), server.stats.udp_queries, server.problems()) == (FIRST, 1, set())


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_loop_through_another_resolver_is_broken_until_it_is_mended(serve, upstream, host, from_the_start):
    def send_back(query, reply, sender):
        relay.sendto(query.to_wire(), (ADDRESS, 53))
        return []

    resolver, good = upstream(), upstream(port=54, answer=SECOND[0])
    with host.socket(socket.AF_INET, socket.SOCK_DGRAM) as relay:
        resolver.behave = send_back if from_the_start else None
        server = serve(WEB, upstreams=(resolver.address, good.address))
        if not from_the_start:
            assert server.ask("first.test") == "NXDOMAIN"
            resolver.behave = send_back
            # A question starts no probe if the upstream has replied since, as to the probe of the start.
            for number in range(10):
                assert server.ask(f"second-{number}.test") == "NXDOMAIN"
        wait_for(lambda: "ForwardingLoop" in server.problems(), "the report")
        assert (server.ask("example.com"), server.ask(f"web.{SVC}")) == (SECOND, ["10.96.0.20"])
        assert "example.com" not in resolver.names_heard()
        if from_the_start:
            resolver.behave = None
            wait_equal(server.problems, set())
            assert summary(server.reply("third.test")) == "NXDOMAIN"
            assert "third.test" in resolver.names_heard()
