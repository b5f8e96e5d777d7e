"""Runs a watch for each selector of a NodeLookup."""

import asyncio
from collections.abc import Callable

from edgeproxy.cluster.records import Key
from edgeproxy.runtime.tasks import Wakeup
from edgeproxy.sources.api.node_queries import all_but
from edgeproxy.sources.api.nodes import Selection
from edgeproxy.sources.api.query import Query
from edgeproxy.sources.api.reflector import Reflector, Sink
from edgeproxy.sources.api.sync_status import SyncStatus
from edgeproxy.sources.decode import NODES
from edgeproxy.sources.lookup import NodeLookup


async def serve_lookup(
    lookup: NodeLookup, own_name: str, status: SyncStatus, reflector: Callable[[Query, Sink], Reflector]
) -> None:
    async def follow(selector: str) -> None:
        def changed(key: Key | None) -> None:
            lookup.answers[selector] = selection.nodes
            lookup.on_answer()

        query = Query(NODES, selector, all_but(own_name), metadata_only=True)
        selection = Selection(query, {}, changed)
        try:
            await reflector(query, selection).run()
        finally:
            lookup.answers.pop(selector, None)

    watches: dict[str, asyncio.Task[None]] = {}
    lookup.on_ask = asked = Wakeup()
    try:
        async with asyncio.TaskGroup() as tasks:
            while True:
                for selector in watches.keys() - lookup.selectors:
                    watches[selector].cancel()
                    await asyncio.wait([watches.pop(selector)])
                    status.caught_up(lookup)  # That watch may have been the only one behind.
                for selector in lookup.selectors - watches.keys():
                    watches[selector] = tasks.create_task(follow(selector), name="watch looked-up Nodes")
                await asked.wait()
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
