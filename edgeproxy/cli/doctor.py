"""`edgeproxy doctor`"""

from typing import Any

import click

from edgeproxy.cli import all_nodes, flags


@click.command()
@flags.output
@all_nodes.options
@flags.agent
def doctor(**given: Any) -> int:
    """Check this node, and give a remedy for each fault. The exit status is 1 if there is an error.

    It takes its settings from the running agent. Before there is one, give it the flags of `run`.
    """
    if all_nodes.is_asked(given, ("kubeconfig",)):
        from edgeproxy.cli import fleet_output

        return fleet_output.doctor(given)
    from edgeproxy.cli import examination

    return examination.run(given)
