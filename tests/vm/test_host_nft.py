"""The host's nft may be older or newer than the agent's libnftables. Most of its commands read our sets."""

import sys

import pytest

from edgeproxy.lab.network import CLUSTER_CIDRS
from edgeproxy.lab.waiting import wait_for
from tests.lab.services.scenarios import SCENARIOS
from tests.vm import debian

COMMANDS = (
    ["list", "ruleset"],
    ["--json", "list", "ruleset"],
    ["add table inet own; add chain inet own guests; add set inet own friends { type ipv4_addr; }"],
    ["add rule inet own guests ip saddr @friends tcp dport { 22, 443 } accept"],
    ["add element inet own friends { 192.0.2.1 }"],
    ["delete table inet own"],
)


def start_with_library(world, release, *flags):
    node = world.node
    own = ("--node-name", node.name, "--state-dir", node.state_dir, *world.source.agent_flags)
    own += ("--resolv-conf", world.lab.folder / "resolv.conf", "--cni-results", world.lab.folder / "cni")
    python = (*debian.loader(release), sys.executable)
    agent = node.start("agent", *python, "-m", "edgeproxy", "run", *own, *flags)
    wait_for(lambda: "ready:" in agent.output() or not agent.running, "the agent to be ready", 60)
    assert agent.running, agent.output()
    return agent


@pytest.mark.parametrize("library", [12, 13], ids=["libnftables-1.0.6", "libnftables-1.1.3"])
def test_every_release_of_nft_works_beside_our_tables(world, library):
    for each in SCENARIOS.values():
        world.service(each.endpoints, **each.spec)
    world.service("local1 remote1", sessionAffinity="ClientIP")
    local = world.service("local1")
    flags = ("--backend=nftables", "--pod-network=unrouted", f"--cluster-cidr={','.join(CLUSTER_CIDRS)}")
    start_with_library(world, library, *flags, "--dns-address=169.254.96.16", "--dns-address=fd00:96::16")
    local.reaches(world.pod, "local1")
    for release in debian.SUITES:
        listing, *_ = [world.node.run(*debian.nft(release), *command) for command in COMMANDS]
        if release != 11:  # 0.9.8 loads no map with several fields on both sides, whoever wrote it.
            world.node.run("unshare", "--net", *debian.nft(release), "--file", "-", stdin=listing)
        for part in ("table ip6 edgeproxy", "-sticky-", "-hops", "notrack", f"{local.ip} . tcp . 80 : goto"):
            assert part in listing, f"Debian {release}'s nft"


def test_auto_does_without_a_library_that_is_too_old(world, tmp_path):
    for library in debian.unpacked(11, "amd64", "nftables").glob("usr/lib/*/libnft*"):
        (tmp_path / library.name).symlink_to(library)
    service = world.service("remote1")
    assert "back end: iptables," in world.start("auto", env={"LD_LIBRARY_PATH": str(tmp_path)}).output()
    service.reaches(world.pod, "remote1")
