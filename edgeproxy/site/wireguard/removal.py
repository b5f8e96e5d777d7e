"""Takes WireGuard off this node: for `cleanup`, and for an agent that starts with the feature off."""

from pathlib import Path

from edgeproxy.dataplane import conntrack
from edgeproxy.site.wireguard import device


def remove(state_dir: Path) -> list[str]:
    """Return what was there, for people. The far link goes with the tunnel. It blocks, and raises OSError."""
    removed = device.remove(state_dir)
    conntrack.delete_far_flows()
    return removed
