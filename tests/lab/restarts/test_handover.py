"""A new agent starts beside the old one."""

import socket

import pytest

from edgeproxy.lab import objects
from edgeproxy.lab.lookups import lookup
from edgeproxy.lab.traffic import ask
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab import faults, release
from tests.lab.disks import SmallDisk
from tests.lab.restarts.steady import Steady
from tests.lab.services.scenarios import ETP
from tests.lab.services.world import PATIENT
from tests.lab.starving import starved


def traffic_to(world, service):
    return Steady(
        lambda: lookup(world.pod, service.name),
        lambda: lookup(world.pod, service.name, tcp=True),
        lambda: ask(world.pod, service.ip, 80, timeout=0.9).server[:6],
    )


def probe_dir(world, name):
    (world.lab.folder / name).mkdir()
    return world.lab.folder / name


@pytest.mark.parametrize("backend", ["nftables", "iptables"])
def test_a_rolling_upgrade_loses_nothing(world, backend):
    service = world.service("remote1", **ETP)
    old = world.start(backend)
    with traffic_to(world, service) as traffic, service.flow(world.pod, protocol="tcp") as held:
        assert held.ask(PATIENT).server == "remote1"
        for pod in ("remote2", "remote1", "remote2"):
            new = world.start(backend)
            traffic.go_on()
            service.back(pod)
            service.reaches(world.pod, pod)
            assert old.running, "it stays up until it is told to stop"
            assert old.stop() == 0
            assert "warning" not in new.output().replace("warning cannot write sysctls", "")
            traffic.go_on()
            old = new
        assert held.ask(PATIENT).server == "remote1"
    assert traffic.seen() == [{service.ip}, {service.ip}, {"remote"}]
    for port, status in ((10256, "200"), (service.health_port, "503")):
        url = f"http://{world.node.ip4}:{port}/healthz"
        assert world.outsider.run("curl", "-sm5", "-o/dev/null", "-w%{http_code}", url) == status


def test_the_old_agent_leads_again_when_the_new_one_dies(world):
    service = world.service("remote1")
    old = world.start("nftables")
    for pod in ("remote2", "remote1"):
        world.start("nftables").kill()
        assert lookup(world.pod, service.name) == service.ip, "a query sent in the gap waits in the kernel"
        service.back(pod)
        service.reaches(world.pod, pod)
    assert old.output().count("handed over") == 2


def no_rules_were_fought_over(*agents):
    return not any("someone else changed" in agent.output() for agent in agents)


@pytest.mark.parametrize(
    ("earlier", "hang"),
    [
        ("ours ours", faults.frozen),
        pytest.param("ours", faults.blocked, marks=pytest.mark.long),
        pytest.param("release", faults.frozen, marks=pytest.mark.long),
        pytest.param("release ours", faults.frozen, marks=pytest.mark.long),
    ],
)
def test_one_earlier_agent_stands_in_while_the_new_one_hangs(world, earlier, hang):
    service = world.service("remote1")
    environments = {"ours": {}, "release": release.environment(world.lab)}
    olds = [world.start("nftables", env=environments[each]) for each in earlier.split()]
    new = world.start("nftables", env=faults.hooked(world.lab))
    with hang(new):
        service.back("remote2")
        service.reaches(world.pod, "remote2")
        assert lookup(world.pod, service.name) == service.ip
        # Not later: as it wakes, another standby whose ping has just timed out may have a short term too.
        (stand_in,) = [old for old in olds if "does not answer" in old.output()]
    wait_for(lambda: new.output().count("programmed") >= 2, "the new agent to write again")
    assert "standing by again" in stand_in.output()
    assert no_rules_were_fought_over(*olds)
    assert [old.stop() for old in olds] == [0] * len(olds)
    service.back("local1")
    service.reaches(world.pod, "local1")
    assert lookup(world.pod, service.name) == service.ip


@pytest.mark.long
def test_the_release_takes_over_from_this_agent_which_stands_in_for_it(world):
    service = world.service("remote1")
    ours = world.start("nftables")
    released = world.start("nftables", env=release.environment(world.lab))
    assert lookup(world.pod, service.name) == service.ip
    with faults.frozen(released):
        service.back("remote2")
        service.reaches(world.pod, "remote2")
    wait_for(lambda: "standing by again" in ours.output(), "this agent to step back")
    service.back("local1")
    service.reaches(world.pod, "local1")


@pytest.mark.parametrize(
    ("earlier", "services"),
    [("ours", 0), *(pytest.param(each, 1500, marks=pytest.mark.long) for each in ("ours", "release"))],
)
def test_an_upgrade_with_a_twentieth_of_a_core_finishes(world, earlier, services):
    service = world.service("remote1")
    world.source.apply(*many_services(services))
    old = world.start("nftables", env=release.environment(world.lab) if earlier == "release" else {})
    new = world.node.start_agent(*world.source.agent_flags, "--backend", "nftables")
    wait_for(lambda: "on node" in new.output(), "its imports, which would only take long if starved")
    with starved(new), traffic_to(world, service) as traffic:
        wait_for(lambda: "ready:" in new.output() or not new.running, "the upgrade", 200, every=0.2)
        assert new.running
    assert traffic.seen() == [{service.ip}, {service.ip}, {"remote"}]
    assert "does not answer" not in old.output()
    assert no_rules_were_fought_over(old, new)


