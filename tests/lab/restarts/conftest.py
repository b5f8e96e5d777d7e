from tests.lab.services.conftest import backend, world  # noqa: F401
