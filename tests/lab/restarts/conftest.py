import pytest

from tests.lab.services.conftest import backend, world  # noqa: F401


@pytest.fixture(autouse=True)
def only_the_agent_answers(no_kernel_dns):
    pass