@pytest.mark.long
@pytest.mark.parametrize("earlier", ["ours", "release"])
def test_three_agents_that_start_at_once_take_over_in_turn_from_a_starved_one(world, earlier):
    service = world.service("remote1")
    old = world.start("nftables", env=release.environment(world.lab) if earlier == "release" else {})
    with starved(old), traffic_to(world, service) as traffic:
        news = [world.node.start_agent(*world.source.agent_flags, "--backend", "nftables") for _ in range(3)]
        wait_for(lambda: all("ready:" in new.output() for new in news), "each to be ready", 60)
        service.back("remote2")
        service.reaches(world.pod, "remote2")
        (last,) = [new for new in news if "handed over" not in new.output()]
        assert [each.stop() for each in news if each is not last] == [0, 0]
        traffic.go_on()
    assert traffic.seen() == [{service.ip}, {service.ip}, {"remote"}]
    assert not any("does not answer" in each.output() for each in (old, *news))
    assert no_rules_were_fought_over(old, *news)


def many_services(count):
    for number in range(count):
        name, tail = f"many{number}", f"{number // 250}.{number % 250 + 1}"
        yield objects.service(name, f"10.97.{tail}")
        yield objects.endpoint_slice(name, [{"addresses": [f"10.{n}.{tail}"]} for n in range(100, 110)], 4)


@pytest.mark.parametrize("step", ["handover", "exit"])
def test_queries_are_answered_while_another_part_is_slow_to_stop(world, step):
    service = world.service("remote1")
    old = world.start("nftables", env=faults.hooked(world.lab, stop_seconds=3600))
    wait_for(lambda: any(world.node.state_dir.glob("cache*")), "the slow part to have started")
    if step == "exit":
        old.popen.terminate()
    else:
        new = world.node.start_agent(*world.source.agent_flags)

    def has_stopped_writing():
        return "rules" in world.node.run("curl", "-sm5", "http://127.0.0.1:10256/readyz")

    wait_for(has_stopped_writing, "the data plane to stop")
    with traffic_to(world, service) as traffic:
        traffic.go_on()
    assert traffic.seen() == [{service.ip}, {service.ip}, {"remote"}]
    assert old.running
    assert step == "exit" or "took over" not in new.output()


@pytest.mark.parametrize("fault", ["full", pytest.param("read-only", marks=pytest.mark.long)])
def test_a_bad_disk_stops_neither_a_start_nor_an_upgrade(world, fault):
    service, probes = world.service("remote1"), world.lab.folder / "probes"
    with SmallDisk(world.node.state_dir) as disk, SmallDisk(probes) as probe_disk:
        disk.spoil(fault)
        probe_disk.spoil("full")
        old = world.start("nftables")
        with traffic_to(world, service) as traffic:
            new = world.start("nftables", "--probe-dir", probes)
            assert old.stop() == 0
            traffic.go_on()
        assert traffic.seen() == [{service.ip}, {service.ip}, {"remote"}]
        assert "took over" in new.output()
        assert f"--probe-dir {probes}: No space left on device" in new.output()
        probe_disk.remount("nr_inodes=64")
        wait_for((probes / "ready").exists, "the probe file, once there is room")


def test_a_successor_that_dies_soon_has_not_had_the_old_pod_deleted(world):
    service, probes = world.service("remote1"), probe_dir(world, "new")
    world.start("nftables")
    new = world.start("nftables", "--probe-dir", probes)
    for _ in range(2):  # One loop makes both files. Its second turn has begun since the agent was ready.
        (probes / "live").unlink()
        wait_for((probes / "live").exists, "a turn")
    new.kill()
    assert not (probes / "ready").exists()
    assert lookup(world.pod, service.name) == service.ip


def test_a_broken_successor_never_becomes_ready(world):
    service = world.service("remote1")
    old_probes, new_probes = probe_dir(world, "old"), probe_dir(world, "new")
    old = world.start("nftables", "--probe-dir", old_probes)
    (new_probes / "ready").touch()  # From an earlier run of its container.
    with traffic_to(world, service) as traffic:
        broken = world.node.start_agent("--api-server", "http://172.30.0.2:1", "--probe-dir", new_probes)
        wait_for(
            lambda: "172.30.0.2:1" in broken.output() and (new_probes / "live").exists(), "its complaint"
        )
        service.back("remote2")
        service.reaches(world.pod, "remote2")
        traffic.go_on()
    assert (old_probes / "ready").exists()
    assert not (new_probes / "ready").exists()
    assert "handed over" not in old.output()
    assert traffic.seen() == [{service.ip}, {service.ip}, {"remote"}]


def test_a_successor_that_cannot_serve_gives_the_lead_back(world):
    service, probes = world.service("remote1"), probe_dir(world, "new")
    world.start("nftables")
    squatter = world.node.socket(socket.AF_INET, socket.SOCK_DGRAM)
    world.node.ip("address add 192.0.2.53/32 dev lo")
    with squatter:
        squatter.bind(("192.0.2.53", 253))
        flags = ("--dns-address", "192.0.2.53", "--probe-dir", probes)
        broken = world.node.start_agent(*world.source.agent_flags, *flags)
        assert broken.popen.wait(60) == 1
    assert "the old agent leads again: 192.0.2.53: Address already in use" in broken.output().splitlines()[-1]
    assert not (probes / "ready").exists()
    wait_equal(lambda: lookup(world.pod, service.name, timeout=0.3), service.ip)
