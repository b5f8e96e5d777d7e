"""Finds and removes the sync records by which cloudcore can cut a node off from the cloud.

cloudcore keeps a ClusterObjectSync, named NODE.UID, for each cluster-wide object that it has pushed to a
node. Once the object is gone it sends the node a delete. It takes the delete of any Node for the receiver's
own, so it closes that connection, keeps the record, and does the same when the node connects again.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec import Struct

from edgeproxy.hub.kube.client import ApiError, connect
from edgeproxy.hub.plan.objects import NODE, Kind, Object, dig, name_of

CLUSTER_OBJECT_SYNC = Kind("reliablesyncs.kubeedge.io/v1alpha1", "ClusterObjectSync")


class SyncRecord(Struct, rename="camel"):
    name: str
    node: str
    watched: str  # The Node that the record is about.
    cut_off: bool  # That Node is gone, so the harm has begun.


def harmful(records: Iterable[Object], node_uids: Mapping[str, str]) -> list[SyncRecord]:
    """Every record of a Node, but for a node's record of itself as it is now."""
    found = []
    for record in records:
        node, _, uid = name_of(record).rpartition(".")
        watched = dig(record, "spec", "objectName") or ""
        gone = node_uids.get(watched) != uid
        if dig(record, "spec", "objectKind") == NODE.name and (gone or watched != node):
            found.append(SyncRecord(name_of(record), node, watched, gone))
    return sorted(found, key=lambda each: (each.node, each.watched))


async def prune(kubeconfig: Path | None, dry_run: bool) -> list[SyncRecord]:
    async with connect(kubeconfig) as client:
        try:
            records = await client.list_all(CLUSTER_OBJECT_SYNC)
        except ApiError as error:
            if error.status != 404:
                raise
            raise ApiError(404, "the cluster has no ClusterObjectSync API, so it is not KubeEdge's") from None
        # Nodes come second, so that the record of a Node that has just joined does not look orphaned.
        found = harmful(
            records, {name_of(each): each["metadata"]["uid"] for each in await client.list_all(NODE)}
        )
        for record in () if dry_run else found:
            try:
                await client.request("DELETE", CLUSTER_OBJECT_SYNC.path(name=record.name))
            except ApiError as error:
                if error.status != 404:
                    raise
        return found
