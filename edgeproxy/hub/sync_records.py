"""Finds and removes the sync records by which cloudcore can cut a node off, or fill its uplink.

cloudcore keeps a ClusterObjectSync, named NODE.UID, for each cluster-wide object that it has pushed to a
node. Once the object is gone it sends the node a delete. It takes the delete of any Node for the receiver's
own, so it closes that connection, keeps the record, and does the same when the node connects again.

An ObjectSync is the same for an object in a Namespace. cloudcore pushes each later version of that object,
whether or not the node still watches it, which undoes what group slices save.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec import Struct

from edgeproxy.cluster import names
from edgeproxy.hub.controllers.work import Batch
from edgeproxy.hub.kube.client import ApiError, Client, connect
from edgeproxy.hub.plan.objects import ENDPOINT_SLICE, NODE, Kind, Object, dig, key_of, labels_of, name_of
from edgeproxy.scope.tiers import group_of

CLUSTER_OBJECT_SYNC = Kind("reliablesyncs.kubeedge.io/v1alpha1", "ClusterObjectSync")
OBJECT_SYNC = Kind(CLUSTER_OBJECT_SYNC.api_version, "ObjectSync")


class SyncRecord(Struct, rename="camel"):
    name: str
    node: str
    watched: str  # The Node that the record is about.
    cut_off: bool  # That Node is gone, so the harm has begun.


class SliceRecord(Struct, rename="camel"):
    name: str
    node: str
    namespace: str
    slice: str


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
            await _delete(client, CLUSTER_OBJECT_SYNC.path(name=record.name))
        return found


async def prune_slices(kubeconfig: Path | None, dry_run: bool) -> list[SliceRecord]:
    """The records of per-group Services' slices, but for each node's own group slices."""
    async with connect(kubeconfig) as client:
        groups = {
            name_of(each): group_of(labels_of(each), names.GROUP_LABELS)
            for each in await client.list_all(NODE)
        }
        audiences = {
            each["metadata"]["uid"]: labels_of(each).get(names.FOR_GROUP)
            async for page in client.pages(ENDPOINT_SLICE, f"{names.SLICES}={names.PER_GROUP}")
            for each in page["items"] or ()
        }
        found = []
        async for page in client.pages(OBJECT_SYNC):
            for record in page["items"] or ():
                (namespace, name), (node, _, uid) = key_of(record), name_of(record).rpartition(".")
                if uid in audiences and audiences[uid] != groups.get(node, ""):
                    found.append(SliceRecord(name, node, namespace, dig(record, "spec", "objectName") or ""))
        with Batch() as batch:
            paths = () if dry_run else (OBJECT_SYNC.path(each.namespace, each.name) for each in found)
            await batch.each(paths, lambda path: _delete(client, path))
        return sorted(found, key=lambda each: (each.node, each.namespace, each.slice))


async def _delete(client: Client, path: str) -> None:
    try:
        await client.request("DELETE", path)
    except ApiError as error:
        if error.status != 404:
            raise
