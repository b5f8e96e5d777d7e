"""The feed recovers by itself, and never clears state. The API server is real; the faults are a relay's."""

import shutil
import ssl
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from msgspec import structs

from edgeproxy.lab import objects
from edgeproxy.sources import limits
from tests.lab.control_plane import API_URL, ControlPlane
from tests.lab.sources.examples import NEW, OLD, change, slice_on, small_cluster, wait_changed, web
from tests.lab.sources.relay import Relay, Request
from tests.lab.sources.running import source_of

GONE = {"kind": "Status", "code": 410, "reason": "Expired", "message": "too old resource version"}


@pytest.fixture
def feed(api, relay, start_feed):
    small_cluster(api)
    return start_feed(api.netns, relay.source).wait_connected()


def first_time(fault, applies):
    """A rule under which one request for each kind meets the fault."""
    struck = set()

    def rule(request):
        if applies(request) and request.plural not in struck:
            struck.add(request.plural)
            fault(request)
        else:
            request.forward()

    return rule


def test_a_cut_is_resumed_without_a_list_and_the_status_tells_of_it(api, relay, feed):
    assert (feed.feed.status().platform, feed.feed.status().reconnected_at) == ("kubernetes", None)
    relay.cut()
    problem = feed.wait_problem("ApiUnreachable", "cannot reach the API server")
    assert problem.subject == relay.url
    feed.wait(lambda: feed.feed.status().age_seconds > 0, "the state to age")
    change(api)
    marks = []
    feed.store.observers.append(lambda *_: marks.append(feed.feed.status().reconnected_at))
    relay.mend()
    wait_changed(feed)
    assert marks and all(marks)
    assert (relay.count("services", "list"), relay.count("endpointslices", "list")) == (1, 1)
    assert not feed.reasons()


def gone_in_stream(request):
    request.start()
    request.send_event("ERROR", GONE)
    request.send(b"")


@pytest.mark.parametrize("gone", [gone_in_stream, lambda request: request.fail(410)], ids=["event", "status"])
def test_a_410_leads_to_a_list_that_finds_the_deletions(api, relay, feed, gone):
    """cilium/cilium#44711"""
    relay.cut()
    feed.wait_connected(False)
    change(api)
    relay.rule = first_time(gone, lambda request: request.is_watch)
    wait_changed(feed)
    assert relay.count("services", "list") == 2
    api.apply(slice_on("web", here=OLD))
    feed.wait_endpoints("web", {OLD})


def test_a_429_is_waited_out_for_as_long_as_it_asks(api, relay, feed):
    times = []

    def throttle(request):
        if request.plural == "services":
            times.append(time.monotonic())
        busy(request)

    busy = first_time(
        lambda request: request.fail(429, {"Retry-After": "1"}), lambda request: request.is_watch
    )
    relay.cut(throttle)
    change(api)
    wait_changed(feed)
    feed.wait(lambda: len(times) > 1, "the second try")
    assert times[1] - times[0] >= 1
    assert relay.count("services", "list") == 1


def test_a_401_clears_nothing_and_a_rotated_token_is_picked_up(api, relay, start_feed, tmp_path):
    small_cluster(api)
    token = tmp_path / "token"
    token.write_text(api.token + "\n")
    feed = start_feed(api.netns, structs.replace(relay.source, token_file=token)).wait_connected()
    token.write_text("expired")
    relay.cut(relay.serve)
    feed.wait_problem("ApiDenied", "401")
    feed.wait(lambda: not any(each.is_watch for each in list(relay.open)), "the watches to end")
    change(api)
    assert feed.endpoints("web") == {OLD}
    token.write_text(api.token)
    wait_changed(feed)


def test_a_proxy_that_stays_up_and_goes_silent_is_left(api, relay, start_feed):
    """kubernetes/kubernetes#76338, where TCP keepalive cannot help."""
    small_cluster(api)
    feed = start_feed(api.netns, relay.source, {"guard_watch": (2, 2), "watch_grace": 0.5}).wait_connected()
    relay.mute()
    change(api)
    wait_changed(feed)


def test_a_quiet_watch_that_ends_on_time_is_no_failure(api, relay, start_feed, caplog):
    small_cluster(api)
    feed = start_feed(api.netns, relay.source, {"guard_watch": (2, 2)}).wait_connected()
    feed.wait(lambda: relay.count("services", "watch") >= 2, "the next watch")
    assert (relay.count("services", "list"), relay.count("namespaces", "watch"), caplog.text) == (1, 1, "")


