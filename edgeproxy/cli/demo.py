"""`edgeproxy demo`."""

import sys

import click

from edgeproxy.cli import flags
from edgeproxy.lab import sandbox
from edgeproxy.runtime import programs
from edgeproxy.runtime.errors import FatalError


@click.command()
@flags.flag("--shell", "Afterwards, open a shell in a pod, to try curl and dig.", is_flag=True)
def demo(shell: bool) -> None:
    """Show two sites with real agents, packets and lookups. It needs no cluster and no root.

    It all happens in private namespaces, which vanish when it ends.
    """
    if not sandbox.inside():
        needed = {"ip": "iproute2", "nft": "nftables", "mount": "mount"}
        if shell:
            needed |= {"curl": "curl", "dig": "dnsutils"}
        if missing := [package for tool, package in needed.items() if not programs.find(tool)]:
            raise FatalError(f"the demo needs system packages: sudo apt-get install {' '.join(missing)}")
        sandbox.reenter([sys.executable, "-m", "edgeproxy", "demo", *["--shell"] * shell])
    from edgeproxy.lab.demo import play

    play(shell)
