"""It waits out a limit of the agent's in real time, so only `make soak` runs it."""

import os

import pytest

from tests.lab.restarts.test_interruptions import tools_of
from tests.lab.services.world import World


@pytest.mark.long
def test_nftables_does_not_wait_for_an_iptables_tool_that_hangs(lab, manifests, tmp_path):
    """The agent uses it only to follow the host's firewall, and to remove what another back end left."""
    world = World(lab, manifests, "shop")
    tool, service = tmp_path / "iptables-nft-save", world.service("remote1")
    tool.write_text("#!/bin/sh\nexec sleep 600\n")
    tool.chmod(0o755)
    world.node.run("iptables-nft", "-A", "FORWARD", "-j", "ACCEPT")
    agent = world.start("nftables", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    service.back("remote2")
    service.reaches(world.pod, "remote2")
    assert any("sleep" in command for command in tools_of(agent).values())
