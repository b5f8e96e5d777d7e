"""A new agent starts beside the old one."""

import signal
import socket

import pytest

from edgeproxy.lab.lookups import lookup
from edgeproxy.lab.traffic import ask
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.restarts.steady import Steady
from tests.lab.services.scenarios import ETP
from tests.lab.services.world import PATIENT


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


def test_the_old_agent_stands_in_while_the_new_one_hangs(world):
    service = world.service("remote1")
    old, new = world.start("nftables"), world.start("nftables")
    new.popen.send_signal(signal.SIGSTOP)
    service.back("remote2")
    service.reaches(world.pod, "remote2")
    assert lookup(world.pod, service.name) == service.ip
    new.popen.send_signal(signal.SIGCONT)
    wait_for(lambda: "standing by again" in old.output(), "the old agent to step back")
    assert old.stop() == 0
    service.back("local1")
    service.reaches(world.pod, "local1")
    wait_equal(lambda: lookup(world.pod, service.name), service.ip)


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
    assert "192.0.2.53" in broken.output().splitlines()[-1]
    assert not (probes / "ready").exists()
    wait_equal(lambda: lookup(world.pod, service.name, timeout=0.3), service.ip)
