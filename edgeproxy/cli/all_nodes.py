"""The flag `--all-nodes`, and those that go with it."""

from collections.abc import Collection, Mapping
from typing import Any

import click

from edgeproxy.cli import flags

_OWN = ("all_nodes", "selector", "timeout", "kubeconfig")

options = flags.together(
    flags.flag(
        "--all-nodes",
        "Ask every agent, through kubectl's cluster or --kubeconfig. The exit status is 1 for an error,"
        " and else 3 if some agent could not be asked.",
        "-A",
        is_flag=True,
    ),
    flags.flag("--selector", "With --all-nodes, only the nodes with these labels.", "-l", metavar="LABELS"),
    flags.flag(
        "--timeout",
        "With --all-nodes, how long each agent may take.",
        type=click.IntRange(1, 3600),
        default=60,
        metavar="SECONDS",
    ),
)


def is_asked(given: Mapping[str, Any], useful_alone: Collection[str] = ()) -> bool:
    """It refuses a flag that would be ignored, lest an answer be taken for another question's."""
    context = click.get_current_context()
    for name in given:
        if name != "output" and context.get_parameter_source(name) == click.core.ParameterSource.COMMANDLINE:
            flag = "--" + name.replace("_", "-")
            if given["all_nodes"] and name not in _OWN:
                raise click.UsageError(f"--all-nodes cannot go with {flag}: each agent has its own settings")
            if not given["all_nodes"] and name in _OWN and name not in useful_alone:
                raise click.UsageError(f"{flag} needs --all-nodes")
    return bool(given["all_nodes"])
