"""The pytest plugin of every run in a guest."""

import pytest

from edgeproxy.lab.network import Lab
from tests.vm import debian


def pytest_runtest_logreport(report):
    """Say why at once, since the summary may be many minutes away."""
    if report.failed:
        print(f"\n{report.longreprtext[-1500:]}", flush=True)


@pytest.fixture(scope="session", autouse=True)
def old_nft_lists_every_nodes_rules():
    """Whatever rules a test leaves on a node, Debian 11's nft must list them without a crash."""
    close = Lab.close

    def list_and_close(lab):
        nodes = [node for node in lab.nodes if node.path.exists()]
        crashed = [
            node.name for node in nodes if node.attempt(*debian.nft(11), "list", "ruleset").returncode < 0
        ]
        close(lab)
        assert not crashed, f"nft 0.9.8 crashes on the rules of {crashed}"

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Lab, "close", list_and_close)
        yield
