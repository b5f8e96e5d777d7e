"""`edgeproxy hub`."""

import asyncio
import signal
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from edgeproxy.cli import flags, values
from edgeproxy.runtime import logs


@click.command()
@flags.flag(
    "--kubeconfig",
    "Manage the cluster that this file names. By default kubectl's, else the one that the pod runs in.",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
)
@flags.flag("--no-node-groups", "Leave NodeGroups to another controller.", is_flag=True)
@flags.flag("--no-edge-applications", "Leave EdgeApplications to another controller.", is_flag=True)
@flags.flag("--no-gateway-addresses", "Give gateway Services no addresses and no status.", is_flag=True)
@flags.flag("--no-group-slices", "Write no slices for the groups of per-group Services.", is_flag=True)
@flags.grouping
@flags.flag("--lease-namespace", "Where replicas elect their leader.", default="kube-system", metavar="NAME")
@flags.flag(
    "--lease-seconds", "How long a dead leader is waited for.", type=click.IntRange(2, 3600), default=15
)
@flags.flag("--health-address", "For /livez and /readyz. By default none.", type=values.LISTEN)
@flags.flag("--metrics-address", "For /metrics. By default none.", type=values.LISTEN)
@flags.flag(
    "--cleanup",
    "Remove the group slices and the gateway addresses in Services' status, and exit. For uninstalling.",
    is_flag=True,
)
@flags.logs
def hub(**given: Any) -> None:
    """Run the controller for node groups and applications."""
    import uvloop

    from edgeproxy.hub import cleanup, service

    controllers = ("node_groups", "edge_applications", "gateway_addresses", "group_slices")
    chosen: dict[str, Any] = {name: not given[f"no_{name}"] for name in controllers}
    if not any(chosen.values()):
        raise click.UsageError("with every controller off there is nothing to do")
    logs.set_up(given["log_format"], given["log_level"])
    settings = ("kubeconfig", "lease_namespace", "lease_seconds", "health_address", "metrics_address")
    policy = flags.to_config(given).policy
    config = service.HubConfig(**{name: given[name] for name in settings}, **chosen, policy=policy)
    uvloop.run(cleanup.run(config) if given["cleanup"] else _until_signalled(service.run(config)))


async def _until_signalled(job: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(job, name="hub")
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with suppress(asyncio.CancelledError):
        await task
