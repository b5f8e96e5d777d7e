"""Reads the command line, and runs the command that it names."""

import importlib
import sys

import click

from edgeproxy import __version__
from edgeproxy.runtime.errors import FatalError, UsageError

# Each is the object of that name in `edgeproxy.cli.<name>`.
COMMANDS = (
    "run",
    "demo",
    "status",
    "services",
    "explain",
    "doctor",
    "cleanup",
    "hub",
    "group",
    "kubeedge",
    "wireguard",
)


class _LazyGroup(click.Group):
    """Imports only the command that runs, so that the agent does not carry the others' libraries."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"edgeproxy.cli.{cmd_name}"), cmd_name)
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__, prog_name="edgeproxy")
def edgeproxy() -> None:
    """Service routing and cluster DNS for Kubernetes edge nodes.

    Every flag also reads the variable EDGEPROXY_<FLAG>, such as EDGEPROXY_NODE_NAME.
    """


def execute() -> object:
    """Return what the command does: an exit status, or from `run` the agent's settings."""
    try:
        return edgeproxy.main(standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "edgeproxy"
        raise UsageError(f"{error.format_message().rstrip('.')}. See `{command} --help`.") from None
    except click.ClickException as error:
        raise FatalError(str(error)) from None
    except click.Abort:
        raise KeyboardInterrupt from None
