"""The files that DNS reads and writes: the site's names, the saved answers and the query log."""

import os
import subprocess

import pytest

from edgeproxy.dns import saved_answers
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.dns.test_forwarding import FIRST, SECOND
from tests.lab.dns.test_listeners import WEB
from tests.quick.dns.cluster import SVC, node


def messages(server):
    return [each.message for each in server.context.problems]


def names_in(folder):
    return {each.name for each in folder.iterdir()}


def project(folder, files):
    """As the kubelet updates a ConfigMap's volume."""
    (version := folder / f"..{len(names_in(folder))}").mkdir()
    for name, text in files.items():
        (version / name).write_text(text)
    (folder / "..data_tmp").symlink_to(version.name)
    (folder / "..data_tmp").replace(folder / "..data")
    for name in files.keys() - names_in(folder):
        (folder / name).symlink_to(f"..data/{name}")


def test_a_config_map_and_the_nodes_group_are_followed(serve, upstream, host):
    files = {"all": "till.shop A 192.0.2.7\nwww.shop CNAME example.com", "east": "192.0.2.8 till.shop"}
    project(host.folder, files)
    paths = {"records": (host.folder / "all",), "hosts": (host.folder / "{group}",)}
    server = serve(upstreams=(upstream().address,), **paths)
    assert (server.ask("till.shop"), server.ask("www.shop")) == (["192.0.2.8"], [*FIRST, "example.com."])
    project(host.folder, files | {"east": "192.0.2.9 till.shop"})
    wait_equal(lambda: server.ask("till.shop"), ["192.0.2.9"])
    server.put(node("here", "west"))
    wait_equal(lambda: server.ask("till.shop"), ["192.0.2.7"])
    project(host.folder, files | {"west": "192.0.2.6 till.shop"})
    wait_equal(lambda: server.ask("till.shop"), ["192.0.2.6"])
    server.put(node("here", "./east"))
    wait_equal(lambda: server.ask("till.shop"), ["192.0.2.7"])
    assert not server.problems()


def test_a_broken_file_keeps_its_last_good_content_also_over_a_restart(serve, host):
    (path := host.folder / "hosts").write_text("192.0.2.1 till\r\n", "utf-16")
    server = serve(hosts=(path,))
    assert server.ask("till") == FIRST
    for damage, cause in (
        (lambda: path.write_text("192.0.2.2 till\nprinter"), "line 2: 'printer' is not an IP address"),
        (path.unlink, "No such file"),
        (lambda: os.mkfifo(path), "it must be a plain file"),
    ):
        damage()
        wait_for(lambda: any(cause in each for each in messages(server)), cause)  # noqa: B023
        assert server.ask("till") == FIRST
    server = serve(hosts=(path,), addresses=("127.0.0.11",))
    assert (server.ask("till"), server.problems()) == (FIRST, {"UnreadableDnsFile"})
    path.unlink()
    path.write_text("192.0.2.2 till")
    wait_equal(lambda: (server.ask("till"), server.problems()), (SECOND, set()))


@pytest.mark.parametrize("end", ["stop", "power cut"])
def test_outside_answers_outlast_a_restart_without_the_uplink(serve, upstream, host, end):
    outside, file = upstream(), host.folder / saved_answers.FILE
    questions = [("example.com", "A"), ("example.com", "AAAA"), ("example.com.lan", "A")]
    server = serve(upstreams=(outside.address,), timings={"save_after": 100 if end == "stop" else 0.02})
    known = [server.ask(*each) for each in questions]
    if end == "stop":
        server.cancel()
    else:
        wait_for(lambda: file.exists() and b"lan" in file.read_bytes(), "the write")
    offline = serve(addresses=("127.0.0.11",))
    assert [offline.ask(*each) for each in questions] == known == [FIRST, "NODATA", "NXDOMAIN"]
    outside.records["example.com", "A"] = SECOND
    assert (
        serve(addresses=("127.0.0.12",), upstreams=(outside.address,), timings={"serve_stale": 100}).ask(
            "example.com"
        )
        == SECOND
    )


@pytest.mark.parametrize("content", [b"", b"\0\0\0\0", b"junk" * 100])
def test_a_damaged_file_of_answers_is_ignored_and_replaced(serve, upstream, host, content):
    (file := host.folder / saved_answers.FILE).write_bytes(content)
    assert serve(upstreams=(upstream().address,), timings={"save_after": 0}).ask("example.com") == FIRST
    wait_for(lambda: b"example" in file.read_bytes(), "the write")


def test_a_full_disk_costs_no_answer_and_no_space(serve, upstream, host):
    (disk := host.folder / "disk").mkdir()
    (hosts := host.folder / "hosts").write_text("192.0.2.2 till")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", disk], check=True)
    try:
        timings = {"save_after": 0.01, "longest_save_pause": 0.05}
        server = serve(state_dir=disk, hosts=(hosts,), upstreams=(upstream().address,), timings=timings)
        assert (server.ask("example.com"), server.ask("till")) == (FIRST, SECOND)
        wait_equal(lambda: [each.reason for each in server.context.problems], ["DnsStateUnsaved"] * 2)
        assert not names_in(disk)
        subprocess.run(["mount", "-o", "remount,size=16m", disk], check=True)
        wait_equal(lambda: len(names_in(disk)), 2)
        wait_equal(server.problems, set())
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_the_query_log_has_every_query_as_plain_text(serve, upstream, caplog):
    server = serve(WEB, upstreams=(upstream().address,), log_queries=True)
    for name in (f"web.{SVC}", f"web.{SVC}", "a\\010b.test"):
        server.ask(name)
    server.ask("example.com", "AAAA", tcp=True)
    wait_equal(
        lambda: [
            each.partition(" over ")[2].rpartition(",")[0] for each in caplog.messages if " over " in each
        ],
        [
            *[f"UDP: A web.{SVC}. NOERROR, answers: 1"] * 2,
            "UDP: A a\\010b.test. NXDOMAIN, answers: 0",
            "TCP: AAAA example.com. NOERROR, answers: 0",
        ],
    )
