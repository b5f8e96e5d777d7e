"""An agent gives up the lead in the middle of long work, and writes nothing afterwards."""

import fcntl
import os
import shutil
from pathlib import Path

import pytest

from edgeproxy.lab.lookups import lookup
from edgeproxy.lab.traffic import ask
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.restarts.steady import Steady
from tests.lab.services.flows import flows_to, start_flows

# Loaded into the agent. Once the file `slow` exists, each call takes longer, and the first says so.
SLOWED = """
import pathlib, time
from {module} import {owner} as owner

here, real = pathlib.Path(__file__).parent, owner.{method}

def slowed(*arguments, **options):
    if (here / "slow").exists():
        (here / "begun").touch()
        time.sleep({seconds})
    return real(*arguments, **options)

owner.{method} = slowed
"""


def start_slowed(world, folder, name, seconds):
    module, owner, method = f"edgeproxy.dataplane.{name}".rsplit(".", 2)
    code = SLOWED.format(module=module, owner=owner, method=method, seconds=seconds)
    (folder / "sitecustomize.py").write_text(code)
    agent = world.start("nftables", env={"PYTHONPATH": str(folder)})
    (folder / "slow").touch()
    return agent


def traffic_to(world, service):
    """A query is late after a second."""
    return Steady(
        lambda: lookup(world.pod, service.name, timeout=1),
        lambda: ask(world.pod, service.ip, 80, timeout=0.9).server[:6],
    )


def tools_of(agent):
    """The command lines of its children, by process id."""
    found = {}
    for children in Path(f"/proc/{agent.pid}/task").glob("*/children"):
        for pid in children.read_text().split():
            try:
                found[pid] = Path(f"/proc/{pid}/cmdline").read_text()
            except OSError:
                continue
    return found


def test_an_upgrade_interrupts_a_sweep_and_the_new_agent_finishes_it(world, tmp_path):
    """The Service is gone by then, so only the old agent knows that its flows are stale."""
    doomed, other = world.service("remote1"), world.service("remote1")
    old = start_slowed(world, tmp_path, "stale_flows.Sweep.is_stale", 0.002)  # A minute for them all.
    world.lab.servers.stop(world.hosts["remote1"].server)
    other.back("remote2")
    other.reaches(world.pod, "remote2")
    world.node.sysctl({"net.netfilter.nf_conntrack_udp_timeout": 3600})
    start_flows(world.pod, doomed.ip, 80)
    (tmp_path / "begun").unlink(missing_ok=True)
    world.source.delete(doomed.manifest)
    wait_for((tmp_path / "begun").exists, "the sweep")
    with traffic_to(world, other) as traffic:
        new = world.node.start_agent(*world.source.agent_flags)
        wait_for(lambda: "ready:" in new.output(), "the new agent")
        wait_equal(lambda: flows_to(world.node, doomed.ip, "-p", "udp"), 0)
        assert old.stop() == 0
        traffic.go_on()
    assert traffic.seen() == [{other.ip}, {"remote"}]


def test_a_rewrite_stops_between_transactions_and_the_next_agent_tidies_up(world, tmp_path):
    service = world.service("remote1")
    start_slowed(world, tmp_path, "nftables.library.Nft.change", 0.5)
    with traffic_to(world, service) as traffic:
        old = world.proxy
        world.node.nft("add chain ip edgeproxy strange")
        wait_for(lambda: "g2/" in world.node.run("nft", "list", "table", "ip", "edgeproxy"), "the rewrite")
        assert old.stop() == 0
        hooks = world.node.run("nft", "list", "chain", "ip", "edgeproxy", "prerouting")
        assert "g1/" in hooks, "it stopped before it switched to the new generation"
        wait_equal(lambda: ask(world.pod, service.ip, 80).server, "remote1")
        world.start("nftables")
        traffic.go_on()
    assert traffic.seen()[1] == {"remote"}
    rules = world.node.run("nft", "list", "table", "ip", "edgeproxy")
    assert [each for each in ("g1/", "g2/", "g3/") if each in rules] == ["g3/"]


@pytest.mark.parametrize("verb", ["restore", "save"])
def test_an_upgrade_ends_a_tool_that_hangs(world, tmp_path, verb):
    tool, service = tmp_path / f"iptables-nft-{verb}", world.service("remote1")
    tool.write_text(
        f"#!/bin/sh\n[ -e {tmp_path}/hang ] && echo $$ >{tmp_path}/pid && exec sleep 600\n"
        f'exec {shutil.which(tool.name)} "$@"\n'
    )
    tool.chmod(0o755)
    world.start("iptables", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    (tmp_path / "hang").touch()
    world.service("remote2", externalTrafficPolicy="Local")  # Its health check is one of the node's rules.
    pid = wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text().strip(), "the hang")
    with traffic_to(world, service) as traffic:
        new = world.node.start_agent(*world.source.agent_flags, "--backend", "iptables")
        wait_for(lambda: "took over" in new.output(), "the handover")
        assert not Path("/proc", pid).exists()
        wait_for(lambda: "ready:" in new.output(), "the new agent")
        traffic.go_on()
    assert traffic.seen() == [{service.ip}, {"remote"}]


def test_a_tool_that_waits_for_the_xtables_lock_never_writes_after_the_agent_stops(world, tmp_path):
    service = world.service("remote1")
    agent = world.start("iptables-legacy", env={"XTABLES_LOCKFILE": str(tmp_path / "lock")})
    with (tmp_path / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        service.back("remote2")
        waiting = wait_for(
            lambda: [pid for pid, command in tools_of(agent).items() if "restore" in command], "the tool"
        )
        assert agent.stop() == 0
        assert not Path("/proc", waiting[0]).exists()
    assert "xtables lock" not in agent.output(), "it did not wait"
    service.reaches(world.pod, "remote1")
