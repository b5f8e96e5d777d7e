"""`edgeproxy cleanup`."""

from pathlib import Path

import click

from edgeproxy.cli import flags


@click.command()
@flags.state_dir
def cleanup(state_dir: Path) -> None:
    """Remove all that the agent made on this node, and nothing else."""
    from edgeproxy.cleanup import remove_all

    found = False
    for removed in remove_all(state_dir):
        found = True
        click.echo(f"removed {removed}")
    if not found:
        click.echo("nothing to remove")
