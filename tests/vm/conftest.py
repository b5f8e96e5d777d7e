from tests.lab.conftest import lab, manifests, pytest_runtest_makereport  # noqa: F401
from tests.lab.services.conftest import backend, world  # noqa: F401
from tests.vm import guest

# These need a kernel with SCTP and WireGuard, and a machine whose files and cgroups they may change.
collect_ignore = [] if guest.inside() else ["test_sctp.py", "test_systemd.py", "test_wireguard.py"]
