from contextlib import closing

import pytest

from tests.lab.deploy.shop import Shop


@pytest.fixture
def shop(api):
    with closing(Shop(api)) as made:
        yield made
