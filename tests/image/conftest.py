"""These tests need root, and the image that build.sh makes."""

import subprocess
from contextlib import closing

import pytest

from tests.image.container import IMAGE, PODMAN, ContainerPod
from tests.lab.conftest import api, pytest_runtest_makereport, shared_control_plane  # noqa: F401
from tests.lab.deploy.shop import Shop


@pytest.fixture
def shop(api):  # noqa: F811
    assert subprocess.run([*PODMAN, "image", "exists", IMAGE]).returncode == 0, "run tests/image/build.sh"
    with closing(Shop(api, ContainerPod)) as made:
        made.reader.follow("install.md", "Put nodes in groups")
        yield made
