"""Upstreams that mishandle EDNS, as site routers do."""

import logging

import dns.rcode
import pytest

from edgeproxy.lab.waiting import wait_for

ADDRESS = ["192.0.2.1"]


@pytest.fixture(autouse=True)
def info_logs(caplog):
    caplog.set_level(logging.INFO)


def emptied(rcode, keeps_opt=False):
    def fault(query, reply):
        reply.answer, reply.authority = [], []
        reply.use_edns(0 if keeps_opt else False)
        reply.set_rcode(rcode)
        return [reply.to_wire()]

    return fault


FAULTS = {
    "drops": lambda query, reply: [],
    "bare FORMERR": lambda query, reply: [query.to_wire()[:2] + b"\x80\1" + bytes(8)],
    "FORMERR with OPT": emptied(dns.rcode.FORMERR, keeps_opt=True),
    "BADVERS": emptied(dns.rcode.BADVERS, keeps_opt=True),
    **{name: emptied(dns.rcode.from_text(name)) for name in ("SERVFAIL", "NOTIMP", "REFUSED", "NXDOMAIN")},
    "no data": emptied(dns.rcode.NOERROR),
    "echoes the query": lambda query, reply: [query.to_wire()],
    "counts an OPT that it omits": lambda query, reply: [reply.to_wire()[:-11]],
    "truncates, also over TCP": lambda query, reply: [query.to_wire()[:2] + b"\x82\0" + bytes(8)],
}


def mishandling(fault):
    return lambda query, reply, _: FAULTS[fault](query, reply) if query.edns == 0 else None


def edns_used_for(name, outside):
    return {query.edns == 0 for query, _, _ in outside.heard if str(query.question[0].name) == f"{name}."}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_is_asked_without_and_that_is_remembered(serve, upstream, fault, caplog):
    (outside := upstream()).behave = mishandling(fault)
    server = serve(upstreams=(outside.address,), timings={"without_edns": 0.1})
    assert server.ask("example.com") == ADDRESS
    wait_for(lambda: "mishandles EDNS" in caplog.text, "the probe")
    assert server.ask("other.test") == "NXDOMAIN"
    assert edns_used_for("other.test", outside) == {False}
    assert not server.problems()


def test_a_router_that_goes_wrong_later_and_is_then_replaced(serve, upstream, caplog):
    outside = upstream()
    server = serve(upstreams=(outside.address,), timings={"retry_edns": 0.1})
    assert server.ask("first.test") == "NXDOMAIN"
    outside.behave = mishandling("drops")
    assert server.ask("example.com") == ADDRESS
    wait_for(lambda: "mishandles EDNS" in caplog.text, "the probe")
    outside.behave = None
    names = (f"n{number}.test" for number in range(10**6))
    wait_for(lambda: server.ask(name := next(names)) and edns_used_for(name, outside) == {True}, "EDNS")


def test_a_path_that_drops_replies_over_512_bytes(serve, upstream):
    outside = upstream()
    outside.records["big.test", "A"] = many = [f"192.0.2.{number}" for number in range(50)]
    outside.behave = lambda query, reply, _: [] if query.edns == 0 and len(reply.to_wire()) > 512 else None
    assert sorted(serve(upstreams=(outside.address,)).ask("big.test", tcp=True)) == sorted(many)


def test_a_lost_packet_costs_no_signatures(serve, upstream):
    outside = upstream()
    server = serve(upstreams=(outside.address,))
    assert server.ask("first.test") == "NXDOMAIN"
    for name, dnssec in (("plain.test", False), ("signed.test", True)):
        lost = iter([[]])
        outside.behave = lambda query, *_: next(lost, None) if name in str(query.question[0]) else None  # noqa: B023
        assert server.reply(name, want_dnssec=dnssec).rcode() == dns.rcode.NXDOMAIN
    assert edns_used_for("signed.test", outside) == {True}
