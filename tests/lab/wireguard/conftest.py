import pytest

from edgeproxy.lab.network import Lab
from tests.lab.wireguard.world import World


@pytest.fixture
def world(lab, api):
    """One rendezvous, `world.cloud`, and a real API server. No agent runs yet."""
    return World(lab, api)


@pytest.fixture(scope="class")
def shared_world(shared_control_plane):
    """The same, for all the tests of a class."""
    shared_control_plane.reset()
    with Lab(shared_control_plane.netns) as lab:
        yield World(lab, shared_control_plane)