def test_a_list_that_is_cut_changes_nothing_and_goes_on_from_its_last_page(api, relay, feed):
    relay.page_items = 2
    relay.cut()
    feed.wait_connected(False)
    change(api)
    before, first_pages, cuts, healed = feed.tables(), [], [], []
    expire = first_time(gone_in_stream, lambda request: request.is_watch)

    def cut_second_pages(request):
        if request.plural == "services" and request.is_list and "continue" not in request.query:
            first_pages.append(request.path)
        if "continue" in request.query and request.plural in ("services", "endpointslices") and not healed:
            cuts.append(request.plural)
            request.forward(cut_after=200)
        else:
            expire(request)

    relay.rule = cut_second_pages
    feed.wait(lambda: cuts.count("services") > 1 and cuts.count("endpointslices") > 1, "several cuts")
    assert feed.tables() == before
    healed.append(True)
    wait_changed(feed)
    assert len(first_pages) == 1


def test_an_expired_page_token_starts_the_list_again(api, relay, start_feed):
    relay.page_items = 2
    small_cluster(api)
    relay.rule = lambda request: request.fail(410) if "continue" in request.query else request.forward()
    feed = start_feed(api.netns, relay.source).wait_connected()
    assert {name for _, name in feed.store.services} == {"kubernetes", "web", "doomed"}


def test_nothing_is_applied_while_one_kind_is_delayed(api, relay, start_feed):
    """cilium/cilium#26912"""
    small_cluster(api)
    api.apply(slice_on("web", here=NEW) | {"metadata": slice_on("web")["metadata"] | {"name": "web-more"}})
    relay.rule = lambda request: (
        request.fail(503) if request.plural == "endpointslices" else request.forward()
    )
    feed = start_feed(api.netns, relay.source)
    feed.wait(lambda: feed.store.unlisted == ["EndpointSlice"], "the other kinds")
    assert not feed.view.complete and not feed.feed.status().connected
    relay.mend()
    feed.wait_connected().wait_endpoints("web", {OLD, NEW})
    assert feed.views["web"] == [{OLD, NEW}]


def endless(start):
    def fault(request):
        request.start()
        request.send(start)
        while True:
            request.send(b"x" * limits.MIB)

    return fault


@pytest.mark.parametrize(
    ("verb", "fault", "cause"),
    [
        ("watch", endless(b'{"type":"ADDED","object":"'), "a watch event is larger than 8 MiB"),
        ("list", endless(b'{"items":[{"metadata":"'), "a listed object is larger than 8 MiB"),
        ("watch", lambda request: request.reply(b"<html>\n"), "not readable JSON"),
        (
            "list",
            lambda request: request.reply(b"<html>Log in to use this network</html>"),
            "not a Kubernetes",
        ),
        ("list", lambda request: request.reply({"metadata": {"resourceVersion": "9"}}), "not believed"),
        ("list", lambda request: request.reply(b"plain", headers={"Content-Encoding": "gzip"}), "unzipped"),
    ],
)
def test_a_bad_reply_is_refused_and_the_last_state_stays(api, relay, feed, verb, fault, cause):
    def rule(request):
        if request.plural != "services":
            request.forward()
        elif request.is_watch == (verb == "watch"):
            fault(request)
        else:
            request.fail(410) if request.is_watch else request.forward()

    before = feed.tables()
    relay.cut(rule)
    feed.wait_problem("BadReply", cause)
    assert feed.tables() == before
    relay.mend()
    change(api)
    wait_changed(feed)


def test_one_bad_object_keeps_its_last_good_version_and_spoils_no_other(api, relay, feed):
    def spoil_web(request):
        if request.plural == "services" and request.is_list:
            listed = request.fetch()
            next(each for each in listed["items"] if each["metadata"]["name"] == "web")["spec"]["ports"] = 7
            request.reply(listed)
        else:
            expire(request)

    expire = first_time(gone_in_stream, lambda request: request.is_watch)
    good = feed.store.services["default", "web"]
    relay.cut(spoil_web)
    problem = feed.wait_problem("BadObject", "spec.ports")
    assert problem.subject == "Service default/web"
    change(api)
    wait_changed(feed)
    assert feed.store.services["default", "web"] == good
    api.request("PATCH", "/api/v1/namespaces/default/services/web", {"metadata": {"labels": {"a": "b"}}})
    feed.wait(lambda: not feed.reasons(), "the problem to clear")


