"""`edgeproxy run`."""

from typing import Any

import click

from edgeproxy.cli import flags
from edgeproxy.runtime import logs


@click.command()
@flags.agent
@flags.logs
def run(log_format: str, log_level: str, **given: Any) -> None:
    """Run the agent: program this node's Services, and answer its DNS.

    With no source flag it uses its pod's ServiceAccount, or else KubeEdge's MetaServer.
    """
    from edgeproxy import agent  # Not before the flags are read, so that --help is quick.

    logs.set_up(log_format, log_level)
    agent.run(flags.to_config(given))
