"""Removes what the site has put on this node."""

import shutil
from pathlib import Path

from edgeproxy.site.gateway import addresses, keepalived
from edgeproxy.site.tunnel import tunnel
from edgeproxy.site.wireguard import removal


def remove_all(state_dir: Path) -> list[str]:
    """Return what was there, for people. Raises OSError if the kernel refuses."""
    removed = removal.remove(state_dir)
    removed += [f"link {name}, with its routes and rules" for name in tunnel.apply(None).removed]
    for address, link in addresses.held().items():
        addresses.release(address, link)
        removed.append(f"gateway address {address}")
    keepalived.remove_files()
    shutil.rmtree(state_dir / "keepalived", ignore_errors=True)  # Where release 0.1 kept them.
    return removed
