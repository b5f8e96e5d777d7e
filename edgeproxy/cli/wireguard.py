"""`edgeproxy wireguard`."""

from pathlib import Path

import click

from edgeproxy.cli import flags, tables
from edgeproxy.cluster import names
from edgeproxy.runtime.errors import FatalError


@click.group()
def wireguard() -> None:
    """Look after this node's WireGuard key."""


@wireguard.command()
@flags.node_name
@flags.state_dir
@flags.output
def key(node_name: str | None, state_dir: Path, output: str) -> None:
    """Print this node's public key as a patch for its Node. A node that has no key gets one."""
    from edgeproxy.site.wireguard import key_files
    from edgeproxy.site.wireguard.publication import Publication, metadata_for

    name = flags.to_config({"node_name": node_name}).node_name
    try:
        public = key_files.ensure_key(key_files.private_key_path(state_dir, name))
    except OSError as error:
        raise FatalError(f"cannot read or make the key in {state_dir}: {error}") from None
    metadata = metadata_for(Publication(key_files.number_in(state_dir, name), public, public))
    metadata["annotations"][names.WIREGUARD_ACCEPTED] = public  # Whoever applies this vouches for the key.
    if output == "json":
        tables.print_json({"metadata": {"name": name, **metadata}})
        return
    click.echo(f'metadata:\n  name: "{name}"')
    for section, entries in metadata.items():
        click.echo(f"  {section}:")
        for each, value in entries.items():
            click.echo(f'    {each}: "{value}"')
