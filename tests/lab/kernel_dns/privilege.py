"""Only the machine's real root may load eBPF. For any other user the lab is in a user namespace."""

from pathlib import Path

import pytest

MAY_LOAD = Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]
needs_root = pytest.mark.skipif(not MAY_LOAD, reason="a user namespace cannot load eBPF: run as root")
