"""`edgeproxy run`."""

from typing import Any

import click

from edgeproxy.cli import flags
from edgeproxy.runtime import logs
from edgeproxy.runtime.config import Config


@click.command()
@flags.agent
@flags.logs
def run(log_format: str, log_level: str, **given: Any) -> Config:
    """Run the agent: program this node's Services, and answer its DNS.

    With no source flag it uses its pod's ServiceAccount, or else KubeEdge's MetaServer.
    """
    logs.set_up(log_format, log_level)
    return flags.to_config(given)  # `main` starts the agent, once it has unloaded click.