def test_legacy_endpoints_stand_in_where_slices_are_not_served(api, relay, start_feed):
    def legacy(*addresses):
        subsets = [
            {"addresses": [{"ip": each}], "ports": [{"port": 1 + i}]} for i, each in enumerate(addresses)
        ]
        return {"apiVersion": "v1", "kind": "Endpoints", "metadata": {"name": "web"}, "subsets": subsets}

    relay.rule = lambda request: (
        request.fail(404) if request.plural == "endpointslices" else request.forward()
    )
    api.apply(objects.service("web"), legacy(OLD, NEW))
    feed = start_feed(api.netns, relay.source).wait_connected()
    feed.wait_endpoints("web", {OLD, NEW})
    api.apply(legacy(NEW))
    feed.wait_endpoints("web", {NEW})
    api.delete(legacy())
    feed.wait_endpoints("web", set())


@pytest.mark.parametrize("fault", [None, Request.hang_up, lambda request: request.fail(503)])
def test_failover_to_the_next_server(api, relay, start_feed, fault):
    small_cluster(api)
    feed = start_feed(api.netns, source_of(api, relay.url, API_URL)).wait_connected()
    assert relay.count("services", "watch") == 1
    relay.cut(fault) if fault else relay.close()
    change(api)
    wait_changed(feed)


def test_a_clock_that_is_behind_is_named_and_outlived(api, start_relay, start_feed, tmp_path):
    """To the agent, a certificate from five seconds hence is the same as a clock that is five behind."""
    key, request, certificate, index = (
        tmp_path / name for name in ("key", "request", "certificate", "index")
    )
    index.touch()
    (tmp_path / "ca.cnf").write_text(
        f"[ca]\ndefault_ca=own\n[own]\ndatabase={index}\nnew_certs_dir={tmp_path}\nserial={tmp_path}/serial\n"
        "default_md=sha256\npolicy=any\ncopy_extensions=copy\n[any]\ncommonName=supplied\n"
    )
    api.netns.run(
        *(
            "openssl",
            "req",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
            "-nodes",
            "-subj",
            "/CN=lab",
        ),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", request),
    )
    start = (datetime.now(UTC) + timedelta(seconds=5)).strftime("%y%m%d%H%M%SZ")
    api.netns.run(
        *(
            "openssl",
            "ca",
            "-batch",
            "-config",
            tmp_path / "ca.cnf",
            "-selfsign",
            "-create_serial",
            "-days",
            "1",
        ),
        *("-keyfile", key, "-startdate", start, "-in", request, "-out", certificate),
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    relay = start_relay(Relay, api, tls=tls)
    feed = start_feed(api.netns, structs.replace(relay.source, ca_file=certificate))
    feed.wait_problem("ApiUnreachable", "check this node's clock")
    feed.wait_connected()


def test_an_api_server_restart_and_then_an_etcd_restore(start_feed, start_relay):
    """One feed sees connections refused. The other, behind a relay, can only tell by the versions."""
    with closing(ControlPlane()) as api:
        small_cluster(api)
        sources = (source_of(api), start_relay(Relay, api).source)
        feeds = [start_feed(api.netns, source).wait_connected() for source in sources]

        def restart(meanwhile):
            api.apiserver.kill()
            api.etcd.stop()
            meanwhile()
            api.start_etcd()
            api.start_apiserver()

        def restore():
            shutil.rmtree(api.folder / "etcd")
            (api.folder / "backup").rename(api.folder / "etcd")

        restart(lambda: shutil.copytree(api.folder / "etcd", api.folder / "backup"))
        for count in range(100):  # The restored server must not catch up with these versions by itself.
            api.request(
                "PATCH", "/api/v1/namespaces/default", {"metadata": {"labels": {"count": str(count)}}}
            )
        change(api)
        for feed in feeds:
            wait_changed(feed)
        restart(restore)
        api.apply(*web("after"))
        for feed in feeds:
            for name, expected in (("web", {OLD}), ("doomed", {OLD}), ("born", None), ("after", {OLD})):
                feed.wait_endpoints(name, expected)
            feed.stop()
