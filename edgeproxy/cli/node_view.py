"""Where `services` and `explain` get their answer: from this node's agent, or by reading the cluster."""

import asyncio
import os
import sys
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import click

from edgeproxy.admin import local_socket
from edgeproxy.cli import flags
from edgeproxy.cluster.records import Node
from edgeproxy.runtime.config import Config
from edgeproxy.runtime.context import State
from edgeproxy.runtime.errors import FatalError
from edgeproxy.sources.feed import read_once

# With no agent to ask, the flags that bear on its decisions must be given again.
any_node = flags.together(
    flags.output, flags.state_dir, flags.node_name, flags.source, flags.scope, flags.proxy, flags.dns
)


def has_source(given: Mapping[str, Any]) -> bool:
    return any(given[name] for name in ("kubeconfig", "api_server", "manifests"))


def work_out(given: Mapping[str, Any]) -> State | None:
    """What the named node would see. None if the local agent is the one to ask."""
    if not has_source(given):
        as_plugin = Path(sys.argv[0]).name.startswith("kubectl-")
        if not (as_plugin or _typed("node_name")):
            return None
        given = {**given, "kubeconfig": _default_kubeconfig()}
    elif _beside_agent(given):
        return None
    context = read_cluster(flags.to_config(given))
    name, own = context.config.node_name, context.store.own_node
    known = [node.name for node in context.store.nodes.values() if node is not own]
    if own is None or (known and own == Node(name)):  # Manifests imply a bare Node for any name.
        close = get_close_matches(name, known, 1)
        hint = f"did you mean {close[0]}?" if close else "name one with --node-name"
        raise FatalError(f"the cluster has no Node {name}: {hint}")
    return context


def read_cluster(config: Config) -> State:
    context = State(config)
    asyncio.run(read_once(context))
    context.view.refresh()
    return context


def _beside_agent(given: Mapping[str, Any]) -> bool:
    """Whether the source is only the agent's own variable, inherited by a shell in its container."""
    typed = any(map(_typed, ("kubeconfig", "api_server", "manifests", "node_name")))
    return not typed and os.access(given["state_dir"] / local_socket.NAME, os.F_OK)


def _typed(parameter: str) -> bool:
    source = click.get_current_context().get_parameter_source(parameter)
    return source == click.core.ParameterSource.COMMANDLINE


def _default_kubeconfig() -> Path:
    """Where kubectl looks, except that files are not merged."""
    candidates = os.environ.get("KUBECONFIG") or str(Path.home() / ".kube" / "config")
    for each in candidates.split(os.pathsep):
        if Path(each).is_file():
            return Path(each)
    raise FatalError(
        f"there is no kubeconfig at {candidates}: give --kubeconfig, --api-server or --manifests"
    )
