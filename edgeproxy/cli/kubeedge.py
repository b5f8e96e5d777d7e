"""`edgeproxy kubeedge`. The hub's libraries are imported late, so that `--help` stays quick."""

from collections.abc import Sequence
from pathlib import Path

import click

from edgeproxy.cli import flags, tables


@click.group()
def kubeedge() -> None:
    """Look after KubeEdge's own records. These commands use kubectl's cluster, and never prompt."""


@kubeedge.command()
@flags.kubeconfig
@flags.flag("--dry-run", "Show the records, and remove none.", is_flag=True)
@flags.flag("--slices", "Instead, those of the slices that group slices have replaced.", is_flag=True)
@flags.output
def prune(kubeconfig: Path | None, dry_run: bool, slices: bool, output: str) -> None:
    """Remove cloudcore's sync records of other Nodes, which can cut a node off from the cloud."""
    from edgeproxy.hub import sync_records
    from edgeproxy.hub.kube.client import run_command

    found: Sequence[object]
    header: tuple[str, ...]
    if slices:
        found = of_slices = run_command(sync_records.prune_slices(kubeconfig, dry_run))
        header = "node", "namespace", "slice", "record"
        rows = [(each.node, each.namespace, each.slice, each.name) for each in of_slices]
    else:
        found = of_nodes = run_command(sync_records.prune(kubeconfig, dry_run))
        header = "node", "watched", "state", "record"
        rows = [
            (each.node, each.watched, "cut off" if each.cut_off else "at risk", each.name)
            for each in of_nodes
        ]
    if output == "json":
        tables.print_json(found)
        return
    if found:
        tables.print_table(header, rows)
    click.echo(f"{'Found' if dry_run else 'Removed'} {len(found)} record{'s' * (len(found) != 1)}.")
