import pytest

from tests.lab.services.world import BACKENDS, World


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def world(lab, manifests):
    """With no proxy started. Both nodes are in the group `shop`."""
    return World(lab, manifests, "shop")
