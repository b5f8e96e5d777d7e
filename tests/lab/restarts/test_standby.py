"""`--standby`, beside real agents."""

import socket
import sys
from pathlib import Path

import pytest

from edgeproxy.lab import objects
from edgeproxy.lab.lookups import DNS_ADDRESS, lookup
from edgeproxy.lab.waiting import wait_equal, wait_for
from edgeproxy.runtime.config import CACHE_FILE
from tests.lab import faults, release
from tests.lab.admin.operating import resolve
from tests.lab.restarts import supervised
from tests.lab.restarts.test_handover import no_rules_were_fought_over, traffic_to

_HASTY = """
from edgeproxy.standby import service
service.Timings.__new__.__defaults__ = (0.2, 0.2)
from edgeproxy.cli.main import main
main()
"""
WOKE = "this standby serves"


def start_standby(world, *flags, program=(sys.executable, "-c", _HASTY)):
    return world.node.start_agent("--standby", "--backend=nftables", *flags, program=program)


def wait_asleep(standby, reason):
    def is_asleep():
        last_line = standby.output().rstrip().rpartition("\n")[2]
        return reason in last_line and Path(f"/proc/{standby.pid}/comm").read_text() == "sh\n"

    wait_for(is_asleep, f"the standby to sleep because {reason}", 30)


def wait_serving(standby, times=1):
    wait_for(lambda: standby.output().count("ready:") == times, "the standby to serve", 30)


def command(world, *words):
    return world.node.attempt(sys.executable, "-m", "edgeproxy", *words, "--state-dir", world.node.state_dir)


def test_it_sleeps_serves_hands_over_and_leaves_cleanup_alone(world):
    service, state = world.service("remote1"), world.node.state_dir
    world.source.apply(objects.node(world.node, "shop"))
    names = {"all": "192.0.2.8 printer.shop", "shop": "192.0.2.9 till.shop"}
    for name, text in names.items():
        (world.lab.folder / f"{name}.hosts").write_text(text)
    hosts = [f"--dns-hosts={world.lab.folder}/{name}.hosts" for name in ("all", "{group}")]
    standby = start_standby(world, *hosts, "--api-server=https://api.invalid")
    wait_asleep(standby, "there is no cache")
    assert not state.exists()

    agent = world.start("nftables", *hosts, "--standby-pod=0123")
    wait_for(lambda: len(list(state.glob("dns-site-names"))), "the site's names to be saved")
    wait_equal(lambda: [each.read_text() for each in state.glob("standby-pod")], ["0123\n"])
    assert WOKE not in standby.output()
    assert agent.stop() == 0
    for name in names:
        (world.lab.folder / f"{name}.hosts").unlink()
    world.node.nft("flush ruleset")
    cache = (state / CACHE_FILE).read_bytes()

    wait_serving(standby)
    service.reaches(world.pod, "remote1")
    for name, address in (("printer.shop", "192.0.2.8"), ("till.shop", "192.0.2.9")):
        assert resolve(world.pod, name, DNS_ADDRESS) == [address]
    status = command(world, "status").stdout
    assert "this is the standby" in status and "UnreadableDnsFile" not in status
    assert ((state / CACHE_FILE).read_bytes(), (state / "standby-pod").read_text()) == (cache, "0123\n")

    with traffic_to(world, service) as traffic:
        agent = world.start("nftables")
        wait_asleep(standby, "another agent has taken over")
        traffic.go_on()
    assert traffic.seen() == [{service.ip}, {service.ip}, {"remote"}]
    assert no_rules_were_fought_over(agent, standby)
    assert (state / "standby-pod").read_text() == "none\n"
    held = {each.readlink().name for each in Path(f"/proc/{standby.pid}/fd").iterdir()}
    assert held <= {"null", standby.log.name, "sleep.sh"}
    assert "an agent is running" in command(world, "cleanup").stderr

    agent.kill()
    wait_serving(standby, 2)
    assert command(world, "cleanup").returncode == 0
    wait_asleep(standby, "cleanup")
    children = Path(f"/proc/{standby.pid}/task/{standby.pid}/children")
    seen = set()
    wait_for(
        lambda: seen.update(children.read_text().split()) or len(seen) > 4, "several looks at the folder"
    )
    assert standby.output().count(WOKE) == 2
    assert "edgeproxy" not in world.node.run("sh", "-c", "nft list ruleset; ip link")
    assert [each.name for each in state.iterdir()] == ["standby-pod"]
    assert standby.stop() == 0


