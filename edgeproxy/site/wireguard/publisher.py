"""Keeps this node's public key and number on its Node, and says why peers will not believe them.

It writes only when the Node, as the cluster itself has just shown it, differs. A write that fails is tried
again ever more slowly, because most failures need an administrator.
"""

import asyncio
from collections.abc import Callable, Iterable
from urllib.parse import quote

from edgeproxy.cluster.records import Node
from edgeproxy.cluster.store import StoreReader
from edgeproxy.runtime.tasks import Wakeup
from edgeproxy.site.wireguard import faults
from edgeproxy.site.wireguard.faults import KeyFault
from edgeproxy.site.wireguard.identity import Identity
from edgeproxy.site.wireguard.keyring import judge
from edgeproxy.site.wireguard.publication import (
    Publication,
    is_published,
    metadata_for,
    number_for,
    publication_for,
    shown_by,
)
from edgeproxy.sources.feed import Feed


class Publisher:
    def __init__(
        self, store: StoreReader, feed: Feed, changed: Callable[[], None], pauses: tuple[float, float]
    ) -> None:
        """`changed` asks for a call of `update`. `pauses` are the first and the longest between writes."""
        self._store, self._feed, self._changed, self._pauses = store, feed, changed, pauses
        self._due: tuple[Node, Publication] | None = None  # The Node as it is, and what it should say.
        self._refusal = ""
        self._wakeup = Wakeup()

    def update(self, own: Identity, rivals: Iterable[Node] | None) -> KeyFault | None:
        """`rivals` are the Nodes that may have one of this node's numbers. None while they are unknown."""
        node, due = self._store.own_node, None
        if node and rivals is not None:
            wanted = publication_for(Identity(own.node, number_for(node, rivals), own.public_key), node)
            due = None if is_published(wanted, node) else (node, wanted)
        if due != self._due:
            self._due, self._refusal = due, ""
            self._wakeup()
        if due and self._refusal:
            return faults.unpublished(own.node, due[1].text, self._refusal)
        if node is None or not (shown := shown_by(node)) or shown.key != own.public_key:
            return None  # It is about to be written, or the source's own problem says why not.
        return judge(own.node, node, None)[1]

    async def run(self) -> None:
        (first, longest), clock = self._pauses, asyncio.get_running_loop().time
        pause = first
        while True:
            if not self._due:
                since = clock()
                await self._wakeup.wait()
                # Only a quiet time resets it, or two machines with one name would write by turns for ever.
                pause = first if clock() - since > longest else pause
            elif not self._feed.status().connected:
                await self._wakeup.wait(first)
            else:
                await self._write(*self._due)
                await asyncio.sleep(pause)
                pause = min(pause * 2, longest)

    async def _write(self, node: Node, wanted: Publication) -> None:
        path = f"/api/v1/nodes/{quote(node.name, safe='')}/status"
        refusal = await self._feed.patch(path, {"metadata": metadata_for(wanted)})
        if self._due == (node, wanted):
            self._refusal = refusal
            self._changed()
