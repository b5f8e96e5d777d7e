"""The `edgeproxy` command."""

import gc
import importlib
import sys
import typing

from edgeproxy.runtime.errors import FatalError, UsageError

# What only the command line needs: 1.3 MiB, which the agent would hold for good.
_COMMAND_LINE = ("click", "gettext", "edgeproxy.cli")


def main() -> None:
    try:
        _import_msgspec()
        outcome = importlib.import_module("edgeproxy.cli.commands").execute()
        if isinstance(outcome, int):
            sys.exit(outcome)
        _unload_command_line()
        if outcome.standby:
            from edgeproxy.standby import service

            service.run(outcome, service.Timings())
        else:
            from edgeproxy import agent

            agent.run(outcome)
    except FatalError as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except ModuleNotFoundError as error:
        _fail(f"the Python library {error.name} is missing: reinstall edgeproxy with pip", 1)
    except KeyboardInterrupt:
        sys.exit(130)


def _import_msgspec() -> None:
    """It would take typing_extensions, 0.4 MiB, just because that is installed. Others may still have it."""
    if "typing_extensions" not in sys.modules:
        sys.modules["typing_extensions"] = None  # type: ignore[assignment]
        importlib.import_module("msgspec")
        del sys.modules["typing_extensions"]


def _unload_command_line() -> None:
    for name in list(sys.modules):
        if any(f"{name}.".startswith(f"{each}.") for each in _COMMAND_LINE):
            del sys.modules[name]
    del sys.modules["edgeproxy"].cli
    # typing's overloads and caches would keep click's classes alive. The caches have no public handle.
    for clear in (typing.clear_overloads, *getattr(typing, "_cleanups", ())):
        clear()
    gc.collect()


def _fail(message: str, status: int) -> None:
    print(f"edgeproxy: {' '.join(message.split())}", file=sys.stderr)
    sys.exit(status)