@pytest.mark.long
def test_it_sleeps_through_crashes_upgrades_and_a_hang(world):
    """With its real timings, and under the image's entry point."""
    service = world.service("remote1")
    old = world.start("nftables", env=release.environment(world.lab))
    standby = start_standby(world, program=supervised.PROGRAM)
    wait_for(lambda: "asleep: another agent leads" in standby.output(), "the standby to sleep")
    new = world.start("nftables", program=supervised.PROGRAM)
    assert old.stop() == 0
    for starts in range(2, 6):
        supervised.kill_worker(new)
        wait_equal(lambda: new.output().count("ready:"), starts, 30)
    newest = world.start("nftables")
    with faults.frozen(newest):
        service.back("remote2")
        service.reaches(world.pod, "remote2")
    assert WOKE not in standby.output()
    assert standby.stop() == 0


@pytest.mark.long
def test_the_release_takes_over_from_it_and_it_serves_that_releases_cache(world):
    service, earlier = world.service("remote1"), release.environment(world.lab)
    assert world.start("nftables", env=earlier).stop() == 0
    world.node.nft("flush ruleset")
    standby = start_standby(world)
    wait_serving(standby)
    service.reaches(world.pod, "remote1")
    with traffic_to(world, service) as traffic:
        released = world.start("nftables", env=earlier)
        wait_asleep(standby, "another agent has taken over")
        traffic.go_on()
    # That release may lose the one query that is in flight, as docs/upgrades.md says.
    assert traffic.outcomes[0].pop("TimeoutError", 0) <= 1
    assert traffic.seen() == [{service.ip}, {service.ip}, {"remote"}]
    service.back("remote2")
    service.reaches(world.pod, "remote2")
    assert no_rules_were_fought_over(released, standby)


@pytest.mark.long
def test_it_leads_again_at_once_if_its_successor_dies_before_it_is_ready(world):
    service = world.service("remote1")
    assert world.start("nftables").stop() == 0
    standby = start_standby(world)
    wait_serving(standby)
    world.node.ip("address add 192.0.2.53/32 dev lo")
    with world.node.socket(socket.AF_INET, socket.SOCK_DGRAM) as squatter:
        squatter.bind(("192.0.2.53", 253))  # So the successor never becomes ready.
        broken = world.node.start_agent(*world.source.agent_flags, "--dns-address=192.0.2.53")
        wait_for(lambda: "Address already in use" in broken.output(), "the successor's complaint", 30)
        broken.kill()
    wait_equal(lambda: lookup(world.pod, service.name, timeout=0.3), service.ip)
    assert "handed over" in standby.output() and "asleep" not in standby.output()


@pytest.mark.long
def test_it_leaves_a_damaged_cache_and_the_kernel_as_they_are(world):
    world.node.state_dir.mkdir()
    (world.node.state_dir / CACHE_FILE).write_bytes(b"torn" * 2000)
    standby = start_standby(world, program=(sys.executable, "-m", "edgeproxy"))
    wait_asleep(standby, "the cache cannot be used")
    assert "is damaged" in standby.output()
    assert "edgeproxy" not in world.node.run("sh", "-c", "nft list ruleset; ip link")
    assert [each.name for each in world.node.state_dir.iterdir()] == [CACHE_FILE]
