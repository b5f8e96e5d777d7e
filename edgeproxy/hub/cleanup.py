"""Removes what would mislead without the hub: gateway addresses in Services' status, and group slices."""

import asyncio
import logging

from edgeproxy.cluster import names
from edgeproxy.hub.controllers.work import Batch
from edgeproxy.hub.kube.client import ApiError, Client, connect
from edgeproxy.hub.kube.lease import Lease
from edgeproxy.hub.kube.writer import Writer, timestamp
from edgeproxy.hub.plan import gateways
from edgeproxy.hub.plan.objects import ENDPOINT_SLICE, SERVICE, Object, key_of
from edgeproxy.hub.service import HubConfig, log
from edgeproxy.runtime.errors import FatalError
from edgeproxy.runtime.problems import Problems

# In Lease durations. A hub that is being stopped may take two to exit, and its Lease one more to run out.
_TERMS_OF_PATIENCE = 4


async def run(config: HubConfig) -> None:
    """Allocations stay in the Services' annotations, so a later install gives each the same address."""
    async with connect(config.kubeconfig) as client:
        # It is not released afterwards, so a standby that has yet to stop cannot write the addresses back.
        lease = Lease(client, Problems(), config.lease_namespace, config.lease_seconds)
        try:
            await asyncio.wait_for(lease.acquire(), _TERMS_OF_PATIENCE * config.lease_seconds)
        except TimeoutError:
            raise FatalError(
                "cannot take the Lease: a hub that still runs would put the addresses back, so stop it first"
            ) from None
        if config.gateway_addresses:
            await _withdraw_addresses(client)
        if config.group_slices:
            await _delete_group_slices(client)


async def _withdraw_addresses(client: Client) -> None:
    try:
        failures = [
            failure
            async for page in client.pages(SERVICE)
            for service in page["items"] or ()
            if (failure := await _withdraw(client, service))
        ]
    except ApiError as error:
        raise FatalError(f"cannot list Services: {error}") from None
    if failures:
        raise FatalError(f"cleanup is incomplete, at {len(failures)} Services. First: {failures[0]}")


async def _delete_group_slices(client: Client) -> None:
    writer = Writer(client, logging.DEBUG)
    try:
        with Batch() as batch:
            async for page in client.pages(ENDPOINT_SLICE, names.FOR_GROUP):
                await batch.each(page["items"] or (), lambda each: writer.delete(ENDPOINT_SLICE, each))
    except ApiError as error:
        raise FatalError(f"cannot delete the group slices: {error}") from None


async def _withdraw(client: Client, service: Object) -> str | None:
    """Returns why it failed."""
    nothing = gateways.Allocation(service, {}, [] if gateways.is_gateway(service) else None)
    if not (patch := gateways.status_patch(nothing, service, timestamp())):
        return None
    key = key_of(service)
    try:
        await client.request("PATCH", f"{SERVICE.path(*key)}/status", {"status": patch})
    except ApiError as error:
        return None if error.status == 404 else f"Service {'/'.join(key)}: {error}"
    log.info("cleared the status of Service %s", "/".join(key))
    return None
