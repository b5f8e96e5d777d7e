"""What the `group` commands ask of the API server."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from edgeproxy.cluster.store import Store
from edgeproxy.hub.kube.client import ApiError, Client, connect
from edgeproxy.hub.plan.membership import Membership
from edgeproxy.hub.plan.objects import (
    ENDPOINT_SLICE,
    NAMESPACE,
    NODE,
    NODE_GROUP,
    SERVICE,
    Object,
    name_of,
)
from edgeproxy.hub.plan.survey import Survey
from edgeproxy.scope.policy import Policy
from edgeproxy.sources.decode import record_from_manifest

_ATTEMPTS = 5  # The hub's status writes can come between our read and our write.


class Outcome(Struct, rename="camel"):
    name: str
    action: str  # created, updated, unchanged or deleted.
    dry_run: bool
    joining: list[str]
    leaving: list[str]
    warnings: list[str]


async def survey(kubeconfig: Path | None, policy: Policy, with_services: bool) -> Survey:
    async with connect(kubeconfig) as client:
        store = Store("")
        for kind in (NAMESPACE, SERVICE, ENDPOINT_SLICE) if with_services else ():
            for item in await client.list_all(kind):
                manifest = item | {"apiVersion": kind.api_version, "kind": kind.name}
                with suppress(ValueError):  # The agents cannot use such an object either.
                    if record := record_from_manifest(manifest):
                        store.put(record)
        return Survey(await _membership(client), store, policy)


async def change(
    kubeconfig: Path | None, name: str, edit: Callable[[Object | None], Object | None], dry_run: bool
) -> Outcome:
    """`edit` takes the NodeGroup and returns what it should be. None stands for no such object."""
    async with connect(kubeconfig) as client:
        for _ in range(_ATTEMPTS - 1):
            try:
                return await _change(client, name, edit, dry_run)
            except ApiError as error:
                if error.status != 409:
                    raise
        return await _change(client, name, edit, dry_run)


async def _change(
    client: Client, name: str, edit: Callable[[Object | None], Object | None], dry_run: bool
) -> Outcome:
    before = await _membership(client)
    old = before.groups.get(name)
    new, path, query = edit(old), NODE_GROUP.path(name=name), {"dryRun": "All" if dry_run else ""}
    if new is None:
        action = "deleted"
        await client.request("DELETE", path, None, **query)
    elif old is None:
        action, new = "created", await client.request("POST", NODE_GROUP.path(), new, **query)
    elif new != old:
        action, new = "updated", await client.request("PUT", path, new, **query)
    else:
        action = "unchanged"
    others = [group for group in before.groups.values() if name_of(group) != name]
    after = Membership([*others, new] if new else others, before.nodes.values())
    had, has = ({node for node, owner in each.owners.items() if owner == name} for each in (before, after))
    warnings = [fault.message for fault in after.faults(name)] if new else []
    if new and not has:
        warnings.append("it has no node")
    return Outcome(name, action, dry_run, sorted(has - had), sorted(had - has), warnings)


async def _membership(client: Client) -> Membership:
    try:
        groups = await client.list_all(NODE_GROUP)
    except ApiError as error:
        if error.status != 404:
            raise
        groups = []  # Without the CRD, labels alone make groups.
    return Membership(groups, await client.list_all(NODE))
